"""Reading and writing through square brackets."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import Decline, require
from abreast._ops.op import Op
from abreast._split.orders import order_of
from abreast._split.partition import Partition
from abreast._split.picked import SubsetRunner, before_filling, pick
from abreast._split.pieces import (
    Pieces,
    as_operand,
    first_scattered,
    leader,
    on_each,
    rule,
    runner_for,
)
from abreast._split.rules.lookups import take_rows
from abreast._split.rules.views import row, rows, view_of
from abreast._split.tensor import Split, from_pieces, is_scattered

ALL = slice(None)


def _entry(item: Any) -> Any:
    """One part of an index, as None, Ellipsis, an int, a slice of ints or a tensor with at least one axis."""
    if item is None or item is Ellipsis or type(item) is int:
        return item
    if type(item) is slice:
        return slice(*(None if end is None else operator.index(end) for end in (item.start, item.stop, item.step)))
    if isinstance(item, (list, tuple, range)) and item and all(isinstance(each, int) for each in item):
        return torch.tensor(item, device="cpu")
    if not isinstance(item, Tensor) and hasattr(item, "__array__"):
        item = torch.as_tensor(item, device="cpu")
    require(isinstance(item, Tensor) and item.dtype in (torch.int64, torch.int32, torch.bool))
    require(item.ndim != 0 or item.dtype != torch.bool)
    return item if item.ndim else int(item)


def _width(entry: Any) -> int:
    """How many axes an entry of an index consumes."""
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.ndim
    return int(entry is not None and entry is not Ellipsis)


def _parse(op: Op) -> tuple[Tensor, list[Any]]:
    """As torch does, apply ints, slices and None first. Returns that view, and its index of tensors and ALL, if any."""
    x, index = op.args[:2]
    entries = [_entry(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare = x.ndim - sum(map(_width, entries))
    dots = [i for i, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    require(spare >= 0 and len(dots) == 1)
    entries[dots[0] : dots[0] + 1] = [ALL] * spare
    if not any(isinstance(entry, Tensor) for entry in entries):
        return _basic(op, x, entries), []
    basic = [each for entry in entries for each in ([ALL] * _width(entry) if isinstance(entry, Tensor) else [entry])]
    advanced = [entry if isinstance(entry, Tensor) else ALL for entry in entries if type(entry) is not int]
    return x if all(entry == ALL for entry in basic) else _basic(op, x, basic), advanced


def _basic(op: Op, x: Tensor, entries: list[Any]) -> Tensor:
    if not isinstance(x, Split) or x.axis is None:
        return x[tuple(entries)]
    meta = x.meta[tuple(entries)]
    at = [i for i, entry in enumerate(entries) if entry is not None][x.axis]
    entry, others = entries[at], (*entries[:at], ALL, *entries[at + 1 :])
    axis = sum(type(each) is not int for each in entries[:at])
    total = x.partition.total

    def without_others() -> Split:
        is_all = all(each == ALL for each in others)
        return x if is_all else view_of(x, on_each(x, operator.getitem, others), axis, x.meta[others])

    if type(entry) is int:
        return row(op, without_others(), entry % total, meta)
    start, stop, step = entry.indices(total)
    if step != 1:
        partition, local = x.partition.taken(range(start, stop, step))
        require(partition.total and all(b - a == step for own in local.values() for a, b in pairwise(own)))
        pieces = dict(zip(x.slots, x.pieces, strict=True))
        ranges = {slot: slice(own[0], own[-1] + 1, step) for slot, own in local.items() if own}
        parts = [
            pieces[s][(*entries[:at], ranges.get(s, slice(0)), *entries[at + 1 :])] for s in x.group.slots(partition)
        ]
        return view_of(x, parts, axis, meta, partition)
    if stop - start == total:
        return view_of(x, on_each(x, operator.getitem, others), axis, meta)
    return rows(without_others(), start, max(start, stop), meta)


def _row_numbers(piece: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape), device=piece.device).view(shape)


class _Advanced:
    """An index of tensors and ALL, worked out so that `target[index]` on each slot is its part of the result."""

    def __init__(self, op: Op, x: Tensor, index: list[Any]) -> None:
        self.starts = [sum(map(_width, index[:i])) for i in range(len(index))]
        self.places = [i for i, entry in enumerate(index) if isinstance(entry, Tensor)]
        tensors = [index[i] for i in self.places]
        #: The tensors broadcast to `rank` axes, which come in their place if they are adjacent, or else first.
        self.rank = max(1 if tensor.dtype == torch.bool else tensor.ndim for tensor in tensors)
        self.first = self.places[0] if self.places[-1] - self.places[0] == len(tensors) - 1 else 0
        self.ndim = len(index) - len(tensors) + self.rank
        self.index = list(index)
        self.mask: tuple[Tensor, int] | None = None
        if isinstance(x, Split) and x.axis is not None:
            self.runner, axis = runner_for(op, x)
            self.target: Any = self.runner.cut(x, axis)
            place = max(i for i, start in enumerate(self.starts) if start <= axis)
            if not isinstance(index[place], Tensor):
                kept = place - sum(i < place for i in self.places)
                self.axis = kept + (self.rank if kept >= self.first else 0)
            elif index[place].dtype == torch.bool:
                self._by_mask(place, axis - self.starts[place])
            elif self._is_arange(index[place]):
                self._by_arange(place)
            else:
                self._by_values(x, place)
            return
        lead = leader(op, tensors)
        self.runner, axis = runner_for(op, lead)
        if lead.dtype == torch.bool:
            place = next(i for i in self.places if index[i] is lead)
            self.target = self.runner.cut(x, self.starts[place] + axis)
            self._by_mask(place, axis)
        else:
            self.target = x
            self._cut_indices(lead.ndim - axis)

    def _by_mask(self, place: int, axis: int) -> None:
        require(len(self.places) == 1)
        self.mask, self.axis = (self.index[place], axis), place
        self.index[place] = self.runner.cut(self.index[place], axis)

    def _is_arange(self, index: Tensor) -> bool:
        total = self.runner.partition.total
        fits = not isinstance(index, Split) and index.numel() == total and total in index.shape
        transform = self.runner.op.transform
        return fits and order_of(transform, index) is None and transform.is_arange(index)

    def _by_values(self, x: Split, place: int) -> None:
        """`x[tokens, choices]`, where the first index is long on one axis."""
        op, index = self.runner.op, self.index[place]
        axis = next((axis for axis, size in enumerate(index.shape) if size != 1), 0)
        require(index.numel() == index.shape[axis])
        self.runner, own = pick(op, x, index, from_the_end=True)
        self.index[place] = None
        self._cut_indices(index.ndim - axis)
        shapes = self.runner.shapes(index.shape, axis)
        self.index[place] = Pieces(map(Tensor.view, own, shapes))

    def _by_arange(self, place: int) -> None:
        """`x[arange(B), labels]`: row i of the result comes from row i."""
        index, total = self.index[place], self.runner.partition.total
        axis, self.index[place] = index.shape.index(total), None
        self._cut_indices(index.ndim - axis)
        shapes = self.runner.shapes(index.shape, axis)
        self.index[place] = as_operand(self.runner.run(self.runner.op.like(_row_numbers, (self.target, shapes), {})))

    def _cut_indices(self, from_end: int) -> None:
        require(not any(isinstance(entry, Tensor) and entry.dtype == torch.bool for entry in self.index))
        self.index = [self.runner.broadcast(entry, from_end) for entry in self.index]
        self.axis = self.first + self.rank - from_end

    def cut(self, x: Any, value: Any) -> Any:
        """Each slot's part of the `value` that is written to `x`."""
        from_end = self.ndim - self.axis
        if not isinstance(value, Tensor) or value.ndim < from_end or value.shape[-from_end] == 1:
            return value
        return SubsetRunner(self.runner.op, x, self.partition()).broadcast(value, from_end)

    def partition(self, counts: Sequence[int] | None = None) -> Partition:
        """The partition of the result. Counting a mask's rows waits for the device, as torch's own indexing does."""
        if self.mask is None:
            return self.runner.partition
        (mask, axis), group, partition = self.mask, self.runner.group, self.runner.partition
        if axis == 0 and partition.simple:
            return group.counted(partition, counts or [int(piece.sum()) for piece in self.runner.cut(mask, axis)])
        chosen = (mask.full_tensor() if isinstance(mask, Split) else mask).nonzero()[:, axis].tolist()
        return Partition.owned_by(partition.owners[index] for index in chosen)


@rule("Tensor.__getitem__")
def getitem(op: Op) -> Any:
    x, index = _parse(op)
    if not index:
        return x
    tensors = [entry for entry in index if isinstance(entry, Tensor)]
    if not is_scattered(x) and not any(map(is_scattered, tensors)):
        return x[tuple(index)]
    try:
        plan = _Advanced(op, x, index)
    except Decline:
        if isinstance(x, Split) and [i for i, entry in enumerate(index) if isinstance(entry, Tensor)] == [x.axis]:
            return take_rows(op, x, tensors[0])
        raise
    results = plan.runner.run(op.like(operator.getitem, (plan.target, tuple(plan.index)), {}))
    if isinstance(plan.runner, SubsetRunner):
        return plan.runner.picked(results, plan.axis)
    if plan.mask is None:
        return from_pieces(plan.runner.group, plan.axis, plan.runner.partition, results)
    op.transform.waited = True
    partition, group = plan.partition([result.shape[plan.axis] for result in results]), plan.runner.group
    by_slot = dict(zip(plan.runner.slots, results, strict=True))
    require(all(slot in by_slot for slot in group.slots(partition)))
    return from_pieces(group, plan.axis, partition, [by_slot[slot] for slot in group.slots(partition)])


@rule("Tensor.__setitem__")
def setitem(op: Op) -> Any:
    value = op.args[2]
    require(isinstance(op.args[0], Split) and isinstance(value, (Tensor, int, float)))
    x, index = _parse(op)
    if not index:
        if not isinstance(value, Tensor):
            x.fill_(value)
        else:
            x.copy_(value[(0,) * (value.ndim - x.ndim)] if set(value.shape[: -x.ndim or None]) == {1} else value)
        return None
    if not is_scattered(x):
        x[tuple(index)] = value
        return None
    before_filling(op, x, op.args[1], value)
    plan = _Advanced(op, x, index)
    plan.runner.run(op.like(operator.setitem, (plan.target, tuple(plan.index), plan.cut(x, value)), {}))
    return None


@rule("index_put")
def index_put(op: Op) -> Any:
    (x, axis), index, value = first_scattered(op), list(op["indices"]), op["values"]
    require(index and all(isinstance(entry, Tensor) and entry.ndim and _entry(entry) is entry for entry in index))
    require((spare := x.ndim - sum(map(_width, index))) >= 0)
    plan = _Advanced(op, x, index + [ALL] * spare)
    op = op.replace(input=plan.target, indices=tuple(plan.index[: len(index)]), values=plan.cut(x, value))
    return runner_for(op, x)[0].result(op, axis)


@rule("masked_select")
def masked_select(op: Op) -> Any:
    x, mask = op.args[0], op["mask"]
    require(mask.dtype == torch.bool and mask.ndim)
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]
