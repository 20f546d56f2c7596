"""Plain tensors inside a stacked call. All members share one, until it is written with a member's own values."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.shell import Shell, StandIn, memory_ids
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._ops.signatures import name_of
from abreast._stacked.overlaps import overlap
from abreast._stacked.tensor import Stacked, wrap


class _View(NamedTuple):
    """How a view was made: it is result `index` of `op`, and shares the memory of `parent`."""

    parent: Tensor
    op: Op
    index: int  # type: ignore[assignment]
    grad_enabled: bool


class _Made(weakref.ref[Tensor]):
    """A tensor of the call's, with its id, and how it was made if it is a view."""

    __slots__ = ("key", "view")
    key: int
    view: _View | None


# These may return a tensor that was there before the call.
_MAY_GIVE_OLD = frozenset({"grad", "_base", "as_tensor", "asarray"})


class SharedTensors:
    """Knows which plain tensors belong to the call, and which are views of which."""

    def __init__(self, count: int) -> None:
        self.count = count
        # By id. A tensor is forgotten as it dies, since another may then get its id.
        self._made = made = dict[int, _Made]()
        self._borrowed = borrowed = set[int]()
        self._arguments: list[weakref.ref[Tensor]] = []

        def forget(entry: _Made) -> None:
            made.pop(entry.key, None)
            borrowed.discard(entry.key)

        self._forget = forget

    def borrow(self, tensor: Tensor) -> Tensor:
        """The call's own handle on a shared argument, which it must copy before it writes."""
        # Not `detach`, which would drop a forward-mode tangent. Nor `view_as`, whose gradient is a view: two arguments
        # that are added would then end up with one `.grad`.
        with recording() if tensor.requires_grad else nullcontext():
            handle = tensor[...]
        self._add(handle, None)
        self._borrowed.add(id(handle))
        self._arguments.append(weakref.ref(handle))
        return handle

    def adopt(self, tensor: Tensor) -> None:
        """Treat `tensor` as if the call had made it."""
        self._add(tensor, None)

    def _add(self, tensor: Tensor, view: _View | None) -> None:
        entry = self._made[id(tensor)] = _Made(tensor, self._forget)
        entry.key, entry.view = id(tensor), view

    def note(self, op: Op, result: Any) -> None:
        """Record the results of an operation on plain tensors."""
        operands = None
        for index, tensor in enumerate((result,) if type(result) is Tensor else tensors_in(result)):
            if id(tensor) in self._made or not (type(tensor) is Tensor or is_ordinary(tensor)):
                continue
            operands = op.tensors() if operands is None else operands
            if id(tensor) in map(id, operands) or name_of(op.func) in _MAY_GIVE_OLD:
                continue
            memory, *memories = memory_ids([tensor, *operands])
            if memory in memories:
                made_by = Op(op.func, op.args, op.kwargs)  # Without its transform, which would make a cycle.
                self._add(tensor, _View(operands[memories.index(memory)], made_by, index, torch.is_grad_enabled()))
            else:
                self._add(tensor, None)

    def root(self, tensor: Tensor) -> Tensor | None:
        """The tensor that `tensor` is, or is a view of. None if the call neither made it nor was given it."""
        while (entry := self._made.get(id(tensor))) is not None:
            if entry.view is None:
                return tensor
            tensor = entry.view.parent
        return None

    def give_up(self, tensor: Tensor) -> None:
        """Something that is not a tensor has a view of `tensor`, and could not follow it if it were promoted."""
        if (root := self.root(tensor)) is not None:
            del self._made[id(root)]

    def is_borrowed(self, root: Tensor) -> bool:
        return id(root) in self._borrowed

    def is_aliased(self, root: Tensor) -> bool:
        """Whether `root` is a shared argument that overlaps another, which would not follow it if it were promoted."""
        others = [x for reference in self._arguments if is_ordinary(x := reference()) and x is not root]
        return self.is_borrowed(root) and any(overlap(root, other) for other in others)

    def promote(self, root: Tensor, run_rule: Callable[[Op], Any]) -> None:
        """Give each member its own copy. `root` and all its views turn into stacked tensors, wherever they are held."""
        family = [
            (tensor, view)
            for entry in list(self._made.values())
            if (view := entry.view) is not None and (tensor := entry()) is not None and self.root(tensor) is root
        ]
        with recording():
            stack = own_copies(root, self.count)
        self._turn(root, stack.detach().requires_grad_() if root.requires_grad and root.is_leaf else stack)
        for tensor, view in family:  # In order of birth, so that parents come first.
            with torch.set_grad_enabled(view.grad_enabled):
                again: Any = tensors_in(run_rule(view.op))[view.index]
            self._turn(tensor, again.stack)

    def _turn(self, tensor: Any, stack: Tensor) -> None:
        del self._made[id(tensor)]
        self._borrowed.discard(id(tensor))
        shell = wrap(stack)
        if isinstance(tensor, Shell):
            vars(tensor).clear()
        else:  # C++ code that takes it for a plain tensor must not find the old values.
            _torch.swap_contents(tensor, shell)
        vars(tensor).update(vars(shell))
        vars(shell).clear()
        tensor.__class__, shell.__class__ = Stacked, type(tensor)


def is_ordinary(value: Any) -> TypeGuard[Tensor]:
    """Whether `value` is a tensor of no subclass, or stands for one, as a split tensor and a dry run's tensor do."""
    if isinstance(value, StandIn):
        return type(value) is not Stacked
    return type(value) is Tensor or _torch.is_exported(value)


def own_copies(tensor: Tensor, count: int) -> Tensor:
    """[N, *shape]: a copy of `tensor` for each member, laid out as a clone of it would be."""
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.expand(count, *tensor.shape).clone(memory_format=torch.contiguous_format)
    copies = own_copies(tensor.permute(order).contiguous(), count)
    return copies.permute(0, *(order.index(axis) + 1 for axis in range(tensor.ndim)))
