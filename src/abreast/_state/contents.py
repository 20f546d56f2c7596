"""What a user's value holds, and how to copy it with other contents or change it in place.

The parts of a value are a dict from a key (an index, a dict's key, an attribute's name) to an item. Three functions
give them, each for more kinds of value than the last, and each gives None for a value that it does not look into:

    container_parts   tuples, lists, dicts, dataclasses, distributions, and the classes in torch's pytree registry
    object_parts      also objects of the user's own classes, such as a cache
    parts_of          also modules, sets, closures, bound methods and partials
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import enum
import functools
import sys
import types
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Iterable
from itertools import chain, islice
from operator import delitem, is_not, setitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from abreast import _torch
from abreast._ops.operands import ATOMS, rebuild, tensors_in
from abreast._state.proxies import is_proxy
from abreast._state.variables import Missing, Variable

Parts = dict[Any, Any]

CODE = (types.FunctionType, types.MethodType, functools.partial, weakref.ref)
_BUILT_IN = frozenset({tuple, list, dict})  # Nearly all values that are walked, so they are tested for first.
_SEQUENCES = (list, deque, UserList)
_COLLECTIONS = (tuple, dict, UserDict, *_SEQUENCES)
_NAMESPACES = (types.SimpleNamespace, torch.distributions.Distribution)


class Closed:
    """A base for abreast's own objects that no walk looks into, though a user's module holds them."""


_NEVER_OPENED = (type, types.ModuleType, enum.Enum, Tensor, torch.optim.Optimizer, RemovableHandle, Closed)


def package_of(value: Any) -> str:
    """The top-level package that defines the class of `value`."""
    return package_of_class(type(value))


def package_of_class(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def is_flat(value: Any) -> bool:
    """Whether `value` is copied and compared in one piece: a set, an array or a random generator."""
    return isinstance(value, (set, bytearray, torch.Generator)) or package_of(value) in ("numpy", "random")


def is_registered(value: Any) -> bool:
    """Whether `value` is of a user's class that is in torch's pytree registry."""
    return type(value) in _torch.PYTREE_NODES and not isinstance(value, (tuple, list, dict, deque, nn.Module))


def hides_children(value: Any) -> bool:
    """Whether `value` is registered with tensors that are not in its attributes, but inside some helper object."""
    if type(value) in _BUILT_IN or not is_registered(value):
        return False
    children = list(_torch.PYTREE_NODES[type(value)].flatten_fn(value)[0])
    return not set(map(id, tensors_in(children))) <= set(map(id, tensors_in(container_parts(value))))


def is_object(value: Any) -> bool:
    """Whether `value` is neither a number or the like, nor a tensor, nor a container."""
    if type(value) in ATOMS or isinstance(value, (Tensor, *_COLLECTIONS, *_NAMESPACES)):
        return False
    return not _is_dataclass(value) and not is_registered(value)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module))


def _needs_unflatten(value: Any) -> bool:
    """Whether `value` is registered and has no attributes, as a class that is written in C.

    Other registered classes are copied attribute by attribute, because their unflatten function may drop some.
    """
    return is_registered(value) and _attributes(value) is None


def is_mutable(value: Any) -> bool:
    """Whether `put` and `refill` can change `value`."""
    if (kind := type(value)) in _BUILT_IN:
        return kind is not tuple
    return not isinstance(value, (tuple, *CODE)) and not _needs_unflatten(value)


def container_parts(value: Any) -> Parts | None:
    if (kind := type(value)) in _BUILT_IN:
        return dict(value if kind is dict else enumerate(value))
    if isinstance(value, PackedSequence):  # Leaves out `batch_sizes`, which must stay a plain CPU tensor.
        return {index: value[index] for index in (0, 2, 3)}
    if isinstance(value, _COLLECTIONS):
        return dict(value.items() if isinstance(value, (dict, UserDict)) else enumerate(value))
    if isinstance(value, _NAMESPACES):
        return dict(vars(value))
    if _is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    if _needs_unflatten(value):
        return dict(enumerate(_torch.PYTREE_NODES[type(value)].flatten_fn(value)[0]))
    return _attributes(value) if is_registered(value) else None


def object_parts(value: Any) -> Parts | None:
    return None if isinstance(value, (nn.Module, *CODE)) or is_flat(value) else parts_of(value)


def parts_of(value: Any) -> Parts | None:
    if isinstance(value, (tuple, list, set)):
        return dict(enumerate(value))
    if isinstance(value, _COLLECTIONS):
        return container_parts(value)
    if isinstance(value, CODE):
        return _code_parts(value)
    if isinstance(value, Variable):
        return {"value": value.value}
    if is_proxy(value) or isinstance(value, _NEVER_OPENED):
        return None
    declared, attributes = container_parts(value), None if is_standard(value) else _attributes(value)
    return declared if attributes is None else attributes | (declared or {})


def is_standard(value: Any) -> bool:
    """Whether `value` is an object of the standard library, such as a logger, whose attributes are private to it."""
    is_namespace = isinstance(value, (types.SimpleNamespace, argparse.Namespace))
    return not is_namespace and package_of(value) in sys.stdlib_module_names


def _attributes(value: Any) -> Parts | None:
    """What is in its `__dict__` and its `__slots__`. None if it has neither."""
    kind: type = type(value)
    slots = slots_of(kind)
    if not slots and not hasattr(value, "__dict__"):
        return None
    found = dict(getattr(value, "__dict__", ()))
    for slot in slots:
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[slot.__name__] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> list[Any]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in bases for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType)]


def _code_parts(code: Any) -> Parts | None:
    """A keyword argument's key is `(name,)`, so that it cannot clash with "function" or "args"."""
    if isinstance(code, types.MethodType):
        return {"function": code.__func__, "self": code.__self__}
    if isinstance(code, weakref.ref):
        return {"target": code()} if isinstance(code(), nn.Module) else None
    parts: Parts
    if isinstance(code, functools.partial):
        parts, keywords = {"function": code.func, "args": code.args}, code.keywords
    else:
        parts = {index: Variable(cell, "cell_contents").value for index, cell in enumerate(code.__closure__ or ())}
        parts["defaults"], keywords = code.__defaults__, code.__kwdefaults__ or {}
    return parts | {(name,): item for name, item in keywords.items()}


def first_items(value: Any, count: int) -> Iterable[Any]:
    """A few items or attributes of `value`, in a time that does not grow with its size. It may be a data set."""
    if isinstance(value, (dict, list, tuple)):
        return islice(value.values() if isinstance(value, dict) else value, count)
    return () if isinstance(value, (*_NEVER_OPENED, nn.Module)) else first_items(_attributes(value) or {}, count)


# Copying


def with_parts(value: Any, changed: Parts) -> Any:
    """A shallow copy of `value` in which the parts in `changed` are replaced."""
    if isinstance(value, tuple):
        return rebuild(value, [changed.get(index, item) for index, item in enumerate(value)])
    if isinstance(value, CODE):
        return _code_with(value, changed)
    if _needs_unflatten(value):
        node = _torch.PYTREE_NODES[type(value)]
        items, context = node.flatten_fn(value)
        return node.unflatten_fn([changed.get(index, item) for index, item in enumerate(items)], context)
    if hasattr(value, "__dict__") and not isinstance(value, _COLLECTIONS) and _is_python_object(value):
        new = blank_like(value)  # `copy.copy` would run `__getstate__`, which may drop attributes or change others.
        vars(new).update(vars(value))
    else:
        new = copy.copy(value)
    return put(new, changed)


def _is_python_object(value: Any) -> bool:
    """Whether none of its classes is written in C, so that its attributes are all of its state."""
    if isinstance(value, torch.distributions.Transform):  # A copy needs `__getstate__`, to drop the cached inverse.
        return False
    return all(isinstance(vars(kind).get("__new__"), (staticmethod, type(None))) for kind in type(value).__mro__[:-1])


def blank_like(value: Any) -> Any:
    """An object of the class of `value` with an empty `__dict__`, and the same values in any `__slots__`."""
    kind: type = type(value)
    new: Any = object.__new__(kind)
    for slot in slots_of(kind):
        with contextlib.suppress(AttributeError):
            slot.__set__(new, slot.__get__(value))
    return new


def _code_with(code: Any, changed: Parts) -> Any:
    parts = (_code_parts(code) or {}) | changed
    if isinstance(code, types.MethodType):
        return types.MethodType(parts["function"], parts["self"])
    if isinstance(code, weakref.ref):
        return weakref.ref(parts["target"])
    new: Any
    keywords = {key[0]: item for key, item in parts.items() if isinstance(key, tuple)}
    if isinstance(code, functools.partial):
        new = type(code)(parts["function"], *parts["args"], **keywords)
    else:
        cells = [types.CellType(changed[i]) if i in changed else c for i, c in enumerate(code.__closure__ or ())]
        new = types.FunctionType(code.__code__, code.__globals__, code.__name__, parts["defaults"], tuple(cells))
        new.__kwdefaults__, new.__qualname__ = keywords or None, code.__qualname__
    vars(new).update(vars(code))
    return new


# Changing in place


def changes(before: Parts, after: Parts) -> Parts:
    """The parts of `after` that are not the very objects in `before`, with `Missing` for each that is gone."""
    return {key: item for key in before | after if (item := after.get(key, Missing)) is not before.get(key, Missing)}


def put(value: Any, changed: Parts) -> Any:
    """Assign the parts in `changed`, delete those that are `Missing` there, and return `value`."""
    # The methods of `object` also work on a frozen dataclass.
    write, delete = (setitem, delitem) if isinstance(value, _COLLECTIONS) else (object.__setattr__, object.__delattr__)
    for key, item in changed.items():
        delete(value, key) if item is Missing else write(value, key, item)
    return value


def refill(value: Any, parts: Parts) -> None:
    """Give `value` exactly `parts`. A dict is never emptied on the way, since another thread may be reading it."""
    if not has_changed(value, parts):
        return
    if isinstance(value, set) or (isinstance(value, _SEQUENCES) and len(value) != len(parts)):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(parts.values())
        return
    put(value, changes(parts_of(value) or {}, parts))
    if isinstance(value, dict) and any(map(is_not, value, parts)):  # The keys are in another order.
        for key in parts:
            value[key] = value.pop(key)


def has_changed(value: Any, parts: Parts) -> bool:
    """Whether `value` no longer holds the very objects in `parts`, in that order."""
    if not isinstance(value, dict):
        if isinstance(value, (set, *_SEQUENCES)):
            return len(value) != len(parts) or any(map(is_not, value, parts.values()))
        value = parts_of(value) or {}
    if not value:  # As most of a module's tables are.
        return bool(parts)
    return len(value) != len(parts) or any(map(is_not, (*value, *value.values()), (*parts, *parts.values())))


class Contents:
    """What many dicts hold now. It is quicker than `has_changed` for each, since it loops in C."""

    def __init__(self, tables: list[dict[Any, Any]]) -> None:
        self._tables, self._keys, self._values = tables, list(chain(*tables)), list(chain(*map(dict.values, tables)))

    def has_changed(self) -> bool:
        values = chain(*map(dict.values, self._tables))
        return any(map(is_not, values, self._values)) or list(chain(*self._tables)) != self._keys


def undo(saved: Iterable[tuple[Any, Parts]]) -> None:
    """Give each value the parts that were saved with it."""
    for value, parts in saved:
        refill(value, parts)
