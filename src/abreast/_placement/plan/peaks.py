"""The peak memory of a stage, which is a run of consecutive layers on one device, and the traffic between stages."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from abreast._devices import CPU
from abreast._placement.plan.profile import CALLER, NEVER, Profile, Scope


class Share(NamedTuple):
    """What one device has of a step. By default, it is all."""

    #: Whether it belongs to the first replica, and whether it has the inputs and the results.
    is_first: bool = True
    is_callers: bool = False
    #: How many micro-batches it runs, and the share of the batch's rows that each has.
    pieces: int = 1
    rows: float = 1.0
    #: Its share of each cut weight.
    cut: float = 0.0
    #: Whether a later replica sends it gradients.
    is_summing: bool = True

    def by_scope(self) -> Tensor:
        found = {Scope.FIRST: self.is_first, Scope.ROWS: self.rows, Scope.PIECE: self.pieces > 0, Scope.CUT: self.cut}
        found[Scope.SUMMING] = self.is_summing
        gathers, own = self.is_first or self.is_callers, self.pieces * self.rows
        found |= {Scope.OWN_ROWS: gathers * own, Scope.OTHER_ROWS: gathers * max(1 - own, 0)}
        return torch.tensor([float(found.get(scope, 1)) for scope in Scope], dtype=torch.float64, device=CPU)


def _rounded(nbytes: Tensor) -> Tensor:
    """CUDA's allocator rounds every request up to a multiple of 512 bytes."""
    return (nbytes / 512).ceil().long() * 512


class _ByLayer:
    """A table of integers, whose rows begin with a layer number and are sorted by it."""

    def __init__(self, rows: Sequence[Sequence[int]], columns: int, layers: int) -> None:
        self.columns = torch.tensor(rows, dtype=torch.int64, device=CPU).reshape(-1, columns).T.contiguous()
        self._callers, *self._starts = torch.searchsorted(
            self.columns[0], torch.arange(CALLER, layers + 1, device=CPU)
        ).tolist()

    def rows(self, first: int, stop: int, with_caller: bool) -> Tensor:
        """The numbers of the rows of these layers, after those that are `EVERYWHERE`."""
        before = torch.arange(self._starts[0] if with_caller else self._callers, device=CPU)
        return torch.cat([before, torch.arange(self._starts[first], self._starts[stop], device=CPU)])


def _passing(profile: Profile) -> Iterator[tuple[int, ...]]:
    """For each skip: the layers at its ends, and the copy that each stage after the first of those has."""
    for use in profile.skips():
        layers = sorted((use.allocation.layer, use.layer))
        yield *layers, use.tensor, use.nbytes, use.allocation.start, use.end, use.scope


class Peaks:
    """A stage's peak does not depend on where the other layers are, and does not fall as the stage grows."""

    def __init__(self, profile: Profile) -> None:
        self.count = len(profile.layers)
        ends = {each: each.end for each in sorted(profile.allocations, key=lambda each: each.layer)}
        row_of, uses = {each: row for row, each in enumerate(ends)}, []
        for use in sorted(profile.uses, key=lambda use: use.layer):
            used = use.allocation
            if use.layer != used.layer or (used.scope == Scope.FIRST != use.scope):
                span = use.layer, use.nbytes, use.start, use.end, use.scope
                uses.append((*span, use.tensor, used.layer, used.scope, row_of[used], use.keeps_alive))
            elif use.keeps_alive:
                ends[used] = max(ends[used], use.end)
        allocations = [(each.layer, each.nbytes, each.start, end, each.scope) for each, end in ends.items()]
        self._allocations, self._uses = _ByLayer(allocations, 5, self.count), _ByLayer(uses, 10, self.count)
        self._passing = torch.tensor(list(_passing(profile)), dtype=torch.int64, device=CPU).reshape(-1, 7).T
        meetings = {*profile.spans(), *profile.stops}
        self._meetings = 2 * torch.tensor(sorted(meetings), device=CPU) + 1
        self.of = cache(self._peak)

    def _peak(self, first: int, stop: int, share: Share) -> int:
        """The peak bytes of a device that has this `share` of the layers from `first` to `stop`."""
        uses, factors = self._uses.columns[:, self._uses.rows(first, stop, share.is_callers)], share.by_scope()
        _, use_sizes, use_starts, use_ends, use_scopes, tensors, owners, owners_scopes, used_rows, keeps_alive = uses
        is_local = ((owners >= first) & (owners < stop)) | ((owners == CALLER) & share.is_callers)
        is_local &= (owners_scopes != Scope.FIRST) | share.is_first
        kept, copied = is_local & (keeps_alive == 1), ~is_local & (factors[use_scopes] > 0)

        # The stage's own allocations last until their last use in the stage.
        rows = self._allocations.rows(first, stop, share.is_callers)
        _, sizes, starts, ends, scopes = self._allocations.columns[:, rows]
        ends = ends.scatter_reduce(0, torch.searchsorted(rows, used_rows[kept]), use_ends[kept], "amax")

        # A tensor from another device has one copy here, from its first use to its last.
        lower, upper, *passing = self._passing
        passes = (lower < first) & (upper >= first) & (first < stop)
        tensors, *columns = (
            torch.cat([own[copied], other[passes]])
            for own, other in zip((tensors, use_sizes, use_starts, use_ends, use_scopes), passing, strict=True)
        )
        tensors, which = tensors.unique(return_inverse=True)
        copy_sizes, copy_starts, copy_ends, copy_scopes = (
            torch.zeros_like(tensors).scatter_reduce(0, which, column, how, include_self=False)
            for column, how in zip(columns, ("amax", "amin", "amax", "amax"), strict=True)
        )
        scopes = torch.cat([scopes, copy_scopes])
        sizes = _rounded(torch.cat([sizes, copy_sizes]) * factors[scopes])
        # Doubling the times sorts the frees of one kernel before its allocations.
        times, order = torch.cat([2 * ends, 2 * copy_ends, 2 * starts + 1, 2 * copy_starts + 1]).sort(stable=True)
        changes = torch.cat([-sizes, sizes])[order]
        if not len(times):
            return 0
        if share.pieces < 2:
            return max(int(changes.cumsum(0).max()), 0)
        is_piece = ((scopes == Scope.ROWS) | (scopes == Scope.PIECE)).repeat(2)[order]
        return self._peak_in_turns(times, changes * is_piece, changes * ~is_piece, share.pieces)

    def _peak_in_turns(self, times: Tensor, of_a_piece: Tensor, of_all: Tensor, count: int) -> int:
        """Between two meetings, `count` pieces take turns. Those that wait hold what they had at one or the other."""
        own, shared = (torch.cat([x.new_zeros(1), x.cumsum(0)]) for x in (of_a_piece, of_all))
        spans = torch.searchsorted(self._meetings, times, right=True)
        begun, ended = torch.searchsorted(spans, spans), torch.searchsorted(spans, spans, right=True)
        before, after = own[begun], own[ended]
        first_turn = (count - 1) * before + shared[1:]
        later_turns = after + (count - 2) * torch.maximum(before, after) + shared[ended]
        return int((own[1:] + torch.maximum(first_turn, later_turns)).max())


def traffic(profile: Profile) -> list[int]:
    """For each cut, which has the number of the layer after it, the bytes that would cross it in a step."""
    spans: dict[int, tuple[int, int, int]] = {}
    for use in profile.uses:
        if use.layer not in (owner := use.allocation.layer, CALLER) and owner != CALLER:
            low, high, _ = spans.get(use.tensor, (NEVER, 0, 0))
            spans[use.tensor] = min(low, owner, use.layer), max(high, owner, use.layer), use.nbytes
    changes = [0] * (len(profile.layers) + 1)
    for low, high, nbytes in spans.values():
        changes[low + 1] += nbytes
        changes[high + 1] -= nbytes
    return list(itertools.accumulate(changes))
