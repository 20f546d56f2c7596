"""A call's arguments for each block of members, and carrying what the blocks did to them back to the caller."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.originals import sent
from abreast._devices import send
from abreast._dispatch.gather import gather
from abreast._dispatch.shell import Shell
from abreast._explain.report import warn_once
from abreast._members.arguments import UNLINKED, Each
from abreast._members.objects import PerMember, is_consumed, stacked_in
from abreast._members.subsets import within
from abreast._stacked.few_rows import index_of
from abreast._stacked.overlaps import cloned_apart, cloned_together, is_copied_apart, overlap
from abreast._stacked.tensor import Stacked, wrap
from abreast._state.contents import has_changed, is_flat, parts_of, refill
from abreast._state.objects import ObjectMap, ResultMap
from abreast._state.tree import Pair


def plain_of(x: Tensor) -> Tensor:
    """The tensor that holds all the values of an argument."""
    inner = x.stack if type(x) is Stacked else x
    return gather(inner) if isinstance(inner, Shell) else inner


def is_run(places: Sequence[int]) -> bool:
    return list(places) == list(range(places[0], places[0] + len(places)))


def overlapping(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that may share elements with another. Their copies must do so too."""
    by_memory: dict[int, dict[int, Tensor]] = {}
    for x in (x for x in tensors if x.layout == torch.strided and not x.is_nested):
        by_memory.setdefault(_torch.storage_id(x), {})[id(x)] = x
    groups = [list(own.values()) for own in by_memory.values() if len(own) > 1]
    return [x for group in groups for x in group if any(other is not x and overlap(x, other) for other in group)]


class BlockArguments(ResultMap):
    """Maps the arguments of all members, as `Arguments` has them for a loop, to those of the members at `places`.

    `sources` has, by the id of each tensor, the plain one to take its values from, unless its piece is in place.
    Mutable values are copied.
    """

    def __init__(
        self, places: Sequence[int], device: torch.device, sources: Mapping[int, Tensor], known: list[Pair]
    ) -> None:
        super().__init__(lambda x: x, known, copying=True)  # A method of its own would keep it for the collector.
        self._places, self._device, self._sources, self._is_listed = places, device, sources, False
        away = overlapping([x for x in sources.values() if x.device != device])
        # One copy of their memory would take the gradient past the arguments themselves.
        is_tracked = any(x.requires_grad for x in away)
        with recording() if is_tracked else nullcontext():
            copies = (cloned_apart if is_tracked else cloned_together)(away, lambda x: send(x, device))
        self._together = dict(zip(map(id, away), copies, strict=True))
        # Each copy of something that is a member's own, its version and history, and how to carry a write to it back.
        self._copies: list[tuple[Tensor, int, Any, Callable[[Tensor], Any]]] = []

    @property
    def has_copies(self) -> bool:
        """After `of`: whether `hand_back` has to be told of writes."""
        return bool(self._copies)

    def _map(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if is_flat(value) or is_consumed(value):
            return value
        if not isinstance(value, PerMember):
            return super()._map(value)
        outer = self.copying, self._is_listed
        self.copying, self._is_listed = False, True  # Each member gets the very item, if no tensor in it has to move.
        items = [self(value[place]) for place in self._places]
        self.copying, self._is_listed = outer
        return Each([items]) if not self.in_object else PerMember(items)

    def _tensor(self, x: Tensor) -> Tensor:
        source, places, is_stacked = self._sources.get(id(x), x), self._places, type(x) is Stacked
        if type(source) is Stacked:
            return wrap(within(source.stack, places)[0])
        index = index_of(places, source.device) if is_stacked and not is_run(places) else None

        def part_of(whole: Tensor) -> Tensor:
            if not is_stacked or (index is None and len(places) == len(whole)):
                return whole
            return whole.narrow(0, places[0], len(places)) if index is None else whole.index_select(0, index)

        with recording() if source.requires_grad else nullcontext(), torch.inference_mode(False):
            part = part_of(source)
            copy = part_of(self._together[id(source)]) if id(source) in self._together else sent(part, self._device)
        if index is not None:
            self._note(copy, lambda new: source.index_copy_(0, index, send(new, source.device)))
        elif copy is not part and (is_stacked or self._is_listed):
            self._note(copy, lambda new: part.copy_(send(new, part.device)))
        return wrap(copy) if is_stacked else copy

    def _note(self, copy: Tensor, write_back: Callable[[Tensor], Any]) -> None:
        self._copies.append((copy, _torch.version(copy), copy.grad_fn, write_back))

    def of(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self.given = tuple(map(self, args)), {name: self(value) for name, value in kwargs.items()}
        self.values = [*self.given[0], *self.given[1].values()]
        self._opened = [stacked_in(value, self._kept())[1] for value in self.values]
        return self.given

    def _kept(self) -> list[Pair]:
        return [(old, old) for old, new in self.pairs() if old is new and not isinstance(old, Tensor)]

    def hand_back(self, written: Container[int]) -> list[bool]:
        """Carry writes over to the caller's tensors. Says for each argument whether it now holds other things.

        `written` has the ids of the memory that was written to, which versions miss after `.data`.
        """
        for copy, version, history, carry in self._copies:
            if _torch.version(copy) != version or _torch.storage_id(copy) in written:
                if is_copied_apart(copy):
                    warn_once(UNLINKED, category=UserWarning)
                with torch.set_grad_enabled(torch.is_grad_enabled() and copy.grad_fn is not history):
                    carry(copy)
        for old, new in self.pairs():
            if isinstance(old, PerMember):
                self._refill_items(old, new[0] if isinstance(new, Each) else new)
        pairs = zip(self.values, self._opened, strict=True)
        return [not isinstance(x, Each) and any(has_changed(*pair) for pair in opened) for x, opened in pairs]

    def _refill_items(self, items: PerMember, given: Sequence[Any]) -> None:
        for place, copy in zip(self._places, given, strict=True):
            if copy is not (item := items[place]) and not isinstance(item, (Tensor, tuple)):
                refill(item, parts_of(self.restored(copy)) or {})

    def restored(self, value: Any) -> Any:
        """`value`, with the caller's tensors in the place of this block's parts of them."""
        originals = [(new, old) for new, old in self.inverse() if isinstance(old, (Tensor, PerMember))]
        return ObjectMap(lambda x: x, [*self._kept(), *originals])(value)
