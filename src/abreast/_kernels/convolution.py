"""The per-sample convolution."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from abreast._core.report import note_kernel
from abreast._kernels.checks import Sizes, check_convolution, per_axis


def conv_nd(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    name = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    check_convolution(name, rank, input, weight, bias, transposed, groups)
    one = input.ndim == rank + 2
    input = input.unsqueeze(1) if one else input
    result = convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    return (result.squeeze(1) if one else result).contiguous()


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> Tensor:
    rank, count = input.ndim - 3, input.shape[0]
    name = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    check_convolution(name, rank, input, weight, bias, transposed, groups)
    stride = per_axis(name, "stride", stride, rank, 1)
    note_kernel(name, "grouped")

    def run(x: Tensor, w: Tensor, b: Tensor | None, groups: int) -> Tensor:
        if transposed:
            return getattr(F, name)(x, w, b, stride, padding, output_padding, groups, dilation)
        return getattr(F, name)(x, w, b, stride, padding, dilation, groups)

    if count == 0:
        b = None if bias is None else bias.sum(0) if bias.ndim == 2 else bias
        return run(input.flatten(0, 1), weight.sum(0), b, groups).unflatten(0, input.shape[:2])
    folded = input.transpose(0, 1).flatten(1, 2)
    if rank == 2 and input.shape[1] > 1:
        folded = folded.contiguous(memory_format=torch.channels_last)
    bias = None if bias is None else bias.expand(count, -1).flatten()
    return run(folded, weight.flatten(0, 1), bias, count * groups).unflatten(1, (count, -1)).transpose(0, 1)
