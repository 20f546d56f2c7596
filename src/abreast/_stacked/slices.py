"""Each member's own plain tensors, for a call that runs member by member."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.copies import recording
from abreast._core.objects import Missing, ObjectMap
from abreast._stacked.absence import ABSENT, expect_absence, unmarked
from abreast._stacked.objects import Merger, PerMember
from abreast._stacked.tensor import Stacked, cannot_resize, marks_of


class _Rows(torch.autograd.Function):
    """`unbind`, but each row counts its own writes, so that one member's does not spoil what another has saved."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.stack = stack
        return tuple(row.data for row in stack.unbind())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        if all(grad is None for grad in grads):
            return None
        if any(grad is None for grad in grads):
            expect_absence(ctx.stack)
        absent = ctx.stack.new_full((), ABSENT).expand(ctx.stack.shape[1:])
        return torch.stack([absent if grad is None else unmarked(grad.to_dense()) for grad in grads])


class _Row(nn.Parameter):
    """A row of a parameter. It passes for a leaf, as `self.weight -= change` and optimizers ask of it."""

    grad_fn, is_leaf = None, True

    def requires_grad_(self, mode: bool = True) -> _Row:
        """Only a true leaf may change this, and a row that is one has left its stack's graph."""
        if mode and not self.requires_grad:
            super().requires_grad_().register_hook(_refuse_gradient)
        elif not mode:
            self.detach_()
        return self

    requires_grad = property(Tensor.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type, attr-defined]


def _refuse_gradient(grad: Tensor) -> None:
    raise RuntimeError(
        "A call that ran member by member turned on requires_grad for a parameter and then used it, so the gradient "
        "cannot reach the ensemble. Turn it on in a call of its own."
    )


class Slices:
    """Hands out the rows of stacked tensors, and carries what members did to them back to the stacks.

    With `leaves`, parameters are cut off from the graph, and are real `nn.Parameter`s.
    """

    def __init__(self, count: int, *, leaves: bool = False) -> None:
        self.count, self.leaves = count, leaves
        self._rows: dict[int, tuple[Stacked, list[Tensor], list[Any]]] = {}
        self._lasting: set[int] = set()
        # From the id of what a member was handed to that, and what it stands for.
        self._origins: dict[int, tuple[Tensor, Tensor]] = {}

    def picker(self, index: int, known: Iterable[tuple[Any, Any]] = (), *, state: bool = False) -> ObjectMap:
        """Maps a value for all members to member `index`'s. A module's `state` is copied whole."""

        def pick(value: Any) -> Any:
            if isinstance(value, PerMember):
                return mapper(value[index])
            if type(value) is not Stacked:
                return value
            if state:
                self._lasting.add(id(value))
            return self._rows_of(value)[index]

        mapper = ObjectMap(pick, known, copying=state)
        return mapper

    def own_copy(self, shared: Tensor) -> Tensor:
        """One member's copy of a shared argument."""
        copy = shared.clone()
        self._origins[id(copy)] = copy, shared
        return copy

    def restorer(self, known: Iterable[tuple[Any, Any]] = (), *, copies: bool = False) -> ObjectMap:
        """Maps the rows that were handed out back to their stacked tensors, and with `copies` those too."""

        def restore(value: Any) -> Any:
            origin = self._origins.get(id(value), (None, value))[1]
            return origin if copies or type(origin) is Stacked else value

        return ObjectMap(restore, known)

    def _rows_of(self, tensor: Stacked) -> list[Tensor]:
        if id(tensor) not in self._rows:
            with recording():
                if _is_parameter(tensor):
                    rows = self._parameters(tensor.stack)
                    before: list[Any] = [(row.data_ptr(), row.grad) for row in rows]
                else:
                    rows = [row.clone() for row in tensor.stack.unbind()]
                    before = [private.version(row) for row in rows]
            for row in rows:
                vars(row).update(marks_of(tensor))
            self._rows[id(tensor)] = tensor, rows, before
            self._origins.update({id(row): (row, tensor) for row in rows})
        return self._rows[id(tensor)][1]

    def _parameters(self, stack: Tensor) -> list[Tensor]:
        rows: list[Tensor]
        if self.leaves:
            rows = [nn.Parameter(row.data, stack.requires_grad) for row in stack.unbind()]
        elif not stack.requires_grad:
            rows = [_Row(row.data, False) for row in stack.unbind()]
        else:
            rows = list(_Rows.apply(stack))
            for row in rows:
                row.retain_grad()
                row.__class__ = _Row
        if stack.is_leaf and stack.grad is not None:
            for row, grad in zip(rows, stack.grad, strict=True):
                row.grad = grad
        return rows

    def replace(self, parameter: Stacked, index: int, new: Tensor) -> None:
        """Member `index` has put `new` in the place of its row of `parameter`."""
        rows = self._rows[id(parameter)][1]
        rows[index] = new
        self._origins[id(new)] = new, parameter

    def write_back(self) -> None:
        for key, (tensor, rows, before) in self._rows.items():
            if _is_parameter(tensor):
                _write_parameter(tensor.stack, rows, before)
                for name in {name for row in rows for name in marks_of(row)} - {"__reduce_ex__"}:
                    vars(tensor)[name] = _common(name, [vars(row).get(name, Missing) for row in rows])
            elif any(row.shape != tensor.shape or row.dtype != tensor.dtype for row in rows):
                tensor.hold(torch.stack(rows))
            elif (written := before != [private.version(row) for row in rows]) or (
                key in self._lasting and not isinstance(tensor, nn.Parameter)
            ):
                values = torch.stack(rows)
                if written and values.requires_grad and not (tensor.stack.is_leaf and tensor.stack.requires_grad):
                    tensor.stack.copy_(values)
                else:  # BatchNorm writes without counting, and its backward must not find that this did count.
                    tensor.stack.data.copy_(values.detach())


def _is_parameter(tensor: Stacked) -> bool:
    """Under `torch.func`, which refuses `_Rows` and lets nothing be written, a parameter is like any tensor."""
    return not private.in_func_transform() and isinstance(tensor, nn.Parameter)


def _common(name: str, values: list[Any]) -> Any:
    value = Merger(stack=None)(values)
    if isinstance(value, PerMember):
        raise RuntimeError(f"Members set the attribute {name!r} of a parameter to different values. Use a buffer.")
    return value


def _write_parameter(stack: Tensor, rows: Sequence[Tensor], before: list[Any]) -> None:
    """Rows share the stack's memory, so only assignments to `.data`, `.grad` and `.requires_grad` are left to do."""
    for row in rows:
        if row.shape != stack.shape[1:] or row.dtype != stack.dtype:
            raise cannot_resize(f"changes one from {list(stack.shape[1:])} to {list(row.shape)}, or its dtype")
    for index, (row, (address, grad)) in enumerate(zip(rows, before, strict=True)):
        if row.data_ptr() != address:
            stack.data[index] = row.data
        if stack.is_leaf and row.grad is not grad:
            if stack.grad is None:
                stack.grad = torch.zeros_like(stack)
            stack.grad.data[index] = ABSENT if row.grad is None else row.grad.detach()
    if stack.is_leaf:
        if all(row.grad is None for row in rows):
            stack.grad = None
        if len(flags := {row.requires_grad for row in rows}) > 1:
            raise RuntimeError("Members cannot differ in requires_grad. To stop some, use abreast.optim's freeze.")
        stack.requires_grad_(flags.pop())
