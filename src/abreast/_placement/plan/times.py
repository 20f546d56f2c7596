"""Predicts the time of a step, by replaying its work and its copies under CUDA's ordering rules.

A device does its work in the order in which the host issues it, and a copy makes both of its devices wait. Only the
first replica is replayed: it has the most rows, and it has the weights and their gradients.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from abreast._placement.plan.machine import Speeds
from abreast._placement.plan.profile import CALLER, Profile, Scope, Use, Work
from abreast._placement.plan.variants import replicated_weights

# As the stage of an event: every device at once.
_ALL = -2


@dataclass(frozen=True)
class Spread:
    """How a step is spread, apart from its stages."""

    replicas: int = 1
    #: The share of the batch's rows in each micro-batch of the first replica.
    pieces: tuple[float, ...] = (1.0,)
    #: How many devices have a part of each cut weight, and the largest share.
    cut_devices: int = 1
    cut_share: float = 1.0


class _Event(NamedTuple):
    """Work on `stage`, or a copy to it from `source`. It takes `fixed`, and `by_rows` for all rows, in seconds."""

    stage: int
    source: int
    by_rows: float
    fixed: float
    kernels: float
    #: Whether each micro-batch has it.
    repeats: bool


# The host waits for every device.
_WAIT = _Event(_ALL, _ALL, 0, 0, 0, False)


@dataclass
class _Span:
    """What happens between two meetings."""

    is_backward: bool
    items: list[Work | Use] = field(default_factory=list)


class Timeline:
    """The work of a profile in order, with each use of a tensor from another layer where its copy would be made."""

    def __init__(self, profile: Profile, speeds: Speeds) -> None:
        self._profile, self._speeds = profile, speeds
        starts = [work.start for work in profile.work]
        ordered: list[tuple[float, Work | Use]] = list(enumerate(profile.work))
        for use in profile.uses:
            if use.layer != use.allocation.layer and use.nbytes:
                if (
                    profile.rows and use.allocation.weight and use.start in profile.backward
                ):  # A tied weight's gradient.
                    use = replace(use, start=profile.backward.stop)
                # An operand is copied before the work that reads it, and a gradient after the work that made it.
                is_gradient = use.start in profile.backward and use.start == use.allocation.start
                ordered.append((bisect.bisect(starts, use.start) - (0.5 if is_gradient else 1.25), use))
        meetings = profile.spans()
        self._spans = [_Span(time in profile.backward) for time in (-1, *meetings)]
        for _, item in sorted(ordered, key=lambda each: each[0]):
            self._spans[bisect.bisect(meetings, item.start)].items.append(item)
        self._weights, self._skips = replicated_weights(profile), list(profile.skips())
        self._trained = {each.weight for each in profile.allocations if each.kind == "state"}
        self._saved = {use.allocation for use in profile.uses if use.keeps_alive and use.allocation.kind == "weight"}

    def _seconds(self, work: Work) -> tuple[float, float]:
        """The time that grows with the rows, and the rest."""
        speeds = self._speeds
        return work.flops / speeds.flops + work.row_bytes / speeds.memory, work.fixed_bytes / speeds.memory

    def _plain(self, work: Work, stage: int, spread: Spread) -> _Event:
        (by_rows, fixed), others, share = self._seconds(work), spread.replicas - 1, sum(spread.pieces)
        sent, copies = work.sent * (1 - share) / self._speeds.link, others * bool(work.sent)
        if work.runs == "pieces":
            return _Event(stage, stage, by_rows + sent / share, fixed, work.kernels * spread.replicas, True)
        # What was gathered is scattered again, and both are repeated for the gradient.
        seconds = (by_rows + fixed) * (share if work.runs == "loop" else 1) + 2 * sent
        return _Event(stage, stage, 0, seconds, work.kernels + 4 * copies, False)

    def _cut(self, work: Work, spread: Spread) -> _Event:
        """Every device gets the input and computes its part of the result, for one replica after the other."""
        (by_rows, fixed), count, share = self._seconds(work), spread.cut_devices, spread.cut_share
        sent = (count - 1) * work.input_bytes + work.output_bytes * (count - 1 if work.is_lookup else 1 - share)
        by_rows, kernels = by_rows * share + sent / self._speeds.link, (work.kernels + 2) * count * bool(work.kernels)
        if work.runs == "pieces":
            calls = spread.replicas
            return _Event(_ALL, _ALL, by_rows / sum(spread.pieces), fixed * share * calls, kernels * calls, True)
        return _Event(_ALL, _ALL, 0, by_rows + fixed * share, kernels, False)

    def _copy(self, use: Use, source: int, target: int, spread: Spread, along: dict[tuple[int, int], float]) -> _Event:
        seconds, step = use.nbytes / self._speeds.link, -1 if use.start in self._profile.backward else 1
        if use.scope != Scope.ROWS:
            share = sum(spread.pieces) if use.scope == Scope.OWN_ROWS else 1
            return _Event(target, source, 0, seconds * share, 1, False)
        if CALLER not in (use.layer, use.allocation.layer) and (target - source) * step > 1:
            source = target - step  # It has come along as far as that.
        return _Event(target, source, seconds + along.pop((source, target), 0), 0, spread.replicas, True)

    def _taken_along(self, stage_of: Sequence[int]) -> dict[tuple[int, int], float]:
        """For each link, the seconds of the skips that cross it with the first copy, on their way to a later link."""
        crossings: dict[tuple[int, int, int], int] = {}
        for use in self._skips:
            source, target = stage_of[use.allocation.layer], stage_of[use.layer]
            step = 1 if source < target else -1
            crossings |= {(stage, stage + step, use.tensor): use.nbytes for stage in range(source, target - step, step)}
        along = defaultdict[tuple[int, int], float](float)
        for (source, target, _), nbytes in crossings.items():
            along[source, target] += nbytes / self._speeds.link
        return along

    def _events(self, stage_of: Sequence[int], spread: Spread) -> Iterator[list[_Event]]:
        """The events of each span."""
        copied, along = set[tuple[int, int]](), self._taken_along(stage_of)
        for span in self._spans:
            events: list[_Event] = []
            for item in span.items:
                if isinstance(item, Work):
                    is_cut = item.weight in self._profile.cut
                    new = self._cut(item, spread) if is_cut else self._plain(item, stage_of[item.layer], spread)
                else:
                    source, target = stage_of[item.allocation.layer], stage_of[item.layer]
                    if source == target or (item.tensor, target) in copied:
                        continue
                    copied.add((item.tensor, target))
                    new = self._copy(item, source, target, spread, along)
                if events and (last := events[-1])[:2] == new[:2] and last.repeats == new.repeats:
                    sums = last.by_rows + new.by_rows, last.fixed + new.fixed, last.kernels + new.kernels
                    events[-1] = _Event(new.stage, new.source, *sums, new.repeats)
                else:
                    events.append(new)
            yield events

    def _exchanges(self, stage_of: Sequence[int], others: int) -> Iterator[list[_Event]]:
        """What replicas add to a step: before forward, before backward, and after it.

        Each weight passes along them; the first checks that those which backward reads have not changed; and the
        gradients are added up on the way back.
        """
        link, memory = 1 / self._speeds.link, 1 / self._speeds.memory
        trained = [each for each in self._weights if each.weight in self._trained]
        saved = [each for each in self._weights if each in self._saved]
        sending, checking = (self._weights, link, others, others), (saved, 4 * memory, 1, 6)
        for weights, per_byte, links, kernels in (sending, checking, (trained, link + 3 * memory, others, 2 * others)):
            sizes = defaultdict[int, list[int]](list)
            for each in weights if others else ():
                sizes[stage_of[each.layer]].append(each.nbytes)
            seconds = {stage: per_byte * _passed(x, links) for stage, x in sizes.items()}
            yield [_Event(stage, stage, 0, seconds[stage], kernels * len(x), False) for stage, x in sizes.items()]

    def _issued(self, stage_of: Sequence[int], spread: Spread) -> Iterator[tuple[_Event, float]]:
        """Each event in the host's order, with the share of the rows that it is for."""
        sending, checking, adding = self._exchanges(stage_of, spread.replicas - 1)
        extras = {id(self._spans[0]): sending, id(self._spans[-1]): adding}
        if checking and self._profile.has_backward:
            extras[id(next(span for span in self._spans if span.is_backward))] = [*checking, _WAIT]
        for span, events in zip(self._spans, self._events(stage_of, spread), strict=True):
            yield from ((event, 0) for event in extras.get(id(span), ()))
            repeated = [event for event in events if event.repeats]
            # The first micro-batch runs along with the work that is not in pieces, and backward reverses that.
            turns = [(events if turn == 0 else repeated, share) for turn, share in enumerate(spread.pieces)]
            for turn, share in reversed(turns) if span.is_backward else turns:
                yield from ((event, share) for event in turn)

    def seconds(self, bounds: Sequence[int], speeds: Sequence[float], caller: int, spread: Spread) -> float:
        """The time of a step. Stage i has the layers from `bounds[i]` on, and the caller's is `caller` or `CALLER`."""
        stage_of = [stage for stage in range(len(speeds)) for _ in range(bounds[stage], bounds[stage + 1])] + [caller]
        clocks, host = [0.0] * (len(speeds) + 1), 0.0
        for event, share in self._issued(stage_of, spread):
            stage, source, by_rows, fixed, kernels, _ = event
            host = max(*clocks, host) if event is _WAIT else host
            seconds = by_rows * share + fixed
            seconds /= speeds[stage] if stage == source >= 0 else 1
            start = max(clocks) if stage == _ALL else max(clocks[stage], clocks[source])
            start, host = max(start, host), host + kernels / self._speeds.kernels
            if stage == _ALL:
                clocks = [max(start + seconds, host)] * len(clocks)
            else:
                clocks[stage] = clocks[source] = max(start + seconds, host)
        return max(clocks)

    def by_layer(self, spread: Spread) -> list[float]:
        """The seconds that each layer keeps its own stage busy."""
        seconds, share = [0.0] * (len(self._profile.layers) + 1), sum(spread.pieces)
        for work in self._profile.work:
            if work.weight not in self._profile.cut and work.kernels:  # The optimizer's step is no part of a pipeline.
                event = self._plain(work, 0, spread)
                turns = len(spread.pieces) if event.repeats else 1
                seconds[work.layer] += event.by_rows * share + event.fixed * turns
        return seconds[:-1]

    def faster_if_cut(self, spread: Spread) -> set[str]:
        """The weights whose own calls would take less time if they were cut, leaving the host's time aside."""
        gains, share = defaultdict[str, float](float), sum(spread.pieces)
        for work in self._profile.work:
            if work.weight:
                whole, cut = self._plain(work, 0, spread), self._cut(work, spread)
                gains[work.weight] += (whole.by_rows - cut.by_rows) * share + whole.fixed - cut.fixed
        for each in self._weights:
            copies = (spread.replicas - 1) * (1 + (each.weight in self._trained))
            gains[each.weight] += copies * each.nbytes / self._speeds.link
        total = sum(self.by_layer(spread))
        return {name for name, gain in gains.items() if gain > 0.01 * total}


def _passed(sizes: Sequence[int], links: int) -> int:
    """The bytes that one link carries in the time in which tensors of these `sizes` pass over a line of `links`.

    A device in the middle receives one tensor and sends it on before it takes the next.
    """
    return min(links, 2) * sum(sizes) + max(links - 2, 0) * max(sizes)
