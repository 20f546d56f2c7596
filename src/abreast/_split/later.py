"""Pieces that have yet to be computed. A pipeline runs its first micro-batch ahead, and the others when it must.

A rule that hands a tensor's pieces to `Group.run` does not wait for them. Any other use of them does.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

_MISSING = (
    "Only some micro-batches of this tensor have been computed. Its call of ModelParallel was interrupted, or is still "
    "running on another thread. Use it in the call's own thread, or after the call has returned."
)


class Schedule(Protocol):
    def is_behind(self, slot: int) -> bool:
        """Whether some work of this slot is still queued."""

    def catch_up(self) -> None:
        """Do all the work that is queued."""


class _Thread(threading.local):
    schedule: Schedule | None = None


thread = _Thread()


class Later:
    """Stands for a tensor that queued work will make."""

    __slots__ = ("tensor",)

    def __init__(self) -> None:
        self.tensor: Any = None


def filled(value: Any) -> Any:
    """An operator's arguments or results, with its tensor in the place of each `Later`."""
    kind = type(value)
    if kind is Later:
        if value.tensor is None:
            raise RuntimeError(_MISSING)
        return value.tensor
    if kind is tuple or kind is list:
        return kind(map(filled, value))
    return {key: filled(item) for key, item in value.items()} if kind is dict else value


class Column(Sequence[Any]):
    """A value for each of `slots`. Reading one waits for the queued work, which may make it or write to it.

    It is no list, because C++ would read a list's items without asking.
    """

    __slots__ = ("entries", "slots")

    def __init__(self, entries: list[Any], slots: Sequence[int]) -> None:
        self.entries, self.slots = entries, slots

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return list(self)[index]
        if thread.schedule is not None and thread.schedule.is_behind(self.slots[index]):
            thread.schedule.catch_up()
        return filled(entry) if type(entry := self.entries[index]) is Later else entry

    def __iter__(self) -> Iterator[Any]:
        if is_queued(self):
            thread.schedule.catch_up()  # type: ignore[union-attr]
        return map(filled, self.entries)


def is_queued(values: Sequence[Any]) -> bool:
    """Whether reading all of `values` would have to wait."""
    return type(values) is Column and thread.schedule is not None and any(map(thread.schedule.is_behind, values.slots))


def entries(values: Sequence[Any]) -> Sequence[Any]:
    """`values` without waiting, so some may be a `Later`."""
    return values.entries if type(values) is Column else values


def so_far(pieces: Sequence[Any]) -> Sequence[Any]:
    """The pieces that exist, which the first always does. Ask them only what is the same for those to come."""
    if type(pieces) is not Column:
        return pieces
    made = (entry.tensor if type(entry) is Later else entry for entry in pieces.entries)
    return [piece for piece in made if piece is not None]


def unzipped(results: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """`zip(*results)`, without waiting."""
    columns = zip(*entries(results), strict=True)
    return [Column(list(each), results.slots) for each in columns] if type(results) is Column else list(columns)
