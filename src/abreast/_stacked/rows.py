"""Going between a stack and its members' own tensors, so that each side shows the gradients of the other."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._autograd.originals import stands_for
from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import thread
from abreast._stacked import absence
from abreast._stacked.rules.embeddings import warn_of_dense_gradient
from abreast._torch.direct_apply import direct_apply

#: For each result of `stack_kept` that has a history, the members' own tensors.
made_from = WeakIdKeyDictionary()
# For each such result that the members of an outer Ensemble keep in turn, their stack of it and its row there.
_kept_in = WeakIdKeyDictionary()


class _Unbind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Tensor, parameters: list[weakref.ref[Row]]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        # An entrance lives, and so is shared with later calls, for as long as a node holds it.
        ctx.entrance = stack if absence.counts_members(stack) else None
        ctx.shape, ctx.parameters = stack.shape[1:], parameters
        return tuple([row.data for row in stack.unbind()])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        given = {index: grad for index, grad in enumerate(grads) if grad is not None}
        if not given:
            return None, None
        if (layouts := {grad.layout for grad in given.values()}) != {torch.strided}:
            if torch.sparse_coo in layouts:
                warn_of_dense_gradient()
            given = {index: grad.to_dense() for index, grad in given.items()}
        for index, grad in given.items() if ctx.parameters and not _torch.backward_has_inputs() else ():
            if (row := ctx.parameters[index]()) is not None:
                row.grad = grad.clone() if row.grad is None else row.grad + grad
        absence.reached(ctx.entrance, given)
        if len(given) == len(grads):
            return torch.stack(list(given.values())).add_(0.0), None  # `absence.unmarked`, for all at once.
        like = next(iter(given.values()))
        absent = torch.full((), absence.ABSENT, dtype=like.dtype, device=like.device).expand(ctx.shape)
        return torch.stack([absence.unmarked(given[i]) if i in given else absent for i in range(len(grads))]), None


_unbind_directly = direct_apply(_Unbind)


def _unbound(stack: Tensor, parameters: list[weakref.ref[Row]]) -> tuple[Any, ...]:
    is_plain = type(stack) is nn.Parameter and not thread.stack and _torch.is_eager()
    return (_unbind_directly if is_plain else _Unbind.apply)(absence.entrance(stack), parameters)


def unbind(stack: Tensor) -> list[Tensor]:
    """`stack.unbind()`, but each row counts its own writes, so one member's does not spoil what another has saved."""
    if stack.requires_grad:
        return list(_unbound(stack, []))
    return [row.data for row in stack.unbind()]


def is_row(tensor: Tensor) -> bool:
    """Whether `tensor` came from `unbind`. Autograd calls its hooks with None if only other rows have gradients."""
    return _torch.function_of(Tensor.grad_fn.__get__(tensor)) is _Unbind  # type: ignore[union-attr]


def unbind_parameter(stack: Tensor) -> list[Tensor]:
    """`unbind`, into `Row`s."""
    if not stack.requires_grad:
        return [Row(row.data, False) for row in stack.unbind()]
    references: list[weakref.ref[Row]] = []
    rows = _unbound(stack, references)
    for row in rows:
        row.__class__ = Row
    references += map(weakref.ref, rows)
    return list(rows)


_with_gradient = WeakIdKeyDictionary()


class Row(nn.Parameter):
    """A row of a parameter. It passes for a leaf, as `self.weight -= change` and optimizers ask of it."""

    grad_fn, is_leaf = None, True

    @property
    def grad(self) -> Tensor | None:
        """torch warns of reading the gradient of a tensor that is no leaf, if it has none."""
        return Tensor.grad.__get__(self) if self in _with_gradient or self.retains_grad else None  # type: ignore[union-attr]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        Tensor.grad.__set__(self, value)  # type: ignore[union-attr]
        _with_gradient.pop(self, None) if value is None else _with_gradient.setdefault(self)

    def requires_grad_(self, mode: bool = True) -> Row:
        """Only a true leaf may change this, and a row that is one has left its stack's graph."""
        if mode and not self.requires_grad:
            super().requires_grad_().register_hook(_refuse_gradient)
        elif not mode:
            self.detach_()
        return self

    requires_grad = property(Tensor.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type, attr-defined]


def gradients_of(rows: Sequence[Tensor]) -> list[Tensor | None]:
    """The `.grad` of each. Usually no `Row` has one, which is quicker to see than to ask each."""
    if not _with_gradient and all(type(row) is Row and not row.retains_grad for row in rows):
        return [None] * len(rows)
    return [row.grad for row in rows]


def _refuse_gradient(grad: Tensor) -> None:
    raise RuntimeError(
        "A call that ran member by member turned on requires_grad for a parameter and then used it, so the gradient "
        "cannot reach the ensemble. Turn it on in a call of its own."
    )


def stack_kept(tensors: list[Tensor]) -> Tensor:
    """`torch.stack` for tensors that members keep. If theirs will have a `.grad`, so will the result."""
    stack = torch.stack(tensors)
    if stack.requires_grad:
        made_from[stack] = tensors
    if stack.requires_grad and all(tensor.retains_grad or tensor.is_leaf for tensor in tensors):
        stack.retain_grad()
        for index, tensor in enumerate(tensors):
            if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                register = tensor.register_post_accumulate_grad_hook if tensor.is_leaf else tensor.register_hook
                register(partial(_show_gradient, weakref.ref(stack), index))
                if tensor in made_from:
                    _kept_in[tensor] = weakref.ref(stack), index
    return stack


def _show_gradient(reference: weakref.ref[Tensor], index: int, given: Tensor | None) -> None:
    """`given` is a leaf that has got its gradient, or a gradient that another tensor is about to retain."""
    if (stack := reference()) is not None and given is not None:
        own = made_from[stack][index]
        _set_gradient(stack, index, own.grad if own.is_leaf else given if own.grad is None else own.grad + given)


def _set_gradient(stack: Tensor, index: int, grad: Tensor) -> None:
    if stack.grad is None:
        stack.grad = torch.zeros_like(stack)
    stack.grad.data[index] = grad
    reference, row = _kept_in.get(stack, (None, 0))
    if reference is not None and (outer := reference()) is not None:
        _set_gradient(outer, row, stack.grad)


def standing_for(stack: Tensor, own: Sequence[Tensor]) -> Tensor:
    """Return `stack`, a copy of the members' `own` tensors. Its gradient includes what their other uses add."""
    if isinstance(stack, Shell):
        if all(isinstance(x, Shell) and _shapes(x) == [shape[1:] for shape in _shapes(stack)] for x in own):
            for part, *parts in zip(stack.parts(), *(x.parts() for x in own), strict=True):  # type: ignore[attr-defined]
                standing_for(part, parts)
        return stack
    if any(tensor.grad_fn is None for tensor in own) or len(set(map(id, own))) < len(own) or _torch.has_hooks(stack):
        return stack
    return stands_for(stack, own, _stacked_gradients, _rows)


def _shapes(shell: Shell) -> list[torch.Size]:
    return [part.shape for part in shell.parts()]


def _stacked_gradients(grads: Sequence[Tensor | None]) -> Tensor:
    zeros = torch.zeros_like(next(grad for grad in grads if grad is not None))
    return torch.stack([zeros if grad is None else grad for grad in grads])


def _rows(_: Any, grad: Tensor) -> Sequence[Tensor]:
    return grad.unbind()
