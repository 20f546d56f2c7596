"""What the launchers share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast._explain.report import note_fallback
from abreast._kernels.checks import check_problem
from abreast._kernels.compositions import grouped, summing_dtype
from abreast._kernels.operands import Operand, arrange, extent, geometry, real_extent
from abreast._kernels.problem import Problem, cached_by_metadata, strides_of

# Offsets are 32-bit, which is quicker, while they fit with room for a block that overhangs the end.
_NARROW_OFFSETS = 2**30
# A weight gradient's sum is split until about this many programs run. Not tuned: a few for each core of a large GPU.
_PROGRAMS, _FEWEST_PIXELS = 1024, 1024
# CUDA's limit for the first axis of a grid, which is the only one used.
_MOST_PROGRAMS = 2**31 - 1


class Axis(NamedTuple):
    """One spatial axis, as `indexing.py` describes it. The taps of a phase lie `tap_step` apart."""

    stride: int
    dilation: int
    shift: int
    phases: int
    tap_step: int


def block(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, within bounds."""
    return max(least, min(most, triton.next_power_of_2(size)))


def _strides(operand: Operand) -> tuple[int, ...]:
    return operand.weight_stride, operand.group_stride, operand.channel_stride, *operand.stride


def encoded(operand: Operand, is_aligned: bool) -> Operand:
    """An activation with each number n that may change from call to call as 2n - 1, which is odd and keeps a 1.

    Triton compiles anew for each pattern of multiples of 16 among the numbers, and in a tuple that cannot be turned
    off. Wide loads need the pattern only if all strides are such multiples, so then they and the width stay.
    """
    size = tuple(2 * n - 1 for n in operand.size)
    if is_aligned:
        return operand._replace(size=(*size[:3], operand.size[3]))
    weight, group, channel, *stride = (2 * n - 1 for n in _strides(operand))
    return Operand(operand.data, weight, group, channel, operand.channels, size, tuple(stride))


@cached_by_metadata
def _checked_extent(problem: Problem) -> int:
    check_problem(problem)
    return extent(problem)


class Launch:
    """One problem's operands and constants.

    A program of a weight gradient sums over part of the pixels and stores its sum apart. Atomic adds would save adding
    the parts up afterwards, but not give the same bits twice.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.dtype = problem, problem.operands[0].dtype
        self.extent = max(_checked_extent(problem), real_extent.get())
        self.problems = problem.shape[0] * problem.groups
        back = problem.role == "input"
        self.axes = [
            Axis(1, -d, p, s, s // math.gcd(s, d)) if back else Axis(s, d, -p, 1, 1)
            for s, p, d in list(zip(*geometry(problem), strict=True))[1:]
        ]

    def _run(self, kernel: Any, programs: int, result: Tensor, *scalars: int, **constants: Any) -> None:
        source, factor, target, bias = arrange(self.problem, result)
        narrow = max(self.extent, result.numel()) < _NARROW_OFFSETS
        is_sum = self.problem.role == "weight"
        activations = source, factor if is_sum else target
        is_aligned = all(n == 1 or not n % 16 for each in activations for n in _strides(each))
        source, other = (encoded(each, is_aligned) for each in activations)
        operands = (source, other, target) if is_sum else (source, factor, other, bias)
        constants |= dict(zip("DHW", self.axes, strict=True))
        constants |= {
            "ALIGNED": is_aligned,
            "INDEX": tl.int32 if narrow else tl.int64,
            "SUM": tl.float64 if self.dtype.itemsize == 8 else tl.float32,
        }
        with torch.cuda.device_of(result):
            kernel[(programs,)](
                *operands, self.problems, self.problem.groups, *scalars, **constants, enable_fp_fusion=True
            )

    def _without_kernel(self) -> Tensor:
        note_fallback(self.problem.name, "ran as 'grouped', for it needs more programs than one launch can have")
        return self.problem.empty().copy_(grouped(self.problem))

    @property
    def pixels(self) -> int:
        """How many a weight's gradient sums over, or else how many one phase of the target has at most."""
        _, samples, _, *size = self.problem.shapes[0 if self.problem.role == "input" else 2]
        return samples * math.prod(-(-n // axis.phases) for n, axis in zip(size[::-1], self.axes[::-1], strict=False))

    def slide(self, kernel: Any, blocks: int, **constants: Any) -> Tensor:
        """Run a kernel for an output or an input gradient, which needs `blocks` programs for each block of pixels."""
        phases = math.prod(axis.phases for axis in self.axes)
        pixel_blocks = triton.cdiv(self.pixels, constants["PIXELS"])
        if pixel_blocks * phases * blocks > _MOST_PROGRAMS:
            return self._without_kernel()
        result = self.problem.empty()
        self._run(kernel, pixel_blocks * phases * blocks, result, pixel_blocks, phases, **constants)
        return result

    def sum_weight(self, kernel: Any, blocks: int, **constants: Any) -> Tensor:
        """Run a kernel for a weight gradient, which needs `blocks` programs for each part of the sum."""
        shape, device = self.problem.shape, self.problem.operands[0].device
        wanted = max(1, min(_PROGRAMS // blocks, self.pixels // _FEWEST_PIXELS))
        part = triton.cdiv(self.pixels, wanted * constants["PIXELS"]) * constants["PIXELS"]
        parts = triton.cdiv(self.pixels, part)
        if blocks * parts > _MOST_PROGRAMS:
            return self._without_kernel()
        sums = torch.empty((parts * shape[0], *shape[1:]), dtype=summing_dtype(self.dtype), device=device)
        self._run(kernel, blocks * parts, sums, blocks, part, **constants)
        total = (sums if parts == 1 else sums.unflatten(0, (parts, -1)).sum(0)).to(self.dtype)
        fits = list(total.stride()) == strides_of(shape, self.problem.layout)
        return total if fits else self.problem.empty().copy_(total)
