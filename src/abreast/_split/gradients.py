"""Converts between the gradient of a split tensor and the gradients of its pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.originals import stands_for, taken_for
from abreast._devices import send
from abreast._ops.op import Op
from abreast._split.pieces import PieceRunner
from abreast._split.tensor import Split, geometry

#: Makes the gradient of a split tensor from those of its pieces.
Builder = Callable[[Sequence[Tensor | None]], Split | None]


def parts_like(op: Op, x: Tensor, value: Tensor) -> list[Tensor]:
    """The parts that `value` has when it is laid out as `x` is."""
    if not isinstance(x, Split):
        return [value.gathered_for(op.name, x.device) if isinstance(value, Split) else value]
    if value.shape != x.shape:
        raise RuntimeError(f"Expected a gradient of shape {tuple(x.shape)}, but got one of {tuple(value.shape)}.")
    if x.axis is None:
        device = x.pieces[0].device
        return [value.gathered_for(op.name, device) if isinstance(value, Split) else send(value, device)]
    parts = PieceRunner(op, x.group, x.partition).cut(value, x.axis)
    return [send(part, piece.device) for part, piece in zip(parts, x.pieces, strict=True)]


def gradient_parts(op: Op, x: Tensor, grad: Tensor) -> list[Tensor]:
    """The gradient for each piece of `x`, given that of `x`."""
    parts, scale = parts_like(op, x, grad), scale_of(x)
    return parts if scale == 1 else [part * scale for part in parts]


def scale_of(x: Tensor) -> int:
    return x.group.gradient_scale if isinstance(x, Split) and x.axis is not None else 1


def gradient_builder(x: Split) -> Builder:
    """The `Builder` for `x`, which does not keep `x` alive. A piece with no gradient gets zeros."""
    build, blanks = x.rebuilder(), [(piece.shape, piece.dtype, piece.device) for piece in x.pieces]
    scale, correct = scale_of(x), x.group.true_gradient if x.axis is None else None

    def gradient(grads: Sequence[Tensor | None]) -> Split | None:
        if all(grad is None for grad in grads):
            return None
        if correct is not None or scale != 1:
            grads = [None if grad is None else correct(grad) if correct else grad / scale for grad in grads]
        pairs = zip(grads, blanks, strict=True)
        return build([torch.zeros(size, dtype=dtype, device=at) if g is None else g for g, (size, dtype, at) in pairs])

    return gradient


def cut_like(builder: Builder, grads: Sequence[Tensor | None], changed: Tensor) -> list[Tensor]:
    """The pieces' gradients, after a hook has replaced the joined gradient by `changed`."""
    like = builder(grads)
    assert like is not None
    return gradient_parts(Op(Tensor.register_hook, (), {}, like.transform()), like, changed)


def standing_for(x: Split, copy: Tensor) -> Tensor:
    """Return `copy`, just gathered from `x`. Its hooks and `.grad` will show the gradient of all uses of `x`."""
    if copy.grad_fn is None or copy is x.pieces[0]:
        return copy
    builder, device = gradient_builder(x), copy.device
    stands_for(copy, x.pieces, lambda grads: builder(grads).full_tensor(device), partial(cut_like, builder))  # type: ignore[union-attr]
    if any(piece.retains_grad or (piece.is_leaf and piece.requires_grad) for piece in x.pieces):
        copy.retain_grad()
    return copy


def standing_for_reshaped(x: Split, copy: Tensor) -> Tensor:
    """`standing_for`, after `unsqueeze_` or its kin has made the pieces of `x` views of the old ones.

    A later write gives those a new node, from which every view is taken anew. That node then has the gradient of `x`.
    """
    pairs = [(_torch.view_base(piece), piece) for piece in x.pieces]
    if not all(base.numel() == piece.numel() and "AsStrided" in type(piece.grad_fn).__name__ for base, piece in pairs):
        return standing_for(x, copy)
    builder, device = gradient_builder(x), copy.device
    old, new = ([geometry(each)[:2] for each in column] for column in zip(*pairs, strict=True))
    return stands_for(
        copy,
        [base for base, _ in pairs],
        lambda grads: builder(_relaid(grads, old, new)).full_tensor(device),  # type: ignore[union-attr]
        lambda grads, changed: _relaid(cut_like(builder, _relaid(grads, old, new), changed), new, old),
    )


def _relaid(grads: Sequence[Any], old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """Each gradient, put in memory by its `old` shape and strides, and read by its `new` ones."""
    triples = zip(grads, old, new, strict=True)
    return [None if g is None else g.new_empty_strided(*a).copy_(g).as_strided(*b) for g, a, b in triples]


def rewritten_from(source: Tensor, copy: Tensor) -> None:
    """A write has been carried from `source` to `copy`. From now on, `copy` shows the gradient of `source`."""
    if not isinstance(source, Split):
        taken_for(copy, source)
    elif source.group.is_one_process:
        standing_for(source, copy)


class JointIdentity(torch.autograd.Function):
    """The identity on all pieces, as one node. Backward gives their gradients, zeros for an unused one, to `visit`."""

    @staticmethod
    def forward(ctx: Any, visit: Callable[..., Any], *pieces: Tensor) -> tuple[Tensor, ...]:
        ctx.visit = visit
        return tuple(piece.detach() for piece in pieces)  # Torch would refuse writes to a Function's views.

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        return tuple(tangent.clone() for tangent in tangents)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.visit(grads)
