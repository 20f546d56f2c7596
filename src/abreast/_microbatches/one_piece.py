"""The split tensor's group for one micro-batch: the other pieces are absent, so whatever needs them is refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from abreast._explain.report import user_line
from abreast._split.group import Group, cut_up
from abreast._split.partition import Partition


class OnePiece(Group):
    """Has a slot for each micro-batch, and a piece for only `slot`."""

    def __init__(self, devices: Sequence[torch.device], count: int, slot: int) -> None:
        super().__init__([devices[0]] * count)
        self.devices += tuple(devices[1:])  # A move to one of these leaves a tensor split.
        self.slot, self.operation = slot, "Using a tensor that is left over from one micro-batch"
        self.refusal: str | None = None

    def before_mixing(self, name: str) -> NoReturn:
        if name in ("batch_norm", "instance_norm"):
            self.refuse_statistics(name)
        self.refuse(
            f"{name} mixes the rows of the batch, or leaves a result with no batch axis",
            "Move it, such as the loss, out of the model; mark it with abreast.per_device if its rows do not interact",
        )

    def refuse_statistics(self, name: str) -> NoReturn:
        self.refuse(f"{name} takes statistics over the rows of the batch", "Use GroupNorm or the layer's eval()")

    def refuse_repeat(self, effect: str) -> NoReturn:
        self.refuse(f"{effect}, once for each micro-batch", "Do that outside the call")

    def refuse(self, problem: str, repair: str) -> NoReturn:
        file, line = user_line()
        self.refusal = (
            f"{problem} ({file}:{line}), so micro-batches would not give the whole batch's answer. {repair}, or pass "
            "statistics='microbatch' to let each micro-batch stand alone, or set model.microbatches = 1 for the whole "
            "batch at once."
        )
        raise RuntimeError(self.refusal)

    def slots(self, partition: Partition) -> tuple[int, ...]:
        if partition.total and len(partition.slots) < self.size:
            self.before_mixing(self.operation)
        return (self.slot,)

    def scatter(self, tensor: Tensor, axis: int, partition: Partition, transform: Any) -> list[Tensor]:
        return [
            cut_up(tensor, axis, partition)[slot if partition.total else 0].clone() for slot in self.slots(partition)
        ]

    def gather(self, *_: Any) -> NoReturn:
        self.before_mixing(self.operation)

    stacked = counted = gather  # type: ignore[assignment]
