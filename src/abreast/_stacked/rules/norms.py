"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from abreast import _torch
from abreast._dispatch.rules import Decline, decompose, require
from abreast._ops.op import Op
from abreast._stacked.below import merges_members
from abreast._stacked.rules.layers import fold, is_over_limit, on_batch, unfold
from abreast._stacked.tensor import RULES, aligned, count_of, is_folded, stack_of, wrap

RULES.family("F.local_response_norm", raises=True)(decompose)


@RULES.family("F.batch_norm F.instance_norm")
@merges_members
def by_channel(op: Op) -> Any:
    """With members folded into the channels, these are torch's own layers, statistics and all."""
    x, count = op.args[0], count_of(*op.tensors())
    vectors = {name: v for name in ("running_mean", "running_var", "weight", "bias") if (v := op[name]) is not None}
    require(x.ndim >= 2 and all(vector.shape == x.shape[1:2] for vector in vectors.values()))
    require(all(target.stack.is_contiguous() for target in op.written()))  # type: ignore[attr-defined]
    folded = {name: stack_of(vector, count).flatten() for name, vector in vectors.items()}
    return unfold(op.replace(input=fold(stack_of(x, count)), **folded).run(), count)


def _scale_and_shift(normalised: Tensor, weight: Any, bias: Any) -> Any:
    """Under autocast the parameters may be wider than the result."""
    if weight is None:
        result = normalised if bias is None else normalised + bias
    else:
        result = normalised * weight if bias is None else torch.addcmul(bias, normalised, weight)
    return wrap(result.to(normalised.dtype))


@RULES.family("F.layer_norm torch.layer_norm F.rms_norm torch.rms_norm")
def by_last_axes(op: Op) -> Any:
    x, shape, weight, bias = op.args[0], tuple(op["normalized_shape"]), op["weight"], op.get("bias")
    require(len(shape) <= x.ndim and all(each is None or each.shape == shape for each in (weight, bias)))
    normalised = (F.layer_norm if op.name == "layer_norm" else F.rms_norm)(aligned(x, 0), shape, eps=op["eps"])
    return _scale_and_shift(normalised, aligned(weight, x.ndim), aligned(bias, x.ndim))


@RULES.family("F.group_norm")
@merges_members
def by_group(op: Op) -> Any:
    x, groups, weight, bias = op.args[0], op["num_groups"], op["weight"], op["bias"]
    count = count_of(x, weight, bias)
    if x.ndim < 2 or x.shape[1] % groups or any(v is not None and v.shape != x.shape[1:2] for v in (weight, bias)):
        raise Decline
    stack = stack_of(x, count)
    if _torch.needs_stock_operators():  # In torch 2.13, its forward mode fails with channels last.
        stack = stack.contiguous()
    if weight is None and bias is None and not is_folded(stack):
        return on_batch(op)
    eps = op["eps"]
    if is_over_limit(count * groups):  # CUDA's backward takes no more groups than that, but any batch.
        normalised = F.group_norm(stack.flatten(0, 1), groups, eps=eps).unflatten(0, stack.shape[:2])
        shape = (count, 1, x.shape[1], *[1] * (x.ndim - 2))
        return _scale_and_shift(
            normalised, *(v if v is None else stack_of(v, count).view(shape) for v in (weight, bias))
        )
    weight, bias = (None if vector is None else stack_of(vector, count).flatten() for vector in (weight, bias))
    return unfold(F.group_norm(fold(stack), count * groups, weight, bias, eps), count)


@RULES.family("torch._weight_norm")
def weight_norm(op: Op) -> Any:
    direction, length, dim = op["v"], op["g"], op["dim"]
    count = count_of(direction, length)
    axes = [axis + 1 for axis in range(direction.ndim) if dim == -1 or axis != dim % direction.ndim]
    require(axes)
    stack = stack_of(direction, count)
    return wrap(stack * (aligned(length, direction.ndim) / torch.linalg.vector_norm(stack, 2, axes, keepdim=True)))
