"""For groups too narrow to fill a matrix product: each row of a tile may belong to another group or weight."""

import math

import triton
import triton.language as tl
from torch import Tensor

from abreast._kernels.gpu.indexing import (
    address,
    as_row,
    decoded,
    in_target,
    nth_tap,
    offset,
    phase_of,
    read,
    unravel,
    within,
)
from abreast._kernels.gpu.launch import Launch, block
from abreast._kernels.problem import Problem

# Elements of a tile. Not tuned: eight for each thread of four warps.
_TILE = 1024


@triton.jit(do_not_specialize=["problems", "pixel_blocks"])
def slide(
    source, factor, target, bias, problems, groups, pixel_blocks, phases,
    D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, INDEX: tl.constexpr, SUM: tl.constexpr,
    ROWS: tl.constexpr, PIXELS: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """A row is one channel of the target."""
    source, target = decoded(source, ALIGNED), decoded(target, ALIGNED)
    _, row_block, phase_index, pixel_block = unravel(
        tl.program_id(0).to(INDEX), (1, tl.num_programs(0), phases, pixel_blocks)
    )
    phase, pixel_box, first_tap, tap_box = phase_of(phase_index, target, factor, D, H, W)
    pixel = as_row(unravel(pixel_block * PIXELS + tl.arange(0, PIXELS), pixel_box))
    row = (row_block * ROWS + tl.arange(0, ROWS))[:, None]
    problem, column = row // target.channels, row % target.channels
    has_row = problem < problems
    weights, inputs = address(factor, problem, groups, column), address(source, problem, groups, 0)

    sums = tl.zeros((ROWS, PIXELS), SUM)
    # After a loop, Triton 3.6 has forgotten the constants in nested tuples.
    size, stride = target.size, target.stride
    BIASED: tl.constexpr = bias is not None
    for index in range(tap_box[0] * tap_box[1] * tap_box[2] * tap_box[3]):
        tap = nth_tap(index + tl.zeros((), INDEX), first_tap, tap_box, D, H, W)
        weight = tl.load(weights + offset(tap, factor.stride), mask=has_row, other=0.0)
        values = read(source, inputs + tap[0] * source.channel_stride, pixel, tap, phase, has_row, D, H, W)
        sums += weight.to(SUM) * values.to(SUM)

    if BIASED:
        sums += tl.load(address(bias, problem, groups, column), mask=has_row, other=0.0).to(SUM)
    point = in_target(pixel, phase, D, H, W)
    to = address(target, problem, groups, column) + offset(point, stride)
    tl.store(to, sums, mask=has_row & within(point, size))


@triton.jit(do_not_specialize=["problems", "blocks"])
def sum_weight(
    source, factor, target, problems, groups, blocks, part_pixels,
    D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, INDEX: tl.constexpr, SUM: tl.constexpr,
    ROWS: tl.constexpr, PIXELS: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """A row is one element of the weight's gradient."""
    source, factor = decoded(source, ALIGNED), decoded(factor, ALIGNED)
    program = tl.program_id(0).to(INDEX)
    part, row = program // blocks, (program % blocks * ROWS + tl.arange(0, ROWS))[:, None]
    taps = target.size[0] * target.size[1] * target.size[2] * target.size[3]
    problem, column, tap = (
        row // taps // target.channels,
        row // taps % target.channels,
        unravel(row % taps, target.size),
    )
    has_row = problem < problems
    gradients, channel = address(factor, problem, groups, column), address(source, problem, groups, tap[0])

    sums = tl.zeros((ROWS, PIXELS), SUM)
    # After a loop, Triton 3.6 has forgotten the constants in nested tuples.
    stride = target.stride
    for done in range(0, part_pixels, PIXELS):
        pixel = as_row(unravel(part * part_pixels + done + tl.arange(0, PIXELS), factor.size))
        wanted = has_row & (pixel[0] < factor.size[0])
        gradient = tl.load(gradients + offset(pixel, factor.stride), mask=wanted, other=0.0)
        sums += gradient.to(SUM) * read(source, channel, pixel, tap, (0, 0, 0, 0), wanted, D, H, W).to(SUM)

    to = address(target, part * problems + problem, groups, column) + offset(tap, stride)
    tl.store(to, tl.sum(sums, 1, keep_dims=True), mask=has_row)


def launch(problem: Problem) -> Tensor:
    work = Launch(problem)
    pixels = block(work.pixels, 1, 32 if problem.role == "weight" else 128)
    rows = _TILE // pixels
    if problem.role == "weight":
        return work.sum_weight(sum_weight, triton.cdiv(math.prod(problem.shape), rows), ROWS=rows, PIXELS=pixels)
    return work.slide(slide, triton.cdiv(problem.shape[0] * problem.shape[2], rows), ROWS=rows, PIXELS=pixels)
