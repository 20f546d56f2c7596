"""Makes what one call of all members would have given, on the first device, from what each block has given."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._autograd.originals import sent
from abreast._autograd.parts import original_of
from abreast._dispatch.shell import memory_id
from abreast._members.groups import Joined
from abreast._members.members import Members
from abreast._members.objects import DeepMap, MemberMap, Merger
from abreast._split.parameters import Dealer
from abreast._stacked.tensor import Diverged, Stacked, stack_or_plain, wrap
from abreast._state.join import Column
from abreast._state.objects import ResultMap
from abreast._state.tree import Pair


def unjoined(result: Any, count: int, existing: Container[int]) -> Any:
    """A `Finish` for a block's result. An argument or a weight that is returned as it is comes as a plain copy."""

    def copied(x: Any) -> Any:
        return wrap(x.stack.clone()) if type(x) is Stacked and memory_id(x) in existing else x

    return ResultMap(copied)(result) if existing else result


def with_stacks(function: Callable[[Tensor], Tensor], value: Any, known: list[Pair]) -> Any:
    """`value`, with `function` applied to each stack and each plain tensor in it."""

    def plain(x: Tensor) -> Tensor:
        new = function(stack_or_plain(x))
        return x if new is stack_or_plain(x) else wrap(new) if type(x) is Stacked else new

    return plain(value) if isinstance(value, Tensor) else DeepMap(plain, known)(value)


def joined(dealer: Dealer, members: Members, blocks: list[list[int]], values: Sequence[Any]) -> Any:
    """`blocks` has, for each of `values`, the places of its members among `members`."""
    home, known = dealer.home, members.known
    values = [with_stacks(lambda x: sent(x, home) if x.device in dealer.devices else x, x, known) for x in values]
    try:
        result = _AtHome(blocks, members, dealer).of(values)
        return result if isinstance(result, Tensor) else with_stacks(_for_the_members_own, result, known)
    except Diverged:
        own = {
            place: MemberMap(row, partial(_row, row), known)(value)
            for places, value in zip(blocks, values, strict=True)
            for row, place in enumerate(places)
        }
        return Merger((id(value) for value, _ in known), by_leaf=True)([own[place] for place in range(len(own))])


class _AtHome(Joined):
    """A block's own device, as `model.device` gives it and a cache keeps it, follows the tensors to the first."""

    def __init__(self, blocks: list[list[int]], members: Members, dealer: Dealer) -> None:
        super().__init__(blocks, members)
        self._dealer = dealer

    def __call__(self, column: Column) -> Any:
        if all(type(x) is torch.device for x in column):
            is_own = len(set(column)) > 1 if len(column) > 1 else column[0] in self._dealer.devices
            return self._dealer.home if is_own else column[0]
        return super().__call__(column)


def _for_the_members_own(result: Tensor) -> Tensor:
    """Have a result show the gradient of what the members made, and not only of its copies on the way here."""
    if (original := original_of(result)) is not None:
        original.look_through_copies()  # From another device.
        original.look_through_copies()  # From a loop.
    return result


def _row(row: int, x: Any) -> Any:
    return x.stack[row] if type(x) is Stacked else x
