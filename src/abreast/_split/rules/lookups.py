"""Functions that take or give indices: `nonzero`, scatter and gather, and embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import require
from abreast._ops.op import Op
from abreast._split.fallback import fallback
from abreast._split.later import so_far
from abreast._split.picked import before_filling, pick
from abreast._split.pieces import (
    dims_of,
    first_scattered,
    leader,
    rowwise,
    rule,
    runner_for,
)
from abreast._split.rules.cut_layers import cut_layer, is_cut_layer
from abreast._split.rules.pointwise import pointwise
from abreast._split.tensor import Split, is_scattered


@rule("nonzero argwhere")
def nonzero(op: Op) -> Any:
    """The host waits for the result's size in any case. Only a mask is gathered, and the indices come back plain."""
    x, _ = first_scattered(op)
    op.transform.waited = True
    return op.run_on(x.detach().bool().full_tensor(x.group.device_near(0, so_far(x.pieces))))  # type: ignore[attr-defined]


@rule("bincount unique unique_consecutive")
def count(op: Op) -> Any:
    """The host waits for these results' sizes too, and integers are cheap to gather."""
    op.transform.waited = True
    return fallback(op, quietly=not any(x.is_floating_point() for x in op.tensors()))


@rule("torch.where Tensor.where")
def where(op: Op) -> Any:
    if len(op.args) == 1 and not op.kwargs:
        return nonzero(op)
    require(len(op.args) + len(op.kwargs) == 3)
    return pointwise(op)


def take_rows(op: Op, x: Split, index: Tensor) -> Any:
    """`x` at a vector of indices along its split axis. Declines if reading them would make the host wait anew."""
    assert x.axis is not None
    require(index.ndim == 1)
    runner, own = pick(op, x, index, from_the_end=op.name == "__getitem__", may_read=index.device.type == "cpu")
    target = runner_for(op, x)[0].cut(x, x.axis)
    return runner.picked(runner.run(op.like(torch.index_select, (target, x.axis, own), {})), x.axis)


@rule("index_select")
def index_select(op: Op) -> Any:
    x, index = op.args[0], op["index"]
    (dim,) = dims_of(op["dim"], x.ndim)
    if isinstance(x, Split) and x.axis is not None:
        return take_rows(op, x, index) if dim == x.axis else rowwise(op)
    runner, axis = runner_for(op, index)
    return runner.result(op.replace(index=runner.cut(index, axis)), dim)


@rule("gather scatter scatter_add scatter_reduce")
def scatter_gather(op: Op) -> Any:
    x, index = op.args[0], op["index"]
    runner, axis = runner_for(op, leader(op, op.tensors()))
    require(len({tensor.ndim for tensor in op.tensors()}) == 1 and not op.kwargs.get("sparse_grad"))
    if dims_of(op["dim"], x.ndim) == [axis]:
        if is_scattered(x):
            return _whole_rows(op, x, axis, index)
        require(op.name == "gather")
        return runner.result(op.replace(index=runner.cut(index, axis)), axis)
    return runner.result(runner.cut_all(op, axis), axis)


def _whole_rows(op: Op, x: Split, axis: int, index: Tensor) -> Any:
    """`gather` or `scatter_add` along the split axis, by a vector that is expanded over all the other axes."""
    others = [dim for dim in range(x.ndim) if dim != axis]
    require(x.axis == axis and type(index) is Tensor and index.dtype == torch.int64 and index.numel())
    require(all(index.shape[dim] == x.shape[dim] and (x.shape[dim] == 1 or not index.stride(dim)) for dim in others))
    rows = index[tuple(slice(None) if dim == axis else 0 for dim in range(x.ndim))]
    if op.name == "gather":
        return take_rows(op, x, rows)
    require(op.name in ("scatter_add", "scatter_add_") and op["src"].shape == index.shape)
    add = Tensor.index_add if op.name == "scatter_add" else Tensor.index_add_
    return index_write(op.like(add, (x, axis, rows, op["src"]), {}))


@rule("take_along_dim")
def take_along_dim(op: Op) -> Any:
    lead = leader(op, op.tensors())
    runner, axis = runner_for(op, lead)
    x, index = op.args[0], op["indices"]
    require(axis not in dims_of(op["dim"], lead.ndim) and x.ndim == index.ndim)
    cut = [runner.broadcast(tensor, lead.ndim - axis) for tensor in (x, index)]
    return runner.result(op.replace(input=cut[0], indices=cut[1]), axis)


@rule("index_add index_copy index_fill")
def index_write(op: Op) -> Any:
    x, axis = first_scattered(op)
    sources = runner_for(op, x)[0]
    if dims_of(op["dim"], x.ndim) == [axis]:
        require(op["index"].ndim == 1 and (op["index"].dtype == torch.int64 or op.name.startswith("index_add")))
        if op.name == "index_copy_":
            before_filling(op, x, op["index"], op["source"])
        sources, own = pick(op, x, op["index"], from_the_end=op.name.startswith("index_fill"))
        op = op.replace(index=own)
    if op.get("source") is not None:
        op = op.replace(source=sources.cut(op["source"], axis))
    return rowwise(op)


@rule("F.embedding")
def embedding(op: Op) -> Any:
    if op.name == "embedding" and is_cut_layer(op):
        return cut_layer(op)
    require(not op["scale_grad_by_freq"] and op["max_norm"] is None)
    return rowwise(op)


@rule("F.embedding_bag")
def embedding_bag(op: Op) -> Any:
    runner, axis = runner_for(op, op.args[0])
    require((op.args[0].ndim, axis) == (2, 0))
    weights = op["per_sample_weights"]
    return embedding(op if weights is None else op.replace(per_sample_weights=runner.cut(weights, 0)))


@rule("F.one_hot")
def one_hot(op: Op) -> Any:
    x, _ = first_scattered(op)
    return rowwise(op if op["num_classes"] != -1 else op.replace(num_classes=int(x.max()) + 1))
