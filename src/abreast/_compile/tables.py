"""The dicts that guards watch, and the names by which messages speak of what is in them."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any, NamedTuple

from abreast._compile.reads import Line
from abreast._state.contents import changes, put
from abreast._state.variables import Missing

#: Where a value is kept: the id of a dict and a key, or the id of a cell or a collection and None.
Slot = tuple[int | None, Any]


class Place(NamedTuple):
    """The name by which the user's code reaches a value, and a line that mentions it."""

    name: str
    where: Line | None


CLASS = Place("the class or the __dict__ of an object", None)


class Table:
    """The items of a dict that may have been read: those in `names`, or all. Those in `free` may have any value."""

    def __init__(self, table: Any, names: Collection[Any] | None, place: Place, free: Container[Any] = ()) -> None:
        self.table, self.names, self.place, self.free = table, names, place, free
        self.items = self.read()
        #: The class whose attributes it has, if any. Python must be told when those are assigned.
        self.kind: type | None = None

    def read(self) -> dict[Any, Any]:
        table, names = self.table, self.names
        if names is None:
            return dict(dict.items(table))
        return {key: table[key] for key in sorted(dict.keys(table) & names)}

    def write_back(self) -> None:
        for key, value in changes(self.read(), self.items).items():
            if self.kind is not None:
                delattr(self.kind, key) if value is Missing else setattr(self.kind, key, value)
            elif key not in self.free:
                put(self.table, {key: value})
