"""BatchNorm with the statistics of the whole batch.

Each slot takes its rows' mean and variance, the home device merges them, and each slot normalises. The two Functions
keep statistics in at least float32, and save only the input and a few vectors, as the stock layer does. They serve
where `fused_norm` cannot: in a pipeline, on a rank with no rows, and while a step is recorded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.rules import require
from abreast._ops.op import Op
from abreast._split.fused_norm import FusedNorm, can_fuse
from abreast._split.norm_kernels import along_channels, kernels_for, other_axes, pooled, update_running, wide
from abreast._split.pieces import first_scattered, rowwise, rule, runner_for
from abreast._split.tensor import Split


def _moments(x: Tensor) -> Tensor:
    """From [B, C, ...] to [3, C]: the count, mean and biased variance of each channel."""
    x, count = wide(x), x.numel() // x.shape[1]
    if not count:
        return x.sum(other_axes(x)).repeat(3, 1)
    variance, mean = torch.var_mean(x, other_axes(x), correction=0)
    return torch.stack([torch.full_like(mean, count), mean, variance])


def _normalised(x: Tensor, terms: Tensor) -> Tensor:
    """`(x - mean) * scale + shift` for each channel, given those three as [3, C]."""
    mean, scale, shift = (along_channels(vector, x) for vector in terms)
    return torch.addcmul(shift, x - mean, scale).to(x.dtype)


class _Moments(torch.autograd.Function):
    is_pure = True

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x, moments := _moments(x))
        return moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, moments = ctx.saved_tensors
        mean, by_mean, by_variance = (along_channels(vector, x) for vector in (moments[1], grad[1], grad[2]))
        count = max(x.numel() // x.shape[1], 1)
        return torch.addcmul(by_mean / count, x - mean, by_variance * (2 / count)).to(x.dtype)


class _Normalise(torch.autograd.Function):
    is_pure = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, terms: Tensor) -> Tensor:
        ctx.save_for_backward(x, terms)
        mean, scale, shift = terms.contiguous()
        # Variance plus epsilon is 1, so that the stock kernel applies just these terms, in one pass.
        return torch.batch_norm(x, scale, shift, mean, torch.full_like(mean, 0.5), False, 0.0, 0.5, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x, terms = ctx.saved_tensors
        mean, scale, _ = terms
        by_shift = grad.sum(other_axes(x), dtype=terms.dtype)
        by_scale = (grad * (x - along_channels(mean, x))).sum(other_axes(x))
        by_input = (grad * along_channels(scale, x)).to(x.dtype) if ctx.needs_input_grad[0] else None
        return by_input, torch.stack([-by_shift * scale, by_scale, by_shift])


def _fused(op: Op, x: Split, pieces: Sequence[Tensor]) -> Sequence[Tensor]:
    group, each = x.group, x.numel() // x.shape[1] // x.partition.total
    counts = [x.partition.rows[slot] * each for slot in x.partition.slots]
    kernels = kernels_for(x.device, counts, op["momentum"], op["eps"])
    weight, bias = (
        None if v is None else op.transform.replica(group.shared(v, op.transform), x.device)
        for v in (op["weight"], op["bias"])
    )
    return FusedNorm.apply(group, kernels, (op["running_mean"], op["running_var"]), weight, bias, *pieces)


@rule("torch.batch_norm")
def batch_norm(op: Op) -> Any:
    x, axis = first_scattered(op)
    require(axis != 1)
    if not op["training"]:
        return rowwise(op)
    vectors = weight, bias, running_mean, running_var = op["weight"], op["bias"], op["running_mean"], op["running_var"]
    require(x.numel() and x.ndim >= 2)
    require(all(v is None or (not isinstance(v, Split) and v.shape == x.shape[1:2]) for v in vectors))
    runner, group = runner_for(op, x)[0], x.group
    pieces = runner.cut(x, axis)
    if can_fuse(x, op["eps"]):
        return runner.join(_fused(op, x, pieces), axis)
    is_eager = _torch.is_eager()  # Forward mode needs stock operators.
    moments = runner.run(op.like(_Moments.apply if is_eager else _moments, (pieces,), {}))
    counts, means, variances = group.stacked(moments).unbind(1)
    total = x.numel() // x.shape[1]
    mean, variance = pooled(counts.detach() / total, means, variances)
    update_running((running_mean, running_var), mean, variance, total, op["momentum"])
    if not group.staged:  # In a pipeline, the layer runs where its weights are.
        weight, bias = (None if v is None else op.transform.replica(v, x.device) for v in (weight, bias))
    scale = (variance + op["eps"]).rsqrt()
    # The weight is cloned. Otherwise, after a write to its `.data`, backward would mix its old and new values.
    scale = scale if weight is None else scale * weight.clone()
    shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
    return runner.result(
        op.like(_Normalise.apply if is_eager else _normalised, (pieces, torch.stack([mean, scale, shift])), {}), axis
    )
