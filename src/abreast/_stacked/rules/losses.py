"""Losses: computed for each element, then reduced within each member."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import decompose, require
from abreast._ops.op import Op
from abreast._stacked.tensor import RULES, Stacked, count_of, stack_of, wrap

RULES.family("F.linear_cross_entropy", raises=True)(decompose)

_REDUCTIONS = ("none", "sum", "mean")


def _per_member(values: Tensor) -> Tensor:
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


@RULES.family("F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.soft_margin_loss")
@RULES.family("F.binary_cross_entropy F.binary_cross_entropy_with_logits")
def by_element(op: Op) -> Any:
    x, target = op.args
    require(op.reduction() in _REDUCTIONS and x.shape == target.shape and len(op.tensors()) == 2)
    count, reduction = count_of(x, target), op["reduction"]
    losses = op.replace(reduction="none").run(lambda x: stack_of(x, count))
    return wrap(losses if reduction == "none" else getattr(_per_member(losses), reduction)(1))


@RULES.family("F.cross_entropy F.nll_loss")
def by_class(op: Op) -> Any:
    x, target = op.args
    weight, reduction = op["weight"], op["reduction"]
    require(op.reduction() in _REDUCTIONS and type(weight) is not Stacked)
    require(x.ndim >= 2 and target.ndim >= 1 and x.shape[0] == target.shape[0])
    count = count_of(x, target)
    targets = stack_of(target, count)
    losses = op.replace(input=stack_of(x, count).flatten(0, 1), target=targets.flatten(0, 1), reduction="none").run()
    losses = losses.unflatten(0, (count, x.shape[0]))
    if reduction == "none":
        return wrap(losses)
    if reduction == "sum" or target.is_floating_point():
        return wrap(getattr(_per_member(losses), reduction)(1))
    counted = targets != op["ignore_index"]
    shares = counted if weight is None else torch.where(counted, weight[(targets * counted).long()], 0)
    # A member with no target that counts has the loss 0 / 0, and a gradient of zero.
    total = _per_member(shares).sum(1)
    mean = _per_member(losses).sum(1) / torch.where(total == 0, 1, total)
    return wrap(torch.where(total == 0, torch.nan, mean).to(losses.dtype))
