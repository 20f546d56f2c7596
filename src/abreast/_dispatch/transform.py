"""`Transform`: the base of everything that changes how the torch calls of the user's code run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from abreast._dispatch import gates
from abreast._dispatch.shell import LEVELS
from abreast._dispatch.stack import Mode, current_transform, no_modes, suspended, thread
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in


class Transform(Mode):
    """Sees every operation inside `active()`, and holds what is cached for that one call of a wrapper.

    A subclass sets `level`, and overrides the methods that it needs: by default, each hands on to the transform below.
    They run with this transform's mode off, so the torch functions that they call go to that one too.
    """

    def active(self) -> AbstractContextManager[None]:
        """Push this transform, hiding any at or above its level. It may be pushed again later, on any thread."""
        gates.install()
        return _Pushed(self)

    def listening(self) -> AbstractContextManager[Any]:
        """Turn the mode on again inside one of the methods below."""
        return self

    def plain(self, op: Op) -> Any:
        """Run an operation that has none of this transform's own tensors among its arguments."""
        return op.run()

    def shelled(self, op: Op) -> Any:
        """Run an operation that has one. Only a transform with a `Shell` class of its own gets these."""
        raise NotImplementedError

    def opaque(self, op: Op, owner: Any) -> Any:
        """Run code that ignores `__torch_function__`: `owner` is an autograd Function, or is scripted.

        That code must not be given this transform's own tensors, as their gradients would be lost.
        """
        with suspended(self.level):
            result = self.handed_down(op, owner).run()
        if torch.is_grad_enabled() and any(LEVELS.get(type(x)) == self.level for x in tensors_in(result)):
            raise RuntimeError(
                f"{getattr(owner, '__name__', owner)} used a split or stacked tensor that is not among its arguments, "
                "so its gradient would be lost. Pass that tensor as an argument."
            )
        return result

    def handed_down(self, op: Op, owner: Any) -> Op:
        """An `op` that `opaque` was given, changed so that running it calls `opaque` of the transform below."""
        return op.like(partial(_opaque_below, self.level, owner, op.func))

    def nested(self, op: Op) -> Any:
        """Run a call of another wrapper that cannot run on top of this transform, and must get none of its tensors."""
        with suspended(self.level):
            return op.run()

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        """Called as a checkpointed region starts. Returns the context for running the region again, in backward.

        The second run must save the same tensors in the same order, though the call has ended and its caches are gone.
        """
        return self.active

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self not in thread.stack:
            return func(*args, **(kwargs or {}))
        if (func is torch.einsum or func is torch.meshgrid) and args and type(args[-1]) in (list, tuple):
            with self:  # Torch has not looked into the list for `types`.
                return func(*args[:-1], *args[-1], **(kwargs or {}))
        handle = self.plain
        for kind in types:
            level = LEVELS.get(kind, -1)
            if level == self.level:
                handle = self.shelled
            elif level > self.level:
                return self._for_a_higher_rule(kind, Op(func, args, kwargs or {}))
        return handle(Op(func, args, kwargs or {}, self))

    def _for_a_higher_rule(self, kind: Any, op: Op) -> Any:
        """A rule further up has used one of its own tensors. Its transform goes first, and this one must come next."""
        if (owner := kind.transform()) not in thread.stack:  # The tensor is left over from an earlier call.
            return kind.dispatch_op(op)
        op.transform = owner
        with self:
            return owner.shelled(op)


class _Pushed:
    """A class, because a generator would cost a small call a twentieth of its time."""

    def __init__(self, transform: Transform) -> None:
        self._transform, self._mode = transform, transform.listening()

    def __enter__(self) -> None:
        stack, level = thread.stack, self._transform.level
        self._outer = stack
        thread.stack = (*(stack and [each for each in stack if each.level < level]), self._transform)
        self._mode.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._mode.__exit__(*exception)
        thread.stack = self._outer


def call_at(level: int, op: Op) -> Any:
    """Run `op`, a call of a wrapper, once each transform at or above `level` has made way for it."""
    if (top := current_transform()) is None or top.level < level:
        return op.run()
    with no_modes(top.level):
        return top.nested(Op(partial(_call_again, level, op.func), op.args, op.kwargs, top))


def _call_again(level: int, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_at(level, Op(func, args, kwargs))


def _opaque_below(level: int, owner: Any, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return gates.opaque(owner, func, args, kwargs, level)
