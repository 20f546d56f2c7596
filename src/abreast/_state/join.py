"""Makes one value from N that have the same structure: those of members, of devices or of micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abreast._ops.operands import ATOMS
from abreast._state.contents import (
    CODE,
    Parts,
    changes,
    hides_children,
    is_mutable,
    object_parts,
    parts_of,
    put,
    with_parts,
)

#: What each of the N values has in one place.
Column = Sequence[Any]


class Join:
    """Walks N values side by side, and gives a copy of the first that holds `leaf(column)` in each place.

        Join(sum, list)([{"n": 1}, {"n": 2}]) == {"n": 3}

    `leaf` gets what cannot be looked into, such as tensors, numbers and modules. `mismatch` gets containers and objects
    that differ in their type or keys. Where all N have the very same object, that stays.
    """

    def __init__(self, leaf: Callable[[Column], Any], mismatch: Callable[[Column], Any]) -> None:
        self._leaf, self._mismatch = leaf, mismatch
        # By the ids of a column: the column, which keeps those ids in use, and its result.
        self._seen: dict[tuple[int, ...], tuple[Column, Any]] = {}
        self._started: set[tuple[int, ...]] = set()
        self._is_hidden = False  # Whether the column is inside values that hide their children, perhaps in a closure.

    def __call__(self, column: Column) -> Any:
        first = column[0]
        if len(column) > 1 and all(value is first for value in column):
            return first
        if type(first) in ATOMS:
            return self._leaf(column)
        if (key := tuple(map(id, column))) not in self._seen:
            if key in self._started:  # A cycle. It leads to a copy, which `_build` fills further out.
                self._seen[key] = column, with_parts(first, {}) if is_mutable(first) else first
            else:
                self._started.add(key)
                self._seen[key] = column, self._join(column, key)
        return self._seen[key][1]

    def _join(self, column: Column, key: tuple[int, ...]) -> Any:
        if (first := self._parts(column[0])) is None:
            return self._leaf(column)
        others = [self._parts(value) if type(value) is type(column[0]) else None for value in column[1:]]
        if any(parts is None or parts.keys() != first.keys() for parts in others):
            return self._mismatch(column)
        outer, self._is_hidden = self._is_hidden, self._is_hidden or hides_children(column[0])
        joined = {name: self([item, *(parts[name] for parts in others)]) for name, item in first.items()}  # type: ignore[index]
        self._is_hidden = outer
        return self._build(column, changes(first, joined), self._seen.get(key, (column, column[0]))[1])

    def _parts(self, value: Any) -> Parts | None:
        return parts_of(value) if self._is_hidden and isinstance(value, CODE) else object_parts(value)

    def _build(self, column: Column, changed: Parts, start: Any) -> Any:
        """The first value with `changed` parts. `start` is that value, or the copy of it that a cycle leads to."""
        if start is not column[0]:
            return put(start, changed)
        return with_parts(start, changed) if changed else start
