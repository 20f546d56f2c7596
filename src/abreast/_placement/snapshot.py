"""The Python state that a model and its arguments hold, so that a run of its code can be undone."""

from __future__ import annotations

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core.tree import ATOMS

# How far to follow attributes of objects that are not modules: far enough for a cache and its layers. Beyond lies the
# rest of the program, such as a trainer and its data.
_HOPS = 2
# A longer container is a vocabulary or a data set. It is restored, but its items are not looked into.
_MOST_ITEMS = 10_000


def content_of(container: Any) -> list[Any]:
    """A container's items. For a dict, its keys and then its values."""
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def refill(container: Any, content: list[Any]) -> None:
    """The inverse of `content_of`."""
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(content[: len(content) // 2], content[len(content) // 2 :], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def _differs(container: Any, content: list[Any]) -> bool:
    if not container:
        return bool(content)
    now = content_of(container)
    return len(now) != len(content) or any(map(operator.is_not, now, content))


def _has_state(value: Any) -> bool:
    if isinstance(value, (Tensor, type, ModuleType)) or not hasattr(value, "__dict__"):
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


class Snapshot:
    """Of the containers and attributes that `roots` lead to, and of Python's and NumPy's generators.

    Tensors' values, globals, closures and iterators are out of its reach.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        numpy = sys.modules.get("numpy.random")
        self._containers: list[tuple[Any, list[Any]]] = []
        self._rewinders: list[Callable[[], object]] = [partial(random.setstate, random.getstate())]
        #: Those that were found. They are not restored.
        self.torch_generators: list[torch.Generator] = []
        seen: dict[int, Any] = {}
        queue = deque((root, 0) for root in (*roots, numpy))
        while queue:
            value, hops = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, (dict, list, set, deque, tuple)):
                content = content_of(value)
                if not isinstance(value, tuple):
                    self._containers.append((value, content))
                if 0 < len(value) <= _MOST_ITEMS:
                    queue.extend((item, hops) for item in content if type(item) not in ATOMS)
            elif isinstance(value, nn.Module):
                queue.append((vars(value), hops))
            elif isinstance(value, torch.Generator):
                self.torch_generators.append(value)
            elif rewind := _rewinder(value, numpy):
                self._rewinders.append(rewind)
            elif hops < _HOPS and _has_state(value):
                queue.append((vars(value), hops + 1))

    def changed(self) -> list[Any]:
        """The containers that hold something else now. An object's is its `__dict__`."""
        return [container for container, content in self._containers if _differs(container, content)]

    def restore(self) -> None:
        for container, content in self._containers:
            if _differs(container, content):
                refill(container, content)
        for rewind in self._rewinders:
            rewind()
