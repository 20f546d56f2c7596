"""Embeddings. All members' tables are laid end to end, and each member's ids are moved to its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from abreast import _torch
from abreast._dispatch.rules import Decline, require
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._stacked.below import merges_members
from abreast._stacked.tensor import RULES, Stacked, count_of, stack_of, wrap


def _starts(count: int, step: int, like: Tensor) -> Tensor:
    """[N, 1, ...]: where each member's part begins."""
    return (torch.arange(count, device=like.device) * step).view(count, *[1] * (like.ndim - 1))


def _table_and_rows(ids: Tensor, weight: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An id that is out of range stays so, where it would otherwise read a neighbour's table."""
    size = len(weight)
    rows = torch.where((ids >= 0) & (ids < size), ids + _starts(count, size, ids), count * size)
    return stack_of(weight, count).flatten(0, 1), rows


def _options(op: Op) -> dict[str, Any]:
    """The keywords that pass through. `sparse` does not, since a sparse gradient cannot flow back through a view."""
    ids, weight, padding = op["input"], op["weight"], op["padding_idx"] or 0
    require(weight.ndim == 2 and ids.dtype in (torch.int32, torch.int64) and -len(weight) <= padding < len(weight))
    require(not op.written() or weight.stack.is_contiguous())
    return {key: op.kwargs[key] for key in ("max_norm", "norm_type", "scale_grad_by_freq")}


def _warn_if_sparse(op: Op) -> None:
    if op["sparse"] and torch.is_grad_enabled() and op["weight"].requires_grad:
        warn_of_dense_gradient()


def warn_of_dense_gradient() -> None:
    warn_once(
        "This embedding has sparse=True, but its gradient is dense when members are stacked. torch.optim.SparseAdam "
        "refuses a dense gradient, and an optimizer that skips unused rows of a sparse one now updates them all. "
        "Build it with sparse=False, and train it with an optimizer for dense gradients, such as Adam.",
        category=UserWarning,
    )


@RULES.family("F.embedding")
@merges_members
def embedding(op: Op) -> Any:
    (ids, weight), options = op.args, _options(op)
    if type(weight) is not Stacked and not options["scale_grad_by_freq"]:
        return wrap(F.embedding(ids.stack, weight, **op.kwargs))
    _warn_if_sparse(op)
    count, padding = count_of(ids, weight), op["padding_idx"]
    if padding is not None and _torch.needs_stock_operators():  # Torch drops a padding row's gradient, not its tangent.
        raise Decline
    table, rows = _table_and_rows(stack_of(ids, count), weight, count)
    result = F.embedding(rows, table, **options)
    if padding is not None and (result.requires_grad or _torch.in_func_transform()):  # vmap hides requires_grad.
        padded = stack_of(ids, count) == padding % len(weight)
        result = torch.where(padded.unsqueeze(-1), result.detach(), result)
    return wrap(result)


@RULES.family("F.embedding_bag")
@merges_members
def embedding_bag(op: Op) -> Any:
    (ids, weight), options = op.args, _options(op)
    offsets, scales, padding = op["offsets"], op["per_sample_weights"], op["padding_idx"]
    require(ids.ndim == (2 if offsets is None else 1) and not options["scale_grad_by_freq"])
    require((padding is None or options["max_norm"] is None) and (scales is None or scales.shape == ids.shape))
    _warn_if_sparse(op)
    count = count_of(*op.tensors())
    table, rows = _table_and_rows(stack_of(ids, count), weight, count)
    if padding is not None:  # Padding is left out of its bag, so member 0's row serves for all.
        padding %= len(weight)
        rows = rows.masked_fill(stack_of(ids, count) == padding, padding)
    closed = offsets is not None and op["include_last_offset"]
    if offsets is not None:
        offsets = stack_of(offsets, count)
        offsets = (offsets + _starts(count, ids.shape[0], offsets)).flatten()
    scales = None if scales is None else stack_of(scales, count).flatten(0, 1)
    options.update(mode=op["mode"], per_sample_weights=scales, padding_idx=padding)
    bags = F.embedding_bag(rows.flatten(0, 1), table, offsets, **options)
    bags = bags.unflatten(0, (count, bags.shape[0] // count))
    return wrap(bags[:, :-1].contiguous() if closed else bags)
