"""Rows that an index picks along the split axis. The host reads the index, and each row is served by its own slot.

So a mixture of experts moves no activations: every expert runs on every device, on the tokens that are there.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU, send, send_each
from abreast._dispatch.rules import require
from abreast._ops.op import Op
from abreast._split.later import so_far
from abreast._split.orders import Order, order_of
from abreast._split.partition import Partition
from abreast._split.pieces import PieceRunner, Pieces
from abreast._split.tensor import Split, from_pieces


class SubsetRunner(PieceRunner):
    """Runs on all slots of `x`, with operands that have the rows of `partition`. A slot with none gets empty ones."""

    __slots__ = ("own",)

    def __init__(self, op: Op, x: Split, partition: Partition) -> None:
        super().__init__(op, x.group, partition)
        self.own, self.slots = PieceRunner(op, x.group, partition), x.slots

    def cut(self, tensor: Tensor, axis: int) -> Sequence[Any]:
        pieces = self.own.cut(tensor, axis)
        if self.own.slots == self.slots:
            return pieces
        # It is a view, so that a write gives every piece a gradient if it gives one to any.
        by_slot, empty = dict(zip(self.own.slots, pieces, strict=True)), pieces[0].narrow(axis, 0, 0)
        near = self.group.device_near
        return Pieces(by_slot[slot] if slot in by_slot else send(empty, near(slot, [empty])) for slot in self.slots)

    def picked(self, results: Sequence[Tensor], axis: int) -> Split:
        """The split tensor of the results that have rows."""
        if self.own.slots != self.slots:
            by_slot = dict(zip(self.slots, results, strict=True))
            require(all(slot in by_slot for slot in self.own.slots))
            results = [by_slot[slot] for slot in self.own.slots]
        return from_pieces(self.group, axis, self.partition, results)


class _Route(NamedTuple):
    """The slot of each picked row, and for each slot, on the host, where those are in its piece."""

    partition: Partition
    positions: dict[int, Tensor]
    counts_from_the_end: bool


@lru_cache(maxsize=16)
def _places(partition: Partition) -> tuple[list[int], list[int], list[int]]:
    """For each run: its slot, the row after its last, and how much earlier its rows are in the piece."""
    slots, ends, shifts, held, at = [], [], [], dict.fromkeys(partition.slots, 0), 0
    for slot, length in partition.runs:
        shifts.append(at - held[slot])
        at, held[slot] = at + length, held[slot] + length
        slots.append(slot)
        ends.append(at)
    return slots, ends, shifts


def _route(index: Tensor, x: Split) -> _Route:
    total, wanted = x.partition.total, index.flatten().tolist()
    require(total and (not wanted or (-total <= min(wanted) and max(wanted) < total)))
    with _torch.no_interception(), _torch.no_dispatch():  # It is no work of the model's.
        rows, slots, ends, shifts = (
            torch.tensor(each, dtype=torch.int64, device=CPU) for each in (wanted, *_places(x.partition))
        )
        rows = rows % total
        run = torch.bucketize(rows, ends, right=True)
        owners, positions = slots[run], rows - shifts[run]
        runs = zip(*(each.tolist() for each in owners.unique_consecutive(return_counts=True)), strict=True)
        by_slot = {slot: positions[owners == slot].tolist() for slot in x.slots}
    on_host = {slot: torch.tensor(own, dtype=torch.int64, device=CPU) for slot, own in by_slot.items()}
    return _Route(Partition.of(runs), on_host, min(wanted, default=0) < 0)


def pick(op: Op, x: Split, index: Tensor, *, from_the_end: bool, may_read: bool = False) -> tuple[SubsetRunner, Pieces]:
    """The runner for the rows of `x` at a flattened `index`, and each slot's own index.

    Unless `index` comes from a sort, the host must read it. That declines, unless it `may_read` or has waited already.
    So does a bad index. A negative one is good only if the operator counts `from_the_end`.
    """
    order = order_of(op.transform, index)
    if order is not None and (partition := order.picks(x.group, x.partition)) is not None:
        return SubsetRunner(op, x, partition), Pieces(order.positions())
    require((may_read or op.transform.waited) and index.dtype in (torch.int64, torch.int32))
    copies, group = op.transform.copies, x.group
    if isinstance(index, Split):
        route = _route(index.full_tensor(), x)
    else:
        route = copies.get(index, (_route, group, x.partition), partial(_route, index, x))
    require(from_the_end or not route.counts_from_the_end)
    places = ((route.positions[slot], group.device_near(slot, so_far(x.pieces))) for slot in x.slots)
    own = (copies.get(positions, device, partial(_upload, positions, device)) for positions, device in places)
    return SubsetRunner(op, x, route.partition), Pieces(own)


def _upload(positions: Tensor, device: torch.device) -> Tensor:
    """Unlike `send`, it does not wait for the work that the device has been given."""
    return send_each([positions], [device])[0]


def before_filling(op: Op, x: Tensor, index: Any, value: Any) -> None:
    """For `x[index] = value`. If that undoes a sort, it overwrites all of `x`, which may as well be split as before."""
    order = order_of(op.transform, index)
    if order is None or order != Order(order.rows) or not isinstance(x, Split) or not isinstance(value, Split):
        return
    is_new = x.axis == 0 and x.aliases is None and not x.requires_grad and x is not value
    is_filled = x.lines_up_with(value) and (x.shape, x.dtype) == (value.shape, value.dtype)
    if is_new and is_filled and x.group is order.rows.group and x.partition.rows == order.rows.rows:
        x.partition = order.rows.source
