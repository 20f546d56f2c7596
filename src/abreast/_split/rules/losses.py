"""Losses. Each runs unreduced on the pieces, and a mean then divides the whole batch's sum by its count."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._ops.op import Op
from abreast._split.pieces import Pieces, first_spread, leader, led_by
from abreast._split.rules.pointwise import pointwise
from abreast._split.tensor import Decline, Split, is_spread

rule = Split.rules.family


def _unreduced(op: Op) -> tuple[Op, str]:
    """Torch hands every loss's options over by keyword."""
    reduction = op.kwargs.get("reduction", "")
    if op.kwargs.get("size_average") is not None or op.kwargs.get("reduce") is not None:
        raise Decline
    if reduction not in ("none", "sum", "mean") and (reduction, op.name) != ("batchmean", "kl_div"):
        raise Decline
    return op.like(kwargs={**op.kwargs, "reduction": "none"}), reduction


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
    total, count = torch.stack([losses.to(wide), counted.to(wide)]).sum(list(range(1, losses.ndim + 1)))  # One trip.
    return (total / count.detach()).to(losses.dtype)


@rule(
    """
    F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.binary_cross_entropy F.binary_cross_entropy_with_logits
    F.kl_div F.soft_margin_loss F.hinge_embedding_loss F.margin_ranking_loss F.poisson_nll_loss
    """
)
def elementwise(op: Op) -> Any:
    op, reduction = _unreduced(op)
    weighted = op.kwargs.get("weight") is not None and "binary" not in op.name  # These have a mean of their own.
    if weighted or op.args[0].shape != op.args[1].shape:
        raise Decline
    return _reduce(pointwise(op), reduction)


@rule(
    """
    F.cosine_embedding_loss F.triplet_margin_loss F.multi_margin_loss F.multilabel_margin_loss
    F.multilabel_soft_margin_loss
    """
)
def by_row(op: Op) -> Any:
    op, reduction = _unreduced(op)
    frame, axis = led_by(op, leader(op, op.args))
    weight = op.kwargs.get("weight")
    if axis != 0 or op.args[0].ndim != 2 or op.args[0].shape[1] == 0 or (weight is not None and weight.ndim > 1):
        raise Decline
    if op.name == "triplet_margin_loss" and any(tensor.ndim != 2 for tensor in op.args):
        raise Decline
    return _reduce(frame.result(op.like(args=frame.cut_all(op.like(kwargs={}), 0).args), 0), reduction)


@rule("F.cross_entropy F.nll_loss")
def classification(op: Op) -> Any:
    op, reduction = _unreduced(op)
    scores, target = op.args
    is_index = not target.is_floating_point()
    frame, axis = led_by(op, leader(op, [scores] if is_spread(scores) else [target]))
    if is_index and not is_spread(scores):
        axis += axis > 0
    if scores.ndim < 2 or axis == 1 or target.ndim != scores.ndim - is_index:
        raise Decline
    outer = axis - (axis > 1)
    targets = frame.cut(target, outer if is_index else axis)
    losses = frame.result(op.like(args=(frame.cut(scores, axis), targets)), outer)
    if reduction != "mean" or not is_index:
        return _reduce(losses, reduction)
    target, weight = frame.join(targets, outer), op.kwargs.get("weight")
    counted = target != op.kwargs["ignore_index"]
    if weight is not None:
        counted = weight.detach()[(target * counted).long()] * counted
    return _reduce(losses, reduction, counted)


@rule("F.ctc_loss")
def ctc(op: Op) -> Any:
    scores, axis = first_spread(op)
    op, reduction = _unreduced(op)
    frame = led_by(op, scores)[0]
    if (scores.ndim, axis) != (3, 1) or op.args[1].ndim != 2 or frame.has_empty_piece():
        raise Decline
    lengths = [torch.as_tensor(each) if not isinstance(each, Tensor) else each for each in op.args[2:]]
    cut: list[Pieces] = [frame.cut(scores, 1), *(frame.cut(each, 0) for each in (op.args[1], *lengths))]
    losses = frame.result(op.like(args=tuple(cut)), 0)
    return _reduce(losses / lengths[1].clamp(min=1) if reduction == "mean" else losses, reduction)
