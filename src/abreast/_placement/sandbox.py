"""Lets a model's Python run for measurement, and leave no mark."""

from __future__ import annotations

import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.devices import CPU
from abreast._placement import ambient

# How far to follow attributes of objects that are not modules: far enough for a cache and its layers. Beyond lies the
# rest of the program, such as a trainer and its data.
_HOPS = 2
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def _refill(container: Any, content: list[Any]) -> None:
    now = _content(container)
    if len(now) == len(content) and all(a is b for a, b in zip(now, content, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(content[::2], content[1::2], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def _content(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _has_state(value: Any) -> bool:
    if isinstance(value, (Tensor, type, ModuleType)) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, SimpleNamespace) or type(value).__module__.partition(".")[0] not in sys.stdlib_module_names


@contextmanager
def _restoring(roots: Iterable[Any]) -> Iterator[None]:
    """Undo what a block does to the containers, attributes and generators that `roots` lead to."""
    seen: dict[int, Any] = {}
    undo: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
    queue = deque((root, 0) for root in roots)
    while queue:
        value, hops = queue.popleft()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Generator):
            undo.append((value.set_state, (value.get_state(),)))
        elif isinstance(value, random.Random):
            undo.append((value.setstate, (value.getstate(),)))
        elif isinstance(value, (dict, list, set, deque, tuple)):
            content = _content(value)
            if not isinstance(value, tuple):
                undo.append((_refill, (value, content)))
            queue.extend((item, hops) for item in content)
        elif isinstance(value, nn.Module):
            queue.append((vars(value), hops))
        elif hops < _HOPS and _has_state(value):
            queue.append((vars(value), hops + 1))
    try:
        yield
    finally:
        for function, arguments in undo:
            function(*arguments)


@contextmanager
def _same_random_state(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(ambient.drawing_from(ambient.generators_of({CPU, device})))
        stack.callback(ambient.set_python_generators, ambient.python_generators())
        yield


def _is_the_users(hook: Any) -> bool:
    """Torch's own hooks compute weights, as for spectral norm or pruning."""
    return not (getattr(hook, "__module__", None) or "").startswith("torch.nn.utils.")


def has_user_hooks(model: nn.Module) -> bool:
    """Whether `sandbox(hooks=False)` would silence anything."""
    tables = (table for module in model.modules() for table in private.hook_tables(module))
    return any(_is_the_users(hook) for table in tables for hook in table.values())


@contextmanager
def sandbox(model: nn.Module, arguments: Any, device: torch.device, *, hooks: bool) -> Iterator[None]:
    """Afterwards, the model's and the arguments' attributes and all random state are as before.

    Tensors are not protected: the block must work on stand-ins. Unless `hooks`, the user's hooks do not run.
    """
    with _restoring([model, arguments]), _same_random_state(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real call will give them.
        for module in model.modules():
            for table in () if hooks else private.hook_tables(module):
                for key in [key for key, hook in table.items() if _is_the_users(hook)]:
                    del table[key]
        yield


@contextmanager
def standing_in(model: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside a sandbox, replace each parameter and buffer."""
    tables = [table for module in model.modules() for table in private.own_tensors(module)]
    originals = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # It would read the stand-ins' addresses.
            vars(module)["flatten_parameters"] = lambda: None
    try:
        for table, name, tensor in originals:
            table[name] = stand_in(tensor)
        yield
    finally:
        for table, name, tensor in originals:  # A scripted module's tables are out of the sandbox's reach.
            table[name] = tensor
