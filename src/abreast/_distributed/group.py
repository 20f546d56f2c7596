"""The `Group` whose slots are ranks. Its scatter, gather and sums are collectives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd import graph
from abreast._devices import CPU, send
from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import running
from abreast._distributed import regions
from abreast._distributed.checks import collectives, indices
from abreast._distributed.collectives import Collective, all_mean, all_stack, all_sum, replicated
from abreast._distributed.fsdp import is_sharded, unsharded
from abreast._distributed.gradients import run_per_device
from abreast._distributed.transform import RankTransform
from abreast._distributed.world import World
from abreast._explain.report import note_gather
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.group import Group, cut_up, put_together
from abreast._split.partition import Partition
from abreast._state import seeds


class RankGroup(Group):
    """Slot i is rank i. Every rank has its own copy of each whole tensor, and a piece of each split one."""

    is_one_process = False

    def __init__(self, world: World, device: torch.device) -> None:
        super().__init__([device] * world.size)
        self.world, self.gradient_scale = world, world.size
        collectives.install()

    def slots(self, partition: Partition) -> tuple[int, ...]:
        return (self.world.rank,)

    @contextmanager
    def draws(self, slot: int, *, maybe_unused: bool = False) -> Iterator[None]:
        """Every rank takes one seed from the CPU's generator, whatever it then draws, so that they stay in step."""
        with seeds.seeded({CPU, self.home, *self.staged}, seeds.draw_seed() + slot):
            yield

    def shared(self, tensor: Tensor, transform: Any) -> Tensor:
        """A wrapper averages its parameters' gradients. Any other tensor's is averaged where it meets the pieces."""
        if is_sharded(tensor):
            return unsharded(tensor, self.world)
        if not tensor.requires_grad or not torch.is_grad_enabled():
            return tensor
        transform = transform if isinstance(transform, RankTransform) else None
        if self._comes_from_weights(tensor, transform):
            return tensor
        make = partial(replicated, tensor, self.world)
        return make() if transform is None else transform.copies.get(tensor, replicated, make)

    def _comes_from_weights(self, tensor: Tensor, transform: RankTransform | None) -> bool:
        """Whether this call made `tensor` only from collectives, and parameters whose gradients are averaged."""
        if tensor.grad_fn is None:
            return self.world.reduces(tensor)
        first, known = (0, set()) if transform is None else (transform.first_node, transform.weight_nodes)
        nodes = []
        for node in graph.walk([tensor.grad_fn], lambda node: node in known or _torch.function_of(node) is Collective):
            leaf = _torch.leaf_of(node)
            if _torch.node_number(node) < first if leaf is None else not self.world.reduces(leaf):
                return False
            nodes.append(node)
        known.update(nodes)
        return True

    def true_gradient(self, grad: Tensor) -> Tensor:
        return all_mean(grad, self.world)

    def correct_gradients(self, result: Any) -> Any:
        for tensor in tensors_in(result):
            if tensor.grad_fn is not None and not isinstance(tensor, Shell):
                _torch.register_first_hook(tensor, lambda grad: None if grad is None else self.true_gradient(grad))
        return result

    def run_whole(self, op: Op, whole: Op, opaque: bool) -> Any:
        run = partial(indices.run_opaque, op, whole) if opaque else whole.run
        return regions.within(collectives.region_for(op), run)

    def run_piece(self, op: Op, run: regions.Run) -> Any:
        return regions.within(regions.UNCHECKED, partial(run_per_device, partial(run, op), self.size))

    def scatter(self, tensor: Tensor, axis: int, partition: Partition, transform: Any) -> list[Tensor]:
        tensor, rank = self.shared(tensor, transform), self.world.rank
        if rank in partition.rows:
            rows = cut_up(tensor, axis, partition)[partition.slots.index(rank)]
        else:
            rows = tensor.narrow(axis, 0, 0)
        return [send(rows, self.device_near(rank, self.near(tensor)), copy=True)]

    def gather(self, pieces: Sequence[Tensor], axis: int, partition: Partition, device: torch.device) -> Tensor:
        (piece,), shape = pieces, list(pieces[0].shape)
        shape[axis] = max(partition.rows.values(), default=0) - shape[axis]
        stack = self.stacked([torch.cat([piece, piece.new_zeros(shape)], axis) if shape[axis] else piece]).unbind()
        parts = [stack[slot].narrow(axis, 0, rows) for slot, rows in sorted(partition.rows.items())]
        if (transform := running(RankTransform)) is not None:  # `abreast.gather` comes here too, and has no transform.
            transform.has_gathered = True
        note_gather((*shape[:axis], partition.total, *shape[axis:][1:]))
        return send(put_together(parts or stack[:1], axis, partition), device)

    def stacked(self, partials: Sequence[Tensor]) -> Tensor:
        return all_stack(partials[0], self.world)

    def total(self, partials: Sequence[Tensor]) -> Tensor:
        return all_sum(partials[0], self.world)

    def counted(self, partition: Partition, counts: Sequence[int]) -> Partition:
        rows = self.world.exchange(counts, "how many rows a mask selects", words=1)
        return Partition.of((slot, rows[slot][0]) for slot, _ in partition.runs)


@cache
def ranks_of(world: World, device: torch.device) -> RankGroup:
    """One group for a job, so that tensors that were split separately still line up."""
    return RankGroup(world, device)
