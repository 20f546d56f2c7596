"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
sources = runpy.run_path(str(ROOT / "src/abreast/_kernels/sources.py"))
files = [path.relative_to(ROOT).as_posix() for path in sources["FILES"]]

kernels = Extension(
    "abreast._kernels._cpu",
    sources=[file for file in files if file.endswith(".cpp")],
    depends=files,
    extra_compile_args=sources["flags"](),
    language="c++",
    # The library is loaded with ctypes and uses nothing of Python's, so one wheel serves every version.
    py_limited_api=True,
    # Without a compiler the install still succeeds, and compositions of torch operators serve.
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
