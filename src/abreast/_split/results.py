"""Gathers the results of a call."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from abreast._core import private
from abreast._split.gradients import standing_for
from abreast._split.tensor import Split, aliased


class Gathering:
    """Gathers split tensors on `device`. One that is a view of another among `results` becomes a view of its copy."""

    def __init__(self, results: Sequence[Tensor], device: torch.device) -> None:
        self._device = device
        self._bases = [x for x in results if isinstance(x, Split) and x.memory is not None and _fills_its_memory(x)]
        self._bases.sort(key=lambda x: (not x.requires_grad, private.is_view(x.pieces[0])))
        self._copies: dict[int, tuple[Split, Tensor]] = {}

    def __call__(self, x: Split) -> Tensor:
        if id(x) not in self._copies:
            self._copies[id(x)] = x, self._gathered(x)
        return self._copies[id(x)][1]

    def _gathered(self, x: Split) -> Tensor:
        base = next((base for base in self._bases if base.memory is x.memory), x)
        if base is x or not _is_plain_view(x, base) or (copy := self(base)).stride() != base.meta.stride():
            return standing_for(x, x.whole(self._device))
        copy = copy if x.requires_grad else copy.detach()
        return copy.as_strided(x.shape, x.meta.stride(), copy.storage_offset() + x.meta.storage_offset())


def _fills_its_memory(x: Split) -> bool:
    return x.meta.untyped_storage().nbytes() == x.meta.nbytes and not private.overlaps_itself(x.meta)


def _is_plain_view(x: Split, base: Split) -> bool:
    """Whether `x` is a view of `base` whose gradient may pass by its own pieces, as no one has used or hooked them."""
    piece, root = x.pieces[0], private.view_base(x.pieces[0])
    if not aliased(x.meta, base.meta) or x.dtype != base.dtype or piece.is_conj() or piece.is_neg():
        return False
    is_watched = x.used or x.hooks is not None or piece.is_leaf or piece.retains_grad or private.has_hooks(piece)
    return not x.requires_grad or (not is_watched and any(root is each for each in base.pieces))
