"""Which slot holds each row of the split axis. Pure arithmetic, with no tensors.

A partition is a list of runs, (slot, length), in the order of the rows. A slot's piece holds that slot's rows in the
same order, so slicing a split tensor slices each piece, and joining split tensors joins their pieces:

    5 rows on 2 slots                     0 0 0 1 1              (0, 3) (1, 2)
    cat([x, x]), or [2, 5] flattened      0 0 0 1 1 0 0 0 1 1    (0, 3) (1, 2) (0, 3) (1, 2)
    [5, 2] flattened                      0 0 0 0 0 0 1 1 1 1    (0, 6) (1, 4)
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from weakref import WeakValueDictionary

Run = tuple[int, int]

_known: WeakValueDictionary[tuple[Run, ...], Partition] = WeakValueDictionary()
_interning = threading.Lock()


class Partition:
    """Made by `of`, which returns one object for equal runs, so that `is` compares them."""

    #: False for a `Reordered`.
    is_on_host = True

    def __init__(self, runs: tuple[Run, ...]) -> None:
        self.runs = runs
        self.rows: dict[int, int] = {}
        for slot, length in runs:
            self.rows[slot] = self.rows.get(slot, 0) + length
        self.slots = tuple(sorted(self.rows))
        self.total = sum(self.rows.values())
        #: Whether each slot has a single run.
        self.simple = len(runs) == len(self.slots)

    @staticmethod
    def of(runs: Iterable[Run]) -> Partition:
        merged: list[Run] = []
        for slot, length in runs:
            if merged and merged[-1][0] == slot:
                merged[-1] = slot, merged[-1][1] + length
            elif length:
                merged.append((slot, length))
        key = tuple(merged)
        with _interning:
            return _known.get(key) or _known.setdefault(key, Partition(key))

    @staticmethod
    def owned_by(owners: Iterable[int]) -> Partition:
        """The partition in which row i is on slot `owners[i]`."""
        return Partition.of((slot, 1) for slot in owners)

    def __repr__(self) -> str:
        return f"Partition{self.runs}"

    @cached_property
    def owners(self) -> list[int]:
        """The slot of each row."""
        return [slot for slot, length in self.runs for _ in range(length)]

    @cached_property
    def positions(self) -> list[int]:
        """Where each row is within its piece."""
        seen = dict.fromkeys(self.slots, 0)
        positions: list[int] = []
        for slot, length in self.runs:
            positions += range(seen[slot], seen[slot] + length)
            seen[slot] += length
        return positions

    @cached_property
    def period(self) -> tuple[tuple[Run, ...], int]:
        """The shortest list of runs that gives this partition when repeated, and the number of repeats."""
        count = len(self.runs)
        for size in range(1, count // 2 + 1):
            if count % size == 0 and self.runs[size:] == self.runs[:-size]:
                return self.runs[:size], count // size
        return self.runs, 1

    def repeated(self, times: int) -> Partition:
        return Partition.of(self.runs * times)

    def stretched(self, factor: int) -> Partition:
        """Each row becomes `factor` rows."""
        return Partition.of((slot, length * factor) for slot, length in self.runs)

    def reversed(self) -> Partition:
        return Partition.of(self.runs[::-1])

    def sliced(self, start: int, stop: int) -> tuple[Partition, dict[int, slice]]:
        """The partition of rows `start:stop`, and the slice that they are of each piece."""
        before = dict.fromkeys(self.slots, 0)
        runs, at = [], 0
        for slot, length in self.runs:
            before[slot] += min(max(start - at, 0), length)
            runs.append((slot, max(min(stop, at + length) - max(start, at), 0)))
            at += length
        partition = Partition.of(runs)
        return partition, {slot: slice(first, first + partition.rows.get(slot, 0)) for slot, first in before.items()}

    def taken(self, rows: Sequence[int]) -> tuple[Partition, dict[int, list[int]]]:
        """The partition of `rows`, each staying on its slot, and where they are in each piece."""
        local: dict[int, list[int]] = {slot: [] for slot in self.slots}
        for row in rows:
            local[self.owners[row]].append(self.positions[row])
        return Partition.owned_by(self.owners[row] for row in rows), local


@lru_cache(maxsize=256)
def even(total: int, slots: int) -> Partition:
    """`total` rows in order over `slots`, in sizes that differ by at most one."""
    return Partition.of((slot, total // slots + (slot < total % slots)) for slot in range(slots))


@lru_cache(maxsize=256)
def reshaped(
    partition: Partition, axis: int, old: tuple[int, ...], new: tuple[int, ...]
) -> tuple[int, Partition] | None:
    """The axis and partition after a reshape from `old` to `new`, if no element has to change its slot."""
    if not math.prod(old):
        return None
    runs, _ = partition.period
    inner = math.prod(old[axis + 1 :])
    cycle = inner * sum(length for _, length in runs)  # `cycle` and `grain` count elements.
    grain = inner * math.gcd(*(length for _, length in runs))
    for candidate, size in enumerate(new):
        row = math.prod(new[candidate + 1 :])
        if grain % row == 0 and size * row % cycle == 0:
            once = [(slot, length * inner // row) for slot, length in runs]
            return candidate, Partition.of(once * (size * row // cycle))
    return None
