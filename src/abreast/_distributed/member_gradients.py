"""Backward through members that are dealt over ranks. Each has its own graph, but all must take one path after it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd import graph
from abreast._devices import send
from abreast._distributed.collectives import own_share, summed_once
from abreast._distributed.world import World
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._split.parameters import Dealt
from abreast._stacked import absence

# For each ensemble's module, the last backward pass that was to end with `_level`.
_levelled: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class Entering(torch.autograd.Function):
    """The identity on what all members use. Backward sums the ranks' gradients. The last result leads to this node."""

    @staticmethod
    def forward(ctx: Any, world: World, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.world, ctx.forms = world, [(x.shape, x.dtype, x.device) for x in tensors]
        ctx.device = anchor.device
        return *(x.detach() for x in tensors), anchor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        flags = _flags_of(grads[:-1])
        columns = zip(*ctx.world.exchange(flags, "the gradients of what all members use"), strict=True) if flags else ()
        sums: list[Tensor | None] = []
        for grad, column, (shape, dtype, device) in zip(grads, columns, ctx.forms, strict=False):
            grad = torch.zeros(shape, dtype=dtype, device=device) if grad is None and any(column) else grad
            if grad is not None:
                grad = grad.to_dense() if grad.requires_grad or 2 not in column else grad.detach().requires_grad_()
                grad = send(summed_once(send(grad, ctx.device), ctx.world), device)
            sums.append(grad)
        return None, None, *sums


class Leaving(torch.autograd.Function):
    """The identity on a whole result. Each rank's backward goes on to `Entering`, even if none of its members ran."""

    @staticmethod
    def forward(ctx: Any, world: World, result: Tensor, anchor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.world = world
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None]:
        return None, own_share(grad, ctx.world) if grad is not None and grad.requires_grad else grad, None


def _flags_of(grads: Sequence[Tensor | None]) -> list[int]:
    """0 for no gradient, 1 for a plain one, and 2 for one that has a graph."""
    return [0 if grad is None else 1 + grad.requires_grad for grad in grads]


def level_afterwards(world: World, reference: weakref.ref[nn.Module], _: Any) -> None:
    """A hook for backward. A parameter that only some ranks' members have used then gets a `.grad` on all."""
    if (root := reference()) is not None and _levelled.get(root) != _torch.backward_task():
        _levelled[root] = _torch.backward_task()
        _torch.after_backward(lambda: _level(world, root))


def _level(world: World, root: nn.Module) -> None:
    pieces = [x.pieces[0] for x in root.parameters() if isinstance(x, Dealt)]
    flags = world.exchange([piece.grad is not None for piece in pieces], "the end of the ensemble's backward pass")
    for piece, column in zip(pieces, zip(*flags, strict=False), strict=False):
        if piece.grad is None and any(column):
            absence.give_empty_gradient(piece)


def agreed_gradients(world: World, op: Op, run: Callable[[Op], Any]) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, with zeros for this rank's members if only other ranks' have used an input."""
    grads = list(run(Op(op.func, op.args, {**op.kwargs, "allow_unused": True, "materialize_grads": False})))
    columns = zip(*world.exchange(_flags_of(grads), "the end of torch.autograd.grad"), strict=True)
    for index, (x, column) in enumerate(zip(op["inputs"], columns, strict=True)):
        if 2 in column and set(column) != {2}:
            raise RuntimeError(
                f"Input {index} of torch.autograd.grad is used by the members of only some ranks, so under torchrun "
                "its gradient cannot be differentiated again. Use all members, or leave out create_graph."
            )
        if not any(column) and not op.kwargs.get("allow_unused"):
            raise _torch.unused_input(index)
        if grads[index] is None and (any(column) or op.kwargs.get("materialize_grads")):
            grads[index] = torch.zeros_like(x)
    return tuple(grads)


def check_weights(results: list[Tensor], own: list[Tensor]) -> None:
    """Look for a tensor that gets a gradient from `results` other than by way of `own`, or of `Entering`."""
    ends = set(graph.nodes_of(own))

    def is_end(node: graph.Node) -> bool:
        return node in ends or _torch.function_of(node) is Entering

    for node in graph.walk([x.grad_fn for x in results], is_end):
        if node not in ends and (leaf := _torch.leaf_of(node)) is not None:
            is_parameter = isinstance(leaf, nn.Parameter)
            message = (
                f"The members use a {'parameter' if is_parameter else 'tensor'} of shape {list(leaf.shape)} that is "
                "not the ensemble's, so under torchrun its gradient is only that of one rank's members. Pass it as an "
                "argument, or make it a part of the members and name it in shared=[...]."
            )
            if is_parameter:
                raise RuntimeError(message)
            warn_once(message, category=UserWarning)  # It may be one member's own, and then its gradient is right.
