"""Maps that also look inside a user's own objects, closures and bound methods."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from abreast._state.contents import (
    CODE,
    Parts,
    first_items,
    hides_children,
    is_flat,
    is_mutable,
    is_object,
    parts_of,
    put,
    refill,
    with_parts,
)
from abreast._state.modules import is_wrapper
from abreast._state.tree import Pair, TreeMap

# Keys of dicts and items of sets that a map may replace, as in `{self.layer: "name"}`.
_KEYS = (nn.Module, Tensor)


class Leaf(tuple[Any, ...]):
    """A tuple that `ObjectMap` hands to its function in one piece, as it does a tensor."""


class ObjectMap(TreeMap):
    """A `TreeMap` that looks inside all that `parts_of` does. `function` gets each tensor and each `Leaf`.

    Args:
        copying: Copy every mutable value, even if nothing in it is replaced. What code refers to is still copied only
            if it must be.
        thorough: Also look into every mutable value that only code refers to, such as the list that a hook fills.
    """

    #: While this is set, mutable values are changed, and not copied.
    _in_place = False

    def __init__(
        self,
        function: Callable[[Any], Any],
        known: Iterable[Pair] = (),
        *,
        copying: bool = False,
        thorough: bool = False,
    ) -> None:
        super().__init__(function, known)
        self.copying, self.thorough, self._in_code = copying, thorough, False
        self._known_count = len(self._seen)
        #: Each mutable value that was looked into, with what it held. `undo` takes this.
        self.opened: list[tuple[Any, Parts]] = []

    def _map(self, value: Any) -> Any:
        if isinstance(value, (Tensor, Leaf)):
            return self.function(value)
        mutable = is_mutable(value)
        if mutable and self._in_code and not self.thorough and not self._holds_layers(value):
            return value
        copying = self.copying and mutable and not self._in_code
        if isinstance(value, (set, frozenset)) and any(isinstance(item, _KEYS) for item in value):
            items = list(map(self, value))
            return type(value)(items) if copying or any(map(operator.is_not, items, value)) else value
        if is_flat(value):
            return copy.deepcopy(value) if copying else value
        if (parts := parts_of(value)) is None:
            return value
        if mutable:
            self.opened.append((value, parts))
        new = with_parts(value, {}) if copying else value
        self._seen[id(value)] = value, new  # A cycle leads to the copy.
        in_code, self._in_code = self._in_code, self._in_code or isinstance(value, CODE)
        changed = self._map_parts(parts)
        keys = {key: other for key in parts if isinstance(key, _KEYS) and (other := self(key)) is not key}
        self._in_code = in_code
        if changed or keys:
            new = put(new, changed) if copying or (mutable and self._in_place) else with_parts(value, changed)
        if keys:
            refill(new, {keys.get(key, key): item for key, item in new.items()})
        return new

    def _holds_layers(self, value: Any, depth: int = 2) -> bool:
        """Whether the first few items of `value` lead to a parameter, or to a module that this map replaces."""
        return any(
            isinstance(item, nn.Parameter)
            or (isinstance(item, nn.Module) and self._seen.get(id(item), (item, item))[1] is not item)
            or (depth > 0 and type(item) in (dict, list, tuple) and self._holds_layers(item, depth - 1))
            for item in first_items(value, 16)
        )

    def met(self) -> Iterable[Pair]:
        """`pairs`, without those that were `known`."""
        return itertools.islice(self._seen.values(), self._known_count, None)


class ResultMap(ObjectMap):
    """An `ObjectMap` for what a call takes or returns. It leaves modules and functions as they are."""

    #: Whether the value being mapped is inside an object, and not only inside containers.
    in_object = False

    def _map(self, value: Any) -> Any:
        if isinstance(value, (Tensor, PackedSequence)) or hides_children(value):
            return TreeMap._map(self, value)
        if isinstance(value, nn.Module) or (isinstance(value, CODE) and not self._is_hidden):
            return value
        outer, self.in_object = self.in_object, self.in_object or is_object(value)
        new, self.in_object = super()._map(value), outer
        return new


def map_objects(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`map_tree` that also looks inside objects. See `ResultMap`."""
    return function(value) if isinstance(value, Tensor) else ResultMap(function)(value)


class _Search(ObjectMap):
    def __init__(self, is_wanted: Callable[[Any], bool]) -> None:
        super().__init__(lambda value: value, thorough=True)
        self.is_wanted, self.found = is_wanted, list[Any]()

    def _map(self, value: Any) -> Any:
        if self.is_wanted(value):
            self.found.append(value)
        elif not is_wrapper(value):
            super()._map(value)
        return value


def find_in(value: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """What `is_wanted` picks among all that `value` holds or refers to. It does not look in those, or in wrappers."""
    search = _Search(is_wanted)
    search(value)
    return search.found
