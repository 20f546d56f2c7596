"""The split tensor's group in a pipeline. A slot is one micro-batch of one replica, and moves from stage to stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from abreast._dispatch.stack import SPLIT, listening_below, running
from abreast._microbatches.schedule import Schedule
from abreast._placement.plan.plan import Plan
from abreast._placement.run.placement import Placement
from abreast._split.base import SplitBase
from abreast._split.group import Group
from abreast._split.later import Column, entries, filled, is_queued, thread
from abreast._split.partition import Partition

Replicas = tuple[tuple[torch.device, ...], ...]


class Staged(Group):
    """A group whose pieces move on from stage to stage."""

    def set_stages(self, replicas: Replicas) -> None:
        #: It has no weights, and serves tensors that outlive their call.
        self.placement = Placement(Plan({"": self.home}), nn.Module(), replicas)
        self.staged, self.mixed = self.placement.stage_of, False

    def placing(self) -> AbstractContextManager[Any]:
        if (schedule := running(Schedule)) is None:
            return Schedule(self.placement).active()
        return nullcontext() if listening_below(SPLIT) is schedule else schedule.listening()

    def device_near(self, slot: int, tensors: Sequence[Tensor]) -> torch.device:
        replicas = self.placement.replicas
        return replicas[slot % len(replicas)][max((self.staged.get(x.device, 0) for x in tensors), default=0)]

    def near(self, tensor: Tensor) -> list[Tensor]:
        return [tensor] if running(SplitBase) else []  # The arguments of a call go to the first stage.

    def lanes(self, slots: Sequence[int]) -> Sequence[int]:
        """The schedule's numbers for these slots."""
        return slots

    def held(self, pieces: Sequence[Tensor], slots: Sequence[int], partition: Partition | None = None) -> Column:
        column = Column(list(entries(pieces)), self.lanes(slots))
        # Rules take the first piece's strides for those of all. With few rows, it does not show them.
        rows = [partition.rows.get(slot, 0) for slot in slots] if partition is not None and is_queued(column) else [0]
        if rows[0] < max(rows):
            thread.schedule.catch_up()  # type: ignore[union-attr]
        return column

    def run(
        self,
        func: Callable[..., Any],
        slots: Sequence[int],
        args: Sequence[Sequence[Any]],
        kwargs: Sequence[dict[str, Any]],
        random: bool = False,
    ) -> Sequence[Any]:
        if (schedule := running(Schedule)) is not None and schedule.replicas == self.placement.replicas:
            return schedule.run_slots(func, self.lanes(slots), args, kwargs)
        return [func(*filled(row), **filled(named)) for row, named in zip(args, kwargs, strict=True)]


class StagedGroup(Staged):
    """Of r replicas, slot i belongs to replica i % r. So a small batch fills the replicas before it is cut further."""

    def __init__(self, replicas: Replicas, microbatches: int) -> None:
        super().__init__([stages[0] for stages in replicas] * microbatches)
        self.set_stages(replicas)


@cache
def staged_group(replicas: Replicas, microbatches: int) -> StagedGroup:
    """One group for equal layouts, so that a tensor from an earlier call still lines up."""
    return StagedGroup(replicas, microbatches)
