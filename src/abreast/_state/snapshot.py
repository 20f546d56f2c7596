"""Saves the Python state that is reachable from a model and its arguments, so that a run of its code can be undone."""

from __future__ import annotations

import io
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from abreast._ops.operands import ATOMS, tensors_in
from abreast._state.contents import Closed, Parts, has_changed, is_mutable, is_standard, package_of, parts_of, undo
from abreast._state.generators import PythonStates, is_generator
from abreast._state.modules import is_wrapper
from abreast._state.variables import CodeSearch, Variable, is_users_class, names_in

# How far to follow attributes of objects that are not modules: far enough for a cache and its layers, but not into
# the rest of the program, such as a trainer and its data.
_HOPS = 2
# A longer container is a vocabulary or a data set. It is restored, but its items are not looked into.
_MOST_ITEMS = 10_000
_TABLES = frozenset({dict, OrderedDict, set})
_REWINDABLE: tuple[type, ...] = type(iter([])), type(iter(()))


class Snapshot:
    """Saves the containers, attributes and iterators that `roots` lead to, and Python's and NumPy's generators.

    Some values are reached only through the code of `method`, as a global is. A change to one of those often goes with
    an effect that cannot be undone, such as a started thread. So it is restored only if it has come to hold a tensor
    that `is_leftover`.
    """

    def __init__(self, roots: Iterable[Any], method: str, is_leftover: Callable[[Tensor], bool]) -> None:
        self._is_leftover = is_leftover
        # Each mutable value with its parts: those that `roots` hold, and by name those that only code reaches.
        self._held: list[tuple[Any, Parts]] = []
        self._in_code: list[tuple[str, Any, Parts]] = []
        # Empty dicts and sets, such as a module's dozen tables of hooks. One test of truth shows a change to these.
        self._empty: list[Any] = []
        self._iterators: list[tuple[str, Any, Any]] = []
        self._rewinders: list[Callable[[], object]] = []
        self._generators: list[Any] = []
        #: The torch generators that were found. `restore` leaves them to the caller.
        self.torch_generators: list[torch.Generator] = []
        self._seen: dict[int, Any] = {}
        # What is yet to be visited: a value, the name that led to it, and the hops so far.
        held_queue = self._held_queue = deque((root, "an argument", 0) for root in roots)
        code_queue = self._code_queue = deque[tuple[Any, str, int]]()
        self._code = CodeSearch({method, "forward", "__call__"}, lambda name, x: code_queue.append((x, name, 0)))
        while queue := held_queue or code_queue:
            self._visit(*queue.popleft(), is_held=queue is held_queue)
        self._rewinders.append(PythonStates(self._generators).restore)

    def _visit(self, value: Any, name: str, hops: int, is_held: bool) -> None:
        if id(value) in self._seen or type(value) in ATOMS:
            return
        self._seen[id(value)] = value
        if isinstance(value, (dict, list, set, deque, tuple, Variable)):
            parts = self._save(value, name, is_held)
            if parts and len(parts) <= _MOST_ITEMS:
                items = (*parts, *parts.values()) if isinstance(value, dict) else parts.values()
                queue = self._held_queue if is_held else self._code_queue
                queue.extend((item, name, hops) for item in items if type(item) not in ATOMS)
        elif isinstance(value, nn.Module):
            if is_held or not is_wrapper(value):
                self._open(value, hops, is_held=True)
        elif isinstance(value, (FunctionType, MethodType, partial)):
            self._code.add_code(value)
        elif isinstance(value, type):
            self._code.add_class(value)
        elif isinstance(value, torch.Generator):
            self.torch_generators.append(value)
        elif is_generator(value):
            self._generators.append(value)
        elif isinstance(value, Iterator) and not is_users_class(type(value)) and not isinstance(value, io.IOBase):
            self._add_iterator(name, value)
        elif hops < _HOPS and not isinstance(value, (Tensor, ModuleType, Closed)) and not is_standard(value):
            # Torch's own objects, such as an optimizer, have no effect beyond their attributes.
            self._open(value, hops + 1, is_held or package_of(value) == "torch")

    def _save(self, value: Any, name: str, is_held: bool) -> Parts:
        is_dict = isinstance(value, dict)
        parts = dict(value) if is_dict else parts_of(value) or {}
        if is_dict or is_mutable(value):
            self._held.append((value, parts)) if is_held else self._in_code.append((name, value, parts))
        return parts

    def _open(self, value: Any, hops: int, is_held: bool) -> None:
        state = getattr(value, "__dict__", value)  # Without one, it may have `__slots__`.
        self._seen[id(state)], parts = state, self._save(state, type(value).__name__, is_held)
        empty = [item for item in parts.values() if is_held and type(item) in _TABLES and not item]
        self._empty += empty
        self._seen.update(zip(map(id, empty), empty, strict=True))
        queue = self._held_queue if is_held else self._code_queue
        items = zip(parts.items(), map(id, parts.values()), strict=True)
        queue += [(item, key, hops) for (key, item), at in items if type(item) not in ATOMS and at not in self._seen]
        self._code.add_class(type(value))

    def _add_iterator(self, name: str, iterator: Any) -> None:
        if isinstance(iterator, _REWINDABLE) and len(state := iterator.__reduce__()) == 3:
            self._rewinders.append(partial(iterator.__setstate__, state[2]))  # type: ignore[attr-defined]
        self._iterators.append((name, iterator, _position(iterator)))

    def _has_leftover(self, value: Any, parts: Parts) -> bool:
        if not has_changed(value, parts):
            return False
        old, now = set(map(id, (*parts, *parts.values()))), parts_of(value) or {}
        return any(map(self._is_leftover, tensors_in([x for x in (*now, *now.values()) if id(x) not in old])))

    def changed(self) -> list[tuple[Any, Parts]]:
        """The values that `restore` would refill, with their saved parts. For an object, that is its `__dict__`."""
        held = [(value, parts) for value, parts in self._held if has_changed(value, parts)]
        held += [(value, {}) for value in self._empty if value]
        return held + [(value, parts) for _, value, parts in self._in_code if self._has_leftover(value, parts)]

    def restore(self, changed: list[tuple[Any, Parts]] | None = None) -> None:
        """Undo all changes. Pass the result of `changed`, if it is still current, to avoid a second search."""
        undo(self.changed() if changed is None else changed)
        for rewind in self._rewinders:
            rewind()

    def missed(self, *, logs: bool) -> list[str]:
        """After `restore`: the names of what is not as it was. Unless `logs`, a list that only grew is left out."""
        names = [
            name
            for name, value, parts in self._in_code
            if has_changed(value[: len(parts)] if isinstance(value, list) and not logs else value, parts)
        ]
        mentions = [names_in(function.__code__) for function in self._code.functions]
        for name, iterator, position in self._iterators:
            is_read = any(name in each and not each.isdisjoint(("next", "__next__")) for each in mentions)
            if _position(iterator) != position or (position is None and is_read):
                names.append(name)
        return sorted(set(names))


def _position(iterator: Any) -> Any:
    """Something that changes whenever `iterator` moves on. None if there is no such thing."""
    if isinstance(iterator, itertools.count):
        return repr(iterator)
    if isinstance(iterator, GeneratorType):
        return None if iterator.gi_frame is not None else "finished"
    return operator.length_hint(iterator) if hasattr(iterator, "__length_hint__") else None
