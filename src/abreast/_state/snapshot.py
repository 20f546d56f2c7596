"""The Python state that a model and its arguments hold, so that a run of its code can be undone."""

from __future__ import annotations

import io
import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from abreast._ops.operands import ATOMS, tensors_in
from abreast._state.variables import Reach, Variable, is_users_class, names_in

# How far to follow attributes of objects that are not modules: far enough for a cache and its layers. Beyond lies the
# rest of the program, such as a trainer and its data.
_HOPS = 2
# A longer container is a vocabulary or a data set. It is restored, but its items are not looked into.
_MOST_ITEMS = 10_000
_REWINDABLE: tuple[type, ...] = type(iter([])), type(iter(()))


def content_of(container: Any) -> list[Any]:
    """A container's items. For a dict, its keys and then its values."""
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return container.content() if isinstance(container, Variable) else list(container)


def refill(container: Any, content: list[Any]) -> None:
    """The inverse of `content_of`. A dict is never empty on the way, as it may be a module that others are reading."""
    if isinstance(container, dict):
        items = dict(zip(content[: len(content) // 2], content[len(content) // 2 :], strict=True))
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            container[key] = item
        for key in items if list(container) != list(items) else ():
            container[key] = container.pop(key)
    elif isinstance(container, Variable):
        container.fill(content)
    else:
        container.clear()
        container.update(content) if isinstance(container, set) else container.extend(content)


def _differs(container: Any, content: list[Any]) -> bool:
    if not container:
        return bool(content)
    now = content_of(container)
    return len(now) != len(content) or any(map(operator.is_not, now, content))


def _has_state(value: Any) -> bool:
    if isinstance(value, (Tensor, ModuleType)) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, SimpleNamespace) or type(value).__module__.partition(".")[0] not in sys.stdlib_module_names


def _rewinder(value: Any, numpy: Any) -> Callable[[], object] | None:
    """If `value` is one of Python's or NumPy's generators, the way back to its present state."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if numpy and isinstance(value, numpy.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if numpy and (value is numpy or isinstance(value, numpy.RandomState)):
        return partial(value.set_state, value.get_state(legacy=False))
    return None


def _position(iterator: Any) -> Any:
    """Something that changes whenever `iterator` moves on. None if there is no telling."""
    if isinstance(iterator, itertools.count):
        return repr(iterator)
    if isinstance(iterator, GeneratorType):
        return None if iterator.gi_frame is not None else "finished"
    return operator.length_hint(iterator) if hasattr(iterator, "__length_hint__") else None


class Snapshot:
    """Of the containers and attributes that `roots` lead to, and of Python's and NumPy's generators.

    What only the code of `method` leads to, such as a global, is the program's. It often goes with an effect that has
    no way back, such as a started thread. So it is put back only if it has come to hold a tensor that `is_leftover`.
    """

    def __init__(self, roots: Iterable[Any], method: str, is_leftover: Callable[[Tensor], bool]) -> None:
        self._numpy, self._is_leftover = sys.modules.get("numpy.random"), is_leftover
        self._containers: list[tuple[Any, list[Any]]] = []
        self._outer: list[tuple[str, Any, list[Any]]] = []
        self._iterators: list[tuple[str, Any, Any]] = []
        self._rewinders: list[Callable[[], object]] = [partial(random.setstate, random.getstate())]
        #: Those that were found. They are not restored.
        self.torch_generators: list[torch.Generator] = []
        self._seen: dict[int, Any] = {}
        # Each is a value, the name that led to it, and the hops so far.
        self._own_queue = deque((root, "an argument", 0) for root in (*roots, self._numpy))
        outer_queue = self._outer_queue = deque[tuple[Any, str, int]]()
        self._reach = Reach({method, "forward", "__call__"}, lambda name, x: outer_queue.append((x, name, 0)))
        while self._own_queue or outer_queue:
            is_own = bool(self._own_queue)
            self._visit(*(self._own_queue if is_own else outer_queue).popleft(), is_own)

    def _visit(self, value: Any, name: str, hops: int, is_own: bool) -> None:
        if id(value) in self._seen or type(value) in ATOMS:
            return
        self._seen[id(value)], queue = value, self._own_queue if is_own else self._outer_queue
        if isinstance(value, (dict, list, set, deque, tuple, Variable)):
            content = content_of(value)
            if not isinstance(value, tuple):
                self._containers.append((value, content)) if is_own else self._outer.append((name, value, content))
            if 0 < len(content) <= _MOST_ITEMS:
                queue.extend((item, name, hops) for item in content if type(item) not in ATOMS)
        elif isinstance(value, nn.Module):
            if is_own or "_wrapped" not in vars(value):
                self._open(value, hops, True)
        elif isinstance(value, (FunctionType, MethodType, partial)):
            self._reach.add_code(value)
        elif isinstance(value, type):
            self._reach.add_class(value)
        elif isinstance(value, torch.Generator):
            self.torch_generators.append(value)
        elif rewind := _rewinder(value, self._numpy):
            self._rewinders.append(rewind)
        elif isinstance(value, Iterator) and not is_users_class(type(value)) and not isinstance(value, io.IOBase):
            self._add_iterator(name, value)
        elif hops < _HOPS and _has_state(value):
            # Torch's own objects, such as an optimizer, have no effect beyond their attributes.
            self._open(value, hops + 1, is_own or type(value).__module__.startswith("torch."))

    def _open(self, value: Any, hops: int, is_own: bool) -> None:
        state, queue = vars(value), self._own_queue if is_own else self._outer_queue
        self._seen[id(state)], content = state, content_of(state)
        self._containers.append((state, content)) if is_own else self._outer.append(
            (type(value).__name__, state, content)
        )
        queue.extend((item, key, hops) for key, item in list(state.items()) if type(item) not in ATOMS)
        self._reach.add_class(type(value))

    def _add_iterator(self, name: str, iterator: Any) -> None:
        if isinstance(iterator, _REWINDABLE) and len(state := iterator.__reduce__()) == 3:
            self._rewinders.append(partial(iterator.__setstate__, state[2]))  # type: ignore[attr-defined]
        self._iterators.append((name, iterator, _position(iterator)))

    def _stale(self) -> list[tuple[Any, list[Any]]]:
        outer = [
            (container, content) for _, container, content in self._outer if self._has_leftover(container, content)
        ]
        return [*(each for each in self._containers if _differs(*each)), *outer]

    def _has_leftover(self, container: Any, content: list[Any]) -> bool:
        old = set(map(id, content))
        return any(map(self._is_leftover, tensors_in([x for x in content_of(container) if id(x) not in old])))

    def changed(self) -> list[Any]:
        """The containers that `restore` would refill. An object's is its `__dict__`."""
        return [container for container, _ in self._stale()]

    def restore(self) -> None:
        for container, content in self._stale():
            refill(container, content)
        for rewind in self._rewinders:
            rewind()

    def missed(self, *, logs: bool) -> list[str]:
        """After `restore`: the names of what is not as it was. Unless `logs`, a list that only grew is left out."""
        names = [
            name
            for name, container, content in self._outer
            if _differs(container, content)
            and (logs or not isinstance(container, list) or _differs(container[: len(content)], content))
        ]
        mentions = [names_in(function.__code__) for function in self._reach.functions]
        for name, iterator, position in self._iterators:
            is_read = any(name in each and not each.isdisjoint(("next", "__next__")) for each in mentions)
            if _position(iterator) != position or (position is None and is_read):
                names.append(name)
        return sorted(set(names))
