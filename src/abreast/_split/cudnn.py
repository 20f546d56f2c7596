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
from abreast._kernels.memory import PLAIN
from abreast._split.pieces import PieceRunner, Pieces


def in_blocks(runner: PieceRunner, weights: Sequence[Tensor], count: int, has_biases: bool) -> Any:
    """`weights` on each slot, in `count` blocks of equally many layers."""
    if not _torch.is_eager() or any(type(weight) not in PLAIN or weight.is_cpu for weight in weights):
        return weights
    copies, size = runner.op.transform.copies, len(weights) // count
    # Weights that torch has flattened show the order. Otherwise, the matrices come before the biases.
    is_flat = len(set(map(_torch.storage_id, weights))) == 1
    places = [int(weight.storage_offset()) if is_flat else -weight.ndim for weight in weights]
    spans = [slice(start, start + size) for start in range(0, len(weights), size)]

    def packed(own: Sequence[Tensor]) -> list[Tensor]:
        return [_block(own[span], places[span], has_biases) for span in spans]

    def views(blocks: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(blocks, spans, strict=True)
        return [view for block, span in pairs for view in _views(block, weights[span], places[span])]

    def laid_out(own: Sequence[Tensor]) -> list[Tensor]:
        for weight, copy in zip(weights, made := views(packed(own)), strict=True):
            copies.note_saved(weight, copy)
        return made

    # Each has a token, which a write to it drops.
    state = count, *(copies.get(weight, object, object) for weight in weights)
    if runner.op.transform.fetcher is not None and len({weight.device for weight in weights}) == 1:
        # A sharded model's copies must not last, so the blocks themselves are fetched, as any computed weight is.
        blocks = copies.get(weights[0], state, partial(packed, weights))
        return Pieces(map(views, zip(*map(runner.replicate, blocks), strict=True)))
    found = Pieces()
    for own in zip(*map(runner.replicate, weights), strict=True):
        is_ready = is_flat and count == 1 and all(copy is weight for copy, weight in zip(own, weights, strict=True))
        found.append(weights if is_ready else copies.get(weights[0], (own[0].device, state), partial(laid_out, own)))
    return found


def _order(places: Sequence[int]) -> list[int]:
    return sorted(range(len(places)), key=places.__getitem__)


def _block(own: Sequence[Tensor], places: Sequence[int], has_biases: bool) -> Tensor:
    """The values of `own` in the order of their `places`, as a matrix of one row."""
    parts = [own[index].flatten() for index in _order(places)]
    # cuDNN always adds biases, and reads them from behind the matrices.
    return torch.cat(parts if has_biases else [*parts, own[0].new_zeros(len(own) * len(own[0]))])[None]


def _views(block: Tensor, like: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
    order = _order(places)
    sizes = [like[index].numel() for index in order]
    parts = dict(zip(order, block.view(-1).split([*sizes, block.numel() - sum(sizes)]), strict=False))
    return [parts[index].view(weight.shape) for index, weight in enumerate(like)]
