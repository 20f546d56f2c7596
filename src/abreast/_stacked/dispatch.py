"""How an operation on stacked tensors finds its rule, or else the fallback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import Decline
from abreast._dispatch.stack import MEMBERS
from abreast._dispatch.transform import Transform
from abreast._ops.op import Op
from abreast._stacked import fallback
from abreast._stacked.failures import after_failure
from abreast._stacked.journal import Journal
from abreast._stacked.tensor import FINAL, REFUSALS, RULES, Stacked

# What a mistake in a rule raises. Anything else, such as a signal handler's error or a warning, is not the rule's.
_FAULTS = (*REFUSALS, AttributeError, LookupError, ArithmeticError, NameError)


class StackedRules(Transform):
    """The part of every members transform that runs operations on stacked tensors.

    By itself it is the idle one, for a stacked tensor that has outlived its call. Rules tell their transform what a
    fused call must know, so it has those methods too, and they do nothing.
    """

    level = MEMBERS
    #: Whether this is a fused attempt at a call. Only that can start again, member by member.
    attempting = False
    #: Why and where the members first diverged. The model's own `except:` may have swallowed the exception.
    divergence: tuple[str, tuple[str, int]] | None = None
    journal: Journal | None = None

    def shelled(self, op: Op) -> Any:
        return self.run_rule(op)

    def run_rule(self, op: Op) -> Any:
        rule = RULES.get(op.func)
        if rule is None:
            return fallback.fallback(op)
        if op.kwargs and "inplace" not in op.kwargs:  # Only Python functions have it, and they spell alike.
            op = op.respelled()
        failure = None
        try:
            result = rule(op) if op.kwargs.get("out") is None else _into(rule, op)
        except Decline:
            result = NotImplemented
        except _FAULTS as error:
            if rule in FINAL or isinstance(error, torch.OutOfMemoryError):
                raise
            failure = f"{type(error).__name__}: {error}"
        if failure is not None:  # Outside the handler, so that the user's traceback shows no stack's shape.
            return after_failure(op, failure)
        return fallback.fallback(op) if result is NotImplemented else result

    def caught(self, op: Op) -> Any:
        """Run an operation that came from C++."""
        return fallback.fallback(op)

    def opaque(self, op: Op, owner: Any) -> Any:
        if Stacked in map(type, op.tensors()):
            return fallback.opaque(self.handed_down(op, owner), owner)
        return super().opaque(op, owner)

    def diverged(self, reason: str, where: tuple[str, int] | None = None) -> BaseException:
        """What to raise where the members cannot go on as one."""
        return RuntimeError(
            f"This tensor stands for one value in each member, and {reason}. "
            "Use abreast.gather(x), which has a leading member axis."
        )

    def note_false_copy(self, copy: Tensor, source: Tensor) -> None:
        """The stack `copy` was made from `source` where a lone member might have had a view."""

    def note_needless_copy(self, copy: Stacked) -> None:
        """A lone member might have had the very tensor that `copy` was made from, as from `x.contiguous()`."""

    def note_hook(self, hook: Any) -> None:
        """A member has put a gradient hook on a tensor."""

    def note_draws(self) -> None:
        """Code that is not looked into may have drawn random numbers."""

    def before_backward(self, roots: list[Tensor], inputs: list[Any] | None = None) -> None:
        """A member is about to differentiate: by `inputs` if they are given, and else into `.grad`."""

    def before_opaque(self, op: Op, name: str) -> None:
        """A Function or scripted code is about to run for each member."""

    def protect(self, tensor: Any) -> None:
        """A stacked tensor is about to be written."""


Stacked.idle = StackedRules


def _into(rule: Callable[[Op], Any], op: Op) -> Any:
    """A rule's result, written to the `out` argument if it fits as it is."""
    out, rest = op.kwargs["out"], op.like(kwargs={key: x for key, x in op.kwargs.items() if key != "out"})
    result = rule(rest) if type(out) is Stacked and any(type(x) is Stacked for x in rest.tensors()) else None
    if type(result) is not Stacked or (result.shape, result.dtype) != (out.shape, out.dtype) or result.requires_grad:
        return NotImplemented
    out.stack.copy_(result.stack)
    return out
