"""Convolution, pooling and other layers over [B, C, *space].

Convolutions leave members folded into the channels, as [B, N * C, *space], and the layers after them keep it so.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from abreast import _kernels
from abreast._dispatch.rules import require
from abreast._ops import families
from abreast._ops.op import Op
from abreast._ops.operands import map_operands
from abreast._stacked.below import merges_members
from abreast._stacked.tensor import RULES, Stacked, aligned, count_of, is_folded, stack_of, wrap

#: The most that some CUDA kernels take on one axis, which they lay along y or z of their grid.
GRID_LIMIT = 65535


def is_over_limit(size: int) -> bool:
    """False for an export's dynamic size, whose range a comparison would narrow."""
    return type(size) is int and size > GRID_LIMIT


def fold(stack: Tensor) -> Tensor:
    """[N, B, C, *space] as [B, N * C, *space]."""
    return stack.transpose(0, 1).flatten(1, 2)


def unfold(folded: Tensor, count: int) -> Stacked:
    return wrap(folded.unflatten(1, (count, folded.shape[1] // count)).transpose(0, 1))


def on_batch(op: Op) -> Any:
    """Run a layer that treats each row of its batch by itself, on all members' rows."""
    stack = op.args[0].stack
    result = op.run_on(stack.flatten(0, 1))
    return map_operands(lambda y: wrap(y.unflatten(0, stack.shape[:2])), result)


@RULES.family(*families.CONVOLUTIONS)
def convolution(op: Op) -> Any:
    x, weight, bias = op.args[0], op["weight"], op["bias"]
    batched, rank = x.ndim == weight.ndim, families.CONVOLUTIONS[op.name]
    require(weight.ndim == rank + 2 and weight.ndim - x.ndim in (0, 1) and (bias is None or bias.ndim == 1))
    if type(weight) is not Stacked and type(bias) is not Stacked:
        return on_batch(op) if batched else wrap(op.run_on(x.stack))
    count = count_of(weight, bias)
    stack = stack_of(x, count)
    result = _kernels.convolution(
        stack if batched else stack.unsqueeze(1),
        stack_of(weight, count),
        aligned(bias, 0),
        op["stride"],
        op["padding"],
        op["dilation"],
        op.name in families.TRANSPOSED_CONVOLUTIONS,
        op.get("output_padding", 0),
        op["groups"],
    )
    return wrap(result if batched else result.squeeze(1))


@RULES.family(*families.POOLS)
def pool(op: Op) -> Any:
    x, rank = op.args[0], families.POOLS[op.name]
    if x.ndim == rank + 1:
        return map_operands(wrap, op.run_on(x.stack))
    require(x.ndim == rank + 2)
    return per_channel(op)


@RULES.family("F.interpolate")
def per_channel(op: Op) -> Any:
    x = op.args[0]
    require(x.ndim >= 3 and len(op.tensors()) == 1)
    if not is_folded(x.stack):
        return on_batch(op)
    return map_operands(lambda y: unfold(y, x.stack.shape[0]), op.run_on(fold(x.stack)))


@RULES.family("F.pad")
def pad(op: Op) -> Any:
    x, axes = op.args[0], len(op["pad"]) // 2
    mode = op["mode"]
    if mode == "reflect" and axes == 1 and x.ndim in (2, 3) and is_over_limit(math.prod(x.stack.shape[:-1])):
        # In torch 2.11, CUDA's backward takes no more rows or channels than that.
        parts = [op.run_on(rows) for rows in x.stack.flatten(0, -2).split(GRID_LIMIT)]
        return wrap(torch.cat(parts).unflatten(0, x.stack.shape[:-1]))
    if x.ndim == axes + 2 and axes:
        return per_channel(op)
    require(x.ndim == axes + 1 or (mode == "constant" and x.ndim >= axes))
    return wrap(op.run_on(x.stack))


@RULES.family("pixel_shuffle pixel_unshuffle F.unfold")
def rearrange_image(op: Op) -> Any:
    require(op.args[0].ndim == 4)
    return on_batch(op)


@RULES.family("prelu")
@merges_members
def prelu(op: Op) -> Any:
    x, weight = op.args[0], op["weight"]
    count = count_of(x, weight)
    require(x.ndim >= 2 and weight.ndim == 1)
    slopes = stack_of(weight, count).expand(count, x.shape[1]).flatten()
    return unfold(torch.prelu(fold(stack_of(x, count)), slopes), count)
