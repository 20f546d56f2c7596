"""Ranks the methods for a problem by its shapes and strides alone, so that every run makes the same choice.

The CPU's thresholds come from timing each method on some 80 shapes on AMD Zen 3 (AVX2). They are counted in a vector's
lanes, which carries them over to other widths.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from abreast._kernels import native
from abreast._kernels.methods import METHODS
from abreast._kernels.operands import source_and_factor
from abreast._kernels.problem import Problem, strides_of


def _filled(count: int, lanes: int) -> float:
    """The share of the lanes in use when `count` things are put into vectors."""
    return count / (-(-count // lanes) * lanes)


def _pixels_are_one_run(tensor: Tensor) -> bool:
    axes = zip(tensor.shape[3:], tensor.stride()[3:], strides_of(tensor.shape, "contiguous")[3:], strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in axes)


def _pointwise_wins(problem: Problem, lanes: int) -> bool:
    source, factor = source_and_factor(problem)
    pixels, (outputs, inputs) = math.prod(source.shape[3:]), problem.group_channels
    if not _pixels_are_one_run(source):
        return False
    if problem.role != "weight":
        return problem.layout == "contiguous" and pixels >= 2 * lanes
    # Each element of the gradient ends with a sum across the lanes, and the input is read again for every few outputs.
    return _pixels_are_one_run(factor) and pixels >= 4 * lanes and (outputs < 16 or inputs <= min(32, pixels // 4))


def _winograd_wins(problem: Problem, lanes: int) -> bool:
    """The transforms must be shared by enough channels and pixels, and patches of 2x2 must not overhang by much."""
    _, samples, _, *size = problem.shapes[0 if problem.role == "input" else 2]
    channels = problem.group_channels
    enough = min(channels) >= lanes and math.prod(channels) >= 128 and samples * math.prod(size) >= 32
    return enough and _filled(size[-2], 2) * _filled(size[-1], 2) >= 0.75


def _depthwise_wins(problem: Problem, lanes: int) -> bool:
    """It and `direct` differ mainly in how full their vectors are."""
    columns, summed = problem.group_channels[:: -1 if problem.role == "input" else 1]
    # `direct` loads less for each product once it has two vectors of columns. Many channels slow `depthwise` down,
    # because it packs a whole vector for each.
    direct = _filled(columns, lanes) * (1.4 if columns > lanes else 1)
    return _filled(problem.shape[0] * problem.groups, lanes) * (0.8 if summed > 8 else 1) >= direct


_WINS = {"pointwise": _pointwise_wins, "winograd": _winograd_wins, "depthwise": _depthwise_wins}


def preferred(problem: Problem) -> str:
    """The method that is likely to be fastest."""
    like = problem.operands[0]
    if like.device.type == METHODS["triton"].device:
        return "triton_depthwise" if min(problem.group_channels) == 1 and max(problem.group_channels) <= 8 else "triton"
    if not METHODS["direct"].suits(problem):
        return "grouped"
    kernels = native.library_if_any()
    lanes = (16 if kernels is None else kernels.vector_bytes) // max(4, like.itemsize)  # Halves are computed as floats.
    return next(
        (name for name, wins in _WINS.items() if METHODS[name].suits(problem) and wins(problem, lanes)), "direct"
    )


def in_order(problem: Problem, first: str) -> Iterator[str]:
    """`first`, and then what stands in for it if it fails its check, as when the kernels were not built."""
    yield first
    if first in _WINS:
        yield "direct"
    if problem.is_pointwise and problem.layout == "contiguous" and METHODS["unfold"].suits(problem):
        yield "unfold"
    if first != "grouped":
        yield "grouped"
    yield "loop"
