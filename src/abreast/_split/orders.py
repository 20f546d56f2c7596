"""Rows in the order of a sort, as a mixture of experts has them before a grouped product. The host reads nothing.

A sort's indices are a permutation, so each slot keeps the rows that it has, and only puts them in another order:

    experts        2 0 1 | 0 2        the rows of two slots
    order          1 3 2 0 4          `experts.argsort()`, which is a plain tensor
    x[order]       1 2 0 | 3 4        `local` is 1 2 0 | 0 1, and their `places` in the result are 0 2 3 | 1 4
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._split.group import Group, cut_up
from abreast._split.partition import Partition, Run
from abreast._split.tensor import Split


class Reordered(Partition):
    """The rows of `x`, in an order that only the devices know. Reading `runs` makes the host wait for them."""

    is_on_host = False

    def __init__(self, x: Split, order: Tensor, transform: Any) -> None:
        source = self.source = x.partition
        self.rows, self.slots, self.total, self.simple = source.rows, source.slots, source.total, False
        self.group, self._inverse = x.group, order.argsort()
        own = [piece.sort() for piece in x.group.scatter(self._inverse, 0, source, transform)]
        #: For each piece: where its rows are among all, and where they were in the piece of `x`.
        self.places, self.local = zip(*own, strict=True)

    @cached_property
    def runs(self) -> tuple[Run, ...]:  # type: ignore[override]
        pairs = sorted(zip(self._inverse.tolist(), self.source.owners, strict=True))
        return Partition.owned_by(slot for _, slot in pairs).runs

    @cached_property
    def held(self) -> Tensor:
        """The indices of all rows, in the order in which the pieces hold them."""
        with _torch.unseen_by_checkpoints():
            return torch.cat([part.sort().values for part in cut_up(self._inverse, 0, self.source)])


class Order(NamedTuple):
    """What is known of a plain index: it is the order of `rows` divided by `step`, or else that order's inverse."""

    rows: Reordered
    step: int = 1
    is_inverse: bool = False

    def picks(self, group: Group, partition: Partition) -> Partition | None:
        """The partition of `x[index]`, if no row of an `x` with this `partition` has to leave its slot."""
        if group is not self.rows.group:
            return None
        if self.is_inverse:
            return self.rows.source if partition is self.rows else None
        return self.rows if partition.is_on_host and partition.stretched(self.step) is self.rows.source else None

    def positions(self) -> Sequence[Tensor]:
        """Each slot's own index."""
        if self.is_inverse:
            return [local.argsort() for local in self.rows.local]
        return [local if self.step == 1 else local // self.step for local in self.rows.local]


def follows_orders(transform: Any) -> bool:
    """Only a call does, as nothing else sees the operations on a plain index."""
    return hasattr(transform, "ordered")


def note_order(transform: Any, index: Tensor, order: Order) -> None:
    """It holds until `index` is written to, or the call ends."""
    transform.copies.made_from(index)[Order] = order
    transform.ordered.append(weakref.ref(index))


def order_of(transform: Any, index: Any) -> Order | None:
    is_candidate = follows_orders(transform) and transform.ordered and type(index) is Tensor
    return transform.copies.made_from(index).get(Order) if is_candidate else None


def known_orders(transform: Any) -> list[tuple[Tensor, Order]]:
    """For a checkpoint, which must take the same path when it recomputes."""
    living = [index for reference in transform.ordered if (index := reference()) is not None]
    return [(index, order) for index in living if (order := order_of(transform, index)) is not None]
