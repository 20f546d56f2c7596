"""The peak memory of a device that holds a run of consecutive units."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from abreast._devices import CPU
from abreast._placement.plan.profile import CALLER, NEVER, Profile

# CUDA's allocator rounds every request up to this.
_GRAIN = 512


def _table(rows: Iterable[Sequence[int]], columns: int) -> Tensor:
    """`rows` as [columns, rows], sorted by the first column."""
    table = torch.tensor(list(rows), dtype=torch.int64, device=CPU).reshape(-1, columns)
    return table[table[:, 0].argsort(stable=True)].T.contiguous()


def _rounded(nbytes: int) -> int:
    return -(-nbytes // _GRAIN) * _GRAIN


class Peaks:
    """A run's peak does not depend on where the other units are, and does not fall as the run grows."""

    def __init__(self, profile: Profile) -> None:
        blocks, self.count = profile.blocks, len(profile.units)
        ends = [block.end for block in blocks]
        loans = []
        for loan in profile.loans:
            if loan.unit != blocks[loan.block].unit:
                loans.append(loan)
            elif loan.keeps:
                ends[loan.block] = max(ends[loan.block], loan.end)
        self._blocks = _table(((b.unit, _rounded(b.nbytes), b.start, ends[i], i) for i, b in enumerate(blocks)), 5)
        place = self._blocks[4].argsort().tolist()
        self._loans = _table(
            (
                (x.unit, _rounded(x.nbytes), x.start, x.end, x.tensor, blocks[x.block].unit, place[x.block], x.keeps)
                for x in loans
            ),
            8,
        )
        units = torch.arange(CALLER, self.count + 1, device=CPU)
        self._block_starts: list[int] = torch.searchsorted(self._blocks[0], units).tolist()
        self._loan_starts: list[int] = torch.searchsorted(self._loans[0], units).tolist()
        self.of = cache(self._peak)

    def _rows(self, starts: list[int], first: int, stop: int, with_caller: bool) -> Tensor:
        rows = torch.arange(starts[first + 1], starts[stop + 1], device=CPU)
        return torch.cat([torch.arange(starts[1], device=CPU), rows]) if with_caller else rows

    def _peak(self, first: int, stop: int, with_caller: bool) -> int:
        """The peak bytes for units `first` to `stop`, and if `with_caller`, the inputs and results."""
        loans = self._loans[:, self._rows(self._loan_starts, first, stop, with_caller)]
        owners = loans[5]
        local = ((owners >= first) & (owners < stop)) | ((owners == CALLER) & with_caller)
        kept, copied = loans[:, local & (loans[7] == 1)], loans[:, ~local]

        rows = self._rows(self._block_starts, first, stop, with_caller)
        _, sizes, starts, ends, _ = self._blocks[:, rows]
        ends = ends.scatter_reduce(0, torch.searchsorted(rows, kept[6].contiguous()), kept[3], "amax")

        tensors, which = copied[4].unique(return_inverse=True)
        copy_sizes, copy_starts, copy_ends = (
            torch.zeros_like(tensors).scatter_reduce(0, which, copied[column], how, include_self=False)
            for column, how in ((1, "amax"), (2, "amin"), (3, "amax"))
        )
        # At equal times, what ends comes first.
        times = torch.cat([2 * ends, 2 * copy_ends, 2 * starts + 1, 2 * copy_starts + 1])
        changes = torch.cat([-sizes, -copy_sizes, sizes, copy_sizes])
        return max(int(changes[times.argsort()].cumsum(0).max()), 0) if len(times) else 0


def traffic(profile: Profile) -> list[int]:
    """For each cut, which is numbered as the unit after it, the bytes that would cross it in a step."""
    spans: dict[int, tuple[int, int, int]] = {}
    for loan in profile.loans:
        owner = profile.blocks[loan.block].unit
        if loan.unit not in (owner, CALLER) and owner != CALLER:
            low, high, _ = spans.get(loan.tensor, (NEVER, 0, 0))
            spans[loan.tensor] = min(low, owner, loan.unit), max(high, owner, loan.unit), loan.nbytes
    crossing = [0] * (len(profile.units) + 2)
    for low, high, nbytes in spans.values():
        crossing[low + 1] += nbytes
        crossing[high + 1] -= nbytes
    for cut in range(1, len(crossing)):
        crossing[cut] += crossing[cut - 1]
    return crossing[:-1]
