"""The one form in which the CPU and GPU kernels see every role, rank and layout.

A filter slides over the source. The channels of factor and target are the same, and are called columns.

    role      source            factor            target
    output    input             weight            output
    input     output gradient   weight            input gradient
    weight    input             output gradient   weight gradient
"""

from __future__ import annotations

import math
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from abreast._kernels.memory import span
from abreast._kernels.problem import Problem, Shape

#: In a `Trial`, the `extent` of the user's problem, so that the trial's smaller one gets the same variant of a kernel.
real_extent = ContextVar("real_extent", default=0)


class Operand(NamedTuple):
    """A view [N, groups, channels, *size]. `size` is samples, depth, height and width.

    In a weight, the channel that meets the source takes the place of the samples.
    """

    data: Tensor
    weight_stride: int
    group_stride: int
    channel_stride: int
    channels: int
    size: Shape
    stride: Shape


def _activation(tensor: Tensor, groups: int) -> Operand:
    (_, samples, channels, *size), (weight, sample, channel, *stride) = tensor.shape, tensor.stride()
    channels //= groups
    ones = (1,) * (3 - len(size))
    return Operand(
        tensor, weight, channels * channel, channel, channels, (samples, *ones, *size), (sample, *ones, *stride)
    )


def _filter(tensor: Tensor, groups: int, role: str) -> Operand:
    (_, outputs, inputs, *size), (weight, output, input, *stride) = tensor.shape, tensor.stride()
    outputs //= groups
    ones = (1,) * (3 - len(size))
    (columns, column), (met, step) = [(outputs, output), (inputs, input)][:: -1 if role == "input" else 1]
    return Operand(tensor, weight, outputs * output, column, columns, (met, *ones, *size), (step, *ones, *stride))


def source_and_factor(problem: Problem) -> tuple[Tensor, Tensor]:
    """The two operands, in the order of the table."""
    first, second = problem.operands
    return (second, first) if problem.input is None else (first, second)


def arrange(problem: Problem, result: Tensor) -> tuple[Operand, Operand, Operand, Operand | None]:
    """Source, factor, target and bias."""
    (source, factor), role, groups = source_and_factor(problem), problem.role, problem.groups
    if role == "weight":
        return _activation(source, groups), _activation(factor, groups), _filter(result, groups, role), None
    bias = None if problem.bias is None else _activation(problem.bias.unsqueeze(1), groups)
    return _activation(source, groups), _filter(factor, groups, role), _activation(result, groups), bias


def extent(problem: Problem) -> int:
    """A bound on every index and offset into the problem's tensors, the result among them."""
    tensors = [tensor for tensor in problem[:4] if tensor is not None]
    return max(math.prod(problem.shape), *map(Tensor.numel, tensors), *map(span, tensors))


def geometry(problem: Problem) -> tuple[Shape, Shape, Shape]:
    """Stride, padding and dilation along the four axes of an operand's `size`."""
    ones, zeros = (1,) * (4 - len(problem.stride)), (0,) * (4 - len(problem.stride))
    return (*ones, *problem.stride), (*zeros, *problem.padding), (*ones, *problem.dilation)
