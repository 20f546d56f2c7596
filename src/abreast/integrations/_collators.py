"""Finds out whether a collator gives a rank's samples the rows that they would have in the joined batch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from abreast._devices import CPU
from abreast._distributed.draws import states_of
from abreast._state.generators import default_generators, set_state, state_of
from abreast._state.tree import leaves
from abreast.integrations._rows import Rows


def samples_of(loader: DataLoader[Any], indices: Sequence[Any]) -> Any:
    many = getattr(loader.dataset, "__getitems__", None)
    return many(indices) if many else [loader.dataset[index] for index in indices]


def mixes_rows(loader: DataLoader[Any], indices: Sequence[Any], rows: Rows) -> bool:
    """Whether this rank's rows of that batch depend on the other samples. A collator that draws may mix later."""
    share = rows.share(len(indices))
    if loader.collate_fn is default_collate or not indices[share]:
        return False
    with _leaving_the_generators():
        samples, before = samples_of(loader, indices), states_of([CPU])
        try:
            own = loader.collate_fn(copy.deepcopy(samples[share]))
            whole = rows.cut(loader.collate_fn(copy.deepcopy(samples)), len(indices))
        except Exception:  # It needs the whole batch. Any other fault comes again when that is loaded.
            return True
        has_drawn = states_of([CPU]) != before
    ours, theirs = leaves(own), leaves(whole)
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
