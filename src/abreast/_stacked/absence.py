"""Which members took no part in a stacked gradient, where a lone member's gradient would be None.

Their rows are zero, but so may a true gradient be. So the host keeps a record for each parameter that has ever had
such a gradient: backward notes the members that it reaches, and any other use of the parameter counts for all.

Only the rows themselves travel between ranks. So an absent member's row is negative zero, the one value that an
all-reduce leaves as it is only if every rank has it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._stacked.constants import constant
from abreast._state.contents import Closed

ABSENT = -0.0

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_records = WeakIdKeyDictionary()
_entrances = WeakIdKeyDictionary()
_lock = threading.Lock()


class _Record(Closed):
    """The members that have a gradient in `parameter.grad`. It must not keep the parameter alive."""

    def __init__(self, parameter: Tensor) -> None:
        self.members: set[int] = set()
        #: The gradient that `members` is known to describe. Another was assigned by hand, or came before this record.
        self.grad: weakref.ref[Tensor] | None = None
        #: The gradient that is on its way from some members, and those members.
        self.coming: tuple[Tensor, set[int]] | None = None
        self._parameter, self._known = weakref.ref(parameter), False
        with _torch.no_interception():  # A transform below would take these hooks for the model's, and may refuse them.
            _torch.register_first_hook(parameter, unserializable_hook(lambda grad: self._before(grad)))
            parameter.register_post_accumulate_grad_hook(self._after)

    def describes(self, grad: Tensor | None) -> bool:
        return self.grad is not None and self.grad() is grad

    def _before(self, grad: Tensor | None) -> None:
        coming, self.coming = self.coming, None
        parameter: Any = self._parameter()
        if grad is None or parameter is None:
            return
        # Autograd cannot add to a tensor that `coming` holds, so a sum with any other gradient is a new tensor.
        members = coming[1] if coming is not None and coming[0] is grad else set(range(len(grad)))
        self._known = parameter.grad is None or self.describes(parameter.grad)
        if parameter.grad is None:
            self.members = members
        elif _torch.is_accumulating():
            self.members |= members

    def _after(self, parameter: Tensor) -> None:
        self.grad = weakref.ref(parameter.grad) if self._known and parameter.grad is not None else None


def _record_of(parameter: Tensor) -> _Record:
    if parameter not in _records:
        _records[parameter] = _Record(parameter)
    return _records[parameter]


class _Entrance(torch.autograd.Function):
    """The one node through which all uses of some members reach a stack, so that their gradients arrive as one."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.stack, ctx.members = stack, set()
        return stack.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        members, ctx.members = ctx.members, set()
        if grad is not None and (len(members) < len(grad) or ctx.stack in _records):
            _record_of(ctx.stack).coming = grad, members
        return grad


def entrance(stack: Tensor) -> Tensor:
    """What a Function that uses only some rows of `stack` takes in its place. Its backward calls `reached`."""
    if not (stack.is_leaf and stack.requires_grad):
        return stack
    with _lock:
        found = _entrances[stack]() if stack in _entrances else None
        if found is None or not found.is_set_to(stack):
            found = _Entrance.apply(stack)
            _entrances[stack] = weakref.ref(found)
    return found


def counts_members(stack: Tensor) -> bool:
    """Whether the node that made `stack` wants to know which members its gradient is of."""
    return isinstance(getattr(stack.grad_fn, "members", None), set)


def reached(stack: Any, members: Iterable[int]) -> None:
    """In a Function's backward: say that the gradient which it gives `stack` is of these members."""
    if stack is not None and counts_members(stack):
        stack.grad_fn.members.update(members)


def unmarked(grad: Tensor) -> Tensor:
    """`grad` with any negative zero made positive, for members that did take part."""
    return grad + 0.0


def set_present(parameter: Tensor, members: Iterable[int]) -> None:
    """Note that just these members have a gradient in `parameter.grad`, which was not made by backward."""
    members = set(members)
    if parameter.grad is not None and parameter.requires_grad and (parameter in _records or members):
        record = _record_of(parameter)
        record.members, record.grad = members, weakref.ref(parameter.grad)


def recorded_members(parameter: Tensor) -> set[int] | None:
    """What `set_present` would need to be told. None if no gradient of this parameter has ever lacked a member."""
    return set(record.members) if (record := _records.get(parameter)) is not None else None


def anyone_absent(among: Container[int] | None = None) -> bool:
    """Whether the gradient of any living parameter, or of one whose id is `among` these, may lack a member."""
    return bool(_records) if among is None else any(id(parameter) in among for parameter in list(_records))


def present(parameter: Tensor, grad: Tensor) -> Tensor | None:
    """[N]: which members have a gradient. None if all must have."""
    record = _records.get(parameter)
    if record is None or not grad.numel() or len(record.members) >= len(grad):
        return None
    rows = grad.reshape(len(grad), -1)
    if record.describes(parameter.grad) and not (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    ):
        filled = rows.any(1)  # The user's own code may have given it one since.
    else:  # As an integer, negative zero is the least there is.
        bits = rows.view(_INTEGERS[grad.element_size()])
        filled = bits.amax(1) != torch.iinfo(bits.dtype).min
    return filled | constant(tuple(index in record.members for index in range(len(grad))), grad.device, torch.bool)
