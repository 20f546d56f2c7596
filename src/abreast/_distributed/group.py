"""The few operations beneath the split tensor's rules, for slots that are ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU, send
from abreast._dispatch.shell import Shell
from abreast._distributed import own_collectives, places
from abreast._distributed.collectives import AllStack, AllSum, Averaged, average, is_collective
from abreast._distributed.opaque import run_opaque
from abreast._distributed.per_device import run_on_pieces
from abreast._distributed.sharding import is_sharded, unsharded
from abreast._distributed.world import World
from abreast._explain.report import note_gather
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.group import Group, cut_up, put_together
from abreast._split.partition import Partition
from abreast._split.scope import current_scope
from abreast._state import seeds


class RankGroup(Group):
    """Slot i is rank i. Every rank has its own copy of each whole tensor, and a piece of each split one."""

    is_local = False

    def __init__(self, world: World, device: torch.device) -> None:
        super().__init__([device] * world.size)
        self.world, self.gradient_scale = world, world.size
        own_collectives.install()

    def slots(self, partition: Partition) -> tuple[int, ...]:
        return (self.world.rank,)

    @contextmanager
    def draws(self, slot: int, *, maybe_unused: bool = False) -> Iterator[None]:
        """Every rank takes one seed from the CPU's generator, whatever it then draws, so that they stay in step."""
        with seeds.seeded({CPU, self.home}, seeds.draw_seed() + slot):
            yield

    def shared(self, tensor: Tensor) -> Tensor:
        """A wrapper averages its parameters' gradients. Any other tensor's is averaged where it meets the pieces."""
        if is_sharded(tensor):
            return unsharded(tensor, self.world)
        if not tensor.requires_grad or not torch.is_grad_enabled() or not self._is_foreign(tensor):
            return tensor
        return current_scope().copies.get(tensor, Averaged, lambda: Averaged.apply(tensor, self.world))

    def _is_foreign(self, tensor: Tensor) -> bool:
        """Whether the gradient of `tensor` could reach one that no wrapper averages, or one from before this call."""
        if tensor.grad_fn is None:
            return not self.world.reduces(tensor)
        scope = current_scope()
        seen, waiting = {tensor.grad_fn}, [tensor.grad_fn]
        while waiting:
            node = waiting.pop()
            if (leaf := _torch.leaf_of(node)) is not None:
                if not self.world.reduces(leaf):
                    return True
            elif _torch.node_number(node) < scope.first_node:
                return True
            elif node not in scope.own_nodes and not is_collective(node):
                found = {parent for parent, _ in node.next_functions if parent is not None} - seen
                seen |= found
                waiting += found
        scope.own_nodes |= seen
        return False

    def settled(self, grad: Tensor) -> Tensor:
        return average(grad, self.world)

    def settle(self, result: Any) -> Any:
        for tensor in tensors_in(result):
            if tensor.grad_fn is not None and not isinstance(tensor, Shell):
                _torch.register_first_hook(tensor, lambda grad: None if grad is None else self.settled(grad))
        return result

    def run_whole(self, op: Op, whole: Op, opaque: bool) -> Any:
        run = partial(run_opaque, op, whole) if opaque else whole.run
        return places.within(own_collectives.place_for(op), run)

    def run_piece(self, op: Op, run: places.Run) -> Any:
        return run_on_pieces(partial(run, op), self.size)

    def scatter(self, tensor: Tensor, axis: int, partition: Partition) -> list[Tensor]:
        tensor, rank = self.shared(tensor), self.world.rank
        if rank in partition.rows:
            rows = cut_up(tensor, axis, partition)[partition.slots.index(rank)]
        else:
            rows = tensor.narrow(axis, 0, 0)
        return [send(rows, self.home, copy=True)]

    def gather(self, pieces: Sequence[Tensor], axis: int, partition: Partition, device: torch.device) -> Tensor:
        (piece,), shape = pieces, list(pieces[0].shape)
        shape[axis] = max(partition.rows.values(), default=0) - shape[axis]
        stack = self.stacked([torch.cat([piece, piece.new_zeros(shape)], axis) if shape[axis] else piece]).unbind()
        parts = [stack[slot].narrow(axis, 0, rows) for slot, rows in sorted(partition.rows.items())]
        current_scope().gathered = True
        note_gather((*shape[:axis], partition.total, *shape[axis:][1:]))
        return send(put_together(parts or stack[:1], axis, partition), device)

    def stacked(self, partials: Sequence[Tensor]) -> Tensor:
        return AllStack.apply(partials[0], self.world)

    def total(self, partials: Sequence[Tensor]) -> Tensor:
        return AllSum.apply(partials[0], self.world)

    def counted(self, partition: Partition, counts: Sequence[int]) -> Partition:
        rows = self.world.exchange(counts, "how many rows a mask selects", words=1)
        return Partition.of((slot, rows[slot][0]) for slot, _ in partition.runs)


@cache
def ranks_of(world: World, device: torch.device) -> RankGroup:
    """One group for a job, so that tensors that were split separately still line up."""
    return RankGroup(world, device)
