"""Implicit GEMM: a program multiplies tiles of one group of one weight, and gathers the source's tile as it goes."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast._kernels.gpu.indexing import (
    address,
    as_column,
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
from abreast._kernels.problem import Problem, precisions


@triton.jit
def _rounded_to_tf32(values):
    """Tensor cores would truncate, which shrinks every product. Adding to a NaN's bits could make it a zero."""
    bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)


@triton.jit
def _add_product(sums, a, b, TF32: tl.constexpr):
    if TF32:
        return tl.dot(_rounded_to_tf32(a), _rounded_to_tf32(b), sums, input_precision="tf32")
    else:
        return tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)


@triton.jit(do_not_specialize=["problems", "pixel_blocks"])
def slide(
    source, factor, target, bias, problems, groups, pixel_blocks, phases,
    D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, INDEX: tl.constexpr, SUM: tl.constexpr, TF32: tl.constexpr,
    COLUMNS: tl.constexpr, TAPS: tl.constexpr, PIXELS: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """target [columns, pixels] = factor [columns, (channel, tap)] @ source [(channel, tap), pixels]"""
    source, target = decoded(source, ALIGNED), decoded(target, ALIGNED)
    program = tl.program_id(0).to(INDEX)
    problem, column_block, phase_index, pixel_block = unravel(
        program, (1, tl.cdiv(target.channels, COLUMNS), phases, pixel_blocks)
    )
    phase, pixel_box, first_tap, tap_box = phase_of(phase_index, target, factor, D, H, W)
    pixel = as_row(unravel(pixel_block * PIXELS + tl.arange(0, PIXELS), pixel_box))
    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    has_column = column < target.channels
    weights = address(factor, problem, groups, column)

    sums = tl.zeros((COLUMNS, PIXELS), SUM)
    taps = tap_box[0] * tap_box[1] * tap_box[2] * tap_box[3]
    # After a loop, Triton 3.6 has forgotten the constants in nested tuples.
    size, stride = target.size, target.stride
    BIASED: tl.constexpr = bias is not None
    for done in range(0, taps, TAPS):
        index = done + tl.arange(0, TAPS).to(INDEX)
        tap, has_tap = nth_tap(index, first_tap, tap_box, D, H, W), index < taps
        a = tl.load(weights + offset(as_row(tap), factor.stride), mask=has_column & has_tap[None, :], other=0.0)
        channel = address(source, problem, groups, tap[0][:, None])
        b = read(source, channel, pixel, as_column(tap), phase, has_tap[:, None], D, H, W)
        sums = _add_product(sums, a, b, TF32)

    if BIASED:
        sums += tl.load(address(bias, problem, groups, column), mask=has_column, other=0.0).to(SUM)
    point = in_target(pixel, phase, D, H, W)
    to = address(target, problem, groups, column) + offset(point, stride)
    tl.store(to, sums, mask=has_column & within(point, size))


@triton.jit(do_not_specialize=["problems", "blocks"])
def sum_weight(
    source, factor, target, problems, groups, blocks, part_pixels,
    D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, INDEX: tl.constexpr, SUM: tl.constexpr, TF32: tl.constexpr,
    COLUMNS: tl.constexpr, TAPS: tl.constexpr, PIXELS: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """target [columns, (channel, tap)] = factor [columns, pixels] @ source [pixels, (channel, tap)]"""
    source, factor = decoded(source, ALIGNED), decoded(factor, ALIGNED)
    program = tl.program_id(0).to(INDEX)
    taps = target.size[0] * target.size[1] * target.size[2] * target.size[3]
    grid = (1, problems, tl.cdiv(target.channels, COLUMNS), tl.cdiv(taps, TAPS))
    part, problem, column_block, tap_block = unravel(program, grid)
    tap = as_row(unravel(tap_block * TAPS + tl.arange(0, TAPS), target.size))
    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    has_column, has_tap = column < target.channels, tap[0] < target.size[0]
    gradients, channel = address(factor, problem, groups, column), address(source, problem, groups, tap[0])

    sums = tl.zeros((COLUMNS, TAPS), SUM)
    # After a loop, Triton 3.6 has forgotten the constants in nested tuples.
    stride = target.stride
    for done in range(0, part_pixels, PIXELS):
        pixel = unravel(part * part_pixels + done + tl.arange(0, PIXELS), factor.size)
        has_pixel = (pixel[0] < factor.size[0])[None, :]
        a = tl.load(gradients + offset(as_row(pixel), factor.stride), mask=has_column & has_pixel, other=0.0)
        b = read(source, channel, as_column(pixel), tap, (0, 0, 0, 0), has_tap, D, H, W)
        sums = _add_product(sums, a, b, TF32)

    to = address(target, part * problems + problem, groups, column) + offset(tap, stride)
    tl.store(to, sums, mask=has_column & has_tap)


def launch(problem: Problem) -> Tensor:
    """Block sizes are not tuned. They keep clear of the shared memory of sm_80, also in float64."""
    work = Launch(problem)
    _, outputs, inputs, *size = problem.shapes[1]
    columns, channels = (outputs // problem.groups, inputs)[:: -1 if problem.role == "input" else 1]
    taps = channels * math.prod(size)
    constants = {
        "COLUMNS": block(columns, 16, 64),
        "TF32": work.dtype == torch.float32 and precisions("cuda")[0] == "tf32",
    }
    blocks = work.problems * triton.cdiv(columns, constants["COLUMNS"])
    if problem.role != "weight":
        return work.slide(slide, blocks, TAPS=block(taps, 16, 32), PIXELS=block(work.pixels, 16, 64), **constants)
    tap_block = block(taps, 16, 64)
    return work.sum_weight(sum_weight, blocks * triton.cdiv(taps, tap_block), TAPS=tap_block, PIXELS=32, **constants)
