"""Fits a step to the devices in a given shape: by choosing the stages, then by recomputing, then by cutting weights."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from abreast._placement.plan.machine import Grid, Machine
from abreast._placement.plan.peaks import Peaks, Share, traffic
from abreast._placement.plan.profile import Profile
from abreast._placement.plan.recompute import candidate_lists, with_recomputation
from abreast._placement.plan.stages import Fits, can_fit
from abreast._placement.plan.times import Spread, Timeline
from abreast._placement.plan.variants import largest_cuttable, with_cuts, with_pieces

# A weight is cut to make room only if it takes this share of a device, with its gradient and its optimizer state.
_LARGE = 0.1


@dataclass(frozen=True)
class Shape:
    """All of a plan but its stages' bounds and its devices. With `stages` of None, it has as many as there can be."""

    replicas: int = 1
    microbatches: int = 1
    stages: int | None = None
    cut: tuple[str, ...] = ()
    recompute: tuple[str, ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether it is a stage on each device and no more, which is planned just as in release 0.1.0."""
        return replace(self, recompute=()) == Shape()


class Variant:
    """A profile as one shape changes it, with what is slow to work out of it."""

    def __init__(self, profile: Profile, machine: Machine) -> None:
        self.profile, self._speeds = profile, machine.speeds

    @cached_property
    def peaks(self) -> Peaks:
        return Peaks(self.profile)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.profile, self._speeds)

    @cached_property
    def traffic(self) -> list[int]:
        return traffic(self.profile)

    @cached_property
    def recomputable(self) -> list[list[str]]:
        return list(candidate_lists(self.profile))


class Fitter:
    """One step on one machine."""

    def __init__(self, profile: Profile, machine: Machine) -> None:
        self.profile, self.machine = profile, machine
        #: How many rows there are to split.
        self.rows = profile.in_pieces.rows if profile.in_pieces else 0
        self._variants: dict[Hashable, Variant] = {}

    def on(self, machine: Machine) -> Fitter:
        """The same step on a machine with other budgets."""
        other = Fitter(self.profile, machine)
        other._variants = self._variants
        return other

    def _changed(self, is_split: bool, cut: tuple[str, ...], recompute: tuple[str, ...]) -> Variant:
        if (key := (is_split, cut, recompute)) not in self._variants:
            if recompute:
                profile = with_recomputation(self._changed(is_split, cut, ()).profile, set(recompute))
            else:
                profile = with_cuts((is_split and self.profile.in_pieces) or self.profile, set(cut))
            self._variants[key] = Variant(profile, self.machine)
        return self._variants[key]

    def _is_split(self, shape: Shape) -> bool:
        return shape.replicas * shape.microbatches > 1 and self.rows > 1

    def variant(self, shape: Shape) -> Variant:
        base = self._changed(self._is_split(shape), shape.cut, shape.recompute)
        if not self._is_split(shape):
            return base
        if (key := (base, shape.replicas > 1, min(len(self.pieces(shape, 0)), 3))) not in self._variants:
            self._variants[key] = Variant(with_pieces(base.profile, *key[1:]), self.machine)
        return self._variants[key]

    # Each device's share

    def pieces(self, shape: Shape, replica: int) -> tuple[float, ...]:
        """The share of the rows in each of a replica's micro-batches. Rows are dealt to the replicas in turn."""
        slots = shape.replicas * shape.microbatches
        if slots == 1 or self.rows < 2:
            return (1.0,) * (replica == 0)
        counts = (self.rows // slots + (slot < self.rows % slots) for slot in range(replica, slots, shape.replicas))
        return tuple(count / self.rows for count in counts if count)

    def cut_share(self, shape: Shape, device: torch.device) -> float:
        return self.machine.parts.count(device) / len(self.machine.parts) if shape.cut else 0.0

    def spread(self, shape: Shape) -> Spread:
        parts, replicas = Counter(self.machine.parts), max(min(shape.replicas, self.rows), 1)
        return Spread(
            replicas, self.pieces(shape, 0), len(parts), max(parts.values(), default=0) / (parts.total() or 1)
        )

    def _share(self, shape: Shape, replica: int, device: torch.device) -> Share:
        pieces, is_callers = self.pieces(shape, replica), device == self.machine.caller
        rows, is_summing = sum(pieces) / max(len(pieces), 1), replica < min(shape.replicas, self.rows) - 1
        return Share(replica == 0, is_callers, len(pieces), rows, self.cut_share(shape, device), is_summing)

    def peaks(self, shape: Shape, column: Sequence[torch.device], first: int, stop: int) -> dict[torch.device, int]:
        """The peaks of one stage's devices, one for each replica, if it has the layers from `first` to `stop`."""
        found, peaks = dict[torch.device, int](), self.variant(shape).peaks
        for replica, device in enumerate(column):
            share = self._share(shape, replica, device)
            if device in found:  # Replicas that share a device share its weights too, so this is an upper bound.
                share = share._replace(is_callers=False, cut=0.0)
            found[device] = found.get(device, 0) + peaks.of(first, stop, share)
        return found

    def fits(self, shape: Shape, grid: Grid, stage: int, first: int, stop: int) -> bool:
        peaks = self.peaks(shape, [row[stage] for row in grid], first, stop)
        return all(peak <= self.machine.usable(device) for device, peak in peaks.items())

    # Making it fit

    def grid_for(self, shape: Shape) -> tuple[Grid, Fits] | None:
        """The first arrangement of the devices in which some stages keep every device within its budget."""
        machine, count = self.machine, self.variant(shape).peaks.count
        # Even a device with no stage may have the results, or parts of cut weights.
        if shape.is_plain or all(self.fits(shape, ((device,),), 0, 0, 0) for device in machine.budgets):
            for grid in machine.grids(shape.replicas, shape.stages):
                if can_fit(count, len(grid[0]), fits := partial(self.fits, shape, grid)):
                    return grid, fits
        return None

    def _recomputable(self, shape: Shape) -> list[list[str]]:
        return self._changed(self._is_split(shape), shape.cut, ()).recomputable

    def _with_recomputed(self, shape: Shape, names: list[str]) -> Shape:
        in_order = dict.fromkeys(call.name for call in self.profile.calls)
        return replace(shape, recompute=tuple(filter(set(names).__contains__, in_order)))

    def recomputing(self, shape: Shape) -> Shape | None:
        """`shape`, with the modules whose recomputation makes it fit for the least extra work, if any do."""
        options = []
        for names in self._recomputable(shape):

            def enough(count: int, names: list[str] = names) -> bool:
                return self.grid_for(self._with_recomputed(shape, names[:count])) is not None

            if enough(len(names)):
                count = bisect.bisect_left(range(len(names)), True, key=enough)
                options.append(self._with_recomputed(shape, names[:count]))
        return min(options, key=lambda each: sum(x.flops for x in self.variant(each).profile.layers), default=None)

    def cutting(self, shape: Shape) -> Iterator[Shape]:
        """`shape` with more and more of the largest weights cut."""
        if parts := self.machine.parts:
            large = largest_cuttable(self.profile, len(parts), _LARGE * max(map(self.machine.usable, parts)))
            large, count = [name for name in large if name not in shape.cut], 0
            while count < len(large):
                count = count + 1 if count < 4 else 2 * count
                yield replace(shape, cut=(*shape.cut, *large[:count]))

    def has_room(self, shape: Shape, recompute: bool) -> bool:
        """Whether `fitted` is sure to find something. It is quicker, as it tries only the least and the most."""
        cutting = list(self.cutting(shape))
        for candidate in dict.fromkeys([shape, *cutting[:1], *cutting[-1:]]):
            lists: list[list[str]] = [[], *(self._recomputable(candidate) if recompute else ())]
            if any(self.grid_for(self._with_recomputed(candidate, names)) for names in lists):
                return True
        return False

    def fitted(self, shape: Shape, recompute: bool) -> Shape | None:
        """`shape` if it fits, or else with the fewest weights cut. With `recompute`, modules are recomputed first."""
        for candidate in itertools.chain([shape], self.cutting(shape)):
            if self.grid_for(candidate) is not None:
                return candidate
            if recompute and (found := self.recomputing(candidate)) is not None:
                return found
        return None
