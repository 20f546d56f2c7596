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
from abreast._distributed.gradients import run_per_device
from abreast._distributed.sharded import is_sharded, unsharded
from abreast._distributed.transform import RankTransform
from abreast._distributed.world import World
from abreast._explain.report import note_gather
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.group import Group, cut_up, put_together
from abreast._split.partition import Partition, even
from abreast._state import seeds


class RankGroup(Group):
    """Every rank has its own copy of each whole tensor, and `pieces` pieces of each split one.

    Of n ranks, slot i is on rank i % n. There is more than one piece only if a rank runs micro-batches.
    """

    is_one_process = False

    def __init__(self, world: World, device: torch.device, pieces: int = 1) -> None:
        super().__init__([device] * world.size * pieces)
        self.world, self.gradient_scale = world, world.size
        self._own = tuple(range(world.rank, self.size, world.size))
        collectives.install()

    def slots(self, partition: Partition) -> tuple[int, ...]:
        return self._own

    def by_rank(self, partition: Partition) -> Partition:
        return Partition.of((slot % self.world.size, rows) for slot, rows in partition.runs)

    def by_slot(self, partition: Partition) -> Partition:
        """Undoes `by_rank`: each of a rank's runs, in even micro-batches."""
        size, count = self.world.size, len(self._own)
        return Partition.of((i * size + rank, n) for rank, rows in partition.runs for i, n in even(rows, count).runs)

    def own_runs(self, partition: Partition) -> Partition:
        """Which of this rank's slots has each of its rows."""
        return Partition.of(run for run in partition.runs if run[0] in self._own)

    def own_piece(self, pieces: Sequence[Tensor], axis: int, partition: Partition) -> Tensor:
        if len(pieces) == 1 or not (own := self.own_runs(partition)).total:
            return pieces[0]
        return put_together(
            [piece for slot, piece in zip(self._own, pieces, strict=True) if slot in own.rows], axis, own
        )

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
        return regions.within(regions.UNCHECKED, partial(run_per_device, partial(run, op), self.world.size))

    def scatter(self, tensor: Tensor, axis: int, partition: Partition, transform: Any) -> list[Tensor]:
        tensor = self.shared(tensor, transform)
        is_here = not partition.rows.keys().isdisjoint(self._own)
        parts = dict(zip(partition.slots, cut_up(tensor, axis, partition), strict=True)) if is_here else {}
        device = self.device_near(self.world.rank, self.near(tensor))
        return [
            send(parts[slot] if slot in parts else tensor.narrow(axis, 0, 0), device, copy=True) for slot in self._own
        ]

    def gather(self, pieces: Sequence[Tensor], axis: int, partition: Partition, device: torch.device) -> Tensor:
        longest, padded = max(partition.rows.values(), default=0), []
        for piece in pieces:
            shape = list(piece.shape)
            shape[axis] = longest - shape[axis]
            padded.append(torch.cat([piece, piece.new_zeros(shape)], axis) if shape[axis] else piece)
        stack = self.stacked(padded).unbind()
        parts = [stack[slot].narrow(axis, 0, rows) for slot, rows in sorted(partition.rows.items())]
        if (transform := running(RankTransform)) is not None:  # `abreast.gather` comes here too, and has no transform.
            transform.has_gathered = True
        note_gather((*shape[:axis], partition.total, *shape[axis:][1:]))
        return send(put_together(parts or stack[:1], axis, partition), device)

    def stacked(self, partials: Sequence[Tensor]) -> Tensor:
        if len(partials) == 1:
            return all_stack(partials[0], self.world)
        return all_stack(super().stacked(partials), self.world).transpose(0, 1).flatten(0, 1)

    def total(self, partials: Sequence[Tensor]) -> Tensor:
        own = partials[0] if len(partials) == 1 else super().stacked(partials).sum(0, dtype=partials[0].dtype)
        return all_sum(own, self.world)

    def counted(self, partition: Partition, counts: Sequence[int]) -> Partition:
        rows = self.world.exchange(
            counts, "their counts of selected rows, or their path through a Function", words=len(self._own)
        )
        size = self.world.size
        return Partition.of((slot, rows[slot % size][slot // size]) for slot, _ in partition.runs)


@cache
def ranks_of(world: World, device: torch.device) -> RankGroup:
    """One group for a job, so that tensors that were split separately still line up."""
    return RankGroup(world, device)
