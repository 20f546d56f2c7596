"""Intercepts the calls of chosen modules, so that a transform knows which module is running."""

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
from abreast._state.modules import assign
from abreast._state.objects import Leaf
from abreast._state.variables import Missing

_lock = threading.RLock()


class ModuleTransform(Transform):
    """A transform whose `module` method runs each call of the modules given to `intercepting`."""

    level = PLACE

    def module(self, module: nn.Module, op: Op, /) -> Any:
        """Run `op`, which is a call of `module`. Unlike the other methods, it runs with this transform's mode on."""
        raise NotImplementedError


@contextmanager
def cleanup(undo: Callable[[], object]) -> Iterator[None]:
    """Run `undo` after a block. If Ctrl-C interrupts `undo`, run it again, so it must be idempotent."""
    try:
        yield
    finally:
        try:
            undo()
        except BaseException:
            undo()
            raise


class _Interceptor:
    """Put in the attribute that `Module.compile` sets. With no `ModuleTransform` running, it only calls the module.

    A forward hook cannot wrap the whole call, would be pickled with the model, and turns off attention's fast path.
    """

    __slots__ = ("compiled", "module", "real", "users")

    def __init__(self, module: nn.Module) -> None:
        self.module, self.compiled = module, getattr(module, _torch.COMPILED_CALL)
        # An Ensemble copies this object and replaces `module` by its shadow. The Leaf keeps the real module.
        self.real = Leaf([module])
        self.users: set[object] = set()  # Calls on several threads may intercept one module.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, op = running(ModuleTransform), Op(self.compiled or _torch.uncompiled_call(self.module), args, kwargs)
        return call.module(self.real[0], op) if call is not None else op.run()


@contextmanager
def intercepting(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Send each call of these modules to the current `ModuleTransform`."""
    modules, user, name = list(modules), object(), _torch.COMPILED_CALL

    def remove() -> None:
        with _lock:
            for module in modules:
                if isinstance(found := vars(module).get(name), _Interceptor):
                    found.users.discard(user)
                    if not found.users:
                        assign(vars(module), name, Missing if found.compiled is None else found.compiled)

    with cleanup(remove):
        with _lock:
            for module in modules:
                found = vars(module).get(name)
                if not isinstance(found, _Interceptor) or found.module is not module:
                    found = vars(module)[name] = _Interceptor(module)
                found.users.add(user)
        yield


def own_compiled_call(module: nn.Module) -> Any:
    """The module's own compiled call, or None, even while the module is being intercepted."""
    found = vars(module).get(_torch.COMPILED_CALL)
    return found.compiled if isinstance(found, _Interceptor) else found
