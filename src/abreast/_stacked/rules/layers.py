"""Convolution, pooling and other layers over [B, C, *space].

Convolutions leave members folded into the channels, as [B, N * C, *space], and the layers after them keep it so.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from abreast import _kernels
from abreast._ops.op import Op
from abreast._ops.operands import map_operands
from abreast._stacked.below import merges_members
from abreast._stacked.tensor import RULES, Stacked, aligned, count_of, is_folded, stack_of, wrap

#: The most that some CUDA kernels take on one axis, which they lay along y or z of their grid.
GRID_LIMIT = 65535


def fold(stack: Tensor) -> Tensor:
    """[N, B, C, *space] as [B, N * C, *space]."""
    return stack.transpose(0, 1).flatten(1, 2)


def unfold(folded: Tensor, count: int) -> Stacked:
    return wrap(folded.unflatten(1, (count, folded.shape[1] // count)).transpose(0, 1))


def on_batch(op: Op) -> Any:
    """Run a layer that treats each row of its batch by itself, on all members' rows."""
    stack = op.args[0].stack
    result = op.func(stack.flatten(0, 1), *op.args[1:], **op.kwargs)
    return map_operands(lambda y: wrap(y.unflatten(0, stack.shape[:2])), result)


def _rank(op: Op) -> int:
    return int(re.findall(r"(\d)d", op.name)[0])


@RULES.family("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(op: Op) -> Any:
    x, weight, bias = op.args[0], op.arg(1, "weight"), op.arg(2, "bias")
    batched, transposed = x.ndim == weight.ndim, "transpose" in op.name
    if weight.ndim != _rank(op) + 2 or weight.ndim - x.ndim not in (0, 1) or (bias is not None and bias.ndim != 1):
        return NotImplemented
    if type(weight) is not Stacked and type(bias) is not Stacked:
        return on_batch(op) if batched else wrap(op.func(x.stack, *op.args[1:], **op.kwargs))
    count = count_of(weight, bias)
    stack = stack_of(x, count)
    result = _kernels.convolution(
        stack if batched else stack.unsqueeze(1),
        stack_of(weight, count),
        aligned(bias, 0),
        op.arg(3, "stride", 1),
        op.arg(4, "padding", 0),
        op.arg(7 if transposed else 5, "dilation", 1),
        transposed,
        op.arg(5, "output_padding", 0) if transposed else 0,
        op.arg(6, "groups", 1),
    )
    return wrap(result if batched else result.squeeze(1))


_POOLS = """
    max_pool{0}d max_pool{0}d_with_indices adaptive_max_pool{0}d adaptive_max_pool{0}d_with_indices
    avg_pool{0}d adaptive_avg_pool{0}d lp_pool{0}d
"""


@RULES.family("".join(map(_POOLS.format, (1, 2, 3))))
def pool(op: Op) -> Any:
    x = op.args[0]
    if x.ndim == _rank(op) + 1:
        return map_operands(wrap, op.func(x.stack, *op.args[1:], **op.kwargs))
    return per_channel(op) if x.ndim == _rank(op) + 2 else NotImplemented


@RULES.family("F.interpolate")
def per_channel(op: Op) -> Any:
    x = op.args[0]
    if x.ndim < 3 or len(op.tensors()) > 1:
        return NotImplemented
    if not is_folded(x.stack):
        return on_batch(op)
    return map_operands(lambda y: unfold(y, len(x.stack)), op.func(fold(x.stack), *op.args[1:], **op.kwargs))


@RULES.family("F.pad")
def pad(op: Op) -> Any:
    x, axes = op.args[0], len(op.arg(1, "pad")) // 2
    mode = op.arg(2, "mode", "constant")
    if mode == "reflect" and axes == 1 and x.ndim in (2, 3) and x.stack.shape[:-1].numel() > GRID_LIMIT:
        # In torch 2.11, CUDA's backward takes no more rows or channels than that.
        parts = [op.func(rows, *op.args[1:], **op.kwargs) for rows in x.stack.flatten(0, -2).split(GRID_LIMIT)]
        return wrap(torch.cat(parts).unflatten(0, x.stack.shape[:-1]))
    if x.ndim == axes + 2 and axes:
        return per_channel(op)
    if x.ndim == axes + 1 or (mode == "constant" and x.ndim >= axes):
        return wrap(op.func(x.stack, *op.args[1:], **op.kwargs))
    return NotImplemented


@RULES.family("pixel_shuffle pixel_unshuffle F.unfold")
def rearrange_image(op: Op) -> Any:
    return on_batch(op) if op.args[0].ndim == 4 else NotImplemented


@RULES.family("prelu")
@merges_members
def prelu(op: Op) -> Any:
    x, weight = op.args[0], op.arg(1, "weight")
    count = count_of(x, weight)
    if x.ndim < 2 or weight.ndim != 1:
        return NotImplemented
    slopes = stack_of(weight, count).expand(count, x.shape[1]).flatten()
    return unfold(torch.prelu(fold(stack_of(x, count)), slopes), count)
