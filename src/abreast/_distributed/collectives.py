"""Differentiable collectives.

Every rank differentiates its own copy of the loss, so, as in DDP, the true gradient of a tensor that all ranks hold
is the mean of the ranks' gradients, and that of a piece is the rank's gradient over the number of ranks. Each backward
here is the exact adjoint of its forward, which keeps that true for gradients of any order.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import _torch
from abreast._distributed.world import World


def as_bytes(tensor: Tensor) -> Tensor:
    """A vector that every backend can carry, whatever the dtype. It is a view if `tensor` is contiguous."""
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


class _Collective(torch.autograd.Function):
    """The base that `is_collective` looks for. Each is linear, so it does to a tangent what it does to the value."""

    @classmethod
    def apply(cls, tensor: Tensor, world: World) -> Tensor:
        if _torch.in_func_transform():
            raise RuntimeError(
                "Under torchrun, torch.func cannot transform a DataParallel call. Use torch.autograd.grad or "
                "torch.autograd.forward_ad, or transform the wrapper's .module."
            )
        return super().apply(tensor, world)


def is_collective(node: Any) -> bool:
    return issubclass(_torch.function_of(node) or object, _Collective)


def _sum(tensor: Tensor, world: World) -> Tensor:
    carried = tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else torch.int64  # Backends lack some.
    total = tensor.to(carried, copy=True, memory_format=torch.contiguous_format)
    if total.numel():
        group = world.take_turn()
        with world.waiting_for("a sum over the batch"):
            dist.all_reduce(total, group=group)
    return total.to(tensor.dtype)


class AllSum(_Collective):
    """The sum of every rank's tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        ctx.world = world
        return _sum(tensor, world)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return AllSum.apply(grad, ctx.world), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return AllSum.apply(tangent, ctx.world)


class AllStack(_Collective):
    """Every rank's tensor, along a new first axis."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        ctx.world = world
        stack = tensor.new_empty(world.size, *tensor.shape)
        if stack.numel():
            group = world.take_turn()
            with world.waiting_for("their rows of the batch"):
                _torch.all_gather_single(as_bytes(stack), as_bytes(tensor), group=group)
        return stack

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return AllSum.apply(grad, ctx.world)[ctx.world.rank], None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return AllStack.apply(tangent, ctx.world)


class Averaged(_Collective):
    """The identity on a tensor that all ranks hold. Its gradient is the true one, on every rank."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        ctx.world = world
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return average(grad, ctx.world), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return Averaged.apply(tangent, ctx.world)


def average(tensor: Tensor, world: World) -> Tensor:
    """The mean of every rank's tensor."""
    if tensor.is_sparse:
        return average(tensor.to_dense(), world).to_sparse(tensor.sparse_dim())
    return AllSum.apply(tensor / world.size, world)


def broadcast(tensor: Tensor, world: World) -> None:
    """Give `tensor` the values that it has on rank 0, unseen by autograd."""
    if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta:
        dense = tensor.data.contiguous()
        with world.waiting_for("the weights of rank 0"):
            dist.broadcast(as_bytes(dense), 0, group=world.rows)
        tensor.data.copy_(dense)
