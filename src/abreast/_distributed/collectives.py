"""Differentiable collectives.

Every rank differentiates its own copy of the loss. So, as in DDP, the true gradient of a tensor that all ranks hold is
the mean of the ranks' gradients, and that of a piece is the rank's gradient over the number of ranks. Each backward
here is the exact adjoint of its forward, which keeps that true for gradients of any order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import _torch
from abreast._distributed.world import World

_Linear = Callable[[Tensor, World], Tensor]


class Collective(torch.autograd.Function):
    """A linear `function` of every rank's tensor, and its `adjoint`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World, function: _Linear, adjoint: _Linear) -> Tensor:
        ctx.world, ctx.function, ctx.adjoint = world, function, adjoint
        world.number(ctx, world.serial)
        return function(tensor, world)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.adjoint(grad, ctx.world), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _apply(tangent, ctx.world, ctx.function, ctx.adjoint)


def _apply(tensor: Tensor, world: World, function: _Linear, adjoint: _Linear) -> Tensor:
    if _torch.in_func_transform():
        raise RuntimeError(
            "Under torchrun, torch.func cannot transform a DataParallel call. Use torch.autograd.grad or "
            "torch.autograd.forward_ad, or transform the wrapper's .module."
        )
    return Collective.apply(tensor, world, function, adjoint)


def all_sum(tensor: Tensor, world: World) -> Tensor:
    """The sum of every rank's tensor."""
    return _apply(tensor, world, _sum, all_sum)


def all_mean(tensor: Tensor, world: World) -> Tensor:
    """The mean of every rank's tensor."""
    if tensor.is_sparse:
        return all_mean(tensor.to_dense(), world).to_sparse(tensor.sparse_dim())
    return all_sum(tensor / world.size, world)


def all_stack(tensor: Tensor, world: World) -> Tensor:
    """Every rank's tensor, along a new first axis."""
    return _apply(tensor, world, _stack, lambda grad, world: all_sum(grad, world)[world.rank])


def replicated(tensor: Tensor, world: World) -> Tensor:
    """The identity on a tensor that all ranks hold. Backward gives it the mean of their gradients, its true one."""
    return _apply(tensor, world, lambda tensor, _: tensor.detach(), all_mean)


# For ranks that share one loss, where the gradient of a tensor that all hold is the true one on each.


def own_share(tensor: Tensor, world: World) -> Tensor:
    """The identity on a tensor that all ranks hold, and that each goes on to use in its own way."""
    return _apply(tensor, world, lambda tensor, _: tensor.detach(), summed_once)


def summed_once(tensor: Tensor, world: World) -> Tensor:
    """`all_sum`, of which the ranks' copies count as one."""
    return _apply(tensor, world, _sum, own_share)


def stacked_once(tensor: Tensor, world: World) -> Tensor:
    """`all_stack`, of which the ranks' copies count as one."""
    return _apply(tensor, world, _stack, lambda grad, world: own_share(grad, world)[world.rank])


def _sum(tensor: Tensor, world: World) -> Tensor:
    carried = tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else torch.int64  # Backends lack some.
    total = tensor.to(carried, copy=True, memory_format=torch.contiguous_format)
    if total.numel():
        group = world.take_turn()
        with world.waiting_for("a sum over the batch"):
            dist.all_reduce(total, group=group)
    return total.to(tensor.dtype)


def _stack(tensor: Tensor, world: World) -> Tensor:
    stack = tensor.new_empty(world.size, *tensor.shape)
    if stack.numel():
        group = world.take_turn()
        with world.waiting_for("their rows of the batch"):
            _torch.all_gather_single(as_bytes(stack), as_bytes(tensor), group=group)
    return stack


def broadcast(tensor: Tensor, world: World, source: int = 0, via: torch.device | None = None) -> None:
    """Give `tensor` the values that it has on the rank `source`, unseen by autograd. They travel on `via`."""
    if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta:
        dense = tensor.data.to(via).contiguous()
        with world.waiting_for(f"the weights of rank {source}"):
            dist.broadcast(as_bytes(dense), source, group=world.rows)
        tensor.data.copy_(dense)


def as_bytes(tensor: Tensor) -> Tensor:
    """A vector that every backend can carry, whatever the dtype. It is a view if `tensor` is contiguous."""
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
