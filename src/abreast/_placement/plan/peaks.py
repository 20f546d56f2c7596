"""The peak memory of a stage, which is a run of consecutive layers on one device, and the traffic between stages."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from abreast._devices import CPU
from abreast._placement.plan.profile import CALLER, NEVER, Profile


def _rounded(nbytes: int) -> int:
    """CUDA's allocator rounds every request up to a multiple of 512 bytes."""
    return -(-nbytes // 512) * 512


class _ByLayer:
    """A table of integers, whose rows begin with a layer number and are sorted by it."""

    def __init__(self, rows: Sequence[Sequence[int]], columns: int, layers: int) -> None:
        self.columns = torch.tensor(rows, dtype=torch.int64, device=CPU).reshape(-1, columns).T.contiguous()
        self._starts = torch.searchsorted(self.columns[0], torch.arange(layers + 1, device=CPU)).tolist()

    def rows(self, first: int, stop: int, with_caller: bool) -> Tensor:
        """The numbers of the rows of these layers."""
        rows = torch.arange(self._starts[first], self._starts[stop], device=CPU)
        return torch.cat([torch.arange(self._starts[0], device=CPU), rows]) if with_caller else rows


class Peaks:
    """A stage's peak does not depend on where the other layers are, and does not fall as the stage grows."""

    def __init__(self, profile: Profile) -> None:
        self.count = len(profile.layers)
        ends = {each: each.end for each in sorted(profile.allocations, key=lambda each: each.layer)}
        row_of, uses = {each: row for row, each in enumerate(ends)}, []
        for use in sorted(profile.uses, key=lambda use: use.layer):
            if use.layer != (used := use.allocation).layer:
                span = use.layer, _rounded(use.nbytes), use.start, use.end
                uses.append((*span, use.tensor, used.layer, row_of[used], use.keeps_alive))
            elif use.keeps_alive:
                ends[used] = max(ends[used], use.end)
        allocations = [(each.layer, _rounded(each.nbytes), each.start, end) for each, end in ends.items()]
        self._allocations, self._uses = _ByLayer(allocations, 4, self.count), _ByLayer(uses, 8, self.count)
        self.of = cache(self._peak)

    def _peak(self, first: int, stop: int, with_caller: bool) -> int:
        """The peak bytes for layers `first` to `stop`, and if `with_caller`, the inputs and results."""
        uses = self._uses.columns[:, self._uses.rows(first, stop, with_caller)]
        _, use_sizes, use_starts, use_ends, tensors, owners, used_rows, keeps_alive = uses
        is_local = ((owners >= first) & (owners < stop)) | ((owners == CALLER) & with_caller)
        kept, copied = is_local & (keeps_alive == 1), ~is_local

        # The stage's own allocations last until their last use in the stage.
        rows = self._allocations.rows(first, stop, with_caller)
        _, sizes, starts, ends = self._allocations.columns[:, rows]
        ends = ends.scatter_reduce(0, torch.searchsorted(rows, used_rows[kept]), use_ends[kept], "amax")

        # A tensor from another stage has one copy here, from its first use to its last.
        tensors, which = tensors[copied].unique(return_inverse=True)
        copy_sizes, copy_starts, copy_ends = (
            torch.zeros_like(tensors).scatter_reduce(0, which, column[copied], how, include_self=False)
            for column, how in ((use_sizes, "amax"), (use_starts, "amin"), (use_ends, "amax"))
        )
        # Doubling the times sorts the frees of one kernel before its allocations.
        times = torch.cat([2 * ends, 2 * copy_ends, 2 * starts + 1, 2 * copy_starts + 1])
        changes = torch.cat([-sizes, -copy_sizes, sizes, copy_sizes])
        return max(int(changes[times.argsort()].cumsum(0).max()), 0) if len(times) else 0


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
