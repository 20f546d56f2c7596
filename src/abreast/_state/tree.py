"""Finding and replacing the tensors in nested containers. `objects` extends this to other objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from abreast._ops.operands import ATOMS
from abreast._state.contents import Parts, container_parts, hides_children, is_mutable, parts_of, refill, with_parts

#: An object, and what a map replaces it with.
Pair = tuple[Any, Any]


class TreeMap:
    """Applies `function` to each tensor in a user's arguments or results. `known` are replacements fixed beforehand.

    An object that occurs twice is mapped once. A container is copied only if something in it is replaced.
    A subclass overrides `_map` to treat some values in its own way.
    """

    # Whether the value being mapped is inside one that `hides_children`, so that any object may hold them.
    _is_hidden = False

    def __init__(self, function: Callable[[Any], Any], known: Iterable[Pair] = ()) -> None:
        self.function = function
        self._seen = {id(pair[0]): pair for pair in known} if known else {}

    def __call__(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if (key := id(value)) not in self._seen:
            self._seen[key] = value, value  # Ends the walk at a cycle.
            self._seen[key] = value, self._map(value)
        return self._seen[key][1]

    def _map(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.function(value)
        outer, parts = self._is_hidden, container_parts(value)
        if parts is None and outer and not isinstance(value, (nn.Module, set)):
            parts = parts_of(value)
        if not parts:
            return value
        self._is_hidden = outer or hides_children(value)
        changed, self._is_hidden = self._map_parts(parts), outer
        return with_parts(value, changed) if changed else value

    def _map_parts(self, parts: Parts) -> Parts:
        """The parts that this map replaces, with their new items."""
        return {key: new for key, old in parts.items() if type(old) not in ATOMS and (new := self(old)) is not old}

    def pairs(self) -> list[Pair]:
        """(old, new) for everything that the map has met or was told of."""
        return list(self._seen.values())

    def inverse(self) -> list[Pair]:
        """(new, old) for everything that it has replaced."""
        return [(new, old) for old, new in self._seen.values() if new is not old]

    def _is_copied(self, original: Any) -> bool:
        """Whether what this map gave for `original` is a mutable copy of it."""
        return not isinstance(original, Tensor) and is_mutable(original)

    def copies(self) -> list[tuple[Any, Parts]]:
        """Each mutable value that the map has copied, and what the copy holds now."""
        return [(old, parts_of(new) or {}) for new, old in self.inverse() if self._is_copied(old)]

    def refill_originals(self, back: TreeMap) -> None:
        """Give each original what a callee has left in its copy, mapped by `back`."""
        for original, parts in self.copies():
            back._is_hidden = hides_children(self(original))
            refill(original, back(parts))
        back._is_hidden = False

    def write_back(self, function: Callable[[Any], Any]) -> TreeMap:
        """`refill_originals`, with a map that undoes this one and gives new tensors to `function`. Returns that map."""
        back = TreeMap(function, self.inverse())
        self.refill_originals(back)
        return back


class Found(list[Any]):
    """A function for a map that only searches: it lists what it is given, and replaces nothing."""

    def __call__(self, value: Any) -> Any:
        self.append(value)
        return value


def map_tree(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied once to each tensor in it. See `TreeMap`."""
    return TreeMap(function)(value)


def leaves(value: Any, kind: type[TreeMap] = TreeMap) -> list[Tensor]:
    """The distinct tensors that a map of this `kind` visits, in order."""
    kind(found := Found())(value)
    return list(found)
