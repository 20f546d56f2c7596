"""BatchNorm in training, as one node over all pieces.

Each slot reads its rows twice in forward and twice in backward, as the stock layer does. In between, a few vectors go
to the home device and back. They do not go by NCCL, where they would queue behind the buckets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._split import relay
from abreast._split.group import Group
from abreast._split.norm_kernels import Kernels, along_channels, other_axes
from abreast._split.tensor import Split

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def can_fuse(x: Split, eps: float) -> bool:
    """The answer is the same on all ranks."""
    group = x.group
    if group.staged or group.mixed or group.has_empty_piece(x.partition) or not _torch.is_eager():
        return False
    # Some of the kernels have no shape functions for recording or measuring.
    return eps > 0 and x.dtype.is_floating_point and not _torch.is_recording() and type(x.pieces[0]) is Tensor


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=_CHANNELS_LAST.get(x.ndim, torch.contiguous_format)) else x.contiguous()


class FusedNorm(torch.autograd.Function):
    """`weight` and `bias` are on the home device."""

    @staticmethod
    def forward(
        ctx: Any, group: Group, kernels: Kernels, running: Any, weight: Any, bias: Any, *pieces: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.streams = relay.current_streams(x.device for x in pieces)
        dense, ctx.group, ctx.kernels = list(map(_dense, pieces)), group, kernels
        mean, invstd = kernels.merged(group.stacked(list(map(kernels.statistics, dense))), running)
        packed = kernels.terms(mean, invstd, weight, bias)
        terms = [send(packed, x.device) for x in pieces]
        ctx.save_for_backward(weight, invstd, packed, *pieces, *terms)
        return tuple(map(kernels.normalised, dense, terms))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with relay.resumed(ctx.streams, grads):
            return _backward(ctx, grads)


def _backward(ctx: Any, given: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    weight, invstd, packed, *saved = ctx.saved_tensors
    group, kernels = ctx.group, ctx.kernels
    pieces, wants_inputs = saved[: len(given)], any(ctx.needs_input_grad[5:])
    if group.is_one_process and all(grad is None for grad in given):  # A rank must join the others' collectives.
        return (None,) * len(ctx.needs_input_grad)
    grads = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(pieces, given, strict=True)]
    by_inputs: list[Any] = [None] * len(grads)
    if torch.is_grad_enabled() or not _torch.is_eager() or not all(map(_torch.has_storage, grads)):
        invstd, sums, by_inputs = _step_by_step(group, kernels, weight, pieces, grads, wants_inputs)
    else:
        rows = list(zip(map(_dense, grads), map(_dense, pieces), saved[len(grads) :], strict=True))
        sums, total = _totals(group, [kernels.sums(*row) for row in rows], wants_inputs)
        if wants_inputs:
            corrections = kernels.corrections(total, packed, invstd)
            # All copies come first. Otherwise they would queue behind the home device's own rows.
            sent = [send(corrections, x.device) for x in pieces]
            by_inputs = [kernels.by_input(*row, own) for row, own in zip(rows, sent, strict=True)]
    by_weight = sums[1] * invstd if ctx.needs_input_grad[3] else None
    return None, None, None, by_weight, sums[0] if ctx.needs_input_grad[4] else None, *by_inputs


def _totals(group: Group, partials: list[Tensor], wants_inputs: bool) -> tuple[Tensor, Tensor]:
    """The sum that gives the weights' gradients, which on a rank is its own share, and the batch's."""
    total = group.total(partials) if wants_inputs or group.is_one_process else partials[0]
    return total if group.is_one_process else partials[0], total


def _step_by_step(
    group: Group,
    kernels: Kernels,
    weight: Tensor | None,
    pieces: Sequence[Tensor],
    grads: Sequence[Tensor],
    wants_inputs: bool,
) -> tuple[Tensor, Tensor, list[Any]]:
    """The inverse deviation, the sums and the pieces' gradients, by operators that have derivatives of their own."""
    count, others = sum(kernels.counts), other_axes(pieces[0])
    dtype = torch.promote_types(pieces[0].dtype, torch.float32)

    def beside(x: Tensor, vector: Tensor) -> Tensor:
        return along_channels(send(vector, x.device), x)

    mean = group.total([x.sum(others, dtype=dtype) for x in pieces]) / count
    centred = [x - beside(x, mean) for x in pieces]
    invstd = (group.total([x.square().sum(others) for x in centred]) / count + kernels.eps).rsqrt()
    pairs = list(zip(centred, grads, strict=True))
    partials = [torch.stack([grad.sum(others, dtype=dtype), (grad * x).sum(others)]) for x, grad in pairs]
    sums, total = _totals(group, partials, wants_inputs)
    scale, shift, slope = invstd if weight is None else invstd * weight, total[0] / count, total[1] * invstd**2 / count
    by_inputs = [
        (grad - beside(x, shift) - x * beside(x, slope)) * beside(x, scale) if wants_inputs else None
        for x, grad in pairs
    ]
    return invstd, sums, by_inputs
