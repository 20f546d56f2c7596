"""The stacked tensor: it reports one member's shape, and holds [N, *shape]."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._dispatch import gates
from abreast._dispatch.rules import Rules
from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import MEMBERS, in_members
from abreast._explain.report import user_line
from abreast._ops.operands import map_operands

RULES = Rules()

#: What torch raises for arguments that it does not take.
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
#: Members run in groups only if those have two on average.
FEWEST_TO_GROUP = 4


class Diverged(BaseException):
    """The members cannot go on as one. Not an `Exception`, so that the model's own `except` does not swallow it.

    If there are `keys`, one for each member, those with equal keys could have gone on together.
    """

    #: Whether any of the model's code had run by then.
    has_run = True

    def __init__(self, reason: str, where: tuple[str, int] | None = None, keys: Sequence[Hashable] = ()) -> None:
        super().__init__(reason)
        self.reason, self.where, self.keys = reason, where or user_line(), keys


class Stacked(Shell):
    """`stack[i]` is this tensor's value in member i."""

    level, rules = MEMBERS, RULES
    stack: Tensor

    def parts(self) -> list[Tensor]:
        return [self.stack]

    def rebuilder(self) -> Callable[[Sequence[Tensor]], Stacked]:
        return lambda parts: wrap(parts[0])

    def full_tensor(self, device: torch.device | None = None) -> Tensor:
        return send(self.stack, device or self.device, copy=True)

    def memory_owner(self) -> Tensor:
        return self.stack

    def hold(self, stack: Tensor) -> Stacked:
        """Stand for `stack` from now on."""
        vars(self).update(stack=stack, shape=stack.shape[1:], ndim=stack.ndim - 1, dtype=stack.dtype)
        vars(self)["device"] = stack.device
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        except RuntimeError:
            if not cls.transform().attempting:
                raise
        raise diverged(f"{func} is given a member's tensor by code that bypasses __torch_function__")

    def __repr__(self) -> str:  # type: ignore[override]
        with _torch.no_interception():
            return f"one of {len(self.stack)} members' {self.stack!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Stacked:
        with _torch.no_interception():
            copy = wrap(self.stack.detach().clone().requires_grad_(self.stack.requires_grad and self.stack.is_leaf))
        vars(copy).update({key: value for key, value in vars(self).items() if key != "stack"})
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        if in_members():
            raise cannot_save()
        return _restore, (self.stack.detach(),)


def diverged(reason: str, keys: Sequence[Hashable] = ()) -> BaseException:
    """What to raise where members cannot go on as one, for code that is no rule and so has no `op.transform`."""
    return Stacked.transform().diverged(reason, keys=keys)


def cannot_save() -> RuntimeError:
    return RuntimeError(
        "A member's method cannot save its tensors while it runs for all members at once. Save ensemble.state_dict(), "
        "or call the method on ensemble.member(i)."
    )


def cannot_resize(what: str) -> RuntimeError:
    return RuntimeError(
        "A member's method, or a function given to apply, cannot resize, add or replace parameters while they are "
        f"stacked, but this one {what}. Call it on each ensemble.member(i), and build a new Ensemble from those."
    )


def _restore(stack: Tensor) -> Stacked:
    gates.install()
    return wrap(stack)


def wrap(stack: Tensor) -> Stacked:
    """The stacked tensor that holds `stack`."""
    shape, dtype = stack.shape[1:], stack.dtype
    tensor = _torch.new_shell(Stacked, shape, None, dtype)
    tensor.__dict__ = {"stack": stack, "shape": shape, "ndim": len(shape), "dtype": dtype, "device": stack.device}
    return tensor


OWN_ATTRIBUTES = frozenset({"stack", "shape", "ndim", "dtype", "device", "_is_param"})


def has_marks(tensor: Tensor) -> bool:
    return not OWN_ATTRIBUTES.issuperset(vars(tensor))


def marks_of(tensor: Tensor) -> dict[str, Any]:
    """The attributes that a user has put on a tensor, such as `weight.no_decay`."""
    own = OWN_ATTRIBUTES | tensor.fields if isinstance(tensor, Shell) else OWN_ATTRIBUTES
    return {name: value for name, value in vars(tensor).items() if name not in own}


def wrap_all(result: Any) -> Any:
    """An operator's result, with each tensor wrapped."""
    return wrap(result) if type(result) is Tensor else map_operands(wrap, result)


def rewrap(result: Tensor, source: Any) -> Tensor:
    """`wrap`, but `source` itself where an operator gave back the stack that it was handed."""
    return source if type(source) is Stacked and result is source.stack else wrap(result)


def stack_of(tensor: Any, count: int) -> Any:
    """[N, *shape] for a stacked or a plain tensor, without a copy. None stays None."""
    if type(tensor) is Stacked:
        return tensor.stack
    return None if tensor is None else tensor.expand(count, *tensor.shape)


def stack_or_plain(tensor: Tensor) -> Tensor:
    """The stack of a stacked tensor, and any other tensor as it is."""
    return tensor.stack if type(tensor) is Stacked else tensor


def count_of(*values: Any) -> int:
    """N, from the first stacked tensor among `values`."""
    for value in values:
        if type(value) is Stacked:
            return value.stack.shape[0]
    raise ValueError("None of the operands is stacked.")


def aligned(tensor: Any, ndim: int) -> Any:
    """What broadcasts against [N, *shape of `ndim` axes] as `tensor` does against that shape."""
    if type(tensor) is not Stacked:
        return tensor
    stack, missing = tensor.stack, ndim - tensor.ndim
    if missing <= 0:
        return stack
    # Not `unsqueeze`, whose gradient is a view: two parameters that are added could then end up with one `.grad`.
    return stack.expand(*[1] * missing, *stack.shape).movedim(missing, 0)


def is_folded(stack: Tensor) -> bool:
    """Whether members are interleaved in memory, as convolutions leave them. A lone member's layout is then unknown."""
    if stack.is_contiguous():
        return False
    if _torch.is_exporting():  # Comparing strides would narrow the range of a dynamic size.
        return True
    outer, *strides = stack.stride()
    return outer > 0 and any(s > outer and size > 1 for s, size in zip(strides, stack.shape[1:], strict=True))
