"""Methods made of torch's own operators. They run on any device, and their results may have any strides."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from abreast._kernels.native import prefer_huge_pages
from abreast._kernels.problem import Problem, is_channels_last


def _ordinary(problem: Problem, first: Tensor, second: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """The problem's role for one weight, given its operands without the axis N."""
    input, weight, output = problem.shapes
    geometry = (problem.stride, problem.padding, problem.dilation)
    if problem.role == "output":
        return getattr(torch, problem.name)(first, second, bias, *geometry, groups)
    if problem.role == "input":
        axes = zip(input[3:], weight[3:], output[3:], *geometry, strict=True)
        rest = [i + 2 * p - d * (k - 1) - 1 - s * (o - 1) for i, k, o, s, p, d in axes]
        return getattr(torch, problem.name)(second, first, bias, *geometry[:2], rest, groups, problem.dilation)
    # Only the weight's shape is read.
    like = first.new_empty(1).expand(second.shape[1], *weight[2:])
    zeros, mask = [0] * len(problem.stride), (False, True, False)
    return torch.ops.aten.convolution_backward(second, first, like, None, *geometry, False, zeros, groups, mask)[1]


def loop(problem: Problem) -> Tensor:
    """One ordinary convolution for each weight."""
    result = prefer_huge_pages(problem.empty())
    for index, (first, second) in enumerate(zip(*problem.operands, strict=True)):
        bias = None if problem.bias is None else problem.bias[index]
        result[index] = _ordinary(problem, first, second, bias, problem.groups)
    return result


def _fold(tensor: Tensor, channels_last: bool) -> Tensor:
    """[N, n, C, *space] as [n, N * C, *space], with one copy at most."""
    if not channels_last:
        return tensor.transpose(0, 1).flatten(1, 2)
    # Through a view of the whole, so that even axes of length 1 have the strides that torch recognises.
    pixels = tensor.movedim((0, 2), (-2, -1))
    return pixels.contiguous().view(*pixels.shape[:-2], tensor.shape[0] * tensor.shape[2]).movedim(-1, 1)


def grouped(problem: Problem, share_input: bool = True) -> Tensor:
    """One convolution, with the weights folded into its groups. `share_input` reads an expanded input just once."""
    input, weight, output, bias = problem[:4]
    count = problem.shape[0]
    groups = count * problem.groups
    last = problem.layout == "folded" or (problem.role == "weight" and is_channels_last(problem.operands[1]))
    if share_input and input is not None and problem.groups == 1 and input.stride(0) == 0:
        input, groups = input[:1], 1  # All weights see one input: an ordinary convolution with more channels.
    first, second = (
        tensor
        for tensor in (
            None if input is None else _fold(input, last),
            None if weight is None else weight.flatten(0, 1),
            None if output is None else _fold(output, last),
        )
        if tensor is not None
    )
    result = _ordinary(problem, first, second, None if bias is None else bias.flatten(), groups)
    if problem.role == "weight":
        return result.unflatten(0, (count, -1))
    # With -1 for the channels, a trace that is run with another N would give a result and not an error.
    return result.unflatten(1, (count, problem.shape[2])).transpose(0, 1)


def differentiable(problem: Problem) -> Tensor:
    """The grouped method, for torch itself to differentiate. torch refuses zero groups, so N = 0 runs as N = 1."""
    if problem.shape[0] == 0:
        return differentiable(problem.map(lambda tensor: tensor.sum(0, keepdim=True), 1))[:0]
    result = grouped(problem, share_input=False)  # Each row of an expanded input has a gradient of its own.
    return result.contiguous() if problem.layout == "contiguous" else result


def unfolded_bytes(problem: Problem) -> int:
    """The size of one weight's input, unfolded or merely padded, whichever is larger."""
    input, weight, output = problem.shapes
    padded = math.prod(size + 2 * padding for size, padding in zip(input[3:], problem.padding, strict=True))
    return math.prod(input[1:3]) * max(padded, math.prod((*weight[3:], *output[3:]))) * problem.operands[0].itemsize


def unfold_budget(device: torch.device) -> int:
    """How many bytes may be unfolded at once: on a CPU what stays in cache, elsewhere enough to hide the launches."""
    return 2 << 20 if device.type == "cpu" else 64 << 20


def _windows(padded: Tensor, problem: Problem) -> Tensor:
    """A view [N, n, C, *taps, *space'] of what each tap reads in a padded input."""
    _, weight, output = problem.shapes
    steps = padded.stride()[3:]
    strides = [
        step * by for factors in (problem.dilation, problem.stride) for step, by in zip(steps, factors, strict=True)
    ]
    return padded.as_strided((*padded.shape[:3], *weight[3:], *output[3:]), (*padded.stride()[:3], *strides))


def _matrices(tensor: Tensor, groups: int, rank: int) -> Tensor:
    """[N, n, C, ..., *space] as [N * groups, C / groups * ..., n * pixels]."""
    columns = tensor.shape[1] * math.prod(tensor.shape[-rank:])
    return tensor.movedim(1, -rank - 1).reshape(tensor.shape[0] * groups, -1, columns)


def _from_matrices(matrices: Tensor, shape: Sequence[int], rank: int) -> Tensor:
    return matrices.view(shape[0], *shape[2:-rank], shape[1], *shape[-rank:]).movedim(-rank - 1, 1)


def product(first: Tensor, second: Tensor) -> Tensor:
    """`torch.bmm`, without gradients. With short sums, most of the time would go to faulting in the result's memory."""
    return torch.bmm(first, second, out=prefer_huge_pages(first.new_empty((*first.shape[:2], second.shape[2]))))


def _unfold_at_once(problem: Problem) -> Tensor:
    input, weight, output, bias = problem[:4]
    (count, samples, channels, *size), (_, outputs, _, *taps), (_, _, _, *pixels) = problem.shapes
    rank, groups, padding = len(taps), problem.groups, problem.padding
    sides = [p for p in reversed(padding) for _ in range(2)]
    if input is not None:
        padded = F.pad(input, sides) if any(padding) else input
        input = _matrices(_windows(padded, problem), groups, rank)
    weight = None if weight is None else weight.reshape(count * groups, outputs // groups, -1)
    output = None if output is None else _matrices(output, groups, rank)

    if input is not None and output is not None:
        return product(output, input.mT).view(problem.shape)
    assert weight is not None
    if input is not None:
        result = _from_matrices(product(weight, input), problem.shape, rank)
    elif problem.is_pointwise:
        assert output is not None
        result = _from_matrices(product(weight.mT, output), problem.shape, rank)
    else:
        assert output is not None
        parts = _from_matrices(torch.bmm(weight.mT, output), (count, samples, channels, *taps, *pixels), rank)
        padded_size = (s + 2 * p for s, p in zip(size, padding, strict=True))
        # Half precision would round after every tap.
        padded = parts.new_zeros((count, samples, channels, *padded_size), dtype=summing_dtype(parts.dtype))
        windows = _windows(padded, problem)
        for tap in itertools.product(*map(range, taps)):
            windows[(slice(None),) * 3 + tap].add_(parts[(slice(None),) * 3 + tap])
        result = F.pad(padded, [-side for side in sides]).to(parts.dtype)
    return result if bias is None else result.add_(bias.reshape(count, 1, -1, *[1] * rank))


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` are kept."""
    return torch.promote_types(dtype, torch.float32)


def in_parts(problem: Problem, size: int) -> Iterator[tuple[slice, Problem]]:
    """The problem, `size` weights at a time."""
    count = problem.shape[0]
    for first in range(0, count, size):
        rows = slice(first, first + size)
        yield rows, problem.map(operator.itemgetter(rows), min(size, count - first))


def unfold(problem: Problem) -> Tensor:
    """Batched matrix products with the unfolded input, for as many weights at a time as the budget allows."""
    size = max(1, unfold_budget(problem.operands[0].device) // unfolded_bytes(problem))
    if size >= problem.shape[0] or (problem.is_pointwise and problem.shapes[0][1] == 1):
        return _unfold_at_once(problem)
    result = prefer_huge_pages(problem.empty())
    for rows, part in in_parts(problem, size):
        result[rows] = _unfold_at_once(part)
    return result
