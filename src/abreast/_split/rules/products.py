"""Matrix products and their kin, described by a label for each axis, as `einsum` does it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor, nn

from abreast._dispatch.rules import Decline, require
from abreast._ops.op import Op
from abreast._split.later import so_far
from abreast._split.orders import Reordered
from abreast._split.pieces import PieceRunner, Pieces, as_operand, first_scattered, rowwise, rule, runner_for
from abreast._split.rules.cut_layers import cut_layer, is_cut_layer
from abreast._split.tensor import Split, is_scattered

Labels = Sequence[Hashable]


def _batch(count: int, *last: Hashable) -> tuple[Hashable, ...]:
    """`count` labels that end in `last`. Those before are numbered from the end, so that they broadcast."""
    require(count >= len(last))
    return (*range(len(last) - count, 0), *last)


def labelled(op: Op, operands: Sequence[tuple[Any, Labels]], result: Labels, *, sums: bool = False) -> Any:
    """Cut the operands along the label that the largest of them is split on.

    Returns the runner, the cut operands and the result's split axis. That is None if the result lacks the label, which
    only an operator that `sums` over it allows.
    """
    require(all(x is None or x.ndim == len(labels) for x, labels in operands))
    splits = [(labels[x.axis] in result, x.numel(), -i) for i, (x, labels) in enumerate(operands) if is_scattered(x)]
    require(splits)
    lead, own = operands[-max(splits)[2]]
    runner, axis = runner_for(op, lead)
    label = own[axis]
    require((label in result or sums) and all(labels.count(label) <= 1 for _, labels in operands))
    cut = [runner.broadcast(x, len(labels) - labels.index(label)) if label in labels else x for x, labels in operands]
    if label not in result and any(label in own and x is same for (x, own), same in zip(operands, cut, strict=True)):
        raise Decline  # An operand has size 1 on the summed axis, which only some operators broadcast.
    return runner, cut, result.index(label) if label in result else None


def _finish(runner: PieceRunner, op: Op, axis: int | None) -> Any:
    return runner.group.total(runner.run(op)) if axis is None else runner.result(op, axis)


def cast_once(op: Op) -> Op:
    """`op`, with its weight's replicas in autocast's dtype already, so that a loop casts and saves them only once."""
    weight, x = op["weight"], op.args[0]
    if not isinstance(x, Split) or type(weight) is not nn.Parameter or weight.dtype != torch.float32:
        return op
    kind = x.device.type
    if x.axis is None or x.group.mixed or not torch.is_autocast_enabled(kind):
        return op
    transform, dtype = op.transform, torch.get_autocast_dtype(kind)
    replicas = runner_for(op, x)[0].replicate(weight)
    return op.replace(weight=Pieces([r if r is weight else transform.cast(r, dtype) for r in replicas]))


@rule("F.linear")
def linear(op: Op) -> Any:
    if is_cut_layer(op):
        return cut_layer(op)
    x, weight, bias = op.args[0], op["weight"], op["bias"]
    if is_scattered(x) and x.axis < x.ndim - 1 and weight.ndim == 2 and (bias is None or bias.ndim < 2):
        return rowwise(cast_once(op))
    operands = [(x, _batch(x.ndim, "i")), (weight, "oi"), (bias, "o")]
    runner, cut, axis = labelled(op, operands, _batch(x.ndim, "o"), sums=bias is None)
    return _finish(runner, op.like(op.func, tuple(cut), {}), axis)


@rule("F.bilinear")
def bilinear(op: Op) -> Any:
    x, other = op["input1"], op["input2"]
    operands = [(x, _batch(x.ndim, "i")), (other, _batch(other.ndim, "j"))]
    runner, cut, axis = labelled(op, operands, _batch(x.ndim, "o"))
    return runner.result(op.replace(input1=cut[0], input2=cut[1]), axis)


def _matmul_labels(a: Tensor, b: Tensor) -> tuple[Labels, Labels, Labels]:
    rows, columns = ("m",) * (a.ndim > 1), ("n",) * (b.ndim > 1)
    batch = max(a.ndim, b.ndim, 2) - 2
    return _batch(a.ndim, *rows, "k"), _batch(b.ndim, "k", *columns), (*range(-batch, 0), *rows, *columns)


@rule("torch.matmul Tensor.matmul Tensor.__matmul__ linalg.matmul mm bmm mv dot")
def matmul(op: Op) -> Any:
    require(len(op.args) == 2)
    a, b = op.args
    left, right, result = _matmul_labels(a, b)
    runner, cut, axis = labelled(op, [(a, left), (b, right)], result, sums=True)
    return _finish(runner, op.like(args=tuple(cut)), axis)


@rule("torch.addmm Tensor.addmm torch.baddbmm Tensor.baddbmm")
def add_product(op: Op) -> Any:
    require(len(op.args) == 3 and all(isinstance(value, Tensor) for value in op.args))
    added, a, b = op.args
    left, right, result = _matmul_labels(a, b)
    runner, cut, axis = labelled(op, [(added, result[len(result) - added.ndim :]), (a, left), (b, right)], result)
    return runner.result(op.like(args=tuple(cut)), axis)


@rule("torch._grouped_mm")
def grouped_product(op: Op) -> Any:
    """Each range of rows has its own weight. A slot's rows keep their order, so it has a range for each weight too."""
    (x, axis), ends = first_scattered(op), op["offs"]
    runner, partition = runner_for(op, x)[0], x.partition
    require((x.ndim, axis, op["mat2"].ndim) == (2, 0, 3) and ends is not None and not runner.has_empty_piece())
    require(ends.dtype == torch.int32 and x.meta.is_contiguous())
    if isinstance(partition, Reordered):
        places: Sequence[Tensor] = Pieces(partition.places)
    else:
        places = runner.cut(torch.arange(len(x), device=x.group.device_near(0, so_far(x.pieces))), 0)
    own = runner.run(op.like(torch.searchsorted, (places, ends), {"out_int32": True}))
    return rowwise(op.replace(offs=as_operand(own)))


@rule("outer")
def outer(op: Op) -> Any:
    runner, cut, axis = labelled(op, [(op.args[0], "m"), (op["vec2"], "n")], "mn")
    return runner.result(op.like(op.func, tuple(cut), {}), axis)


def _term(term: str, ndim: int) -> Labels:
    before, dots, after = term.partition("...")
    require(set(before + after) <= set(ascii_letters))
    return (*before, *range(len(before + after) - ndim if dots else 0, 0), *after)


@rule("torch.einsum")
def einsum(op: Op) -> Any:
    equation, *tensors = op.args
    tensors = list(tensors[0]) if len(tensors) == 1 and isinstance(tensors[0], (tuple, list)) else tensors
    left, arrow, right = equation.replace(" ", "").partition("->")
    require(left.count(",") + 1 == len(tensors) and len(tensors) >= 2)  # With one operand, the result may be a view.
    operands = [(x, _term(term, x.ndim)) for x, term in zip(tensors, left.split(","), strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    dotted = max(sum(isinstance(label, int) for label in labels) for _, labels in operands)
    runner, cut, axis = labelled(op, operands, _term(right, dotted + sum(map(str.isalpha, right))), sums=True)
    return _finish(runner, op.like(op.func, (equation, *cut), {}), axis)


@rule("torch.cdist")
def cdist(op: Op) -> Any:
    a, b = op["x1"], op["x2"]
    result = _batch(max(a.ndim, b.ndim), "m", "n")
    runner, cut, axis = labelled(op, [(a, _batch(a.ndim, "m", "k")), (b, _batch(b.ndim, "n", "k"))], result)
    op = op.replace(x1=cut[0], x2=cut[1])
    # Torch picks a formula by the number of rows, and the two round differently.
    if op["compute_mode"] == "use_mm_for_euclid_dist_if_necessary" and max(a.shape[-2], b.shape[-2]) > 25:
        op = op.replace(compute_mode="use_mm_for_euclid_dist")
    return runner.result(op, axis)


@rule("F.cosine_similarity F.pairwise_distance")
def pairwise(op: Op) -> Any:
    a, b = op["x1"], op["x2"]
    result = list(_batch(max(a.ndim, b.ndim)))
    dim = op.get("dim", -1)
    require(-len(result) <= dim < len(result))
    result[dim] = "kept"
    if not op.get("keepdim"):
        del result[dim]
    runner, cut, axis = labelled(op, [(a, _batch(a.ndim)), (b, _batch(b.ndim))], result)
    return runner.result(op.replace(x1=cut[0], x2=cut[1]), axis)


@rule("F.scaled_dot_product_attention")
def attention(op: Op) -> Any:
    query, key, value, mask = op["query"], op["key"], op["value"], op["attn_mask"]
    heads = ("kv heads",) if op.kwargs.get("enable_gqa") else (-1,)
    require(min(query.ndim, key.ndim, value.ndim) >= 3)
    operands = [
        (query, _batch(query.ndim, "l", "e")),
        (key, (*_batch(key.ndim - 2)[:-1], *heads, "s", "e")),
        (value, (*_batch(value.ndim - 2)[:-1], *heads, "s", "v")),
        (mask, () if mask is None else _batch(mask.ndim, "l", "s")),
    ]
    result = list(_batch(max(query.ndim, key.ndim, value.ndim), "rows", "columns"))
    if heads != (-1,):
        result[-3] = "heads"
    runner, (query, key, value, mask), axis = labelled(op, operands, result)
    op = op.replace(query=query, key=key, value=value, attn_mask=mask)
    return runner.result(op, axis, random=op.is_random())
