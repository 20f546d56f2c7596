"""How an operation on stacked tensors finds its rule, or else the fallback."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.rules import Decline, Rule, require
from abreast._dispatch.stack import MEMBERS
from abreast._dispatch.transform import Transform
from abreast._ops.op import Op
from abreast._stacked import fallback
from abreast._stacked.failures import after_failure
from abreast._stacked.journal import Journal
from abreast._stacked.tensor import REFUSALS, RULES, Stacked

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
    divergence: tuple[str, tuple[str, int], Sequence[Hashable]] | None = None
    journal: Journal | None = None
    #: Whether the call may have drawn random numbers.
    has_drawn = False

    def shelled(self, op: Op) -> Any:
        return self.run_rule(op)

    def run_rule(self, op: Op) -> Any:
        entry = RULES.get(op.func)
        if entry is None:
            return fallback.fallback(op)
        if op.kwargs and "inplace" not in op.kwargs:  # Only Python functions have it, and they spell alike.
            op = op.respelled()
        try:
            return entry.rule(op) if op.kwargs.get("out") is None else _into(entry.rule, op)
        except Decline:
            failure = None
        except _FAULTS as error:
            if entry.raises or isinstance(error, torch.OutOfMemoryError) or _torch.is_exporting():
                raise
            failure = f"{type(error).__name__}: {error}"
        # Outside the handlers, so that the user's traceback shows no stack's shape.
        return fallback.fallback(op) if failure is None else after_failure(op, failure)

    def caught(self, op: Op) -> Any:
        """Run an operation that came from C++."""
        return fallback.fallback(op)

    def opaque(self, op: Op, owner: Any) -> Any:
        if Stacked in map(type, op.tensors()):
            return fallback.opaque(self.handed_down(op, owner), owner)
        return super().opaque(op, owner)

    def diverged(
        self, reason: str, where: tuple[str, int] | None = None, keys: Sequence[Hashable] = ()
    ) -> BaseException:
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


def _into(rule: Rule, op: Op) -> Any:
    """A rule's result, written to the `out` argument if it fits as it is."""
    out, rest = op.kwargs["out"], op.like(kwargs={key: x for key, x in op.kwargs.items() if key != "out"})
    require(type(out) is Stacked and Stacked in map(type, rest.tensors()))
    result = rule(rest)
    require(type(result) is Stacked and (result.shape, result.dtype) == (out.shape, out.dtype))
    require(not result.requires_grad)
    out.stack.copy_(result.stack)
    return out
