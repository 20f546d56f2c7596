"""Finds out whether a collator gives a rank's samples the rows that they would have in the joined batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from abreast._devices import CPU
from abreast._distributed.digests import digest
from abreast._distributed.draws import states_of
from abreast._state.generators import default_generators, set_state, state_of
from abreast._state.tree import leaves
from abreast.integrations._rows import Rows


def load(loader: DataLoader[Any], indices: Sequence[Any], collate: Callable[[Any], Any]) -> Any:
    """One batch, by a worker if `loader` has any. A file that a data set opened here would be shared by later ones."""
    seed = torch.Generator().manual_seed(digest(indices))  # So that the default generator is not drawn on.
    options = {name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context", "timeout")}
    options |= dict(batch_sampler=[indices], collate_fn=collate, num_workers=min(loader.num_workers, 1), generator=seed)
    (batch,) = DataLoader(loader.dataset, **options)
    return batch


def _trial(collate: Callable[[Any], Any], share: slice, samples: Any) -> tuple[Any, Any, bool]:
    """The batch of a share of the samples, that of all, and whether the collator has drawn."""
    before = states_of([CPU])
    return collate(copy.deepcopy(samples[share])), collate(copy.deepcopy(samples)), states_of([CPU]) != before


def mixes_rows(loader: DataLoader[Any], indices: Sequence[Any], rows: Rows) -> bool:
    """Whether this rank's rows of that batch depend on the other samples. A collator that draws may mix later."""
    share = rows.share(len(indices))
    if loader.collate_fn is default_collate or not indices[share]:
        return False
    try:
        with _leaving_the_generators():
            own, whole, has_drawn = load(loader, indices, partial(_trial, loader.collate_fn, share))
    except Exception:  # It needs the whole batch. Any other fault comes again when that is loaded.
        return True
    ours, theirs = leaves(own), leaves(rows.cut(whole, len(indices)))
    return has_drawn or len(ours) != len(theirs) or not all(map(_begins, ours, theirs))


def _begins(part: Tensor, whole: Tensor) -> bool:
    """Whether `whole` is `part`, but for padding at the ends of its axes."""
    if (part.ndim, part.dtype) != (whole.ndim, whole.dtype) or part.layout != torch.strided or part.is_nested:
        return False
    corner = whole[tuple(map(slice, part.shape))]
    return corner.shape == part.shape and torch.allclose(part, corner, 0, 0, equal_nan=True)


@contextmanager
def _leaving_the_generators() -> Iterator[None]:
    states = [(generator, state_of(generator)) for generator in default_generators()]
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        for generator, state in states:
            set_state(generator, state)
