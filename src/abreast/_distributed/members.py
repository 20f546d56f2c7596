"""The `Dealer` whose slots are ranks. Each rank has a block of an ensemble's members.

Every rank computes the same loss from the same whole result, and takes its own members' share of the gradient. So
each gradient is the true one, unlike under DataParallel, and backward sends only that of what all members use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import Device, as_devices
from abreast._dispatch.shell import Shell
from abreast._distributed.collectives import as_bytes, broadcast, own_share, stacked_once, summed_once
from abreast._distributed.digests import checksums, digest, outline
from abreast._distributed.group import RankGroup
from abreast._distributed.launch import connect, launched, own_device
from abreast._distributed.member_calls import RankVisit
from abreast._distributed.member_gradients import agreed_gradients
from abreast._distributed.world import World, dist
from abreast._ops.op import Op
from abreast._split.parameters import Dealer, Dealt, dealer_of, locate, select
from abreast._stacked.tensor import stack_or_plain


def dealer_for(devices: Iterable[Device]) -> Dealer:
    """Under torchrun each rank takes one of the devices, unless it is alone."""
    devices = as_devices(devices)
    if launched() and (world := connect(device := own_device(devices))).size > 1:
        return _of_ranks(world, device)
    return dealer_of(tuple(devices))


class RankDealer(RankGroup, Dealer):
    kind = Dealt

    def __init__(self, world: World, device: torch.device) -> None:
        super().__init__(world, device)
        self.gradient_scale = 1

    def shared(self, tensor: Tensor, transform: Any) -> Tensor:
        return own_share(tensor, self.world) if tensor.requires_grad and torch.is_grad_enabled() else tensor

    def true_gradient(self, grad: Tensor) -> Tensor:
        return grad

    def correct_gradients(self, result: Any) -> Any:
        return result

    def stacked(self, partials: Sequence[Tensor]) -> Tensor:
        return stacked_once(partials[0], self.world)

    def total(self, partials: Sequence[Tensor]) -> Tensor:
        return summed_once(partials[0], self.world)

    def refuse_whole(self, what: str) -> None:
        raise RuntimeError(
            f"Under torchrun a rank has only its own members, so their tensors cannot {what}. Save the state dicts "
            "with torch.distributed.checkpoint; or have every rank call abreast.gather(ensemble.state_dict(), 'cpu')."
        )

    def holds(self, slot: int) -> bool:
        return slot == self.world.rank

    def agree(self, what: str, values: Any = ()) -> None:
        def describe(x: Tensor) -> str:
            x = stack_or_plain(x)
            checksum = "" if isinstance(x, Shell) else f" with checksum {checksums([x])[0] % 16**8:08x}"
            return f"a {x.dtype} tensor of shape {list(x.shape)}{checksum}{' that requires grad' * x.requires_grad}"

        if _torch.in_func_transform():
            raise RuntimeError(
                "Under torchrun, torch.func cannot transform a call of an Ensemble with devices. Use "
                "torch.autograd.grad, or use torch.func inside the members."
            )
        text = outline(values, describe)
        if self.world.is_same(digest((what, text)), "the ensemble's next call"):
            return
        (first, ours), *others = self.world.objects((what, text))
        rank, (theirs, other) = next((rank, x) for rank, x in enumerate(others, 1) if x != (first, ours))
        if theirs != first:
            raise RuntimeError(f"Rank 0 {first}, but rank {rank} {theirs}. Every rank must do the same, in one order.")
        start = max(next((i for i, letter in enumerate(ours) if letter != other[i : i + 1]), len(ours)) - 100, 0)
        raise ValueError(
            f"Rank 0 {first} with {ours[start:][:200]}, but rank {rank} with {other[start:][:200]}. Every rank must "
            "pass the same values, also for the other ranks' members: seed all ranks alike."
        )

    def objects(self, value: Any) -> list[Any]:
        return self.world.objects(value)

    def align(self, tensor: Tensor) -> None:
        broadcast(tensor, self.world)

    def visit(self, root: nn.Module, method: str, tensors: Sequence[Tensor], generator: Any) -> RankVisit:
        return RankVisit(self, root, method, tensors, generator)

    def gradients(self, op: Op, run: Callable[[Op], Any]) -> Any:
        return agreed_gradients(self.world, op, run)

    def row(self, x: Dealt, index: int) -> Tensor:
        found = locate(x, index)
        row = x.pieces[0].new_empty(x.shape[1:]) if found is None else found[0].detach()[found[1]].clone()
        broadcast(row, self.world, x.partition.owners[index])
        return row

    def carried(self, x: Dealt, rows: Mapping[int, Mapping[int, list[int]]], target: int) -> list[Tensor]:
        (piece,), world = x.pieces, self.world
        going = [rows.get(rank, {}).get(target, []) for rank in range(world.size)]
        coming = [len(rows.get(target, {}).get(rank, [])) for rank in range(world.size)]
        sent = select(piece, [row for own in going for row in own])
        arrived, size = piece.new_empty(sum(coming), *x.shape[1:]), math.prod(x.shape[1:]) * piece.itemsize
        if size:
            with world.waiting_for("the members that change their rank"):
                sizes = [count * size for count in coming], [len(own) * size for own in going]
                dist.all_to_all_single(as_bytes(arrived), as_bytes(sent), *sizes, group=world.take_turn())
        return [arrived]


@cache
def _of_ranks(world: World, device: torch.device) -> RankDealer:
    return RankDealer(world, device)
