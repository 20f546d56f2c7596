"""A wrapped call: the mode under which the user's Python runs once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from abreast import _torch
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in


class _Thread(threading.local):
    call: Transform | None = None


_thread = _Thread()


def current_transform() -> Transform | None:
    """The innermost wrapped call on this thread."""
    return _thread.call


def set_current_transform(call: Transform | None) -> None:
    _thread.call = call


class suspended:
    """Context manager: run a block as if there were no wrapped call. A class, since a generator is slower."""

    def __enter__(self) -> None:
        self._call, _thread.call = _thread.call, None

    def __exit__(self, *exception: object) -> None:
        _thread.call = self._call


class _Mode(TorchFunctionMode):
    def __init__(self, call: Transform) -> None:
        self.call = call

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is None or _torch.mode_stacks()[0]:  # An interrupt inside `no_modes` leaves none to pop.
            super().__exit__(*exception)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _thread.call is not self.call:
            return func(*args, **(kwargs or {}))
        op = Op(func, args, kwargs or {})
        for kind in types:
            if hasattr(kind, "dispatch_op"):
                return self.call.shelled(kind, op)
        return self.call.plain(op)


class Transform:
    """Sees every operation of one top-level call, and holds all that is cached for it. Each capability has a subclass.

    Its methods run with the mode off, so the torch functions that they call do not come back to it.
    """

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the thread's current call. It may be entered again later, on any thread."""
        from abreast._dispatch.gates import install

        install()
        outer, _thread.call = _thread.call, self
        try:
            with self.listening():
                yield
        finally:
            _thread.call = outer

    def listening(self) -> AbstractContextManager[Any]:
        """Turn the mode on again inside a rule, which otherwise runs with it off."""
        return _Mode(self)

    def plain(self, op: Op) -> Any:
        """Run an operation that has no split or stacked argument."""
        return op.run()

    def shelled(self, kind: Any, op: Op) -> Any:
        """Run an operation with an argument of the Shell subclass `kind`."""
        return kind.dispatch_op(op)

    def opaque(self, op: Op, owner: Any) -> Any:
        """Run code that must not meet a shell inside, and has no shell among its arguments.

        `owner` is a custom autograd Function, or a scripted function or method.
        """
        with suspended():
            result = op.run()
        if torch.is_grad_enabled() and any(hasattr(tensor, "dispatch_op") for tensor in tensors_in(result)):
            raise RuntimeError(
                f"{getattr(owner, '__name__', owner)} used a split or stacked tensor that is not among its arguments, "
                "so its gradient would be lost. Pass that tensor as an argument."
            )
        return result

    def nested(self, op: Op) -> Any:
        """Run another wrapper's call, made from inside this one. `op.func` must get no shell of this call."""
        with suspended():
            return op.run()

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        """Called as a checkpointed region starts. Returns the context for running the region again, in backward.

        The second run must save the same tensors in the same order, though the call has ended and its caches are gone.
        """
        return self.active
