"""Predicts the time of a step, by replaying its work and its copies under CUDA's ordering rules.

A device does its work in the order in which the host issues it, and a copy makes both of its devices wait. Only the
first replica is replayed: it has the most rows, and the others' weights and gradients pass through it.
"""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
                # An operand is copied before the work that reads it, and a gradient after the work that made it.
                is_gradient = use.start in profile.backward and use.start == use.allocation.start
                ordered.append((bisect.bisect(starts, use.start) - (0.5 if is_gradient else 1.25), use))
        meetings = sorted({*(each.time for each in profile.meetings), profile.backward.start, profile.backward.stop})
        self._spans = [_Span(time in profile.backward) for time in (-1, *meetings)]
        for _, item in sorted(ordered, key=lambda each: each[0]):
            self._spans[bisect.bisect(meetings, item.start)].items.append(item)
        self._weights, self._trained = replicated_weights(profile), set[str]()
        self._trained.update(each.weight for each in profile.allocations if each.kind == "state")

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

    def _copy(self, use: Use, source: int, target: int, spread: Spread, is_backward: bool) -> _Event:
        seconds, step = use.nbytes / self._speeds.link, -1 if is_backward else 1
        if use.scope != Scope.ROWS:
            return _Event(target, source, 0, seconds, 1, False)
        # In a pipeline, a tensor that skips stages travels with the micro-batch from each to the next.
        hops = (target - source) * step if len(spread.pieces) > 1 and CALLER not in (source, target) else 0
        return _Event(target, target - step if hops > 1 else source, seconds, 0, max(hops, 1) * spread.replicas, True)

    def _events(
        self, span: _Span, stage_of: Sequence[int], spread: Spread, copied: set[tuple[int, int]]
    ) -> list[_Event]:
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
                new = self._copy(item, source, target, spread, span.is_backward)
            if events and (last := events[-1])[:2] == new[:2] and last.repeats == new.repeats:
                sums = last.by_rows + new.by_rows, last.fixed + new.fixed, last.kernels + new.kernels
                events[-1] = _Event(new.stage, new.source, *sums, new.repeats)
            else:
                events.append(new)
        return events

    def _exchange(self, stage_of: Sequence[int], others: int, is_backward: bool) -> Iterator[_Event]:
        """The first replica sends each other one its weights, or adds up the gradients that they send back."""
        weights = [each for each in self._weights if others and (each.weight in self._trained or not is_backward)]
        seconds, counts = defaultdict[int, float](float), Counter[int]()
        for each in weights:
            seconds[stage_of[each.layer]] += each.nbytes * (
                1 / self._speeds.link + 3 * is_backward / self._speeds.memory
            )
            counts[stage_of[each.layer]] += 1 + is_backward
        return (_Event(stage, stage, 0, others * seconds[stage], others * counts[stage], False) for stage in seconds)

    def _issued(self, stage_of: Sequence[int], spread: Spread) -> Iterator[tuple[_Event, float]]:
        """Each event in the host's order, with the share of the rows that it is for."""
        yield from ((event, 0) for event in self._exchange(stage_of, spread.replicas - 1, False))
        copied: set[tuple[int, int]] = set()
        for span in self._spans:
            if span is self._spans[-1] and self._profile.has_backward:
                yield from ((event, 0) for event in self._exchange(stage_of, spread.replicas - 1, True))
            events = self._events(span, stage_of, spread, copied)
            repeated = [event for event in events if event.repeats]
            # The first micro-batch runs along with the work that is not in pieces, and backward reverses that.
            turns = [(events if turn == 0 else repeated, share) for turn, share in enumerate(spread.pieces)]
            for turn, share in reversed(turns) if span.is_backward else turns:
                yield from ((event, share) for event in turn)

    def seconds(self, bounds: Sequence[int], speeds: Sequence[float], caller: int, spread: Spread) -> float:
        """The time of a step. Stage i has the layers from `bounds[i]` on, and the caller's is `caller` or `CALLER`."""
        stage_of = [stage for stage in range(len(speeds)) for _ in range(bounds[stage], bounds[stage + 1])] + [caller]
        clocks, host = [0.0] * (len(speeds) + 1), 0.0
        for (stage, source, by_rows, fixed, kernels, _), share in self._issued(stage_of, spread):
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
                seconds[work.layer] += event.by_rows * share + event.fixed * (
                    len(spread.pieces) if event.repeats else 1
                )
        return seconds[:-1]

    def faster_if_cut(self, spread: Spread) -> set[str]:
        """The weights whose own calls would take less time if they were cut, leaving the host's time aside."""
        gains, share = defaultdict[str, float](float), sum(spread.pieces)
        for work in self._profile.work:
            for sign, event in (
                ((1, self._plain(work, 0, spread)), (-1, self._cut(work, spread))) if work.weight else ()
            ):
                gains[work.weight] += sign * (event.by_rows * share + event.fixed)
        for each in self._weights:
            gains[each.weight] += (
                (spread.replicas - 1) * (1 + (each.weight in self._trained)) * each.nbytes / self._speeds.link
            )
        total = sum(self.by_layer(spread))
        return {name for name, gain in gains.items() if gain > 0.01 * total}
