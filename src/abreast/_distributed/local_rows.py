"""The way in and out of a call for a rank's own rows, under `batch="local"`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._distributed.collectives import is_collective
from abreast._distributed.group import RankGroup
from abreast._distributed.shown import is_named_pass, users_of, warn_if_seen, warn_of_functions
from abreast._distributed.transform import RankTransform
from abreast._explain.report import user_line, warn_once
from abreast._ops.op import Op
from abreast._split.partition import Partition
from abreast._split.pieces import Frame
from abreast._split.tensor import Split, from_pieces


class _Entering(torch.autograd.Function):
    """The identity on a rank's own rows. Their gradient is not scaled by the number of ranks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, scale: int) -> Tensor:
        ctx.scale = scale
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _unscaled(grad, ctx.scale), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.clone()


def _unscaled(grad: Tensor, scale: int) -> Tensor:
    return grad if _is_own_pass() else grad / scale


def _is_own_pass() -> bool:
    """`autograd.grad(y, x, ones)` on a rank's own rows asks about those, and not about a mean of the ranks' losses."""
    return is_named_pass() and _Leaving.task == _torch.backward_task()


class _Leaving(torch.autograd.Function):
    """The identity on a rank's own rows of a result."""

    #: The latest backward pass that has come through one.
    task = -1

    @staticmethod
    def forward(ctx: Any, rows: Tensor, uneven: list[int] | None) -> Tensor:
        ctx.uneven, ctx.where = uneven, uneven and user_line()
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _Leaving.task = _torch.backward_task()
        if ctx.uneven and not _torch.backward_has_inputs():
            warn_once(
                "The ranks have unequal numbers of rows, so the mean of their losses, which is what a loss on plain "
                "rows means, is not the whole batch's loss. For that, pass gather=False and join the labels with "
                "abreast.split, or take the loss inside the model.",
                ctx.where,
                UserWarning,
            )
        return grad, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


def joined(group: RankGroup, rows: Tensor, axis: int, partition: Partition) -> Split:
    """The split tensor whose piece here is `rows`.

    What came out of a model must keep its gradient on the scale that an average over the ranks expects. So that scale
    is undone on the way to every other input.
    """
    from_models = _from_models(rows)
    for node in from_models:
        if not _is_ours(node):
            _unscale_edges(node, lambda parent: parent not in from_models, group.size)
    if any(_torch.function_of(node) is _Leaving for node in from_models):
        warn_of_functions([node for node in from_models if not _is_ours(node)], group.size)
        warn_if_seen(rows, group.size, _is_own_pass)
    if rows.requires_grad and not from_models:
        with recording():
            rows = _Entering.apply(rows, group.size)
    return from_pieces(group, axis, partition, [rows])


def join_late(rows: Tensor, results: list[Tensor], scale: int) -> None:
    """Do the work of `_Entering` for rows that came to require a gradient only inside the call that gave `results`."""
    for node in users_of(results, lambda _: False):
        _unscale_edges(node, lambda parent: _torch.leaf_of(parent) is rows, scale)


def _is_ours(node: Any) -> bool:
    return _torch.function_of(node) in (_Entering, _Leaving) or is_collective(node)


def _from_models(tensor: Tensor) -> set[Any]:
    """The nodes behind `tensor` that depend on a parameter, or on a call."""
    users = users_of([tensor], _is_ours)
    waiting = [node for node in users if _is_ours(node) or isinstance(_torch.leaf_of(node), torch.nn.Parameter)]
    found = set(waiting)
    while waiting:
        new = set(users[waiting.pop()]) - found
        found |= new
        waiting += new
    return found


def _unscale_edges(node: Any, leads_to_input: Callable[[Any], bool], scale: int) -> None:
    """Undo the scale of the gradients that `node` hands to some of its parents, once however often it is asked."""
    edges = {i for i, (parent, _) in enumerate(node.next_functions) if parent is not None and leads_to_input(parent)}
    if edges and (edges := edges - node.metadata.setdefault(_Entering, set())):
        node.metadata[_Entering] |= edges
        node.register_hook(
            lambda grads, _: tuple(
                _unscaled(g, scale) if i in edges and g is not None else g for i, g in enumerate(grads)
            )
        )


def own_rows(call: RankTransform, tensor: Tensor) -> Tensor:
    """This rank's rows of a result, or all of one that has no batch axis."""
    group, rows = call.group, call.rows
    if isinstance(tensor, Split) and tensor.axis is not None:
        axis, partition, piece = tensor.axis, tensor.partition, tensor.pieces[0]
        if rows is not None and partition is not rows and partition.rows == rows.rows:  # The model has reordered them.
            (piece,) = Frame(Op(own_rows, (), {}), group, rows).cut(tensor, axis)
    else:
        whole, axis = tensor.full_tensor() if isinstance(tensor, Split) else tensor, call.dim
        if rows is None or not call.gathered or (whole.is_leaf and whole.requires_grad) or not _has(whole, axis, rows):
            return whole if whole.is_leaf else group.shared(whole)
        warn_once(
            f"A result of shape {tuple(whole.shape)} was computed whole on every rank. As it has the batch's size on "
            f"dim {axis}, each rank gets its own rows of it. With gather=False it would come back whole."
        )
        (piece,) = group.scatter(whole, axis % whole.ndim, partition := rows)
    if not piece.requires_grad:
        return piece
    counts = [partition.rows.get(rank, 0) for rank in range(group.size)]
    piece = _Leaving.apply(piece, counts if len(set(counts)) > 1 else None)
    warn_if_seen(piece, group.size, is_named_pass)
    return piece


def _has(tensor: Tensor, axis: int, rows: Partition) -> bool:
    return -tensor.ndim <= axis < tensor.ndim and tensor.shape[axis] == rows.total
