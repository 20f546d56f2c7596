"""Operators along axes. Along other axes they run on the pieces; across the split one, only partial results travel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.rules import require
from abreast._ops.op import Op
from abreast._split.later import so_far
from abreast._split.orders import Order, Reordered, follows_orders, note_order
from abreast._split.pieces import dims_of, first_scattered, named_dims, rowwise, rule, runner_for
from abreast._split.rules.pointwise import pointwise
from abreast._split.tensor import Split

_HALVES = (torch.float16, torch.bfloat16)


@rule("cumsum cumprod cummax cummin logcumsumexp argsort F.glu topk torch.diff Tensor.diff roll")
def along(op: Op) -> Any:
    x, axis = first_scattered(op)
    if op.name in ("sort", "argsort") and x.ndim == 1 and not x.is_floating_point():
        return _sort_integers(op, x)
    require(axis not in named_dims(op) and len(op.tensors()) == 1)
    return rowwise(op)


def _sort_integers(op: Op, x: Split) -> Any:
    """Integers that the model has computed, such as each token's expert, are cheap to gather. The results are plain."""
    require(follows_orders(op.transform) and x.partition.is_on_host and _torch.is_eager())
    require(x.aliases is None or x.aliases.source is None)
    result = op.run_on(x.full_tensor(x.group.device_near(0, so_far(x.pieces))))
    order = result if op.name == "argsort" else result[1]
    note_order(op.transform, order, Order(Reordered(x, order, op.transform)))
    return result


@rule("histc")
def histogram(op: Op) -> Any:
    runner, axis = runner_for(op, x := op.args[0])
    require(op["min"] < op["max"] and x.element_size() >= 4 and not x.requires_grad)
    return x.group.total(runner.run(op.replace(input=runner.cut(x, axis))))


@rule("fft.fft fft.ifft fft.rfft fft.irfft fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2")
def fourier(op: Op) -> Any:
    require(first_scattered(op)[1] not in named_dims(op))
    return rowwise(op, takes_empty=False)


@rule("diag_embed")
def diag_embed(op: Op) -> Any:
    """The last axis becomes two, `dim1` and `dim2` of the result. The others keep their order around those."""
    x, axis = first_scattered(op)
    new = dims_of((op["dim1"], op["dim2"]), x.ndim + 1)
    require(axis != x.ndim - 1)
    return rowwise(op, [dim for dim in range(x.ndim + 1) if dim not in new][axis])


@rule("softmax log_softmax special.softmax special.log_softmax")
def softmax(op: Op) -> Any:
    x, axis = first_scattered(op)
    dim = op["dim"]
    require(dim is not None)
    if dims_of(dim, x.ndim) != [axis]:
        return rowwise(op)
    require(x.dtype in (torch.float32, torch.float64) and op["dtype"] is None and x.numel())
    top, rest = _log_sum(x, [axis])
    logs = x - top - rest
    return logs if op.name in ("log_softmax", "special_log_softmax") else logs.exp()


@rule("multinomial")
def multinomial(op: Op) -> Any:
    x, axis = first_scattered(op)
    require((x.ndim, axis) == (2, 0))
    return rowwise(op, random=True)


@rule("Tensor.norm")
def norm(op: Op) -> Any:
    return torch.norm(*op.args, **op.kwargs)


@rule("sum nansum mean nanmean prod amax amin aminmax max min all any argmax argmin median nanmedian mode kthvalue")
@rule("std var std_mean var_mean logsumexp count_nonzero linalg.vector_norm linalg.norm")
def reduction(op: Op) -> Any:
    if isinstance(op.get("other"), Tensor):  # max and min of two tensors.
        return pointwise(op)
    (x, axis), dim = first_scattered(op), op.get("dim")
    dims = dims_of(None if isinstance(dim, bool) else dim, x.ndim)  # `var(x, True)` gives `unbiased`.
    require(len(set(dims)) == len(dims) and dim not in ((), []))
    if axis in dims:
        require(op.name in _ACROSS and x.numel())
        return _ACROSS[op.name](op, x, dims)
    runner, _ = runner_for(op, x)
    results = runner.run(op.replace(input=runner.cut(x, axis)))
    first = results[0] if isinstance(results[0], Tensor) else results[0][0]
    return runner.join(results, axis if first.ndim == x.ndim else axis - sum(dim < axis for dim in dims))


def _finish(op: Op, x: Split, dims: list[int], *values: Tensor) -> Any:
    """Give `values` the shape and dtype of torch's result, under autocast too, which a tiny tensor shows."""
    small = x.pieces[0].new_ones([2 if dim == x.axis else 1 for dim in range(x.ndim)])
    model = op.run_on(small)
    models = [model] if isinstance(model, Tensor) else model
    kept = models[0].ndim == x.ndim
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if kept or dim not in dims]
    done = tuple(value.reshape(shape).to(like.dtype) for value, like in zip(values, models, strict=True))
    # Autograd refuses writes to a view that a Function returns, and torch's result is none.
    done = done if torch.is_grad_enabled() or not _torch.is_eager() else tuple(map(Tensor.detach, done))
    return done[0] if isinstance(model, Tensor) else done


def _sum(op: Op, x: Split, dims: list[int]) -> Any:
    x.used, dtype = True, op.kwargs.get("dtype")
    if op.name == "count_nonzero":
        partials = [piece.count_nonzero(dims) for piece in x.pieces]
    else:
        add = torch.nansum if op.name == "nansum" else torch.sum
        inner = torch.float32 if (dtype or x.dtype) in _HALVES else dtype
        partials = [add(piece if dtype is None else piece.to(dtype), dims, dtype=inner) for piece in x.pieces]
    total = x.group.total(partials)
    return _finish(op, x, dims, total / math.prod(x.shape[dim] for dim in dims) if op.name == "mean" else total)


def _filled(x: Split, neutral: float) -> list[Tensor]:
    """The pieces, with a row of `neutral` added to one that has none, so that all ranks record the same graph."""
    assert x.axis is not None
    x.used, one_row = True, [1 if dim == x.axis else size for dim, size in enumerate(x.shape)]
    return [p if p.numel() else torch.cat([p, p.new_full(one_row, neutral)], x.axis) for p in x.pieces]


def _extreme(reduce: Callable[..., Tensor], op: Op, x: Split, dims: list[int]) -> Any:
    # Tied elements must get equal shares of the gradient, which two steps would not give them.
    require(not (x.requires_grad and torch.is_grad_enabled()))
    require(op.name not in ("max", "min") or op["dim"] is None)  # With `dim` they return indices too.
    is_least = reduce in (torch.amin, torch.all)
    if x.dtype == torch.bool or reduce in (torch.all, torch.any):
        neutral: float = is_least
    elif x.is_floating_point():
        neutral = math.inf if is_least else -math.inf
    else:
        neutral = torch.iinfo(x.dtype).max if is_least else torch.iinfo(x.dtype).min
    return _finish(op, x, dims, reduce(x.group.stacked([reduce(piece, dims) for piece in _filled(x, neutral)]), 0))


def _wide(x: Split) -> Any:
    return x.float() if x.dtype in _HALVES else x


def _root(squares: Tensor) -> Tensor:
    """With a gradient of 0 at 0, as torch's norm and std have."""
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


def _norm(op: Op, x: Split, dims: list[int]) -> Any:
    order = op["ord"]
    is_vector = op.name == "linalg_vector_norm" or len(dims) == 1 or order is None
    require(is_vector and order in (None, 1, 2) and x.is_floating_point() and op.kwargs.get("dtype") is None)
    return _finish(op, x, dims, _wide(x).abs().sum(dims) if order == 1 else _root(_wide(x).square().sum(dims)))


def _variance(op: Op, x: Split, dims: list[int]) -> Any:
    unbiased = op["dim"] if isinstance(op["dim"], bool) else op["unbiased"]
    correction = unbiased if op.get("correction") is None else op.get("correction")
    count = math.prod(x.shape[dim] for dim in dims) - correction
    require(x.is_floating_point() and correction <= 1 and count > 0)
    x.used, moments = True, []
    for piece in _wide(x).pieces:
        size = math.prod(piece.shape[dim] for dim in dims)
        mean = piece.sum(dims, keepdim=True) / max(size, 1)
        moments.append(
            torch.stack([torch.full_like(mean, size), mean, (piece - mean).square().sum(dims, keepdim=True)])
        )
    sizes, means, squares = x.group.stacked(moments).unbind(1)
    mean = (sizes.detach() / (count + correction) * means).sum(0)
    variance = (squares + sizes.detach() * (means - mean).square()).sum(0) / count
    value = variance if op.name in ("var", "var_mean") else _root(variance)
    return _finish(op, x, dims, *((value, mean) if op.name in ("var_mean", "std_mean") else (value,)))


def _log_sum(x: Split, dims: list[int]) -> tuple[Tensor, Tensor]:
    """Two terms that add up to `logsumexp`, with its axes kept: a constant, the largest element, and the rest."""
    partials = []
    for piece in _filled(x, -math.inf):
        top = piece.detach().amax(dims, keepdim=True)
        partials.append(torch.stack([top, (piece - top.nan_to_num(posinf=0, neginf=0)).exp().sum(dims, keepdim=True)]))
    tops, sums = x.group.stacked(partials).unbind(1)
    top = tops.detach().amax(0).nan_to_num(posinf=0, neginf=0)
    return top, (sums * (tops.detach() - top).clamp(max=0).exp()).sum(0).log()


def _logsumexp(op: Op, x: Split, dims: list[int]) -> Any:
    require(x.is_floating_point())
    top, rest = _log_sum(_wide(x), dims)
    return _finish(op, x, dims, top + rest)


_ACROSS: dict[str, Callable[[Op, Split, list[int]], Any]] = {
    **dict.fromkeys(("sum", "nansum", "mean", "count_nonzero"), _sum),
    **dict.fromkeys(("max", "amax"), partial(_extreme, torch.amax)),
    **dict.fromkeys(("min", "amin"), partial(_extreme, torch.amin)),
    "all": partial(_extreme, torch.all),
    "any": partial(_extreme, torch.any),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _variance),
    **dict.fromkeys(("linalg_vector_norm", "linalg_norm"), _norm),
    "logsumexp": _logsumexp,
}
