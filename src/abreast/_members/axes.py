"""Which of an ensemble's tensors have a member axis, and the user's lists of members."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from abreast._members import registry
from abreast._members.trunks import own_shared
from abreast._state.modules import modules_of


def shared_among(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of those that an ensemble keeps once for all its members."""
    own = {id(x) for root in registry.roots() for module in modules_of(root) for x in own_shared(module)}
    return own.intersection(map(id, tensors))


def member_index(index: Any, count: int, owner: str) -> int:
    """`index` as a number from 0. `owner` is what has `count` members."""
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, bool) or not hasattr(index, "__index__"):
        raise TypeError(f"A member is chosen by an int, but got {index!r}.")
    if not -count <= operator.index(index) < count:
        raise IndexError(f"There is no member {index}: this {owner} has members 0 to {count - 1}.")
    return operator.index(index) % count


def member_indices(indices: Any, count: int, method: str, owner: str) -> list[int]:
    """The members that were given to `method`: as numbers, as a slice, or as a mask of `count` bools."""
    chosen = range(count)[indices] if isinstance(indices, slice) else indices
    chosen = chosen.tolist() if hasattr(chosen, "tolist") else chosen
    if not isinstance(chosen, Iterable):
        raise TypeError(f"{method} takes a list of members, but got {chosen!r}. Write {method}([{chosen!r}]).")
    chosen = [index.tolist() if hasattr(index, "tolist") else index for index in chosen]
    if chosen and all(isinstance(flag, bool) for flag in chosen):
        if len(chosen) != count:
            raise IndexError(f"{method} got a mask of {len(chosen)} bools, but this {owner} has {count} members.")
        return [index for index, flag in enumerate(chosen) if flag]
    return [member_index(index, count, owner) for index in chosen]
