"""Micro-batches and replicas with the whole batch's answer: DataParallel's split, above a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.shell import Shell, flatten
from abreast._dispatch.stack import SPLIT, no_modes, running, suspended
from abreast._microbatches import checkpoints
from abreast._microbatches.group import StagedGroup, staged_group
from abreast._microbatches.schedule import Schedule
from abreast._ops.op import Op
from abreast._placement.run import routing
from abreast._placement.run.call_io import CallIO
from abreast._placement.run.in_order import backward_in_order
from abreast._placement.run.pipeline import Forecast
from abreast._placement.run.placement import Placement
from abreast._split.arguments import Arguments
from abreast._split.results import Gatherer, gatherer_for
from abreast._split.tensor import Split
from abreast._split.transform import SplitTransform
from abreast._state.contents import parts_of, refill
from abreast._state.objects import ResultMap
from abreast._state.snapshot import Snapshot
from abreast._state.tree import leaves


class StagedSplit(SplitTransform):
    """Leaves it to the pipeline below to bring each piece together with its weights."""

    def maker(self) -> Callable[[], SplitTransform]:
        return partial(StagedSplit, self.group, self.batch)

    def accepts(self, rows: int) -> bool:
        return self.group.size > 1 and super().accepts(rows)

    def _named(self, name: str, run: Callable[..., Any], *args: Any) -> Any:
        """Tell the schedule of the outermost operation, so that `explain` names the user's call and not a rule's."""
        if (schedule := running(Schedule)) is None or schedule.operation:
            return run(*args)
        schedule.operation = name.strip("_")
        try:
            return run(*args)
        finally:
            schedule.operation = ""

    def run_rule(self, op: Op) -> Any:
        if op.name == "register_hook" and (schedule := running(Schedule)) is not None:
            op = op.replace(hook=partial(_in_context, schedule.backward_context(), op["hook"]))
        elif op.name in routing.CONVERSIONS and (schedule := running(Schedule)) is not None and schedule.placement.cuts:
            op = routing.without_move(op, schedule.positions)
        return self._named(op.name, super().run_rule, op)

    shelled = run_rule

    def plain(self, op: Op) -> Any:
        if op.name in routing.METADATA:
            return op.run()
        if op.name in routing.CONVERSIONS:
            op = routing.without_move(op, self.group.staged)
        return self._named(op.name, super().plain, op)

    def opaque(self, op: Op, owner: Any) -> Any:
        return self._named(getattr(owner, "__name__", "script"), super().opaque, op, owner)

    def replica(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The pipeline may have sent it already."""
        schedule = running(Schedule)
        with no_modes():
            if schedule is not None and {tensor.device, device} <= schedule.positions.keys():
                return tensor if tensor.device == device else schedule.needed_on(tensor, device)
        self.buckets = None  # They would send all the weights to the first stage.
        return super().replica(tensor, device)

    def on_pieces(self, op: Op) -> Any:
        return super().on_pieces(self.handed_down(op, None))  # The pipeline copies its operands to one device.


def _in_context(context: Any, hook: Callable[[Tensor], Any], grad: Tensor) -> Any:
    with context(()):
        return hook(grad)


class _InPlace(ResultMap):
    _in_place = True


@dataclass
class _BesideLayers:
    """Gathers a split tensor on the stage where it is. With replicas it stays split, as it does under DataParallel."""

    group: StagedGroup
    gatherers: dict[torch.device, Gatherer]
    arguments: list[tuple[Split, Tensor]]

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(x, Shell) and x.level > SPLIT:  # An Ensemble's attribute.
            return x.with_parts(list(map(self, x.parts()))) if any(isinstance(y, Split) for y in x.parts()) else x
        if not isinstance(x, Split) or x.group is not self.group or len(self.group.placement.replicas) > 1:
            return x
        device = self.group.device_near(0, x.pieces)
        return self.gatherers.setdefault(device, Gatherer([], device, self.arguments))(x)


class ExactPipeline(Schedule):
    """One call of the model."""

    def __init__(self, placement: Placement, forecast: Forecast, microbatches: int, tensors: Sequence[Tensor]) -> None:
        super().__init__(placement, forecast, microbatches=microbatches)
        self._group = staged_group(placement.replicas, microbatches)
        self.left_in_place = set(map(id, tensors))  # The split transform moves these.

    def run_function(self, op: Op, io: CallIO, output_device: torch.device) -> Any:
        arguments = Arguments(op.func, op.args, op.kwargs, 0, {})
        split, model = StagedSplit(self._group, arguments.batch), self.placement.model
        with no_modes(), suspended():
            roots = [model, op.args, op.kwargs] if len(self.replicas) == 1 else []
            snapshot = Snapshot(roots, getattr(op.func, "__name__", "forward"), lambda x: isinstance(x, Shell))
            args, kwargs = arguments.placed(split)
            given = [(x, arguments.ready.get(id(x), x)) for x in arguments.tensors]
            self._cpu_argument_copies.update(_torch.storage_id(y) for x, y in given if x.is_cpu and type(y) is Tensor)
            self.start(flatten([copy for _, copy in given])[0])
            if self._shared.expected is None and len(self.replicas) > 1:
                self._send_weights(getattr(op.func, "__self__", op.func))
        _torch.reroute_checkpoint(checkpoints.gate)
        with split.running(), self.queueing():
            result = op.func(*args, **kwargs)
        with no_modes(), suspended():
            result = self._deliver(result, arguments, split, snapshot, io, output_device)
            if len(self.positions) > 1:
                backward_in_order(flatten(leaves(result, ResultMap))[0])
        return result

    def _send_weights(self, called: Any) -> None:
        """With no forecast, expect each replica to need all. A copy between the layers would stop them overlapping."""
        weights = (called if isinstance(called, nn.Module) else self.placement.model).parameters()
        made = [x for x in weights if not nn.parameter.is_lazy(x) and not isinstance(x, Shell)]
        stages = [(x, self.positions[x.device]) for x in made if x.device in self.positions]
        self.pass_on([(x, {devices[stage] for devices in self.replicas[1:]}) for x, stage in stages])

    def _deliver(
        self, result: Any, arguments: Arguments, split: StagedSplit, snapshot: Snapshot, io: CallIO, to: torch.device
    ) -> Any:
        """Gather the results on the device `to`, and what the model keeps, such as a cache, beside its layers."""
        gather = gatherer_for(result, to, list(self.placement.modules), arguments.splits(), split)
        kept = _BesideLayers(self._group, {to: gather}, arguments.splits())
        inside, moving = leaves(result, ResultMap), io.outputs_in(result)
        staying = set(map(id, inside)) - set(map(id, moving))
        in_objects = set(map(id, moving)) - set(map(id, leaves(result)))

        def finish(x: Tensor) -> Tensor:
            if id(x) in staying:
                return kept(x)
            if isinstance(x, Split):
                return io.note_returned(gather(x)) if id(x) in in_objects else gather(x)
            # `run` moves the plain results. This one was put in a container among the arguments.
            is_left = x.device in self.positions and x.device != to and not any(x is y for y in moving)
            return self.new_output(x, to) if is_left else x

        stored = _InPlace(kept, known=[(result, result)] if isinstance(result, (tuple, list, dict)) else [])
        for container, _ in snapshot.changed():
            refill(container, {key: stored(item) for key, item in (parts_of(container) or {}).items()})
        return arguments.hand_back(result, finish, gathers=False)
