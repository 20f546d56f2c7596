"""The C++ sources of the CPU kernels. `setup.py` runs this file too, so it imports nothing of abreast or torch."""

import hashlib
from pathlib import Path

FILES = sorted(path for pattern in ("*.cpp", "*.h") for path in Path(__file__).with_name("csrc").glob(pattern))


def digest() -> str:
    """Changes with the sources. A stale library in an editable install would misread the arguments that it is given."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in FILES)).hexdigest()[:16]


def flags() -> list[str]:
    """Options for GCC or Clang. None is particular to a processor: the sources switch instruction sets themselves."""
    vectorising = ["-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd"]
    return ["-std=c++17", "-O2", "-g0", *vectorising, "-fvisibility=hidden", f'-DABREAST_SOURCES="{digest()}"']
