"""Makes a plan from a profile and the devices' budgets. Nothing here touches a model or a device."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from abreast._placement.plan.drafts import Draft, as_plan, drafted, in_microbatches, seconds_of, timing_of
from abreast._placement.plan.fitting import Fitter, Shape
from abreast._placement.plan.plan import Plan

_MOST_MICROBATCHES = 32
# Predictions are rough, so a plan must gain this much for each doubling of its devices or of its micro-batches.
_MARGIN = 0.005
# And this much for cutting weights, which makes code that uses them outside the model slower.
_CUT_MARGIN = 0.05


@dataclass(frozen=True)
class Request:
    """What the planner is asked for, and whether it may recompute modules. None is its own choice."""

    replicas: int | None = 1
    microbatches: int | None = 1
    recompute: bool = False
    #: Whether the wrapper keeps the number of micro-batches, and may change it. It is then left out of the plan.
    microbatches_may_change: bool = False

    @property
    def may_recompute(self) -> bool:
        return self.recompute or self.replicas is None


def _families(fitter: Fitter, request: Request) -> Iterator[list[Shape]]:
    """The shapes to choose from, in a list for each number of replicas. The last of each is the roomiest."""
    devices = len(fitter.machine.fastest())
    for replicas in range(1, max(min(devices, fitter.rows), 1) + 1):
        most = min(max(math.ceil(fitter.rows / replicas), 1), _MOST_MICROBATCHES)
        counts = sorted({most, *(count for count in (1, 2, 3, 4, 6, 8, 12, 16, 24) if count < most)})
        counts = [request.microbatches] if request.microbatches else counts
        yield [Shape(replicas, count, stages) for stages in range(1, devices // replicas + 1) for count in counts]


def _on_all_devices(request: Request) -> Shape:
    """What is asked for, if the planner has no choice. If it has, this is the last resort, as it may use the CPU."""
    return Shape(request.replicas or 1, request.microbatches or 1)


def roomiest_shapes(fitter: Fitter, request: Request) -> list[Shape]:
    """The few shapes that are most likely to fit."""
    families = list(_families(fitter, request)) if request.replicas is None else []
    return list(dict.fromkeys([*(each[-1] for each in families[:1] + families[-1:]), _on_all_devices(request)]))


def can_plan(fitter: Fitter, request: Request) -> bool:
    """Whether `make_plan` is sure to find a plan."""
    return any(fitter.has_room(shape, request.may_recompute) for shape in roomiest_shapes(fitter, request))


def _with_cuts_for_speed(fitter: Fitter, shape: Shape) -> Iterator[Shape]:
    """`shape`, and the same with cuts. Those hold up every device, and so are no use in a pipeline."""
    yield shape
    if (parts := fitter.machine.parts) and shape.microbatches == 1:
        faster = fitter.variant(shape).timeline.faster_if_cut(fitter.spread(shape))
        if cut := tuple(
            name for name, rows in fitter.profile.cuttable.items() if name in faster and rows >= len(parts)
        ):
            yield replace(shape, cut=cut)


def _fastest_first(fitter: Fitter, request: Request) -> Iterator[Draft]:
    """The drafts that fit. Fitting is slow, so each is first timed with no limit on memory, which flatters it."""
    heap: list[tuple[float, int, Shape | Draft, Shape]] = []
    numbers, has_room = itertools.count(), cache(fitter.has_room)

    def push(draft: Draft, item: Shape | Draft, roomiest: Shape) -> None:
        size = len(draft.grid) * len(draft.grid[0]) * draft.shape.microbatches
        margin = _MARGIN * math.log2(size) + _CUT_MARGIN * bool(draft.shape.cut)
        heapq.heappush(heap, (seconds_of(fitter, draft) * (1 + margin), next(numbers), item, roomiest))

    for family in _families(fitter, request):
        for plain in family:
            for shape in _with_cuts_for_speed(fitter, plain):
                roomiest = replace(shape, microbatches=shape.microbatches if shape.cut else family[-1].microbatches)
                push(drafted(fitter, shape, within_budgets=False), shape, roomiest)
    while heap:
        _, _, item, roomiest = heapq.heappop(heap)
        if isinstance(item, Draft):
            yield item
        elif (fitter.grid_for(item) or has_room(roomiest, True)) and (found := fitter.fitted(item, True)) is not None:
            push(draft := drafted(fitter, found), draft, roomiest)


def _kind(draft: Draft) -> tuple[int, int, bool]:
    """Drafts of one kind differ too little for one to be worth naming as the other's runner-up."""
    return len(draft.grid), len(draft.grid[0]), bool(draft.shape.cut)


def _for_any_microbatches(fitter: Fitter, request: Request) -> Plan | None:
    """The stages for the whole batch if they hold the micro-batches too, and otherwise those that hold either."""
    shape, count = fitter.fitted(Shape(), request.recompute), request.microbatches or 1
    whole = drafted(fitter, shape) if shape else None
    draft = in_microbatches(fitter, whole, count) if whole and fitter.rows else None
    if draft is None:
        shape = fitter.fitted(Shape(1, count), request.recompute) if fitter.rows else None
        draft = drafted(fitter, shape) if shape else whole
    return as_plan(fitter, draft, None, with_microbatches=False) if draft else None


def make_plan(fitter: Fitter, request: Request) -> Plan | None:
    """The best plan, or None if none fits. Unless the planner chooses the replicas, it uses all the devices."""
    if request.microbatches_may_change:
        return _for_any_microbatches(fitter, request)
    if request.replicas is None:
        drafts = _fastest_first(fitter, request)
        if (best := next(drafts, None)) is not None:
            runner_up = next((draft for draft in drafts if _kind(draft) != _kind(best)), None)
            return as_plan(fitter, best, timing_of(fitter, best, runner_up))
    if (shape := fitter.fitted(_on_all_devices(request), request.may_recompute)) is None:
        return None
    draft = drafted(fitter, shape)
    is_timed = request.replicas != 1 or shape.microbatches > 1
    return as_plan(fitter, draft, timing_of(fitter, draft, None) if is_timed else None)


def least_scale(fitter: Fitter, request: Request) -> float:
    """By how much every budget would have to be multiplied for the step to fit with no recomputation, to within 1%."""
    machine = fitter.machine
    budgets = {device: max(size, 1) for device, size in machine.budgets.items()}

    def is_enough(scale: float) -> bool:
        larger = fitter.on(replace(machine, budgets={device: int(size * scale) for device, size in budgets.items()}))
        return any(larger.has_room(shape, False) for shape in roomiest_shapes(fitter, request))

    low, high = 1.0, 2.0
    while not is_enough(high):
        low, high = high, high * high
    while high > 1.01 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
