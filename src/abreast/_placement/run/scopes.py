"""Tells a call which module is running, for the few modules where that matters."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from abreast import _torch
from abreast._dispatch.stack import PLACE, running
from abreast._dispatch.transform import Transform
from abreast._ops.op import Op
from abreast._state.objects import Leaf

_lock = threading.RLock()


class ModuleTransform(Transform):
    """A call that is told of the modules given to `watching`."""

    level = PLACE

    def module(self, module: nn.Module, op: Op, /) -> Any:
        """Run `op`, which is a call of `module`. The mode is on."""
        raise NotImplementedError


@contextmanager
def ending_with(undo: Callable[[], object]) -> Iterator[None]:
    """Run `undo` after a block, and to its end even if Ctrl-C arrives in it. It must bear being run twice."""
    try:
        yield
    finally:
        try:
            undo()
        except BaseException:
            undo()
            raise


class _Gate:
    """Stands where a module keeps its compiled call. Outside a `ModuleTransform`, the module runs as it always does.

    A hook would not do: it cannot surround the call, it would be pickled, and it turns off attention's fast path.
    """

    __slots__ = ("compiled", "module", "watched", "watchers")

    def __init__(self, module: nn.Module) -> None:
        self.module, self.compiled = module, getattr(module, _torch.COMPILED_CALL)
        # An Ensemble runs a copy of this gate, whose `module` is a shadow. No map looks into a Leaf.
        self.watched = Leaf([module])
        self.watchers: set[object] = set()  # Calls on several threads may watch one module.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, op = running(ModuleTransform), Op(self.compiled or _torch.uncompiled_call(self.module), args, kwargs)
        return call.module(self.watched[0], op) if call is not None else op.run()


@contextmanager
def watching(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Send each call of these modules to the current `ModuleTransform`."""
    modules, watcher, name = list(modules), object(), _torch.COMPILED_CALL

    def leave() -> None:
        with _lock:
            for module in modules:
                if isinstance(gate := vars(module).get(name), _Gate):
                    gate.watchers.discard(watcher)
                    if not gate.watchers:
                        vars(module).pop(name) if gate.compiled is None else vars(module).update({name: gate.compiled})

    with ending_with(leave):
        with _lock:
            for module in modules:
                gate = vars(module).get(name)
                if not isinstance(gate, _Gate) or gate.module is not module:
                    gate = vars(module)[name] = _Gate(module)
                gate.watchers.add(watcher)
        yield


def ungated(module: nn.Module) -> Any:
    """The module's own compiled call, or None, though a call may be watching it."""
    gate = vars(module).get(_torch.COMPILED_CALL)
    return gate.compiled if isinstance(gate, _Gate) else gate
