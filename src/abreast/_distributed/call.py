"""A DataParallel call on one rank, and the way in and out for a rank's own rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._core import private
from abreast._core.copies import recording
from abreast._core.op import Op
from abreast._core.report import user_line, warn_once
from abreast._core.tree import tensors_in
from abreast._distributed.collectives import is_collective
from abreast._distributed.group import RankGroup
from abreast._distributed.sharding import Shards, refuse
from abreast._split.call import SplitCall
from abreast._split.group import Group
from abreast._split.partition import Partition
from abreast._split.pieces import Frame
from abreast._split.tensor import Split, spread

_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_SHOWING_GRADIENTS = (Tensor.register_hook, Tensor.retain_grad)


class RankCall(SplitCall):
    """`rows` says who has which rows of the batch, if each rank has passed its own. `fsdp` if the model is sharded."""

    group: RankGroup
    #: How many operations are under way, one inside the other.
    _operations = 0

    def __init__(
        self, group: RankGroup, batch: int | None, dim: int, rows: Partition | None, fsdp: Shards | None
    ) -> None:
        super().__init__(group, batch, dim)
        self.rows, self.fsdp = rows, fsdp
        self.first_node = private.next_node_number()

    def maker(self) -> Callable[[], SplitCall]:
        return partial(RankCall, self.group, self.batch, self.dim, self.rows, self.fsdp)

    def argument(self, tensor: Tensor, axis: int) -> Split:
        with self.active(), private.no_modes():  # So that the group sees that the tensor is older than the call.
            return super().argument(tensor, axis)

    def partition(self, group: Group, rows: int) -> Partition:
        return self.rows if self.rows is not None and rows == self.batch else super().partition(group, rows)

    def accepts(self, rows: int) -> bool:
        # Of any other size, a rank's share could pass for its own rows.
        return super().accepts(rows) and (self.rows is None or rows == self.batch)

    def plain(self, op: Op) -> Any:
        if op.func in _SHOWING_GRADIENTS and not private.is_sharding_hook(op.arg(1, "")):
            self.group.settle(op.args[0])
        return self._run(op, super().plain)

    def shelled(self, kind: Any, op: Op) -> Any:
        return self._run(op, kind.dispatch_op)

    def opaque(self, op: Op, owner: Any) -> Any:
        """The backward of the model's own Function need not be linear, so it must get true gradients.

        One that runs inside an operation, or belongs to abreast or FSDP, may have been given pieces.
        """
        result = super().opaque(op, owner)
        if self._operations or getattr(owner, "__module__", "").startswith(("abreast.", "torch.distributed.")):
            return result
        return self.group.settle(result)

    def _run(self, op: Op, run: Callable[[Op], Any]) -> Any:
        self._operations += 1
        try:
            op = op if self.fsdp is None else self.fsdp.fitted(op)
            return self._differentiate(op, run) if op.func in _DIFFERENTIATING else run(op)
        finally:
            self._operations -= 1

    def _differentiate(self, op: Op, run: Callable[[Op], Any]) -> Any:
        if self.fsdp is not None:
            refuse(f"{op.name}() inside a call")
        result = run(op)
        if op.func is not torch.autograd.grad:
            return result
        pairs, group = zip(tensors_in(op.args[1]), result, strict=True), self.group
        with torch.set_grad_enabled(bool(op.kwargs.get("create_graph"))):
            return tuple(
                grad if grad is None or isinstance(x, Split) or group.world.reduces(x) else group.settled(grad)
                for x, grad in pairs
            )


class _Entering(torch.autograd.Function):
    """The identity on a rank's own rows. Their gradient is not scaled by the number of ranks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, scale: int) -> Tensor:
        ctx.scale = scale
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _unscaled(grad, ctx.scale), None


def _unscaled(grad: Tensor, scale: int) -> Tensor:
    # `autograd.grad(y, x, ones)` on a rank's own rows asks about those, and not about a mean of the ranks' losses.
    own = private.names_inputs() and _Leaving.task == private.backward_task()
    return grad if own else grad / scale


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
        _Leaving.task = private.backward_task()
        if ctx.uneven and not private.names_inputs():
            warn_once(
                "The ranks have unequal numbers of rows, so the mean of their losses, which is what a loss on plain "
                "rows means, is not the whole batch's loss. For that, pass gather=False and join the labels with "
                "abreast.split, or take the loss inside the model.",
                ctx.where,
                UserWarning,
            )
        return grad, None


def joined(group: RankGroup, rows: Tensor, axis: int, partition: Partition) -> Split:
    """The split tensor whose piece here is `rows`."""
    if rows.requires_grad and not _comes_from_a_model(rows):
        with recording():
            rows = _Entering.apply(rows, group.size)
    return spread(group, axis, partition, [rows])


def _history(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of the graph behind `tensors`."""
    seen = {tensor.grad_fn for tensor in tensors if tensor.grad_fn}
    waiting: list[Any] = list(seen)
    while waiting:
        yield (node := waiting.pop())
        found = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= found
        waiting += found


def _comes_from_a_model(tensor: Tensor) -> bool:
    """Then its gradient must stay on the scale that an average over the ranks expects."""
    return any(
        private.function_of(node) in (_Entering, _Leaving)
        or is_collective(node)
        or isinstance(private.leaf_of(node), torch.nn.Parameter)
        for node in _history([tensor])
    )


def join_late(rows: Tensor, results: list[Tensor], scale: int) -> None:
    """Do the work of `_Entering` for rows that came to require a gradient only inside the call that gave `results`."""

    def unscale(edges: list[bool], grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        pairs = zip(edges, grads, strict=True)
        return tuple(_unscaled(grad, scale) if is_ours and grad is not None else grad for is_ours, grad in pairs)

    for node in _history(results):
        edges = [parent is not None and private.leaf_of(parent) is rows for parent, _ in node.next_functions]
        if any(edges):
            node.register_hook(partial(unscale, edges))


def own_rows(call: RankCall, tensor: Tensor) -> Tensor:
    """This rank's rows of a result, or all of one that has no batch axis."""
    group, rows = call.group, call.rows
    if isinstance(tensor, Split) and tensor.axis is not None:
        axis, partition, piece = tensor.axis, tensor.partition, tensor.pieces[0]
        if rows is not None and partition is not rows and partition.rows == rows.rows:  # The model has reordered them.
            (piece,) = Frame(Op(own_rows, (), {}), group, rows).cut(tensor, axis)
    else:
        whole, axis = tensor.whole() if isinstance(tensor, Split) else tensor, call.dim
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
    return _Leaving.apply(piece, counts if len(set(counts)) > 1 else None)


def _has(tensor: Tensor, axis: int, rows: Partition) -> bool:
    return -tensor.ndim <= axis < tensor.ndim and tensor.shape[axis] == rows.total
