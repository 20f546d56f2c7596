"""Operators that return views, or may. Each first runs on `x.meta`, which checks the arguments and gives the shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import Decline, require
from abreast._explain.report import note_fallback
from abreast._ops import families
from abreast._ops.op import Op
from abreast._split.fallback import fallback
from abreast._split.later import so_far, unzipped
from abreast._split.partition import Partition, reshaped
from abreast._split.pieces import (
    PieceRunner,
    always,
    first_scattered,
    named_dims,
    on_each,
    rowwise,
    rule,
    runner_for,
    same_on_each,
)
from abreast._split.tensor import Split, aliased, from_pieces, on_one_slot
from abreast._split.writes import MirroredAliases


def on_meta(op: Op, meta: Tensor) -> Any:
    """The result of `op` with `meta` as its first argument."""
    require(not any(isinstance(value, Tensor) for value in (*op.args[1:], *op.kwargs.values())))
    return op.run_on(meta)


def _tracer(x: Split) -> Tensor:
    """Stride 1 on the split axis and 0 elsewhere, so that a view's strides and offset show where the rows went."""
    return x.meta.as_strided(x.shape, [int(dim == x.axis) for dim in range(x.ndim)], 0)


def view_of(x: Split, pieces: Sequence[Tensor], axis: int, meta: Tensor, partition: Partition | None = None) -> Split:
    x.used = True
    return from_pieces(x.group, axis, partition or x.partition, pieces).viewing(x, meta)


def rows(x: Split, start: int, stop: int, meta: Tensor) -> Split:
    """A range of the split axis. The rows stay where they are."""
    assert x.axis is not None
    partition, slices = x.partition.sliced(start, stop)
    pieces, before = dict(zip(x.slots, x.pieces, strict=True)), (slice(None),) * x.axis
    if not partition.total and x.slots[0] not in x.group.slots(partition):
        x.used = True
        return on_one_slot(x.group, x.slots[0], x.pieces[0][(*before, slice(0))]).viewing(x, meta)
    parts = [pieces[slot][(*before, slices.get(slot, slice(0)))] for slot in x.group.slots(partition)]
    return view_of(x, parts, x.axis, meta, partition)


def row(op: Op, x: Split, index: int, meta: Tensor) -> Split:
    """One index of the split axis, on the slot that holds it."""
    assert x.axis is not None
    if not x.group.is_one_process:  # A row has no batch axis to be empty along, so every rank gets a copy.
        one = rows(x, index, index + 1, x.meta.narrow(x.axis, index, 1))
        result = fallback(op.like(Tensor.select, (one, x.axis, 0), {}), name="taking one row")
        one.used = False  # Only `result` uses it, so no hook needs to know.
        return result
    x.used, slot = True, x.partition.owners[index]
    piece = x.pieces[x.slots.index(slot)].select(x.axis, x.partition.positions[index])
    return on_one_slot(x.group, slot, piece).viewing(x, meta)


@rule("transpose t swapaxes swapdims permute movedim moveaxis adjoint Tensor.T Tensor.mT Tensor.H Tensor.mH")
def permutation(op: Op) -> Any:
    x, _ = first_scattered(op)
    meta, axis = on_meta(op, x.meta), on_meta(op, _tracer(x)).stride().index(1)
    return view_of(x, same_on_each(op), axis, meta)


@rule("Tensor.view reshape flatten unflatten ravel squeeze unsqueeze")
def reshape(op: Op) -> Any:
    x, axis = first_scattered(op)
    if op.name == "view" and isinstance(op["dtype"], torch.dtype):
        require(axis < x.ndim - 1)
        return rowwise(op)
    if op.name == "view":  # Reshape, since the strides of an operator's result are inferred, and could be wrong.
        op = op.like(Tensor.reshape, (x, *op.args[1:], *op.kwargs.values()), {})
    meta = on_meta(op, x.meta)
    if meta is x.meta:
        return x
    is_view, place = aliased(meta, x.meta), _place(op, x, axis, meta.shape)
    if place is not None:
        shapes = PieceRunner(op, x.group, place[1]).shapes(meta.shape, place[0])
        if not is_view:
            x.used = True
            return from_pieces(x.group, *place, on_each(x, _reshaped_copy, shapes))
        pieces = on_each(x, Tensor.reshape, shapes)
        if all(map(aliased, so_far(pieces), so_far(x.pieces))):
            return view_of(x, pieces, place[0], meta, place[1])
        x.used, pieces = True, [piece.clone(memory_format=torch.contiguous_format) for piece in x.pieces]
        result = from_pieces(x.group, *place, [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)])
        result.aliases, result._meta = MirroredAliases(x, x.with_parts(pieces)), meta
        return result
    if is_view:
        return fallback(op)
    note_fallback(op.name, f"gathered and run on {x.device}")
    return x.full_tensor().reshape(meta.shape)


def _place(op: Op, x: Split, axis: int, shape: torch.Size) -> tuple[int, Partition] | None:
    if x.partition.is_on_host:
        return reshaped(x.partition, axis, x.shape, shape)
    if x.shape[: axis + 1] == shape[: axis + 1]:
        return axis, x.partition
    return reshaped(Partition.of(x.partition.runs), axis, x.shape, shape) if op.transform.waited else None


def _reshaped_copy(piece: Tensor, shape: Sequence[int]) -> Tensor:
    result = piece.reshape(shape)
    return result.clone() if aliased(result, piece) else result


@rule("Tensor.contiguous")
def contiguous(op: Op) -> Any:
    x, _ = first_scattered(op)
    memory_format = op.kwargs.get("memory_format", torch.contiguous_format)
    if x.meta.is_contiguous(memory_format=memory_format):
        return x
    result = x.clone(memory_format=memory_format)
    result._meta = torch.empty_like(x.meta, memory_format=memory_format)  # type: ignore[attr-defined]
    return result


@rule("Tensor.expand broadcast_to")
def expand(op: Op) -> Any:
    x, axis = first_scattered(op)
    meta = on_meta(op, x.meta)
    axis += meta.ndim - x.ndim
    require(meta.shape[axis] == x.partition.total)
    shapes = runner_for(op, x)[0].shapes(meta.shape, axis)
    return view_of(x, on_each(x, Tensor.expand, shapes), axis, meta)


@rule("narrow select unbind split split_with_sizes chunk tensor_split")
def slices(op: Op) -> Any:
    x, axis = first_scattered(op)
    if op.name == "narrow":
        op = op.like(args=(x, *(int(value) for value in op.args[1:])))
    (dim,) = named_dims(op)
    result = on_meta(op, x.meta)
    metas = [result] if isinstance(result, Tensor) else result
    if dim != axis:
        parts = same_on_each(op)
        columns = [parts] if isinstance(result, Tensor) else unzipped(parts)
        axis -= dim < axis and op.name in ("select", "unbind")
        views = [view_of(x, column, axis, meta) for column, meta in zip(columns, metas, strict=True)]
    else:
        traced = on_meta(op, _tracer(x))
        starts = [int(each.storage_offset()) for each in ([traced] if isinstance(traced, Tensor) else traced)]
        views = [
            row(op, x, start, meta) if meta.ndim < x.ndim else rows(x, start, start + meta.shape[axis], meta)
            for start, meta in zip(starts, metas, strict=True)
        ]
    return views[0] if isinstance(result, Tensor) else tuple(views)


@rule("Tensor.unfold torch.diagonal Tensor.diagonal view_as_complex")
def windows(op: Op) -> Any:
    x, axis = first_scattered(op)
    dims = named_dims(op) or [x.ndim - 1]
    require(axis not in dims)
    return rowwise(op, axis - sum(dim < axis for dim in dims) if op.name == "diagonal" else axis)


@always(*families.SHAPED_AS)
def shaped_like(op: Op) -> Any:
    return getattr(op.args[0], families.SHAPED_AS[op.name])(op["other"].shape)


@always(*families.IN_PLACE_VIEWS)
def view_in_place(op: Op) -> Any:
    x = op.args[0]
    require(isinstance(x, Split) and not (torch.is_grad_enabled() and x.is_leaf and x.requires_grad))
    before = x.with_parts(x.pieces).viewing(x, x.meta)
    after = getattr(before, families.IN_PLACE_VIEWS[op.name])(*op.args[1:], **op.kwargs)
    if x.retaining is not None or any(piece.retains_grad for piece in x.pieces):
        after.retaining = before if x.retaining is None else x.retaining
    return x.become(after)


@rule("as_strided as_strided_copy as_strided_scatter")
def strided(op: Op) -> Any:
    """These address the storage, and a gathered copy of a view lacks the rest of that."""
    x = op.args[0]
    if isinstance(x, Split) and x.meta.untyped_storage().nbytes() != x.meta.nbytes:
        raise op.transform.refusal(
            f"{op.name} cannot address the storage behind a view of a split tensor, of shape {tuple(x.shape)}. "
            "Call it on x.clone(), with that tensor's strides."
        )
    raise Decline
