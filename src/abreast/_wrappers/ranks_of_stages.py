"""`DataParallel(ModelParallel(...))` under torchrun: each rank is one replica of the stages, on its own devices."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._devices import send
from abreast._dispatch.shell import flatten
from abreast._dispatch.stack import no_modes, running
from abreast._distributed.checks.indices import origin_of, set_origin
from abreast._distributed.group import RankGroup
from abreast._distributed.launch import launched
from abreast._distributed.ranks import Ranks
from abreast._distributed.regions import Watching
from abreast._distributed.transform import RankTransform
from abreast._distributed.world import World
from abreast._microbatches import checkpoints
from abreast._microbatches.cuts import cut_weights
from abreast._microbatches.exact import StagedSplit
from abreast._microbatches.group import Staged
from abreast._microbatches.schedule import Schedule
from abreast._ops.op import Op
from abreast._placement.placer import Placer
from abreast._placement.plan.layout import checked_layout
from abreast._placement.plan.plan import Plan
from abreast._placement.run.batches import Arguments, rows_of
from abreast._placement.run.call_io import CallIO
from abreast._placement.run.in_order import backward_in_order
from abreast._placement.run.pipeline import Forecast
from abreast._placement.run.placement import Placement
from abreast._split.call import Call
from abreast._split.group import Group, cut_up
from abreast._split.partition import Partition
from abreast._split.tensor import Split, from_pieces, is_scattered
from abreast._split.writes import MirroredAliases
from abreast._state.objects import ResultMap
from abreast._state.tree import leaves
from abreast._wrappers.model_parallel import ModelParallel


class _Group(Staged, RankGroup):
    def __init__(self, world: World, stages: tuple[torch.device, ...], microbatches: int) -> None:
        RankGroup.__init__(self, world, stages[0], microbatches)
        self.set_stages((stages,))

    def lanes(self, slots: Sequence[int]) -> Sequence[int]:
        return [slot // self.world.size for slot in slots]

    def run(
        self,
        func: Callable[..., Any],
        slots: Sequence[int],
        args: Sequence[Sequence[Any]],
        kwargs: Sequence[dict[str, Any]],
        random: bool = False,
    ) -> Sequence[Any]:
        with self.draws(self.world.rank) if random else nullcontext():  # The pipeline takes its seeds from this one.
            return super().run(func, slots, args, kwargs)

    def pieces_of(self, x: Split, partition: Partition) -> Sequence[Tensor] | None:
        is_here = isinstance(x.group, RankGroup) and self.by_rank(partition) is x.group.by_rank(x.partition)
        if not is_here or x.axis is None:
            return None
        piece, own = x.group.own_piece(x.pieces, x.axis, x.partition), self.own_runs(partition)
        piece = send(piece, self.device_near(0, [piece]))
        parts = dict(zip(own.slots, cut_up(piece, x.axis, own), strict=False))
        return [parts[slot] if slot in parts else piece.narrow(x.axis, 0, 0) for slot in self.slots(partition)]

    def taken_over(self, x: Split) -> Tensor:
        """A mirror of `x`, which is split over the same ranks, with this group's pieces."""
        partition = self.by_slot(x.group.by_rank(x.partition))
        with recording(x.requires_grad):
            pieces = [piece.clone() for piece in self.pieces_of(x, partition) or ()]
        copy = from_pieces(self, x.axis or 0, partition, pieces)
        copy.aliases = MirroredAliases(x, copy.with_parts(pieces))
        return set_origin(copy, origin_of(x))


_group_for = cache(_Group)


class _Transform(RankTransform, StagedSplit):
    """The ranks' split, above a pipeline."""

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.group.placing(), super().running():
            yield

    def handed_down(self, op: Op, owner: Any) -> Op:
        below = super().handed_down(op, owner).func

        def watched(*args: Any, **kwargs: Any) -> Any:
            if (stages := running(_Stages)) is None:
                return below(*args, **kwargs)
            outer, stages.watching = stages.watching, [x for x in _torch.mode_stacks()[0] if isinstance(x, Watching)]
            try:
                return below(*args, **kwargs)
            finally:
                stages.watching = outer

        return op.like(watched)

    def partition(self, group: Group, rows: int) -> Partition:
        found = super().partition(group, rows)
        return group.by_slot(found) if found is self.rows and isinstance(group, RankGroup) else found


class _Stages(Schedule):
    """Leaves the arguments to the ranks' split transform."""

    #: The ranks' checks of opaque code. They were turned off, with all modes above, as that code was handed down.
    watching: Sequence[Watching] = ()

    def __init__(self, placement: Placement, forecast: Forecast, microbatches: int, arguments: Arguments) -> None:
        super().__init__(placement, forecast, microbatches=microbatches)
        self.left_in_place = set(map(id, leaves(arguments)))

    def backward_factory(self) -> Callable[[], _Stages]:
        return partial(_Stages, self.placement, {}, 1, ((), {}))

    def opaque(self, op: Op, owner: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for mode in self.watching:
                    stack.enter_context(mode)
                return op.func(*args, **kwargs)

        return super().opaque(op.like(watched) if self.watching else op, owner)

    def run_function(self, op: Op, io: CallIO, output_device: torch.device) -> Any:
        with no_modes():
            self.start(())
        _torch.reroute_checkpoint(checkpoints.gate)
        with self.queueing():
            result = op.run()
        backward_in_order(flatten(leaves(result, ResultMap))[0])  # So that all ranks order their collectives alike.
        return result


def first_device(stages: ModelParallel, device_ids: Any, *, shard: bool) -> torch.device:
    """Check what DataParallel was given with `stages`. If no devices were named, a rank takes its block of them."""
    if device_ids is not None or shard:
        raise ValueError(
            f"The ModelParallel places the model, so DataParallel takes no {'shard' if shard else 'device_ids'}. "
            "Give that wrapper the devices, and in one process its replicas=."
        )
    options = stages._placer.options
    if launched() and stages.plan is None:
        devices, size = list(options.budgets), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if not stages._names_devices and 1 < size <= len(devices):
            devices = devices[int(os.environ["LOCAL_RANK"]) * (len(devices) // size) :][: len(devices) // size]
        budgets, replicas = {device: options.budgets[device] for device in devices}, options.replicas or 1
        stages._placer.options = replace(
            options, budgets=budgets, replicas=replicas, microbatches=options.microbatches or 1
        )
    return stages._target_devices()[0]


class RanksOfStages(Ranks):
    """The ranks of a model that a `Placer` spreads over each one's devices."""

    transform_class = _Transform
    # The plan that all ranks are known to have, but for their devices.
    _agreed: Plan | None = None
    # Those of the running call.
    _stages: tuple[torch.device, ...] = ()
    _microbatches = 1

    def call(
        self,
        placer: Placer,
        method: str,
        op: Op,
        microbatches: int,
        output: torch.device,
        make_call: Callable[[Arguments], Call],
    ) -> Any:
        """Run `op`, a call of the dotted name `method`."""
        try:
            with _torch.no_transforms():
                self._agreed = plan_alike(
                    self.world, self.model, placer, method, (op.args, op.kwargs), local=self.local, agreed=self._agreed
                )
        except Exception as error:
            self.world.report_error(error)
            raise

        def on_ranks(*args: Any, **kwargs: Any) -> Any:
            *path, name = method.split(".")
            with no_modes():  # The pipeline is to see only the model's own work, and `_Transform` turns it on for that.
                return self.run((*path, "forward" if name == "__call__" else name), make_call((args, kwargs)))

        def stages_for(placement: Placement, forecast: Forecast, arguments: Arguments) -> Schedule:
            cut_weights(placement)
            self._stages, self._microbatches = placement.replicas[0], microbatches
            self.group = _group_for(self.world, self._stages, 1)
            return _Stages(placement, forecast, microbatches, arguments)

        return placer.call(self.model, method, op.like(on_ranks), stages_for, output)

    def _transform(self, arguments: Any, partitions: dict[int, Partition]) -> RankTransform:
        """Each rank has the same number of micro-batches, and none empty, as many rules would decline those."""
        transform = super()._transform(arguments, partitions)
        rows = min(self.world.counts(transform.rows)) if transform.rows else (arguments.batch or 0) // self.world.size
        transform.group = group = _group_for(self.world, self._stages, max(min(self._microbatches, rows), 1))
        for x in arguments.tensors:
            given = arguments.ready.get(id(x), x)
            if is_scattered(given) and type(given.group) in (RankGroup, _Group) and given.group is not group:
                arguments.ready[id(x)] = group.taken_over(given)
        return transform


def plan_alike(
    world: World,
    model: nn.Module,
    placer: Placer,
    method: str,
    arguments: Arguments,
    *,
    local: bool,
    agreed: Plan | None = None,
) -> Plan | None:
    """Plan for this rank's share of the rows. The ranks then take rank 0's plan, or check that they have it."""
    share = -(-rows_of(arguments) // world.size)
    is_new = placer.plan_for(model, method, arguments, None if local else share)
    if (plan := placer.plan) is None or plan is agreed:
        return agreed
    check_one_replica(plan)
    devices = list(placer.options.budgets) if is_new else plan.all_devices
    layouts = world.objects((len(devices), _by_number(plan, devices)))
    if is_new and len({count for count, _ in layouts}) == 1:
        placer.plan = plan = plan if layouts[0] == layouts[world.rank] else _on_devices(layouts[0][1], devices)
    elif any(each != layouts[0] for each in layouts):
        rank = next(rank for rank, each in enumerate(layouts) if each != layouts[0])
        raise ValueError(
            f"Ranks 0 and {rank} cut the model differently, so they cannot average its gradients. Give every rank "
            "as many devices, and the same plan but for those devices."
        )
    for device in plan.all_devices:
        world.connect_on(device)
    return plan


def check_one_replica(plan: Plan) -> None:
    if plan.replicas > 1:
        raise ValueError(f"The ranks are the replicas, but the plan has {plan.replicas} more. Leave those out.")


def _by_number(plan: Plan, devices: list[torch.device]) -> tuple[Any, ...]:
    """`plan`, with the place of each device in `devices`."""
    placement = {name: devices.index(device) for name, device in plan.placement.items()}
    cuts = {name: list(map(devices.index, parts)) for name, parts in plan.cuts.items()}
    return placement, plan.recompute, cuts, list(map(devices.index, plan.devices))


def _on_devices(layout: tuple[Any, ...], devices: list[torch.device]) -> Plan:
    placement, recompute, cuts, order = layout
    placement = {name: devices[number] for name, number in placement.items()}
    cuts = {name: [devices[number] for number in parts] for name, parts in cuts.items()}
    return Plan._of(checked_layout(placement, recompute, cuts=cuts, order=[devices[number] for number in order]))
