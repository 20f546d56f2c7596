"""The steps of BatchNorm in training on one slot's rows, and those between the slots, in as few kernels as there are.

`terms` are the vectors that each slot gets for forward, as [4, C] at most. `sums` are those of `grad` and of
`grad * (x - mean)`, as [2, C]. All vectors are in at least float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send

_SYNC_KERNELS = [
    f"batch_norm_{name}" for name in "stats gather_stats_with_counts elemt backward_reduce backward_elemt".split()
]


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def pooled(shares: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The batch's mean and variance, from those of the slots as [slots, C], with no difference of large squares."""
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0)


def update_running(running: Sequence[Tensor | None], mean: Tensor, variance: Tensor, count: int, rate: float) -> None:
    """As in torch, the buffers get no new version."""
    for target, value in zip(running, (mean.detach(), variance.detach() * (count / max(count - 1, 1))), strict=True):
        if target is not None:
            target.data.lerp_(value.to(target), rate)


@dataclass
class Kernels:
    """The stock layer's kernels for evaluation, which every device has. With a variance of 1 they apply any terms.

    `counts` are the values that each channel has on each slot, also on those of other ranks.
    """

    counts: list[int]
    momentum: float
    eps: float

    def statistics(self, x: Tensor) -> Tensor:
        return torch.stack(torch.var_mean(wide(x), other_axes(x), correction=0))

    def merged(self, statistics: Tensor, running: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        """The batch's mean and inverse deviation, from the slots' `statistics`, stacked. It updates `running`."""
        (variances, means), count = statistics.unbind(1), sum(self.counts)
        if len(set(self.counts)) == 1:
            between, mean = torch.var_mean(means, 0, correction=0)
            variance = variances.mean(0) + between
        else:
            mean, variance = pooled(_vector([each / count for each in self.counts], means)[:, None], means, variances)
        update_running(running, mean, variance, count, self.momentum)
        return mean, (variance + self.eps).rsqrt()

    def terms(self, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        scale = invstd if weight is None else invstd * weight
        return torch.stack([mean, torch.ones_like(mean), scale, *([] if bias is None else [bias.to(mean.dtype)])])

    def normalised(self, x: Tensor, terms: Tensor) -> Tensor:
        mean, ones, scale, *shift = terms
        return torch.native_batch_norm(x, scale, shift[0] if shift else None, mean, ones, False, 0.0, 0.0)[0]

    def sums(self, grad: Tensor, x: Tensor, terms: Tensor) -> Tensor:
        mean, ones, wanted = terms[0], terms[1], [False, True, True]
        found = torch.ops.aten.native_batch_norm_backward(grad, x, ones, None, None, mean, ones, True, 0.0, wanted)
        return torch.stack([found[2], found[1]])

    def corrections(self, sums: Tensor, terms: Tensor, invstd: Tensor) -> Tensor:
        """What each slot needs of the whole batch's `sums`."""
        found = sums * (terms[2] / -sum(self.counts))
        found[1].mul_(invstd.square())
        return found

    def by_input(self, grad: Tensor, x: Tensor, terms: Tensor, corrections: Tensor) -> Tensor:
        (mean, ones, scale, *_), (shift, slope) = terms, corrections
        found = torch.native_batch_norm(wide(x), slope, shift, mean, ones, False, 0.0, 0.0)[0]
        return found.addcmul_(grad, along_channels(scale, x)).to(x.dtype)


class _SyncKernels(Kernels):
    """The kernels that GPUs have for SyncBatchNorm. They read half-precision rows as they are."""

    def statistics(self, x: Tensor) -> Tensor:
        return torch.stack(torch.batch_norm_stats(x, self.eps))

    def merged(self, statistics: Tensor, running: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        means, inverses = statistics.unbind(1)
        # The kernel takes the counts in the dtype of these, and a half could not hold them.
        own = [None if each is None else send(each, means.device).to(means.dtype) for each in running]
        result = torch.batch_norm_gather_stats_with_counts(
            means, means, inverses, own[0], own[1], self.momentum, self.eps, _vector(self.counts, means)
        )
        for target, value in zip(running, own, strict=True):
            if target is not None and value is not None and value is not target:
                target.data.copy_(send(value, target.device))
        return result

    def terms(self, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        weight = torch.ones_like(mean) if weight is None else weight
        return torch.stack([each.to(mean.dtype) for each in (mean, invstd, weight, bias) if each is not None])

    def normalised(self, x: Tensor, terms: Tensor) -> Tensor:
        mean, invstd, weight, *bias = terms
        return torch.batch_norm_elemt(x, weight, bias[0] if bias else None, mean, invstd, self.eps)

    def sums(self, grad: Tensor, x: Tensor, terms: Tensor) -> Tensor:
        mean, invstd, weight, *_ = terms
        return torch.stack(torch.batch_norm_backward_reduce(grad, x, mean, invstd, weight, True, False, False)[:2])

    def corrections(self, sums: Tensor, terms: Tensor, invstd: Tensor) -> Tensor:
        return sums

    def by_input(self, grad: Tensor, x: Tensor, terms: Tensor, corrections: Tensor) -> Tensor:
        (mean, invstd, weight, *_), count = terms, terms.new_full((1,), sum(self.counts), dtype=torch.int32)
        return torch.batch_norm_backward_elemt(grad, x, mean, invstd, weight, corrections[0], corrections[1], count)


def kernels_for(device: torch.device, counts: list[int], momentum: float, eps: float) -> Kernels:
    """The answer is the same on all ranks. SyncBatchNorm's kernels count in 32 bits."""
    is_suited = sum(counts) < 2**31 and _torch.has_kernels(_SYNC_KERNELS, device)
    return (_SyncKernels if is_suited else Kernels)(counts, momentum, eps)


def _vector(values: Sequence[float], like: Tensor) -> Tensor:
    """`values`, which come in a few runs. An upload could make the host wait."""
    found = like.new_full((len(values),), values[0])
    for at, (before, value) in enumerate(pairwise(values), 1):
        if value != before:
            found[at:].fill_(value)
    return found
