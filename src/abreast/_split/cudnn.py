"""Lays out each slot's copy of an RNN's weights as cuDNN wants them: in one block of memory, and in its own order.

Otherwise cuDNN would warn, and would make and save such a block at each use, as for each token that a decoder reads.
Worse, if matrices without biases lay at the start of a bucket, it would take the values after them for biases.
cuDNN checks where each weight is, so a wrong order costs only time.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._split.pieces import PieceRunner, Pieces

_PLAIN = Tensor, torch.nn.Parameter


def in_blocks(runner: PieceRunner, weights: Sequence[Tensor], count: int, has_biases: bool) -> Any:
    """`weights` on each slot, in `count` blocks of equally many layers."""
    if not _torch.is_eager() or any(type(weight) not in _PLAIN or weight.is_cpu for weight in weights):
        return weights
    copies, size = runner.op.transform.copies, len(weights) // count
    # Weights that torch has flattened show the order. Otherwise, the matrices come before the biases.
    is_flat = len(set(map(_torch.storage_id, weights))) == 1
    places = [int(weight.storage_offset()) if is_flat else -weight.ndim for weight in weights]

    def blocks(own: Sequence[Tensor]) -> list[Tensor]:
        starts = range(0, len(own), size)
        made = [x for i in starts for x in _block(own[i : i + size], places[i : i + size], has_biases)]
        for weight, copy in zip(weights, made, strict=True):
            copies.note_saved(weight, copy)
        return made

    # Each has a token, which a write to it drops.
    state = count, *(copies.get(weight, object, object) for weight in weights)
    found = Pieces()
    for own in zip(*map(runner.replicate, weights), strict=True):
        is_ready = is_flat and count == 1 and all(copy is weight for copy, weight in zip(own, weights, strict=True))
        found.append(weights if is_ready else copies.get(weights[0], (own[0].device, state), partial(blocks, own)))
    return found


def _block(own: Sequence[Tensor], places: Sequence[int], has_biases: bool) -> list[Tensor]:
    """Views of a new block with the values of `own`, in the order of their `places`."""
    order = sorted(range(len(own)), key=places.__getitem__)
    parts = [own[index].flatten() for index in order]
    # cuDNN always adds biases, and reads them from behind the matrices.
    parts += [] if has_biases else [own[0].new_zeros(len(own) * len(own[0]))]
    views = dict(zip(order, torch.cat(parts).split(list(map(len, parts))), strict=False))
    return [views[index].view_as(weight) for index, weight in enumerate(own)]
