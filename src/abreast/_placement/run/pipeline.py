"""Places the operations of micro-batches and of replicas, so that the devices overlap.

The host issues each micro-batch through all stages before the next, and the devices work through their queues:

    stage 0   0 1 2 3 . . . . 3 2 1 0
    stage 1   . 0 1 2 3 . . 3 2 1 0 .
              forward       backward

A copy makes both devices wait for each other, so one at the wrong moment undoes the overlap. Therefore everything
crosses to the next stage together with the activation, and new tensors are made on the current stage.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._devices import CPU
from abreast._explain.report import note_fallback
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._placement.run.placement import Placement
from abreast._placement.run.transform import PlaceTransform

#: The devices that needed each tensor of a lane, by the order in which the tensors were made.
Needs = dict[int, set[torch.device]]
#: The `Needs` that each lane had last time. It is expected to have the same again. A wrong forecast only costs time.
#: Under other keys, a subclass may keep what else it has learnt of the model.
Forecast = dict[Hashable, Any]


class Lane:
    """One micro-batch's way through the stages of one replica."""

    def __init__(self, key: Hashable, replica: int, forecast: Forecast) -> None:
        self.key, self.replica = key, replica
        self.expected: Needs | None = forecast.get(key)
        #: The index of the stage that it has reached.
        self.stage = 0
        #: How many tensors it has made, and those of them that other devices are expected to need.
        self.count = 0
        self.wanted: list[tuple[weakref.ref[Tensor], set[torch.device]]] = []
        self.needed: Needs = {}


class Pipeline(PlaceTransform):
    """A subclass's `run_function` calls `start`, sets `lane` for each micro-batch's work, and calls `remember`."""

    def __init__(self, placement: Placement, forecast: Forecast | None = None, stage: int = 0) -> None:
        super().__init__(placement)
        self.replicas, self.forecast = placement.replicas, {} if forecast is None else forecast
        self.lane, self._shared = Lane(0, 0, self.forecast), Lane("shared", 0, self.forecast)
        self.lane.stage = stage
        self._numbers: dict[int, tuple[Lane, int, weakref.ref[Tensor]]] = {}  # By the id of each living tensor.

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with super().active():
                yield
        finally:
            self._numbers.clear()  # Its references lead back to it.

    def start(self, arguments: Iterable[Tensor]) -> None:
        """Send the weights and arguments that other devices will need, while all are idle."""
        self.number(self._shared, [*self.placement.tensors.values(), *arguments])
        wanted = ((reference(), devices & self.positions.keys()) for reference, devices in self._shared.wanted)
        self.pass_on([(tensor, devices) for tensor, devices in wanted if tensor is not None])

    def pass_on(self, wanted: list[tuple[Tensor, set[torch.device]]]) -> None:
        """Copy each tensor to its devices. On a stage each replica hands it to the next, so none sends it to all."""
        if len(self.replicas) > 2:  # A small one would hold up each link until the large one before it had passed all.
            wanted = sorted(wanted, key=lambda each: -each[0].numel())
        for tensor, devices in wanted:
            latest: dict[int, Tensor] = {}
            for device in sorted(devices, key=lambda each: (self.placement.replica_of[each], str(each))):
                stage = self.positions[device]
                latest[stage] = self.cached_copy(tensor, device, latest.get(stage, tensor))

    def remember(self, lanes: Iterable[Lane]) -> None:
        """Make the copies that these lanes have needed the forecast."""
        self.forecast.update({lane.key: lane.needed for lane in (*lanes, self._shared)})

    def stall(self, source: torch.device, target: torch.device) -> None:
        """A copy is about to make an earlier stage wait for a later one."""
        way = "back to" if self.positions[target] < self.positions[source] else "late to"
        if self.lane.expected is not None:
            note_fallback("copy", f"from {source} {way} {target}, which stalls the pipeline")

    def backward_factory(self) -> Callable[[], Pipeline]:
        return partial(Pipeline, self.placement, None, self.lane.stage)

    def number(self, lane: Lane, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (key := id(tensor)) not in self._numbers:
                reference = weakref.ref(tensor, partial(self._numbers.pop, key))
                self._numbers[key] = lane, lane.count, reference
                if lane.expected and lane.count in lane.expected:
                    lane.wanted.append((reference, lane.expected[lane.count]))
                lane.count += 1

    def _device_for(self, op: Op, movable: Sequence[Tensor], written: Sequence[Tensor]) -> torch.device:
        """The stage is that of the plan. The replica is the lane's, or else the only other one that has an operand."""
        device = super()._device_for(op, movable, written)
        if written or len(self.replicas) == 1:
            return device
        others = {self.placement.replica_of[tensor.device] for tensor in movable} - {0}
        return self.replicas[self.lane.replica or (others.pop() if len(others) == 1 else 0)][self.positions[device]]

    def execute(self, op: Op, written: Sequence[Tensor]) -> Any:
        lane = self.lane
        # A new tensor for the arguments' device, as in `torch.zeros(n, device=x.device)`, is made on the current stage.
        is_for_first = op.kwargs and op.kwargs.get("device") == self.placement.devices[0] != CPU
        if is_for_first and op.kwargs.get("generator") is None and op.name != "to":
            op = op.like(kwargs={**op.kwargs, "device": self.replicas[lane.replica][lane.stage]})
        result = super().execute(op, written)
        self.number(lane, made := tensors_in(result))
        if made and (stage := self.positions.get(made[0].device, lane.stage)) < lane.stage:
            operands = op.tensors()
            if len(operands) > 1 and any(map(self.placement.is_parameter, operands)):  # It begins another pass.
                lane.stage = stage
        return result

    def copy_to(self, tensor: Tensor, device: torch.device) -> Tensor:
        if self.positions[device] > self.lane.stage:
            self._advance(self.positions[device])
        elif self.positions[self._nearest(tensor, device).device] != self.positions[device]:
            self.stall(tensor.device, device)
        return self.needed_on(tensor, device)

    def needed_on(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A copy of `tensor` on `device`, which the next call will send in good time."""
        if (found := self._numbers.get(id(tensor))) is not None:
            found[0].needed.setdefault(found[1], set()).add(device)
        return self.cached_copy(tensor, device, self._nearest(tensor, device))

    def _advance(self, stage: int) -> None:
        """Move the lane on, with every tensor that this stage or a later one is expected to need."""
        lane = self.lane
        lane.stage, lane.wanted = stage, [each for each in lane.wanted if each[0]() is not None]
        for reference, devices in lane.wanted:
            if any(self.positions.get(each, 0) >= stage for each in devices):
                tensor = reference()
                if tensor is not None and self.positions.get(tensor.device, stage) < stage:
                    device = self.replicas[self.placement.replica_of[tensor.device]][stage]
                    self.cached_copy(tensor, device, self._nearest(tensor, device))

    def _nearest(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor`, or its copy on the nearest stage up to `device`. Earlier ones are busy with later micro-batches."""
        made, replica = self.copies.made_from(tensor), self.replicas[self.placement.replica_of[device]]
        stages = range(self.positions[device], self.positions[tensor.device], -1)
        places = [device, *(row[stage] for stage in stages for row in (replica, self.replicas[0]))]
        return next((made[place] for place in places if place in made), tensor)
