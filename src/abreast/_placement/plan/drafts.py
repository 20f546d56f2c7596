"""A draft is a plan in the planner's terms. This chooses its stages, predicts its time, and makes it a `Plan`."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from abreast._placement.plan.estimate import Estimate, Load, Timing
from abreast._placement.plan.fitting import Fitter, Shape
from abreast._placement.plan.layout import Layout, checked_layout
from abreast._placement.plan.machine import CPU_SPEED, Grid
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.profile import CALLER, EVERYWHERE, Meeting, Profile
from abreast._placement.plan.recompute import parents
from abreast._placement.plan.stages import partition
from abreast._placement.plan.variants import replicated_weights

# For a plan of plain stages. It only breaks ties: a GPU does 10 TFLOP/s, and a slow link 10 GB/s.
_FLOPS_PER_BYTE_SENT = 1000
# A meeting point costs no overlap to speak of if less than this share of forward's FLOPs is on one side of it.
_LITTLE = 0.02


@dataclass(frozen=True)
class Draft:
    """Stage i has the layers from `bounds[i]` to `bounds[i + 1]`, and none is empty. `tried` also has idle devices."""

    shape: Shape
    grid: Grid
    bounds: tuple[int, ...]
    tried: Grid


def _speeds(grid: Grid) -> list[float]:
    return [CPU_SPEED if any(x.type == "cpu" for x in column) else 1.0 for column in zip(*grid, strict=True)]


def drafted(fitter: Fitter, shape: Shape, within_budgets: bool = True) -> Draft:
    """The most even stages for `shape`, which fits."""
    found = fitter.grid_for(shape) if within_budgets else None
    grid, fits = found or (next(fitter.machine.grids(shape.replicas, shape.stages)), lambda *_: True)
    variant = fitter.variant(shape)
    if shape.is_plain:
        work = [float(layer.flops + layer.bytes_written + 1) for layer in variant.profile.layers]
        per_byte: float = _FLOPS_PER_BYTE_SENT
    else:
        spread = fitter.spread(shape)
        work = [seconds + 1e-15 for seconds in variant.timeline.by_layer(spread)]
        per_byte = sum(spread.pieces) / fitter.machine.speeds.link
    bounds = partition(work, [per_byte * nbytes for nbytes in variant.traffic], _speeds(grid), fits)
    assert bounds is not None
    is_used = [first < stop for first, stop in itertools.pairwise(bounds)]
    return Draft(
        shape, tuple(tuple(itertools.compress(row, is_used)) for row in grid), tuple(sorted(set(bounds))), grid
    )


def in_microbatches(fitter: Fitter, draft: Draft, count: int) -> Draft | None:
    """The same stages with `count` micro-batches, if they fit so too."""
    shape, before = replace(draft.shape, microbatches=count), fitter.variant(draft.shape).profile.layers
    stage_of = {name: bisect.bisect(draft.bounds, i) - 1 for i, layer in enumerate(before) for name in layer.names}
    # The rules for pieces may take an operation apart, and so give its weights layers of their own.
    found = [{stage_of[name] for name in layer.names} or {0} for layer in fitter.variant(shape).profile.layers]
    stages = [stage for each in found for stage in each]
    if len(stages) > len(found) or stages != sorted(stages):
        return None
    bounds = tuple(bisect.bisect_left(stages, stage) for stage in range(len(draft.bounds)))
    fits = all(fitter.fits(shape, draft.grid, i, *each) for i, each in enumerate(itertools.pairwise(bounds)))
    return replace(draft, shape=shape, bounds=bounds) if fits else None


def seconds_of(fitter: Fitter, draft: Draft) -> float:
    """The predicted time of a step."""
    stages, caller = draft.grid[0], fitter.machine.caller
    stage = stages.index(caller) if caller in stages else CALLER
    timeline = fitter.variant(draft.shape).timeline
    return timeline.seconds(draft.bounds, _speeds(draft.grid), stage, fitter.spread(draft.shape))


def _shortest_names(devices: Mapping[str, torch.device]) -> dict[str, torch.device]:
    """Name each largest subtree whose weights are all on one device."""
    below = defaultdict(set)
    for name, device in devices.items():
        for prefix in parents(name):
            below[prefix].add(device)
    return {next((p for p in parents(x) if len(below[p]) == 1), x): device for x, device in devices.items()}


def _layout(fitter: Fitter, draft: Draft) -> Layout:
    shape, stages, layers = draft.shape, draft.grid[0], fitter.variant(draft.shape).profile.layers
    runs = zip(stages, itertools.pairwise(draft.bounds), strict=True)
    devices = {name: device for device, (first, stop) in runs for layer in layers[first:stop] for name in layer.names}
    placement = {"": stages[0]} if len(stages) == 1 else _shortest_names(devices)
    cuts = {name: fitter.machine.parts for name in fitter.profile.cuttable if name in shape.cut}
    return checked_layout(placement, shape.recompute, draft.grid, shape.microbatches, cuts, stages)


def _load(fitter: Fitter, draft: Draft, device: torch.device) -> Load:
    shape, profile = draft.shape, fitter.variant(draft.shape).profile
    columns = zip(zip(*draft.grid, strict=True), itertools.pairwise(draft.bounds), strict=True)
    column, bounds = next((each for each in columns if device in each[0]), ((device,), (0, 0)))
    layers, is_first, cut = range(*bounds), device == column[0], fitter.cut_share(shape, device)
    rows = sum(sum(fitter.pieces(shape, replica)) for replica, its in enumerate(column) if its == device)
    weights = fixed = flops = 0.0
    copied = set(replicated_weights(profile) if rows else ())
    for each in profile.allocations:
        if each.is_fixed:
            share = cut if each.layer == EVERYWHERE else each.layer in layers and (is_first or each in copied)
            weights, fixed = weights + share * each.nbytes * (each.kind == "weight"), fixed + share * each.nbytes
    for work in profile.work:
        share = (
            cut if work.weight in profile.cut else work.layer in layers and (is_first if work.runs == "whole" else rows)
        )
        flops += share * work.flops
    if shape.is_plain:  # It takes recomputation to add a third, as release 0.1.0 does.
        flops = is_first * sum(profile.layers[layer].flops for layer in layers)
    peak = fitter.peaks(shape, column, *bounds)[device]
    return Load(peak, fitter.machine.budgets[device], round(weights), round(fixed), round(flops))


def as_plan(fitter: Fitter, draft: Draft, timing: Timing | None, with_microbatches: bool = True) -> Plan:
    devices = dict.fromkeys(itertools.chain(*draft.tried, fitter.machine.budgets))
    loads = {str(device): _load(fitter, draft, device) for device in devices}
    layout, estimate = _layout(fitter, draft), Estimate(fitter.profile.made_for, fitter.profile.input_elements, loads)
    return Plan._of(layout if with_microbatches else replace(layout, microbatches=1), estimate, timing)


def _costly_meetings(profile: Profile) -> Iterator[str]:
    """Each operation at which pieces of the batch wait for each other between layers, with its count and its place."""
    by_operation = defaultdict[str, list[Meeting]](list)
    for meeting in profile.meetings:
        by_operation[meeting.operation].append(meeting)
    forward = [work for work in profile.work if not work.is_backward]
    total = sum(work.flops for work in forward)
    done = zip(forward, itertools.accumulate(work.flops for work in forward), strict=True)
    middle = [
        work.start for work, flops in done if _LITTLE * total < flops and flops - work.flops < (1 - _LITTLE) * total
    ]
    for operation, meetings in by_operation.items():
        if operation and middle and any(middle[0] < each.time <= middle[-1] for each in meetings):
            first, last = (each.module or "forward" for each in (meetings[0], meetings[-1]))
            place = f"in {first}" if first == last else f"from {first} to {last}"
            yield f"{operation} {place}" + f" ({len(meetings)} times)" * (len(meetings) > 1)


def timing_of(fitter: Fitter, draft: Draft, runner_up: Draft | None) -> Timing:
    alone, in_pieces = ((fitter.machine.fastest()[0],),), fitter.profile.in_pieces
    one_device = Draft(Shape(), alone, (0, len(fitter.profile.layers)), alone)
    step, on_one, second = (
        round(1e9 * seconds_of(fitter, each)) if each else 0 for each in (draft, one_device, runner_up)
    )
    described = _layout(fitter, runner_up).describe() if runner_up else ""
    meetings = tuple(_costly_meetings(in_pieces)) if in_pieces else ()
    return Timing(step, on_one, str(fitter.machine.speeds), described, second, meetings)
