"""Tells a call which module is running, for the few modules where that matters."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from abreast._core import private
from abreast._core.call import Call, current_call
from abreast._core.op import Op

_lock = threading.Lock()
# Calls on several threads may watch one module. The last to end puts it back as it was.
_watched: dict[nn.Module, tuple[int, Callable[[], None]]] = {}


class ScopedCall(Call):
    """A call that is told of the modules given to `watching`."""

    def module(self, module: nn.Module, op: Op) -> Any:
        """Run `op`, which is a call of `module`. The mode is on."""
        raise NotImplementedError


def _gate(module: nn.Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = current_call()
    return call.module(module, Op(run, args, kwargs)) if isinstance(call, ScopedCall) else run(*args, **kwargs)


@contextmanager
def watching(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Send each call of these modules to the current `ScopedCall`."""
    modules = list(modules)
    with _lock:
        for module in modules:
            count, undo = _watched.get(module) or (0, private.divert_module(module, _gate))
            _watched[module] = count + 1, undo
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                count, undo = _watched.pop(module)
                if count > 1:
                    _watched[module] = count - 1, undo
                else:
                    undo()
