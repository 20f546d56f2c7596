"""Runs a custom autograd Function on split tensors, as one node over all their pieces.

Its forward and backward see the whole batch's shapes, and each operation in them meets its own rule. So nothing is
assumed about how its rows interact. Only code that `is_only_torch` can run like this, and other Functions gather.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._dispatch.shell import flatten
from abreast._dispatch.stack import SPLIT, no_modes, suspended, thread
from abreast._ops.op import Op
from abreast._split.backward import is_built_in
from abreast._split.gradients import gradient_builder
from abreast._split.only_torch import is_only_torch
from abreast._split.opaque import is_per_device
from abreast._split.pieces import PieceRunner
from abreast._split.tensor import AliasSet, Split, is_scattered


def _own_method(function: type, name: str) -> Any:
    """A method that the user's class defines, and does not just inherit from torch."""
    is_own = any(name in vars(kind) for kind in function.__mro__ if not is_built_in(kind))
    is_own = is_own and getattr(function, name) is not getattr(torch.autograd.Function, name)
    return getattr(function, name) if is_own else None


def can_run_split(op: Op, owner: Any) -> bool:
    if not isinstance(owner, type) or is_built_in(owner) or is_per_device(owner) or op.kwargs:
        return False
    if thread.stack != (op.transform,) or op.transform.has_local_rows or not _torch.is_eager():
        return False
    splits, group = [x for x in op.tensors() if isinstance(x, Split)], op.transform.group
    if not group.is_one_process or not all(is_scattered(x) and x.group is group for x in splits):
        return False
    methods = [_own_method(owner, name) for name in ("forward", "backward", "setup_context")]
    return all(methods[:2]) and is_only_torch([*methods, *op.args])


def run_split(op: Op, owner: Any) -> Any:
    """Apply the Function `owner` to the arguments of `op`."""
    for x in op.args:
        if isinstance(x, Split):
            x.used = True
    returned: list[Any] = []
    parts = iter(_OnPieces.apply(op, owner, returned, *flatten(op.args)[0]))

    def tracked(y: Any) -> Any:
        if not isinstance(y, Split):
            return next(parts)
        pieces = list(islice(parts, len(y.pieces)))
        is_same = all(map(operator.is_, pieces, y.pieces))  # For an input that is returned, torch gives a view.
        if is_same and (y.aliases is None or (y.aliases.base is not None and y.aliases.base() is y)):
            return y
        view = y.with_parts(pieces).viewing(y, y.meta)
        if view.requires_grad:
            view.aliases, view.is_copied_view = _BehindFunction(y.alias_set()), True
        return view

    (result,) = returned
    return tuple(map(tracked, result)) if isinstance(result, tuple) else tracked(result)


class _BehindFunction(AliasSet):
    """The aliases of a Function's result that shares memory with `others`, but must not be taken for their view.

    Gathered as a view of its base, its gradient would go past the Function's backward.
    """

    def __init__(self, others: AliasSet) -> None:
        self.others = others

    def changed(self, transform: Any, origin: AliasSet | None = None) -> None:
        with torch.no_grad():
            self.others.changed(transform)
        super().changed(transform, origin)


def _spans(values: Sequence[Any]) -> list[slice]:
    """Where the parts of each value are in `flatten(values)`."""
    counts = (len(x.pieces) if isinstance(x, Split) else 1 for x in values)
    return [slice(start, end) for start, end in pairwise(accumulate(counts, initial=0))]


class _Context:
    """The Function's `ctx`. The node keeps only its attributes, since a cycle would keep their memory in use."""

    __slots__ = ("__dict__", "_abreast_node")

    def __init__(self, node: Any) -> None:
        self._abreast_node, self.__dict__ = node, node.attributes

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        needs = self._abreast_node.needs_input_grad[3:]
        return tuple(any(needs[span]) for span in self._abreast_node.inputs)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        with suspended(SPLIT):  # Reading them may recompute a checkpoint.
            parts = self._abreast_node.saved_tensors
        with no_modes(SPLIT):
            return tuple(self._abreast_node.rebuild_saved(parts))

    def save_for_backward(self, *tensors: Any) -> None:
        parts, self._abreast_node.rebuild_saved = flatten(tensors)
        self._abreast_node.save_for_backward(*parts)

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._abreast_node.mark_non_differentiable(*flatten(tensors)[0])

    def set_materialize_grads(self, value: bool) -> None:
        self._abreast_node.set_materialize_grads(value)


class _OnPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, owner: Any, returned: list[Any], *_: Any) -> tuple[Any, ...]:
        ctx.owner, ctx.again, ctx.attributes, ctx.rebuild_saved = owner, op.transform.recomputing(), {}, list
        ctx.inputs, ctx.cutters = _spans(op.args), list(map(_cutter, op.args))
        with op.transform.listening():
            if (set_up := _own_method(owner, "setup_context")) is None:
                result = owner.forward(_Context(ctx), *op.args)
            else:
                set_up(_Context(ctx), op.args, result := owner.forward(*op.args))
        returned.append(result)
        outputs = result if isinstance(result, tuple) else (result,)
        ctx.outputs = _spans(outputs)
        ctx.builders = [gradient_builder(y) if isinstance(y, Split) else None for y in outputs]
        return tuple(flatten(outputs)[0])

    @staticmethod
    def backward(ctx: Any, *parts: Any) -> tuple[Any, ...]:
        pairs = zip(ctx.builders, ctx.outputs, strict=True)
        given = [parts[span.start] if build is None else build(parts[span]) for build, span in pairs]
        with ctx.again():
            grads = ctx.owner.backward(_Context(ctx), *given)
            grads, count = grads if isinstance(grads, tuple) else (grads,), len(ctx.cutters)
            if len(grads) < count or any(grad is not None for grad in grads[count:]):
                raise RuntimeError(
                    f"function {ctx.owner.__name__}Backward returned an incorrect number of gradients (expected "
                    f"{count}, got {len(grads)})"
                )
            with no_modes(SPLIT):
                cut = [part for cutter, grad in zip(ctx.cutters, grads, strict=False) for part in cutter(grad)]
        return None, None, None, *cut


def _cutter(x: Any) -> Callable[[Any], Sequence[Any]]:
    """The function from the gradient of an argument to those of its parts. It does not keep the argument alive."""
    if not isinstance(x, Tensor):
        return lambda grad: [grad]
    if not isinstance(x, Split):
        device = x.device

        def whole(grad: Any) -> Sequence[Any]:
            if isinstance(grad, Split):
                return [grad.full_tensor(device)]
            return [
                send(grad, device) if isinstance(grad, Tensor) and grad.device in Split.transform().shards else grad
            ]

        return whole
    group, axis, partition, shape, count = x.group, x.axis or 0, x.partition, x.shape, len(x.pieces)
    is_needed = x.requires_grad

    def pieces(grad: Any) -> Sequence[Any]:
        if grad is None or not is_needed:
            return [None] * count
        grad = grad if grad.shape == shape else grad.sum_to_size(shape)  # Autograd does so too.
        return PieceRunner(Op(Tensor.backward, (), {}, Split.transform()), group, partition).cut(grad, axis)

    return pieces
