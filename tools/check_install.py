"""Installs abreast as a user would, in an empty environment outside the checkout, and runs the README's code there."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("wheel", "sdist", "git")
KERNELS_IN_USE = """
import abreast, torch
assert "site-packages" in abreast.__file__, abreast.__file__
with abreast.explain() as report:
    abreast.functional.conv2d(torch.randn(32, 240, 14, 14), torch.randn(32, 240, 1, 5, 5), groups=240, padding=2)
assert report.kernels == {("conv2d", "depthwise"): 1} and not report.fallbacks, report
"""


def run(*command: object, folder: Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, command)), cwd=folder, env=environment, check=True)


def environment(folder: Path) -> Path:
    venv.create(folder, with_pip=True)
    return folder / "bin" / "python"


def package(source: str, folder: Path) -> str:
    """What to give pip. The wheel is built from the sdist, so a file that the sdist lacks is missed in both."""
    if source == "git":
        return f"git+{ROOT.as_uri()}"
    tracked = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z"], cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), tracked.decode().split("\0")):
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    builder = environment(folder / "builder")
    run(builder, "-m", "pip", "install", "--quiet", "build", folder=folder)
    run(builder, "-m", "build", "--quiet", "--outdir=dist", *["--sdist"] * (source == "sdist"), "source", folder=folder)
    (built,) = (folder / "dist").glob("*.whl" if source == "wheel" else "*.tar.gz")
    return str(built)


def check(source: str, constraints: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python = environment(folder / "user")
        run(
            python,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--constraint",
            constraints,
            package(source, folder),
            folder=folder,
        )
        blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
        assert blocks, "the README has no code"
        (folder / "readme.py").write_text("\n".join([*blocks, KERNELS_IN_USE]))
        run(python, "readme.py", folder=folder)
        run(python, "-m", "abreast", folder=folder)
    print(f"{source}: it installs, and runs the README's code with the CPU kernels.", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", choices=SOURCES)
    parser.add_argument("--constraint", type=Path, default=ROOT / "constraints.txt")
    options = parser.parse_args()
    for source in options.sources:
        check(source, options.constraint.resolve())
