"""Operators along axes. Along other axes they run on the pieces; across the split one, only partial results travel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import resolve
from abreast._ops.op import Op
from abreast._split.pieces import dims_of, first_spread, led_by, rowwise, rowwise_if_filled
from abreast._split.rules.pointwise import pointwise
from abreast._split.tensor import Decline, Split

rule = Split.rules.family
_HALVES = (torch.float16, torch.bfloat16)

# For each operator: the position of its `dim`, and the default. None is every axis.
_ALONG: dict[str, tuple[int, Any]] = {
    **dict.fromkeys("cumsum cumprod cummax cummin logcumsumexp".split(), (1, None)),
    **dict.fromkeys("sort argsort F.glu".split(), (1, -1)),
    **dict.fromkeys("topk torch.diff Tensor.diff fft.fft fft.ifft fft.rfft fft.irfft".split(), (2, -1)),
    **dict.fromkeys("fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2".split(), (2, (-2, -1))),
}
_REDUCING: dict[str, tuple[int, Any]] = {
    **dict.fromkeys("sum nansum mean nanmean prod amax amin aminmax max min all any argmax argmin".split(), (1, None)),
    **dict.fromkeys("std var std_mean var_mean logsumexp count_nonzero median nanmedian".split(), (1, None)),
    "mode": (1, -1),
    "kthvalue": (2, -1),
    "linalg.vector_norm": (2, None),
    "linalg.norm": (2, None),
}
_DIM = {func: place for name, place in (_ALONG | _REDUCING).items() for func in resolve(name)}


def _dims(op: Op, ndim: int) -> list[int]:
    position, default = _DIM[op.func]
    dim = op.arg(position, "dim", default)
    return dims_of(None if isinstance(dim, bool) else dim, ndim)  # `var(x, True)` gives `unbiased`.


@rule(" ".join(_ALONG))
def along(op: Op) -> Any:
    """Along another axis than the split one."""
    x, axis = first_spread(op)
    if axis in _dims(op, x.ndim) or len(op.tensors()) > 1:
        raise Decline
    return rowwise_if_filled(op) if op.name.startswith("fft") else rowwise(op)


@rule("roll")
def roll(op: Op) -> Any:
    """Along another axis than the split one."""
    x, axis = first_spread(op)
    return NotImplemented if axis in dims_of(op.arg(2, "dims"), x.ndim) else rowwise(op)


@rule("softmax log_softmax special.softmax special.log_softmax")
def softmax(op: Op) -> Any:
    x, axis = first_spread(op)
    dim = op.arg(1, "dim")
    if dim is None:
        raise Decline
    if dims_of(dim, x.ndim) != [axis]:
        return rowwise(op)
    if x.dtype not in (torch.float32, torch.float64) or op.arg(2, "dtype") is not None or not x.numel():
        raise Decline
    top, rest = _log_sum(x, [axis])
    logs = x - top - rest
    return logs if "log" in op.name else logs.exp()


@rule("multinomial")
def multinomial(op: Op) -> Any:
    """Random draws, independent on each device."""
    x, axis = first_spread(op)
    return rowwise(op, random=True) if (x.ndim, axis) == (2, 0) else NotImplemented


@rule("Tensor.norm")
def norm(op: Op) -> Any:
    return torch.norm(*op.args, **op.kwargs)


@rule(" ".join(_REDUCING))
def reduction(op: Op) -> Any:
    if op.name in ("max", "min") and isinstance(op.arg(1, "other"), Tensor):
        return pointwise(op)
    x, axis = first_spread(op)
    dims = _dims(op, x.ndim)
    if len(set(dims)) < len(dims) or op.arg(1, "dim") in ((), []):
        raise Decline
    if axis in dims:
        across = _ACROSS.get(op.name)
        if across is None or not x.numel():
            raise Decline
        return across(op, x, dims)
    frame, _ = led_by(op, x)
    results = frame.run(op.replace(0, "input", frame.cut(x, axis)))
    first = results[0] if isinstance(results[0], Tensor) else results[0][0]
    return frame.join(results, axis if first.ndim == x.ndim else axis - sum(dim < axis for dim in dims))


def _finish(op: Op, x: Split, dims: list[int], *values: Tensor) -> Any:
    """Give `values` the shape and dtype that torch would, under autocast too, by asking it about a stand-in."""
    small = x.pieces[0].new_ones([2 if dim == x.axis else 1 for dim in range(x.ndim)])
    model = op.replace(0, "input", small).run()
    models = [model] if isinstance(model, Tensor) else model
    kept = models[0].ndim == x.ndim
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if kept or dim not in dims]
    done = tuple(value.reshape(shape).to(like.dtype) for value, like in zip(values, models, strict=True))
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
    """The pieces, with a row of `neutral` in one that has none. That keeps its rank's graph like the others."""
    assert x.axis is not None
    x.used, one_row = True, [1 if dim == x.axis else size for dim, size in enumerate(x.shape)]
    return [p if p.numel() else torch.cat([p, p.new_full(one_row, neutral)], x.axis) for p in x.pieces]


def _extreme(op: Op, x: Split, dims: list[int]) -> Any:
    # Ties share a gradient evenly, which two steps would not do, and an index is a position in the whole.
    if (x.requires_grad and torch.is_grad_enabled()) or (op.name in ("max", "min") and op.arg(1, "dim") is not None):
        raise Decline
    reduce = getattr(torch, f"a{op.name}" if op.name in ("max", "min") else op.name)
    if x.dtype == torch.bool or op.name in ("all", "any"):
        neutral: float = op.name in ("all", "min", "amin")
    elif x.is_floating_point():
        neutral = math.inf if "min" in op.name else -math.inf
    else:
        neutral = getattr(torch.iinfo(x.dtype), "max" if "min" in op.name else "min")
    return _finish(op, x, dims, reduce(x.group.stacked([reduce(piece, dims) for piece in _filled(x, neutral)]), 0))


def _wide(x: Split) -> Any:
    return x.float() if x.dtype in _HALVES else x


def _root(squares: Tensor) -> Tensor:
    """With a gradient of 0 at 0, as torch's norm and std have."""
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


def _norm(op: Op, x: Split, dims: list[int]) -> Any:
    order = op.arg(1, "ord", 2)
    is_vector = op.name == "linalg_vector_norm" or len(dims) == 1 or order is None
    if not is_vector or order not in (None, 1, 2) or not x.is_floating_point() or op.kwargs.get("dtype") is not None:
        raise Decline
    return _finish(op, x, dims, _wide(x).abs().sum(dims) if order == 1 else _root(_wide(x).square().sum(dims)))


def _variance(op: Op, x: Split, dims: list[int]) -> Any:
    given = op.arg(1, "dim")
    correction = given if isinstance(given, bool) else op.arg(2, "unbiased", op.kwargs.get("correction"))
    correction = 1 if correction is None else correction
    count = math.prod(x.shape[dim] for dim in dims) - correction
    if not x.is_floating_point() or correction > 1 or count <= 0:
        raise Decline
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
    value = variance if "var" in op.name else _root(variance)
    return _finish(op, x, dims, *((value, mean) if "mean" in op.name else (value,)))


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
    if not x.is_floating_point():
        raise Decline
    top, rest = _log_sum(_wide(x), dims)
    return _finish(op, x, dims, top + rest)


_ACROSS: dict[str, Callable[[Op, Split, list[int]], Any]] = {
    **dict.fromkeys(("sum", "nansum", "mean", "count_nonzero"), _sum),
    **dict.fromkeys(("max", "min", "amax", "amin", "all", "any"), _extreme),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _variance),
    **dict.fromkeys(("linalg_vector_norm", "linalg_norm"), _norm),
    "logsumexp": _logsumexp,
}
