"""What blocks of members assign in a call. Each must find the modules as they were, so it is kept when all have run."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._devices import send
from abreast._members.objects import MemberMap, Merger, PerMember
from abreast._split.parameters import Dealer, Dealt, dealt_from, locate, ranges_of
from abreast._split.partition import even
from abreast._stacked.rows import made_from, stack_kept
from abreast._stacked.tensor import Stacked, wrap
from abreast._state.join import Column, Join
from abreast._state.modules import assign
from abreast._state.tree import Pair
from abreast._state.variables import Missing

#: A module, whether it is a buffer, its name, some members, and their stack or a list of their values.
Change = tuple[nn.Module, bool, str, Sequence[int], Tensor | list[Any]]


class Changes:
    """`known` are the objects that belong to all members. After `keep`, a change is kept at once, as in backward."""

    def __init__(self, dealer: Dealer, total: int, known: list[Pair]) -> None:
        self._dealer, self._total, self._known = dealer, total, known
        self._kept, self._blocks = {id(value) for value, _ in known}, ranges_of(even(total, dealer.size))
        self._is_late, self._lock = False, threading.Lock()
        self.waiting: list[Change] = []
        #: The members that other processes run.
        self.elsewhere = [row for slot, rows in self._blocks.items() if not dealer.holds(slot) for row in rows]

    def add(self, module: nn.Module, is_buffer: bool, name: str, indices: Sequence[int], new: Any) -> None:
        """The members at `indices` have `new`. A stacked tensor in it has their rows, or else those of all members."""
        if is_of_block(new):
            values: Any = new.stack
        else:
            values = [self._own(new, place) for place in range(len(indices))]
        if self._is_late:
            return self.keep([(module, is_buffer, name, indices, values)])
        self.waiting.append((module, is_buffer, name, indices, values))

    def has_changed(self, old: Any, new: Any, indices: Sequence[int]) -> bool:
        olds = [old[index] for index in indices] if isinstance(old, PerMember) else [old] * len(indices)
        pairs = zip(olds, new if isinstance(new, PerMember) else [new] * len(indices), strict=True)
        merge = Merger(self._kept, None)
        return any(a is not b and isinstance(merge([a, b]), PerMember) for a, b in pairs)

    def _own(self, value: Any, place: int) -> Any:
        """One member's value. Stacks of all members stay as they are, and so need no copy if no member changed them."""

        def pick(x: Any) -> Any:
            return made_from.get(x.stack, x.stack)[place] if is_of_block(x) else x

        return MemberMap(place, pick, self._known, copying=True)(value)

    def keep(self, changes: list[Change]) -> None:
        """Give the modules these changes. If one cannot be kept, none is."""
        parts: dict[tuple[nn.Module, bool, str], list[tuple[Sequence[int], Any]]] = {}
        for module, is_buffer, name, indices, values in changes:
            parts.setdefault((module, is_buffer, name), []).append((indices, values))
        with self._lock:
            self._is_late, self.waiting, edits = True, [], []
            for (module, is_buffer, name), own in parts.items():
                table = module._buffers if is_buffer else vars(module)
                old = table.get(name, Missing)
                new = self._joined(wrap(old) if is_buffer and isinstance(old, Tensor) else old, own)
                if is_buffer and isinstance(new, PerMember):
                    raise RuntimeError(
                        f"The members' buffers {name!r} have come to differ in shape or dtype, so they cannot be "
                        "stacked. Call all members, or keep the value in a plain attribute."
                    )
                edits.append(partial(assign, table, name, new.stack if is_buffer and type(new) is Stacked else new))
            for edit in edits:
                edit()

    def _joined(self, old: Any, parts: list[tuple[Sequence[int], Any]]) -> Any:
        stacks = {tuple(indices): x for indices, x in parts if isinstance(x, Tensor)}
        if all(tuple(rows) in stacks for rows in self._blocks.values()):
            pieces = {slot: stacks[tuple(rows)] for slot, rows in self._blocks.items()}
            if len({(x.shape[1:], x.dtype, x.layout) for x in pieces.values()}) == 1:
                return self._dealt(pieces)
        parts = [(indices, made_from.get(own, own) if isinstance(own, Tensor) else own) for indices, own in parts]
        values = {index: value for indices, own in parts for index, value in zip(indices, own, strict=True)}
        column = [values[i] if i in values else self._own(old, i) for i in range(self._total)]
        merge = Merger(self._kept)
        Join.__init__(merge, partial(self._leaf, Merger(self._kept)), PerMember)
        joined = merge(column)
        return PerMember(map(self._alone, joined, range(self._total))) if isinstance(joined, PerMember) else joined

    def _alone(self, value: Any, index: int) -> Any:
        return MemberMap(index, partial(_row, index=index), self._known)(value)

    def _leaf(self, merge: Merger, column: Column) -> Any:
        if not all(isinstance(x, Tensor) for x in column):
            return PerMember(column) if any(isinstance(x, Tensor) for x in column) else merge(column)
        own = list(map(_row, column, range(self._total)))
        if len({(x.shape, x.dtype) for x in own}) > 1 or any(x.layout != torch.strided for x in own):
            return PerMember(own)
        devices, pieces = self._dealer.devices, {}
        for slot, rows in self._blocks.items():
            is_here = self._dealer.holds(slot)
            pieces[slot] = stack_kept([send(own[row], devices[slot]) for row in rows]) if is_here else own[0][None]
        return self._dealt(pieces)

    def _dealt(self, pieces: dict[int, Tensor]) -> Stacked:
        dealer, like, partition = self._dealer, pieces[0], even(self._total, self._dealer.size)
        empty = torch.empty(0, *like.shape[1:], dtype=like.dtype, device=dealer.home)
        own = [send(pieces.get(slot, empty), dealer.devices[slot]) for slot in dealer.slots(partition)]
        return wrap(dealt_from(dealer, partition, own))


def is_of_block(x: Any) -> bool:
    return type(x) is Stacked and not isinstance(x.stack, Dealt)


def _row(x: Any, index: int) -> Any:
    """Another process's row is on `meta`."""
    if type(x) is not Stacked:
        return x
    found = locate(x.stack, index)
    return torch.empty(x.shape, dtype=x.dtype, device="meta") if found is None else found[0][found[1]]
