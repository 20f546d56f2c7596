"""Other formulas for the operators on which Inductor's CPU code is slow.

An Ensemble folds its members into the channels, which come last in memory. Inductor would sum over the whole batch for
one vector of channels at a time, which misses the cache at every row, and would scatter the gradients of pooling.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._dispatch.rules import Decline, require
from abreast._ops.op import Op

_aten = torch.ops.aten
# Up to this many queries and keys, batched products beat torch's fused attention (AMD Zen 3, 16 to 64 features a head).
_SHORT = 64
_LOWERINGS: dict[Any, Callable[[Op], Any]] = {}
# For the indices that pooling has given: the floats that they were made from. Converting back is slow without AVX-512.
_as_floats = WeakIdKeyDictionary()


def covers(func: Any) -> bool:
    return func in _LOWERINGS


def run(op: Op) -> Any:
    """`op` on tensors without data, by its other formula if it has one. The results are laid out as torch's are."""
    first = op.args[0] if op.func in _LOWERINGS else None
    if first is None or not first.is_cpu or first.dtype not in (torch.float32, torch.float64) or not first.numel():
        return op.run()
    try:
        results = _LOWERINGS[op.func](op)
    except Decline:
        return op.run()
    with _torch.no_dispatch_modes():
        own = op.run()
    return _laid_out(results, own) if isinstance(own, Tensor) else tuple(map(_laid_out, results, own))


def _lowers(func: Any) -> Callable[[Callable[[Op], Any]], Any]:
    return lambda lowering: _LOWERINGS.setdefault(func, lowering)


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.ndim), key=lambda axis: -x.stride()[axis])


def _laid_out(x: Tensor, like: Tensor | None) -> Tensor | None:
    """The graph has views that are valid only for the strides of `like`."""
    if like is None or x.stride() == like.stride():
        return None if like is None else x
    order = _memory_order(like)
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


@_lowers(_aten.bmm.default)
def _thin_product(op: Op) -> Tensor:
    """A layer with one output, such as a critic's last, is then fused with its neighbours."""
    first, second = op.args[:2]
    require(first.shape[2] == 1 or second.shape[2] == 1)
    return first * second if first.shape[2] == 1 else (first * second.mT).sum(2, keepdim=True)


@_lowers(_aten.baddbmm.default)
def _thin_layer(op: Op) -> Tensor:
    require(not op.kwargs and op.args[1].numel())
    return op.args[0] + _thin_product(op.like(args=op.args[1:]))


def _has_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1] > 1 and x.is_contiguous(memory_format=torch.channels_last)


def _column_sums(x: Tensor) -> Tensor:
    """From [B, H, W, C] to [C]. Each line of pixels is summed first, while it is in the cache."""
    return x.sum(2).sum((0, 1))


@_lowers(_aten.sum.dim_IntList)
def _bias_gradient(op: Op) -> Tensor:
    x = op.args[0]
    require(x.ndim == 5 and list(op["dim"] or ()) == [1, 3, 4] and not op["keepdim"] and not op.kwargs.get("dtype"))
    require(x.permute(1, 3, 4, 0, 2).is_contiguous())
    return _column_sums(x.permute(1, 3, 4, 0, 2).flatten(3)).view(len(x), -1)


@_lowers(_aten.native_batch_norm.default)
def _batch_norm(op: Op) -> tuple[Tensor, ...]:
    require(op["training"] and _has_channels_last(op.args[0]))
    x, weight, bias, momentum = op.args[0].permute(0, 2, 3, 1), op["weight"], op["bias"], op["momentum"]
    count = math.prod(x.shape[:3])
    require(count > 1)
    mean = _torch.stored(_column_sums(x) / count)
    variance = _column_sums((x - mean).square()) / count
    for running, value in ((op["running_mean"], mean), (op["running_var"], variance * (count / (count - 1)))):
        if running is not None:
            running.copy_(momentum * value + (1 - momentum) * running)
    inverse = (variance + op["eps"]).rsqrt()
    y = (x - mean) * _torch.stored(inverse if weight is None else inverse * weight)
    return (y if bias is None else y + bias).permute(0, 3, 1, 2), mean, inverse


@_lowers(_aten.native_batch_norm_backward.default)
def _batch_norm_backward(op: Op) -> tuple[Tensor, ...]:
    require(op["train"] and _has_channels_last(op.args[1]))
    grad, x = (each.permute(0, 2, 3, 1) for each in op.args[:2])
    mean, inverse, weight, count = op["save_mean"], op["save_invstd"], op["weight"], math.prod(x.shape[:3])
    total, moment = _column_sums(grad), _column_sums(grad * (x - mean))
    factors = total / count, moment * inverse.square() / count, inverse if weight is None else inverse * weight
    shift, slope, scale = map(_torch.stored, factors)
    return ((grad - shift - (x - mean) * slope) * scale).permute(0, 3, 1, 2), moment * inverse, total


def _window(op: Op, x: Tensor) -> tuple[int, int]:
    """The height and width of small windows that tile the picture."""
    size, stride = ((list(op[name] or op["kernel_size"]) * 2)[:2] for name in ("kernel_size", "stride"))
    is_plain = not any(op["padding"]) and max(op["dilation"]) == 1 and stride == size and math.prod(size) <= 9
    require(is_plain and _has_channels_last(x) and x.shape[2] % size[0] == x.shape[3] % size[1] == 0)
    require(math.prod(x.shape[2:]) <= 1 << 24)  # Positions are held as floats, which fill the same vectors as values.
    return size[0], size[1]


def _positions(x: Tensor, height: int, width: int) -> Tensor:
    """Of the pixels of `x` [B, C, H, W], by window: [H / height, height, W / width, width, 1]."""
    positions = torch.arange(math.prod(x.shape[2:]), device=x.device).to(x.dtype)
    return positions.view(-1, height, x.shape[3] // width, width, 1)


@_lowers(_aten.max_pool2d_with_indices.default)
def _max_pool(op: Op) -> tuple[Tensor, Tensor]:
    x = op.args[0]
    height, width = _window(op, x)
    tiles = x.permute(0, 2, 3, 1).unflatten(2, (-1, width)).unflatten(1, (-1, height))
    places, positions = list(product(range(height), range(width))), _positions(x, height, width)
    best, found = reduce(torch.maximum, (tiles[:, :, i, :, j] for i, j in places)), positions[:, 0, :, 0]
    for i, j in reversed(places):  # As in torch: the first of equals, or else the last NaN.
        found = torch.where(tiles[:, :, i, :, j] == best, positions[:, i, :, j], found)
    for i, j in places:  # Inductor does not vectorise `isnan`.
        found = torch.where(tiles[:, :, i, :, j] != tiles[:, :, i, :, j], positions[:, i, :, j], found)
    found = _torch.stored(found.expand_as(best)).permute(0, 3, 1, 2)
    _as_floats[indices := found.long()] = found
    return best.permute(0, 3, 1, 2), indices


@_lowers(_aten.max_pool2d_with_indices_backward.default)
def _max_pool_backward(op: Op) -> Tensor:
    x = op.args[1]
    positions = _positions(x, *_window(op, x))
    found = _as_floats[indices] if (indices := op["indices"]) in _as_floats else _torch.stored(indices.to(x.dtype))
    grad, found = (each.permute(0, 2, 3, 1)[:, :, None, :, None] for each in (op.args[0], found))
    return torch.where(found == positions, grad, 0).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _scores(op: Op) -> tuple[Tensor, float]:
    """Attention's scores before the softmax, and the scale in them."""
    query, key, mask = op["query"], op["key"], op.kwargs.get("attn_mask")
    require(max(query.shape[2], key.shape[2]) <= _SHORT and query.shape[:2] == key.shape[:2] and key.numel())
    scale = query.shape[-1] ** -0.5 if op.kwargs.get("scale") is None else op.kwargs["scale"]
    scores = query @ key.mT * scale
    if op["is_causal"]:
        later = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores if mask is None else scores + mask, scale


@_lowers(_aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(op: Op) -> tuple[Tensor, Tensor]:
    scores, _ = _scores(op)
    most = scores.amax(-1, keepdim=True)
    most = most.masked_fill(most == -math.inf, 0)  # A query that may see no key gives zeros.
    weights = (scores - most).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    return weights @ op["value"] / total, (most + total.log()).squeeze(-1)


@_lowers(_aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _attention_backward(op: Op) -> tuple[Tensor, ...]:
    (scores, scale), grad = _scores(op), op.args[0]
    weights = (scores - op["logsumexp"].unsqueeze(-1)).exp()
    of_scores = weights * (grad @ op["value"].mT - (grad * op["out"]).sum(-1, keepdim=True)) * scale
    return of_scores @ op["key"], of_scores.mT @ op["query"], weights.mT @ grad
