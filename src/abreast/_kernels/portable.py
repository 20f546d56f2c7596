"""Convolutions for an exported graph, made of operators that ONNX has too."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.nn import functional as F

from abreast._kernels import compositions
from abreast._kernels.problem import Problem


def convolve(problem: Problem) -> Tensor:
    """A convolution or a transposed one. The number of groups must be fixed, so a dynamic N takes a matrix product."""
    if type(problem.shape[0]) is not int or not problem.shape[0]:
        return _by_taps(_as_ordinary(problem) if problem.role == "input" else problem)
    # Channels stay first, as ONNX has them. And an example that is expanded does not show that later inputs will be.
    result = compositions.grouped(problem._replace(layout="contiguous"), share_input=False)
    return result if problem.layout == "folded" else result.contiguous()


def _by_taps(problem: Problem) -> Tensor:
    """Each weight times the slices of its input that the taps read."""
    input, weight = problem.operands
    (count, _, _, *size), groups = problem.shape, problem.groups
    input = F.pad(input, [side for side in reversed(problem.padding) for _ in range(2)])
    axes = [
        [slice(tap * dilation, tap * dilation + (length - 1) * stride + 1, stride) for tap in range(taps)]
        for taps, length, stride, dilation in zip(weight.shape[3:], size, problem.stride, problem.dilation, strict=True)
    ]
    places = itertools.product(*[[slice(None)]] * 3, *axes)
    windows = torch.stack([input[place].flatten(3) for place in places], 3)
    matrices = weight.flatten(2).unflatten(1, (groups, -1)).unsqueeze(1)
    result = (matrices @ windows.flatten(2, 3).unflatten(2, (groups, -1))).reshape(problem.shape)
    return result if problem.bias is None else result + problem.bias.reshape(count, 1, -1, *[1] * len(size))


def _as_ordinary(problem: Problem) -> Problem:
    """A transposed convolution is one with stride 1 and flipped taps, over an input with zeros between its pixels."""
    weight, input = problem.operands
    rank, sides = len(problem.stride), list[int]()
    for axis, stride, padding, dilation in zip(itertools.count(3), *problem[6:9]):
        if stride > 1:
            input = torch.stack([input, *[torch.zeros_like(input)] * (stride - 1)], axis + 1).flatten(axis, axis + 1)
        reach = dilation * (weight.shape[axis] - 1)
        sides[:0] = reach - padding, problem.shape[axis] + padding - input.shape[axis]
    weight = weight.unflatten(1, (problem.groups, -1)).transpose(2, 3).flatten(1, 2).flip(list(range(3, 3 + rank)))
    input = F.pad(input, sides)
    return problem._replace(input=input, weight=weight, output=None, stride=(1,) * rank, padding=(0,) * rank)
