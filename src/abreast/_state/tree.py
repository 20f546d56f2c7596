"""Finding and replacing the tensors in nested containers."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast import _torch
from abreast._ops.operands import ATOMS, rebuild


def entries(value: Any) -> Iterable[tuple[Any, Any]]:
    """The (key, item) pairs of a mutable container; none for any other value."""
    if isinstance(value, (dict, UserDict)):
        return list(value.items())
    if isinstance(value, (list, deque, UserList)):
        return list(enumerate(value))
    if isinstance(value, (SimpleNamespace, torch.distributions.Distribution)):
        return list(vars(value).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, torch.nn.Module)):
        return [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if hasattr(value, f.name)]
    if is_registered(value) and hasattr(value, "__dict__"):  # Unflattening could drop attributes that it has.
        return list(vars(value).items())
    return ()


def is_registered(value: Any) -> bool:
    """Whether `value` is of a user's class that is in torch's pytree registry."""
    return type(value) in _torch.PYTREE_NODES and not isinstance(value, (tuple, list, dict, deque, torch.nn.Module))


def put(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, (dict, UserDict, list, deque, UserList)):
        container[key] = item
    else:
        object.__setattr__(container, key, item)  # Also serves frozen dataclasses.


class TreeMap:
    """Maps the tensors in a user's arguments or results: lists, tuples, dicts, dataclasses, their subclasses, and the
    classes in torch's pytree registry.

    What was one object stays one object, and a container with no changed tensor is passed on as it is.
    A PackedSequence's `batch_sizes`, which must stay a plain CPU tensor, is left alone.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value  # Ends the walk at a cycle.
            self._seen[id(value)] = value, self._map(value)
        return self._seen[id(value)][1]

    def _map(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.function(value)
        if isinstance(value, tuple):
            kept = value.batch_sizes if isinstance(value, PackedSequence) else None
            items = [item if item is kept else self(item) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else rebuild(value, items)
        changed = [(key, new) for key, old in entries(value) if (new := self(old)) is not old]
        if not changed:
            return self._map_slots(value)
        value = copy.copy(value)
        for key, item in changed:
            put(value, key, item)
        return value

    def _map_slots(self, value: Any) -> Any:
        """Map an object with no `__dict__` by the functions that its class is registered with, if it is."""
        if hasattr(value, "__dict__") or not is_registered(value) or dataclasses.is_dataclass(value):
            return value
        node = _torch.PYTREE_NODES[type(value)]
        old, context = node.flatten_fn(value)
        new = list(map(self, old))
        return value if all(map(operator.is_, new, old)) else node.unflatten_fn(new, context)

    def _is_copied(self, original: Any) -> bool:
        """Whether what this map gave for `original` is a mutable copy of it."""
        return not isinstance(original, (Tensor, tuple))

    def write_back(self, function: Callable[[Any], Any]) -> TreeMap:
        """Carry what a callee did to the copied containers over to the caller's own.

        Returns the map for the way back: it restores what this map replaced, and gives other tensors to `function`.
        """
        back = TreeMap(function)
        pairs = [(old, new) for old, new in self._seen.values() if new is not old]
        back._seen = {id(new): (new, old) for old, new in pairs}
        for old, new in pairs:
            if not self._is_copied(old):
                continue
            before, after = dict(entries(old)), {key: back(item) for key, item in entries(new)}
            if isinstance(old, (list, deque, UserList)) and len(before) != len(after):
                old.clear()
                old.extend(after.values())
                continue
            for key in before.keys() - after.keys():
                del (old if isinstance(old, (dict, UserDict)) else vars(old))[key]
            for key, item in after.items():
                if key not in before or before[key] is not item:
                    put(old, key, item)
        return back


def map_tree(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied once to each tensor in it. See `TreeMap`."""
    return TreeMap(function)(value)


def leaves(value: Any) -> list[Tensor]:
    """The distinct tensors that `map_tree` visits, in order."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tree(collect, value)
    return found
