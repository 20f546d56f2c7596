"""The CPU library itself. These tests fail, and do not skip, if installation did not build it."""

import ctypes
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings

from abreast._kernels import native, sources

from helpers.convolutions import Case, cases, one_by_one, three_by_three

ROOT = Path(__file__).parents[2]


def test_the_kernels_are_built_and_as_wide_as_torch_s():
    widths = {"AVX512": 64, "AVX2": 32}
    assert native.library().vector_bytes == widths.get(torch.backends.cpu.get_cpu_capability(), 16)


def test_a_library_from_other_sources_is_refused(monkeypatch):
    monkeypatch.setattr(native, "digest", lambda: "edited")
    with pytest.raises(OSError, match="built from other sources"):
        native.Library(Path(native.__file__).parent)


@pytest.mark.parametrize("count", [1, 3])
def test_the_kernels_use_as_many_threads_as_torch(count, unchecked, monkeypatch):
    Work = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, Work, ctypes.c_void_p)
    torch_s, workers = ParallelFor(native.library().parallel_for), set()

    @ParallelFor
    def watched(begin, end, grain, work, context):
        return torch_s(
            begin, end, grain, Work(lambda *task: workers.add(threading.get_ident()) or work(*task)), context
        )

    monkeypatch.setattr(native.library(), "parallel_for", ctypes.cast(watched, ctypes.c_void_p).value)
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        Case((9, 9), (3, 3), count=8).check("direct")
    finally:
        torch.set_num_threads(before)
    assert len(workers) == count


@pytest.fixture(scope="module")
def wide_library(tmp_path_factory):
    """The 64-byte kernels in portable instructions, so that any processor can check all of them but two intrinsics."""
    folder, csrc = tmp_path_factory.mktemp("wide"), sources.FILES[0].parent
    aliases = "".join(
        f"bool abreast::{name}::{kernel}(const {kind}& call) {{ return baseline::{kernel}(call); }}\n"
        for name in ("avx2", "avx512")
        for kernel, kind in (("convolve", "Call"), ("adam", "Adam"))
    )
    (folder / "all.cpp").write_text(f'#include "baseline.cpp"\n#include "entry.cpp"\n{aliases}')
    flags = [*sources.flags(), "-O0", "-w", "-Wno-psabi", "-DABREAST_VECTOR_BYTES=64", f"-I{csrc}", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "all.cpp", "-o", "_cpu.so"], cwd=folder, check=True)
    return native.Library(folder)


@pytest.mark.parametrize("method", ["direct", "depthwise"])
@settings(max_examples=20)
@given(case=cases(dtypes=[torch.float32, torch.float64], channels=(1, 3, 16, 35), lengths=(40, 9, 4), counts=(1, 17)))
def test_64_byte_vectors(method, case, wide_library, unchecked, monkeypatch):
    monkeypatch.setattr(native, "_load", lambda: wide_library)
    case.check(method)


@settings(max_examples=10)
@given(case=three_by_three(channels=(3, 16, 35), lengths=(3, 3, 2), counts=(2,)))
def test_64_byte_winograd(case, wide_library, unchecked, monkeypatch):
    monkeypatch.setattr(native, "_load", lambda: wide_library)
    case.check("winograd")


@settings(max_examples=15)
@given(case=one_by_one(channels=(1, 3, 16, 35), lengths=(3, 3, 2), counts=(2,)))
def test_64_byte_pointwise(case, wide_library, unchecked, monkeypatch):
    monkeypatch.setattr(native, "_load", lambda: wide_library)
    case.check("pointwise")


def test_the_sdist_carries_the_sources_and_installs_without_a_compiler(tmp_path):
    def build(kind, folder):
        command = [sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')"]
        subprocess.run(command, cwd=folder, env={**os.environ, "CC": "false", "CXX": "false"}, check=True)
        return next((folder / "dist").iterdir())

    shutil.copytree(
        ROOT / "src/abreast", tmp_path / "src/abreast", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    with tarfile.open(build("sdist", tmp_path)) as sdist:
        for member in filter(tarfile.TarInfo.isfile, sdist):
            path = tmp_path / "unpacked" / member.name.split("/", 1)[1]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sdist.extractfile(member).read())
    with zipfile.ZipFile(build("wheel", tmp_path / "unpacked")) as wheel:
        names = wheel.namelist()
    assert {f"abreast/_kernels/csrc/{path.name}" for path in sources.FILES} <= set(names)
    assert not any(name.endswith(".so") for name in names)
