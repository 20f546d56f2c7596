"""Looking inside a user's objects, closures and bound methods, and copying them with other contents."""

from __future__ import annotations

import argparse
import contextlib
import copy
import enum
import functools
import itertools
import operator
import sys
import types
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from abreast._ops.operands import ATOMS, rebuild
from abreast._state.proxies import is_proxy
from abreast._state.tree import TreeMap, entries, put

_CONTAINERS = (dict, UserDict, list, deque, UserList)
# What a model may look things up by, and a map may replace.
_KEYS = (torch.nn.Module, Tensor)
CODE = (types.FunctionType, types.MethodType, functools.partial, weakref.ref)
_SEALED = (type, types.ModuleType, enum.Enum, Tensor, torch.optim.Optimizer, RemovableHandle)


class Missing:
    """Stands for an attribute that is not there."""


class Leaf(tuple[Any, ...]):
    """A tuple that `ObjectMap` hands to its function whole, as it does a tensor."""


def is_constant(value: Any) -> bool:
    """Whether `value` is a number or the like, or a tuple of such, as `kernel_size` is."""
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What `value` holds, by key. None if it cannot be looked into."""
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if isinstance(value, (*_CONTAINERS, types.SimpleNamespace)):
        return dict(entries(value))
    if isinstance(value, argparse.Namespace):
        return dict(vars(value))
    if isinstance(value, types.FunctionType):
        cells = {index: contents_of(cell) for index, cell in enumerate(value.__closure__ or ())}
        return {**cells, "defaults": value.__defaults__, **_tagged(value.__kwdefaults__)}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **_tagged(value.keywords)}
    if isinstance(value, weakref.ref):
        return {"target": value()} if isinstance(value(), torch.nn.Module) else None
    if is_proxy(value) or isinstance(value, _SEALED):
        return None
    if type(value).__module__.partition(".")[0] in sys.stdlib_module_names:
        return None
    if hasattr(value, "__dict__"):
        return {**vars(value), **dict(entries(value))}
    return dict(entries(value)) or None


def _tagged(keywords: dict[str, Any] | None) -> dict[Any, Any]:
    return {(name,): item for name, item in (keywords or {}).items()}


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Missing


def with_parts(value: Any, changed: dict[Any, Any]) -> Any:
    """A shallow copy of `value` that holds `changed`."""
    if isinstance(value, (tuple, *CODE)):
        return _remade(value, changed)
    if hasattr(value, "__dict__") and not isinstance(value, _CONTAINERS) and _is_python_object(value):
        new = blank_like(value)  # `copy.copy` would run `__getstate__`, which may drop attributes or change others.
        vars(new).update(vars(value))
    else:
        new = copy.copy(value)
    for key, item in changed.items():
        put(new, key, item)
    return new


def _is_python_object(value: Any) -> bool:
    """Whether no class that is written in C holds a part of it."""
    if isinstance(value, torch.distributions.Transform):  # Its `__getstate__` drops the way to its cached inverse.
        return False
    return all(isinstance(vars(kind).get("__new__"), (staticmethod, type(None))) for kind in type(value).__mro__[:-1])


def blank_like(value: Any) -> Any:
    """An object of the class of `value` with an empty `__dict__`, and the same values in any `__slots__`."""
    new = object.__new__(type(value))
    kind: type = type(value)
    for slot in _slots_of(kind):
        with contextlib.suppress(AttributeError):
            slot.__set__(new, slot.__get__(value))
    return new


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[Any]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in bases for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType)]


def _remade(value: Any, changed: dict[Any, Any]) -> Any:
    parts = {**(parts_of(value) or {}), **changed}
    if isinstance(value, tuple):
        return rebuild(value, list(parts.values()))
    if isinstance(value, types.MethodType):
        return types.MethodType(parts["function"], parts["self"])
    if isinstance(value, weakref.ref):
        return weakref.ref(parts["target"])
    new: Any
    keywords = {key[0]: item for key, item in parts.items() if isinstance(key, tuple)}
    if isinstance(value, functools.partial):
        new = type(value)(parts["function"], *parts["args"], **keywords)
    else:
        cells = [types.CellType(changed[i]) if i in changed else c for i, c in enumerate(value.__closure__ or ())]
        new = types.FunctionType(value.__code__, value.__globals__, value.__name__, parts["defaults"], tuple(cells))
        new.__kwdefaults__, new.__qualname__ = keywords or None, value.__qualname__
    vars(new).update(vars(value))
    return new


def refill(value: Any, parts: dict[Any, Any]) -> None:
    """Make a mutable container or object hold `parts`, in place."""
    if isinstance(value, (list, deque, UserList)):
        value.clear()
        value.extend(parts.values())
        return
    for key in (parts_of(value) or {}).keys() - parts.keys():
        del (value if isinstance(value, _CONTAINERS) else vars(value))[key]
    for key, item in parts.items():
        put(value, key, item)


def is_flat(value: Any) -> bool:
    """Whether `value` is mutable and holds no objects of interest: a set, an array or a random generator."""
    flat = (set, bytearray, torch.Generator)
    return isinstance(value, flat) or type(value).__module__.partition(".")[0] in ("numpy", "random")


class ObjectMap(TreeMap):
    """A `TreeMap` that also looks inside objects, closures and bound methods.

    `function` gets each tensor and each `Leaf`. `known` are (old, new) pairs that are settled beforehand.
    With `copying`, whatever is mutable is copied, changed or not; but what code refers to stays the same if it can.
    Unless `thorough`, mutable things that only code refers to, such as the list that a hook fills, are left closed.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        known: Iterable[tuple[Any, Any]] = (),
        *,
        copying: bool = False,
        thorough: bool = False,
    ) -> None:
        super().__init__(function)
        self.copying, self.thorough, self._in_code = copying, thorough, False
        self._seen = {id(pair[0]): pair for pair in known}
        self._known_count = len(self._seen)
        #: Each mutable thing that was looked into, with what it held.
        self.opened: list[tuple[Any, dict[Any, Any]]] = []

    def _map(self, value: Any) -> Any:
        if isinstance(value, (Tensor, Leaf)):
            return self.function(value)
        mutable = not isinstance(value, (tuple, *CODE))
        if mutable and self._in_code and not self.thorough and not self._holds_layers(value):
            return value
        copying = self.copying and mutable and not self._in_code
        if isinstance(value, (set, frozenset)) and any(isinstance(item, _KEYS) for item in value):
            items = list(map(self, value))
            return type(value)(items) if copying or any(map(operator.is_not, items, value)) else value
        if is_flat(value):
            return copy.deepcopy(value) if copying else value
        if (parts := parts_of(value)) is None:
            return self._map_slots(value)
        if mutable:
            self.opened.append((value, parts))
        new = with_parts(value, {}) if copying else value
        self._seen[id(value)] = value, new
        in_code, self._in_code = self._in_code, self._in_code or isinstance(value, CODE)
        changed = {key: item for key, old in parts.items() if (item := self(old)) is not old}
        keys = {key: other for key in parts if isinstance(key, _KEYS) and (other := self(key)) is not key}
        self._in_code = in_code
        if new is value and (changed or keys):
            new = with_parts(value, changed)
        else:
            for key, item in changed.items():
                put(new, key, item)
        if keys:
            items = [(keys.get(key, key), item) for key, item in new.items()]
            new.clear()
            new.update(items)
        return new

    def _holds_layers(self, value: Any, depth: int = 2) -> bool:
        """Whether the first few items of `value` lead to a parameter, or to a module that this map replaces."""
        items: Iterable[Any]
        if isinstance(value, (dict, list, tuple)):
            items = value.values() if isinstance(value, dict) else value
        else:
            items = () if isinstance(value, (*_SEALED, torch.nn.Module)) else getattr(value, "__dict__", {}).values()
        return any(
            isinstance(item, torch.nn.Parameter)
            or (isinstance(item, torch.nn.Module) and self._seen.get(id(item), (item, item))[1] is not item)
            or (depth > 0 and type(item) in (dict, list, tuple) and self._holds_layers(item, depth - 1))
            for item in itertools.islice(items, 16)
        )

    def met(self) -> Iterable[tuple[Any, Any]]:
        """`pairs`, less those that were known."""
        return itertools.islice(self._seen.values(), self._known_count, None)

    def pairs(self) -> list[tuple[Any, Any]]:
        """(old, new) for everything that has been met."""
        return list(self._seen.values())


def has_changed(value: Any, parts: dict[Any, Any]) -> bool:
    """Whether `value` no longer holds `parts`."""
    now = parts_of(value) or {}
    return now.keys() != parts.keys() or any(now[key] is not item for key, item in parts.items())


def undo(opened: Iterable[tuple[Any, dict[Any, Any]]]) -> None:
    """Put back what `ObjectMap.opened` lists."""
    for value, parts in opened:
        if has_changed(value, parts):
            refill(value, parts)


class _Search(ObjectMap):
    def __init__(self, is_wanted: Callable[[Any], bool]) -> None:
        super().__init__(lambda value: value, thorough=True)
        self.is_wanted, self.found = is_wanted, list[Any]()

    def _map(self, value: Any) -> Any:
        if self.is_wanted(value):
            self.found.append(value)
        elif not (isinstance(value, torch.nn.Module) and "_wrapped" in vars(value)):
            super()._map(value)
        return value


def find_in(value: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """What `is_wanted` picks among all that `value` holds or refers to. It does not look in those, or in wrappers."""
    search = _Search(is_wanted)
    search(value)
    return search.found


def map_objects(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`map_tree` that also looks inside objects of any class but modules. Those with a changed tensor are copied."""
    return function(value) if isinstance(value, Tensor) else ResultMap(function)(value)


class ResultMap(ObjectMap):
    """An `ObjectMap` for what a call returns. It leaves modules and functions as they are."""

    def _map(self, value: Any) -> Any:
        if isinstance(value, PackedSequence):
            return TreeMap._map(self, value)
        return value if isinstance(value, (torch.nn.Module, *CODE)) else super()._map(value)
