"""Gives each rank its rows of the batches that one device would load, with no sample repeated or left out.

A rank loads and collates only its own samples, as long as the wrapper can join the results. Where it cannot, as when
the collator has padded them in a way that `pad` does not describe, or if it mixes rows, every rank collates all
samples and keeps its rows: of rank 0's batch, if random draws have made them differ.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from abreast._devices import CPU
from abreast._distributed.digests import digest, digest_of_contents, outline
from abreast._distributed.draws import drawing_alike, states_of
from abreast._explain.report import note_fallback, warn_once
from abreast.integrations._collators import load, mixes_rows
from abreast.integrations._rows import Rows


class Epoch:
    """One pass over a loader. Its workers run ahead, so the samples of each batch wait here until that has come."""

    def __init__(self, *, loads_all: bool) -> None:
        self.loads_all = loads_all
        #: The indices of each joined batch, and whether all of them were asked for.
        self.waiting: deque[tuple[list[Any], bool]] = deque()


class JoinedBatches:
    """A batch sampler that joins each `count` batches of a loader's, and gives the indices that this rank loads."""

    def __init__(self, loader: DataLoader[Any], count: int, rows: Rows) -> None:
        batch_sampler: Any = loader.batch_sampler
        self.loader, self.batch_sampler, self.count, self.rows = loader, batch_sampler, count, rows
        #: Whether the collator mixes rows, once a batch has shown that.
        self._mixes_rows: bool | None = None
        self.sampler = getattr(batch_sampler, "sampler", None)
        self.drop_last = getattr(batch_sampler, "drop_last", False)
        self.epoch = Epoch(loads_all=True)

    def __len__(self) -> int:
        total = len(self.batch_sampler)
        return total // self.count if self.drop_last else math.ceil(total / self.count)

    def __iter__(self) -> Iterator[list[Any]]:
        return self._indices(self.epoch)

    def _indices(self, epoch: Epoch) -> Iterator[list[Any]]:
        states = self.rows.world.exchange(states_of([CPU]), "the order of the samples")
        with drawing_alike([CPU], list(zip(*states, strict=True))):  # A sampler draws its order as it starts.
            batches = (batch for batch in self.batch_sampler)  # Lightning's own iterator restarts at each `islice`.
            group = list(islice(batches, self.count))
        while len(group) == self.count or (group and not self.drop_last):
            joined = [index for batch in group for index in batch]
            if seen := getattr(self.batch_sampler, "seen_batch_indices", None):  # Lightning's prediction writers'.
                seen[-len(group) :] = [joined]
            epoch.loads_all = epoch.loads_all or self._needs_all(joined)
            epoch.waiting.append((joined, epoch.loads_all))
            # A collator needs a sample, so a rank with none loads one and then drops it.
            yield joined if epoch.loads_all else joined[self.rows.share(len(joined))] or joined[:1]
            group = list(islice(batches, self.count))

    def _needs_all(self, indices: list[Any]) -> bool:
        if self._mixes_rows is None and len(indices) > 1:
            answers = self.rows.world.exchange([mixes_rows(self.loader, indices, self.rows)], "a trial of the collator")
            self._mixes_rows = any(row[0] for row in answers)
        return bool(self._mixes_rows)


def joined_loader(loader: DataLoader[Any], count: int, rows: Rows) -> tuple[DataLoader[Any], JoinedBatches | None]:
    """A copy of `loader` with batches `count` times as large, and its batch sampler if it can load a part of one."""
    joined, batches = copy.copy(loader), None
    if loader.batch_sampler is not None and isinstance(loader.dataset, IterableDataset):
        sampler: Any = copy.copy(loader.batch_sampler)
        sampler.batch_size *= count
        vars(joined).update(batch_sampler=sampler, batch_size=sampler.batch_size)
    elif loader.batch_sampler is not None:
        vars(joined).update(batch_sampler=(batches := JoinedBatches(loader, count, rows)), in_order=True)
    vars(joined)["_iterator"] = None  # Persistent workers stay with the original.
    return joined, batches


class RankLoader:
    """Yields this rank's part of each batch of `source`, which comes from `joined_loader`. It passes for `original`."""

    def __init__(self, original: Any, source: Any, batches: JoinedBatches | None, rows: Rows) -> None:
        self.original, self.source, self.batches, self.rows = original, source, batches, rows
        #: How many batches `source` leaves out at its start, and the number of samples in the latest joined one.
        self.skipped, self.latest_size = 0, 0
        #: Whether each rank collates all samples from the start.
        self.loads_all = not rows.is_local

    def __getattr__(self, name: str) -> Any:
        if "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "worker_init_fn":  # Lightning sets it late, to seed the workers.
            self.source.worker_init_fn = value
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        if self.batches is None:
            return map(self._of_whole, self.source)
        self.batches.epoch = epoch = Epoch(loads_all=self.loads_all)
        return self._own_batches(iter(self.source), epoch, self.batches.loader)

    def _of_whole(self, batch: Any, size: int | None = None) -> Any:
        """Each rank has loaded `batch` with its own random numbers. Parts of two such draws need not fit together."""
        world = self.rows.world
        if not world.is_same(digest_of_contents(batch), "the next batch"):
            if self.batches is None:
                warn_once(
                    "The ranks' loaders have given different batches, so all take that of rank 0. That is right if "
                    "they differ by random draws. But abreast divides each batch itself, so give all the same data.",
                    category=UserWarning,
                )
            batch = world.value_of_rank_0(batch, "the batch of rank 0")
        self.latest_size = size or self.rows.count(batch)
        return self.rows.cut(batch, self.latest_size) if self.rows.is_local else batch

    def _own_batches(self, source: Iterator[Any], epoch: Epoch, loader: DataLoader[Any]) -> Iterator[Any]:
        rows = self.rows
        for step, batch in enumerate(source):
            for _ in range(0 if step else self.skipped):
                epoch.waiting.popleft()
            indices, has_all = epoch.waiting.popleft()
            count = len(indices[rows.share(len(indices))])
            if self._can_join(indices, 0 if epoch.loads_all else rows.form(batch, count or 1)):
                self.latest_size = len(indices)
                yield batch if count else rows.cut(batch, 1, to_nothing=True)
                continue
            if not self.loads_all:
                note_fallback("collate_fn", "it needs the joined batch, so each rank loads all samples")
            epoch.loads_all = True
            yield self._of_whole(batch if has_all else load(loader, indices, loader.collate_fn), len(indices))

    def _can_join(self, indices: list[Any], form: int) -> bool:
        numbers = [digest(outline(indices, lambda x: str(x.tolist()))), form]
        orders, forms = zip(*self.rows.world.exchange(numbers, "the next batch"), strict=True)
        if len(set(orders)) > 1:
            raise ValueError(
                f"The ranks' samplers have chosen different samples for one batch: here it begins with {indices[:4]}. "
                "abreast divides each batch among the ranks, so give all the same sampler, with the same seed."
            )
        return form != 0 and len(set(forms)) == 1


class UnevenLoader(RankLoader):
    """A rank's own loader. If it ends before another rank's, it goes on with batches that have no rows."""

    def __init__(self, loader: Any, rows: Rows) -> None:
        super().__init__(loader, loader, None, rows)
        length = -1
        with suppress(TypeError, NotImplementedError):
            length = len(loader)
        self._length = max(row[0] for row in rows.world.exchange([length], "the length of a loader"))

    def __len__(self) -> int:
        if self._length < 0:
            raise TypeError(f"{type(self.source).__name__} has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._until_all_end(iter(self.source))

    def _until_all_end(self, source: Iterator[Any]) -> Iterator[Any]:
        latest = ended = object()
        for batch in chain(source, repeat(ended)):
            if not any(row[0] for row in self.rows.world.exchange([batch is not ended], "the next batch")):
                return
            if batch is not ended:
                yield (latest := batch)
            elif latest is not ended:
                yield self.rows.cut(latest, self.rows.count(latest), to_nothing=True)
            else:
                raise ValueError(f"Rank {self.rows.world.rank} has a loader with no batch. Give each at least one.")
