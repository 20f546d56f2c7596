"""The CPU kernels of `csrc/`, which installation builds into a plain shared library."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch
from torch import Tensor

from abreast import _torch
from abreast._kernels.checks import check_problem
from abreast._kernels.operands import arrange, geometry, source_and_factor
from abreast._kernels.problem import Problem, cached_by_metadata, strides_of
from abreast._kernels.sources import digest

# `Call` of csrc/call.h: four operands, each an address and 12 words; three points and 4 words; 3 more words.
_CALL = struct.Struct("q96s" * 4 + "128s3q")
_ROLES = {"output": 0, "input": 1, "weight": 2}
_DIRECT, _DEPTHWISE, _WINOGRAD, _POINTWISE = range(4)
HUGE_BYTES = 4 << 20
# Far beyond any use, and far below where the sizes of buffers would overflow.
_LARGEST_FOOTPRINT = 1 << 24


class Library:
    """The loaded kernels. Raises `OSError`, with the repair, if there are none."""

    def __init__(self, folder: Path) -> None:
        paths = [path for suffix in EXTENSION_SUFFIXES if (path := folder / f"_cpu{suffix}").exists()]
        if not paths:
            raise OSError("the CPU kernels were not built; install GCC or Clang, then install abreast again")
        self.functions = ctypes.CDLL(str(paths[0]))
        self.functions.abreast_sources.restype = ctypes.c_char_p
        if self.functions.abreast_sources().decode() != digest():
            raise OSError("the CPU kernels were built from other sources; install abreast again")
        self.functions.abreast_convolve.restype = self.functions.abreast_adam.restype = ctypes.c_bool
        self.functions.abreast_advise_huge_pages.argtypes = (ctypes.c_void_p, ctypes.c_int64)
        # torch's choice too, so that ATEN_CPU_CAPABILITY narrows both.
        allowed = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)
        self.vector_bytes: int = min(allowed, self.functions.abreast_vector_bytes())
        # A library's handle also finds the symbols of those it links to, wherever torch keeps them.
        parallel_for = ctypes.CDLL(_torch.EXTENSION_FILE).torch_parallel_for
        self.parallel_for = ctypes.cast(parallel_for, ctypes.c_void_p).value


@functools.cache
def _load() -> Library | str:
    try:
        return Library(Path(__file__).parent)
    except (OSError, AttributeError) as error:
        return str(error)


def library() -> Library:
    """The kernels, loaded on first use."""
    loaded = _load()
    if isinstance(loaded, str):
        raise OSError(loaded)
    return loaded


def library_if_any() -> Library | None:
    return loaded if isinstance(loaded := _load(), Library) else None


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Back a large new tensor with huge pages: faulting in small ones can take longer than the work that fills them."""
    if tensor.nbytes >= HUGE_BYTES and tensor.is_cpu and (kernels := library_if_any()) is not None:
        kernels.functions.abreast_advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def footprint(problem: Problem) -> int:
    """The elements of a channel that are packed for one pixel: the filter's extent, or the stride if larger."""
    axes = zip(problem.shapes[1][3:], problem.dilation, problem.stride, strict=True)
    return math.prod([max(d * (k - 1) + 1, s) for k, d, s in axes])


def _words(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


@cached_by_metadata
def _describe(problem: Problem) -> tuple[list[int], list[bytes], bytes]:
    """The result's strides, then the parts of a `Call` that stay the same: four operands, and the geometry."""
    check_problem(problem)
    if not problem.operands[0].is_cpu:
        raise ValueError(f"the CPU kernels cannot read tensors on {problem.operands[0].device}")
    if footprint(problem) > _LARGEST_FOOTPRINT:
        raise ValueError(f"stride {problem.stride} or dilation {problem.dilation} is too large for the CPU kernels")
    strides = strides_of(problem.shape, problem.layout)
    operands = arrange(problem, torch.empty_strided(problem.shape, strides, device="meta"))
    stride, padding, dilation = geometry(problem)
    sizes = (_ROLES[problem.role], problem.shape[0], problem.groups, problem.operands[0].itemsize)
    packed = [b"" if each is None else _words(*each[1:5], *each.size, *each.stride) for each in operands]
    return strides, packed, _words(*stride, *padding, *dilation, *sizes)


def _convolve(problem: Problem, method: int) -> Tensor:
    kernels, (source, factor), bias = library(), source_and_factor(problem), problem.bias
    if source.itemsize < 4:
        return problem.empty().copy_(_convolve(problem.map(Tensor.float), method))
    strides, operands, rest = _describe(problem)
    result = prefer_huge_pages(source.new_empty_strided(problem.shape, strides))
    call = _CALL.pack(
        *(source.data_ptr(), operands[0], factor.data_ptr(), operands[1], result.data_ptr(), operands[2]),
        *(0 if bias is None else bias.data_ptr(), operands[3]),
        *(rest, method, torch.get_num_threads(), kernels.parallel_for),
    )
    if not kernels.functions.abreast_convolve(call, kernels.vector_bytes):
        raise MemoryError(f"{problem.name}: not enough memory for the CPU kernel's buffers")
    return result


def direct(problem: Problem) -> Tensor:
    """A vector holds several channels of one group."""
    return _convolve(problem, _DIRECT)


def depthwise(problem: Problem) -> Tensor:
    """A vector holds one channel of several groups or weights, so it is full however few channels a group has."""
    return _convolve(problem, _DEPTHWISE)


def pointwise(problem: Problem) -> Tensor:
    """A vector holds pixels, and no tensor is transposed. Where a channel's pixels are not one run, it is `direct`."""
    if not problem.is_pointwise:
        raise ValueError("it needs a 1x1 filter, with stride 1 and no padding")
    return _convolve(problem, _POINTWISE)


def is_three_by_three(problem: Problem) -> bool:
    """Whether `winograd` applies."""
    return problem.shapes[1][3:] in ((3, 3), (1, 3, 3)) and max(*problem.stride, *problem.dilation) == 1


def winograd(problem: Problem) -> Tensor:
    """Like `direct`, with 16 products in place of every 36."""
    if not is_three_by_three(problem):
        raise ValueError("it needs a 3x3 filter, with stride and dilation 1")
    return _convolve(problem, _WINOGRAD)
