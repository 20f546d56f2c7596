"""Members' Python values: looking inside them, copying them, and making one value of N."""

from __future__ import annotations

import argparse
import copy
import enum
import functools
import itertools
import random
import sys
import types
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast._core.tree import ATOMS, TreeMap, entries, put, rebuild
from abreast._stacked.tensor import Stacked, diverged, wrap

_CONTAINERS = (dict, UserDict, list, deque, UserList)
_CODE = (types.FunctionType, types.MethodType, functools.partial, weakref.ref)
_SEALED = (type, types.ModuleType, enum.Enum, Tensor, torch.optim.Optimizer)


class PerMember(tuple[Any, ...]):
    """A Python value that differs between members: item i is member i's."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise diverged("members differ in a hook")


class Missing:
    """Stands for an attribute that a member lacks."""


def is_constant(value: Any) -> bool:
    """Whether `value` is a number or the like, or a tuple of such, as `kernel_size` is."""
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def is_consumed(value: Any) -> bool:
    """Whether `value` is an iterator, or a random generator of Python or NumPy."""
    return isinstance(value, (Iterator, random.Random)) or type(value).__module__.startswith("numpy.random")


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What `value` holds, by key. None if it cannot be looked into."""
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if isinstance(value, (*_CONTAINERS, types.SimpleNamespace)):
        return dict(entries(value))
    if isinstance(value, argparse.Namespace):
        return dict(vars(value))
    if isinstance(value, types.FunctionType):
        cells = {index: _contents(cell) for index, cell in enumerate(value.__closure__ or ())}
        return {**cells, "defaults": value.__defaults__, **_tagged(value.__kwdefaults__)}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **_tagged(value.keywords)}
    if isinstance(value, weakref.ref):
        return {"target": value()} if isinstance(value(), torch.nn.Module) else None
    if isinstance(value, _SEALED) or type(value).__module__.partition(".")[0] in sys.stdlib_module_names:
        return None
    if hasattr(value, "__dict__"):
        return {**vars(value), **dict(entries(value))}
    return dict(entries(value)) or None


def _tagged(keywords: dict[str, Any] | None) -> dict[Any, Any]:
    return {(name,): item for name, item in (keywords or {}).items()}


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Missing


def with_parts(value: Any, changed: dict[Any, Any]) -> Any:
    """A shallow copy of `value` that holds `changed`."""
    if isinstance(value, (tuple, *_CODE)):
        return _remade(value, changed)
    if isinstance(value, torch.nn.Module):
        new = object.__new__(type(value))
        vars(new).update(vars(value))
    else:
        new = copy.copy(value)
    for key, item in changed.items():
        put(new, key, item)
    return new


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


def _is_flat(value: Any) -> bool:
    """Whether `value` is mutable and holds no objects of interest: a set, an array or a random generator."""
    flat = (set, bytearray, torch.Generator)
    return isinstance(value, flat) or type(value).__module__.partition(".")[0] in ("numpy", "random")


def _lists_parameters(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(isinstance(item, torch.nn.Parameter) for item in itertools.islice(items, 16))


class ObjectMap(TreeMap):
    """A `TreeMap` that also looks inside objects, closures and bound methods.

    `function` gets each tensor and each `PerMember`. `known` are (old, new) pairs that are settled beforehand.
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
        #: Each mutable thing that was looked into, with what it held.
        self.opened: list[tuple[Any, dict[Any, Any]]] = []

    def _map(self, value: Any) -> Any:
        if isinstance(value, (Tensor, PerMember)):
            return self.function(value)
        mutable = not isinstance(value, (tuple, *_CODE))
        if mutable and self._in_code and not self.thorough and not _lists_parameters(value):
            return value
        copying = self.copying and mutable and not self._in_code
        if _is_flat(value):
            return copy.deepcopy(value) if copying else value
        if (parts := parts_of(value)) is None:
            return value
        if mutable:
            self.opened.append((value, parts))
        new = with_parts(value, {}) if copying else value
        self._seen[id(value)] = value, new
        in_code, self._in_code = self._in_code, self._in_code or isinstance(value, _CODE)
        changed = {key: item for key, old in parts.items() if (item := self(old)) is not old}
        self._in_code = in_code
        if new is value:
            return with_parts(value, changed) if changed else value
        for key, item in changed.items():
            put(new, key, item)
        return new

    def pairs(self) -> list[tuple[Any, Any]]:
        """(old, new) for everything that has been met."""
        return list(self._seen.values())


def runs_later(result: Any, modules: Sequence[torch.nn.Module]) -> str | None:
    """Describes what in `result` could run one of `modules` or use its parameters, if anything could."""
    own = {id(x) for module in modules for x in (module, *module._parameters.values()) if x is not None}
    found: list[str] = []

    class Walk(ObjectMap):
        def _map(self, value: Any) -> Any:
            if isinstance(value, types.GeneratorType) or type(value).__module__ == "contextlib":
                found.append("a generator or a context manager")
            elif isinstance(value, torch.optim.Optimizer):
                found.append("an optimizer")
            elif id(value) in own:
                found.append(f"an object that refers to their {type(value).__name__}")
            return value if found else super()._map(value)

    Walk(lambda value: value)(result)
    return found[0] if found else None


def has_changed(value: Any, parts: dict[Any, Any]) -> bool:
    """Whether `value` no longer holds `parts`."""
    now = parts_of(value) or {}
    return now.keys() != parts.keys() or any(now[key] is not item for key, item in parts.items())


def undo(opened: Iterable[tuple[Any, dict[Any, Any]]]) -> None:
    """Put back what `ObjectMap.opened` lists."""
    for value, parts in opened:
        if has_changed(value, parts):
            refill(value, parts)


def stacked_in(value: Any, known: Iterable[tuple[Any, Any]] = ()) -> tuple[list[Any], list[tuple[Any, dict[Any, Any]]]]:
    """The stacked tensors and `PerMember`s at any depth of `value`, and what `ObjectMap.opened` lists of it."""
    found: list[Any] = []

    def note(item: Any) -> Any:
        found.extend([item] * isinstance(item, (Stacked, PerMember)))
        return item

    walk = ObjectMap(note, known)
    walk(value)
    return found, walk.opened


class Merger:
    """Makes one value from each member's. Tensors are stacked, and what else differs gives a `PerMember`.

    That replaces the whole value, or with `by_leaf` only the part that differs. `kept` are the ids of objects that
    belong to all members, and `stack` joins tensors; without it, tensors that are not the same object differ.
    """

    def __init__(
        self,
        kept: Iterable[int] = (),
        stack: Callable[[list[Tensor]], Tensor] | None = torch.stack,
        *,
        by_leaf: bool = False,
    ) -> None:
        self.kept, self.stack, self.by_leaf = set(kept), stack, by_leaf
        self._seen: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def __call__(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if type(first) in ATOMS:
            same = all(value is first or (type(value) is type(first) and value == first) for value in values)
            return first if same else PerMember(values)
        if all(value is first for value in values) and (len(values) > 1 or id(first) in self.kept):
            return first
        key = tuple(map(id, values))
        if key not in self._seen:
            self._seen[key] = values, first  # Ends the walk at a cycle.
            self._seen[key] = values, self._merge(values)
        return self._seen[key][1]

    def _merge(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if all(isinstance(value, Tensor) for value in values):
            return self._merge_tensors(values)
        if any(type(value) is not type(first) or id(value) in self.kept for value in values):
            return PerMember(values)
        if isinstance(first, _CODE):
            return first if all(_same_code(value, first) for value in values) else PerMember(values)
        every = [None if _is_flat(value) else parts_of(value) for value in values]
        if every[0] is None:
            return first if all(_equal(value, first) for value in values) else PerMember(values)
        if any(parts is None or list(parts) != list(every[0]) for parts in every):
            return PerMember(values)
        merged = {key: self([parts[key] for parts in every]) for key in every[0]}  # type: ignore[index]
        if isinstance(first, PackedSequence):
            same = all(torch.equal(value.batch_sizes, first.batch_sizes) for value in values)
            merged[1] = first.batch_sizes if same else PerMember(value.batch_sizes for value in values)
        if not self.by_leaf and any(isinstance(item, PerMember) for item in merged.values()):
            return PerMember(values)
        changed = {key: item for key, item in merged.items() if item is not every[0][key]}
        return with_parts(first, changed) if changed else first

    def _merge_tensors(self, values: Sequence[Tensor]) -> Any:
        if len(values) == 1 and type(values[0]) is Stacked:
            return values[0]
        if self.stack is None:
            return PerMember(values)
        own = [x.stack[index] if type(x) is Stacked else x for index, x in enumerate(values)]
        first = own[0]
        alike = all(x.shape == first.shape and x.device == first.device for x in own)
        if alike and (self.by_leaf or all(x.dtype == first.dtype and x.layout == torch.strided for x in own)):
            return wrap(self.stack(own))
        return PerMember(own)


def _same_code(a: Any, b: Any) -> bool:
    """Whether two functions do the same. What they refer to must be the same objects, not merely equal ones."""
    if a is b or (type(a) in ATOMS and type(a) is type(b) and a == b):
        return True
    layers = isinstance(a, (list, dict)) and any(isinstance(x, (Tensor, torch.nn.Module)) for _, x in entries(a))
    if type(a) is not type(b) or not (layers or isinstance(a, (tuple, *_CODE))):
        return False
    if getattr(a, "__code__", None) is not getattr(b, "__code__", None):
        return False
    mine, theirs = parts_of(a), parts_of(b)
    if mine is None or theirs is None or mine.keys() != theirs.keys():
        return False
    # A function that calls itself refers to itself.
    return all((item is a and theirs[key] is b) or _same_code(item, theirs[key]) for key, item in mine.items())


def _equal(a: Any, b: Any) -> bool:
    if hasattr(a, "__array__"):
        return a.shape == b.shape and a.dtype == b.dtype and bool((a == b).all())
    return a is b or (a == b) is True
