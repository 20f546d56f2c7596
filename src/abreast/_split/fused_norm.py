"""BatchNorm in training on the kernels that GPUs have for SyncBatchNorm, as one node over all pieces.

Each slot reads its rows twice in forward and twice in backward, as the stock layer does. In between, a few vectors go
to the home device and back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._split.group import Group
from abreast._split.tensor import Split

_KERNELS = [
    f"batch_norm_{name}" for name in "stats gather_stats_with_counts elemt backward_reduce backward_elemt".split()
]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def can_fuse(x: Split, eps: float) -> bool:
    """The answer is the same on all ranks."""
    group = x.group
    if group.staged or group.mixed or group.has_empty_piece(x.partition) or not _torch.is_eager():
        return False
    # The kernels have no shape functions for recording or measuring, and count in 32 bits.
    if _torch.is_recording() or type(x.pieces[0]) is not Tensor or x.numel() // x.shape[1] >= 2**31:
        return False
    return eps > 0 and x.dtype.is_floating_point and _torch.has_kernels(_KERNELS, x.device)


@dataclass
class Layer:
    """`counts` are the values that each channel has on each slot, also on those of other ranks."""

    group: Group
    counts: list[int]
    momentum: float
    eps: float


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=_CHANNELS_LAST.get(x.ndim, torch.contiguous_format)) else x.contiguous()


def _merged(layer: Layer, statistics: Tensor, running: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
    """The batch's mean and inverse deviation, from those of the slots as [slots, 2, C]. It updates `running`."""
    means, inverses = statistics.unbind(1)
    counts = means.new_full((len(layer.counts),), layer.counts[0])
    for slot, (before, count) in enumerate(pairwise(layer.counts), 1):
        if count != before:
            counts[slot:].fill_(count)  # An upload could make the host wait.
    # The kernel takes the counts in the dtype of these, and a half could not hold them.
    own = [None if each is None else send(each, means.device).to(means.dtype) for each in running]
    result = torch.batch_norm_gather_stats_with_counts(
        means, means, inverses, own[0], own[1], layer.momentum, layer.eps, counts
    )
    for target, value in zip(running, own, strict=True):
        if target is not None and value is not None and value is not target:
            target.data.copy_(send(value, target.device))  # As in torch, with no new version.
    return result


def _named(terms: Tensor, names: Sequence[str]) -> dict[str, Any]:
    return {"weight": None, "bias": None, **dict(zip(names, terms, strict=True))}


class FusedNorm(torch.autograd.Function):
    """`weight` and `bias` are on the home device."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, running: Any, weight: Any, bias: Any, *pieces: Tensor) -> tuple[Tensor, ...]:
        dense = list(map(_dense, pieces))
        statistics = layer.group.stacked([torch.stack(torch.batch_norm_stats(x, layer.eps)) for x in dense])
        mean, invstd = _merged(layer, statistics, running)
        given = {"mean": mean, "invstd": invstd, "weight": weight, "bias": bias}
        ctx.layer, ctx.names = layer, [name for name, vector in given.items() if vector is not None]
        packed = torch.stack([given[name].to(mean.dtype) for name in ctx.names])
        terms = [send(packed, x.device) for x in pieces]
        ctx.save_for_backward(weight, packed, *pieces, *terms)
        pairs = zip(dense, terms, strict=True)
        return tuple(torch.batch_norm_elemt(x, **_named(own, ctx.names), eps=layer.eps) for x, own in pairs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, packed, *saved = ctx.saved_tensors
        layer, pieces, wants_inputs = ctx.layer, saved[: len(grads)], any(ctx.needs_input_grad[4:])
        if torch.is_grad_enabled() or not _torch.is_eager() or not all(map(_torch.has_storage, grads)):
            invstd, sums, by_inputs = _step_by_step(layer, weight, pieces, grads, wants_inputs)
        else:
            terms = [_named(own, ctx.names) for own in saved[len(grads) :]]
            invstd, (sums, by_inputs) = packed[1], _by_kernels(layer, terms, pieces, grads, wants_inputs)
        by_weight = sums[1] * invstd if ctx.needs_input_grad[2] else None
        by_bias, unwanted = sums[0] if ctx.needs_input_grad[3] else None, [None] * (len(grads) - len(by_inputs))
        return None, None, by_weight, by_bias, *by_inputs, *unwanted


def _totals(group: Group, partials: list[Tensor], wants_inputs: bool) -> tuple[Tensor, list[Tensor]]:
    """The sum that gives the weights' gradients, which on a rank is its own share, and the batch's on each slot."""
    total = group.total(partials) if wants_inputs or group.is_one_process else partials[0]
    return total if group.is_one_process else partials[0], [send(total, x.device) for x in partials if wants_inputs]


def _by_kernels(
    layer: Layer, terms: list[dict[str, Any]], pieces: Sequence[Tensor], grads: Sequence[Tensor], wants_inputs: bool
) -> tuple[Tensor, list[Tensor]]:
    """The sums of `grad` and of `grad * (x - mean)` as [2, C], and the pieces' gradients."""
    rows = [
        (_dense(g), _dense(x), t["mean"], t["invstd"], t["weight"])
        for g, x, t in zip(grads, pieces, terms, strict=True)
    ]
    partials = [torch.stack(torch.batch_norm_backward_reduce(*row, True, False, False)[:2]) for row in rows]
    sums, totals = _totals(layer.group, partials, wants_inputs)
    counts = [total.new_full((1,), sum(layer.counts), dtype=torch.int32) for total in totals]
    triples = zip(rows, totals, counts, strict=False)
    return sums, [torch.batch_norm_backward_elemt(*row, total[0], total[1], count) for row, total, count in triples]


def _step_by_step(
    layer: Layer, weight: Tensor | None, pieces: Sequence[Tensor], grads: Sequence[Tensor], wants_inputs: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The inverse deviation and what `_by_kernels` gives, by operators that have derivatives of their own."""
    group, count, ndim = layer.group, sum(layer.counts), pieces[0].ndim
    others, dtype = [0, *range(2, ndim)], torch.promote_types(pieces[0].dtype, torch.float32)

    def beside(x: Tensor, vector: Tensor) -> Tensor:
        return send(vector, x.device).reshape(-1, *[1] * (ndim - 2))

    mean = group.total([x.sum(others, dtype=dtype) for x in pieces]) / count
    centred = [x - beside(x, mean) for x in pieces]
    invstd = (group.total([x.square().sum(others) for x in centred]) / count + layer.eps).rsqrt()
    pairs = list(zip(centred, grads, strict=True))
    partials = [torch.stack([grad.sum(others, dtype=dtype), (grad * x).sum(others)]) for x, grad in pairs]
    sums, totals = _totals(group, partials, wants_inputs)
    scale, slope = invstd if weight is None else invstd * weight, invstd.square() / count
    by_inputs = [
        (grad - beside(x, total[0]) / count - x * beside(x, total[1]) * beside(x, slope)) * beside(x, scale)
        for (x, grad), total in zip(pairs, totals, strict=False)
    ]
    return invstd, sums, by_inputs
