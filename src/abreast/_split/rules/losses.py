"""Losses. Each runs unreduced on the pieces, and a mean then divides the whole batch's sum by its count."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import require
from abreast._ops.op import Op
from abreast._split.pieces import first_scattered, leader, rule, runner_for
from abreast._split.rules.pointwise import pointwise
from abreast._split.tensor import is_scattered


def _unreduced(op: Op) -> tuple[Op, str]:
    reduction = op.reduction() or ""
    require(reduction in ("none", "sum", "mean") or (reduction, op.name) == ("batchmean", "kl_div"))
    return op.replace(reduction="none"), reduction


def _reduce(losses: Tensor, reduction: str, counted: Tensor | None = None) -> Tensor:
    """`counted` is how much each loss counts for in a mean, if not 1."""
    if reduction == "none":
        return losses
    if reduction == "mean" and counted is None:
        return losses.mean()
    wide = torch.promote_types(losses.dtype, torch.float32)
    if counted is None:
        total = losses.sum(dtype=wide)
        return (total if reduction == "sum" else total / len(losses)).to(losses.dtype)
    # One sum across the slots serves both.
    total, count = torch.stack([losses.to(wide), counted.to(wide)]).sum(list(range(1, losses.ndim + 1)))
    return (total / count.detach()).to(losses.dtype)


@rule(
    """
    F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.binary_cross_entropy F.binary_cross_entropy_with_logits
    F.kl_div F.soft_margin_loss F.hinge_embedding_loss F.margin_ranking_loss F.poisson_nll_loss
    """
)
def elementwise(op: Op) -> Any:
    op, reduction = _unreduced(op)
    # Given a weight, the other losses do not divide by the number of elements.
    require(op.get("weight") is None or op.name in ("binary_cross_entropy", "binary_cross_entropy_with_logits"))
    require(op.args[0].shape == op.args[1].shape)
    return _reduce(pointwise(op), reduction)


@rule(
    """
    F.cosine_embedding_loss F.triplet_margin_loss F.multi_margin_loss F.multilabel_margin_loss
    F.multilabel_soft_margin_loss
    """
)
def by_row(op: Op) -> Any:
    op, reduction = _unreduced(op)
    runner, axis = runner_for(op, leader(op, op.args))
    weight = op.get("weight")
    require(axis == 0 and op.args[0].ndim == 2 and op.args[0].shape[1] != 0 and (weight is None or weight.ndim <= 1))
    require(op.name != "triplet_margin_loss" or all(tensor.ndim == 2 for tensor in op.args))
    return _reduce(runner.result(op.like(args=runner.cut_all(op.like(kwargs={}), 0).args), 0), reduction)


@rule("F.cross_entropy F.nll_loss")
def classification(op: Op) -> Any:
    op, reduction = _unreduced(op)
    scores, target = op.args
    is_index = not target.is_floating_point()
    runner, axis = runner_for(op, leader(op, [scores] if is_scattered(scores) else [target]))
    if is_index and not is_scattered(scores):
        axis += axis > 0
    require(scores.ndim >= 2 and axis != 1 and target.ndim == scores.ndim - is_index)
    outer = axis - (axis > 1)
    targets = runner.cut(target, outer if is_index else axis)
    losses = runner.result(op.like(args=(runner.cut(scores, axis), targets)), outer)
    if reduction != "mean" or not is_index:
        return _reduce(losses, reduction)
    target, weight = runner.join(targets, outer), op.get("weight")
    counted = target != op["ignore_index"]
    if weight is not None:
        counted = weight.detach()[(target * counted).long()] * counted
    return _reduce(losses, reduction, counted)


@rule("F.ctc_loss")
def ctc(op: Op) -> Any:
    scores, axis = first_scattered(op)
    op, reduction = _unreduced(op)
    runner = runner_for(op, scores)[0]
    require((scores.ndim, axis) == (3, 1) and op["targets"].ndim == 2 and not runner.has_empty_piece())
    lengths = [x if isinstance(x, Tensor) else torch.as_tensor(x) for x in (op["input_lengths"], op["target_lengths"])]
    cut = [runner.cut(scores, 1), *(runner.cut(each, 0) for each in (op["targets"], *lengths))]
    losses = runner.result(op.like(args=tuple(cut)), 0)
    return _reduce(losses / lengths[1].clamp(min=1) if reduction == "mean" else losses, reduction)
