"""Layers that treat each sample by itself: convolutions, norms, pooling, padding and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _kernels, _torch, functional
from abreast._devices import send
from abreast._dispatch.rules import require
from abreast._dispatch.shell import version_of
from abreast._ops import families
from abreast._ops.op import Op
from abreast._ops.over_rows import over_rows
from abreast._split.later import unzipped
from abreast._split.partition import Partition
from abreast._split.pieces import PieceRunner, Pieces, first_scattered, leader, rowwise, rule, runner_for
from abreast._split.rules.cut_layers import cut_layer, is_cut_layer
from abreast._split.rules.products import cast_once
from abreast._split.tensor import Split, aliased, is_scattered
from abreast._split.writes import assign


@rule(*families.CONVOLUTIONS)
def convolution(op: Op) -> Any:
    """Convolutions, also with the batch folded into `groups`."""
    if is_cut_layer(op):
        return cut_layer(op)
    x, weight, bias = op.args[0], op["weight"], op["bias"]
    require(x.ndim == weight.ndim)
    if is_scattered(x) and x.axis == 0:
        return rowwise(cast_once(op))
    groups = op["groups"]
    if groups == 1 and is_scattered(x) and len(x) > 1:  # Split along channels or space, after a wrong guess.
        runner = PieceRunner(op, x.group, op.transform.partition(x.group, len(x)))
        return runner.result(op.replace(input=runner.cut(x, 0)), 0)
    # Each slot takes whole groups: their input channels, their weights and their output channels.
    lead, axis = (x, 1) if is_scattered(x) else (weight, 0)
    require(is_scattered(lead) and lead.axis == axis and lead.shape[axis] % groups == 0)
    each = lead.shape[axis] // groups
    require(x.shape[1] % groups == weight.shape[0] % groups == 0)
    require(not any(length % each for _, length in lead.partition.runs))
    by_group = Partition.of((slot, length // each) for slot, length in lead.partition.runs)
    outputs = weight.shape[1] if op.name in families.TRANSPOSED_CONVOLUTIONS else weight.shape[0] // groups
    inputs, weights, results, counts = (
        PieceRunner(op, lead.group, by_group.stretched(size))
        for size in (x.shape[1] // groups, weight.shape[0] // groups, outputs, 1)
    )
    require(not counts.has_empty_piece())
    x, weight, bias = inputs.cut(x, 1), weights.cut(weight, 0), None if bias is None else results.cut(bias, 0)
    return results.result(op.replace(input=x, weight=weight, bias=bias, groups=Pieces(counts.rows())), 1)


PER_SAMPLE = (_kernels.convolution, *(getattr(functional, name) for name in functional.__all__))


def sample_axes(op: Op) -> range:
    """For one of `PER_SAMPLE`: the axes of the input that count the samples of each weight."""
    x, weight = op.args[:2]
    return range(1, x.ndim - 1 if op.func is functional.linear else 1 + (x.ndim == weight.ndim))


@rule(*PER_SAMPLE)
def per_sample(op: Op) -> Any:
    """`abreast.functional`: each device gets its own samples, and only their weights if those are split too."""
    x, weight, bias = op.args[:3]
    if is_scattered(x) and x.axis in sample_axes(op) and not (is_scattered(weight) and weight.axis == 0):
        return rowwise(op)
    runner, _ = runner_for(op, leader(op, (t for t in (x, weight, bias) if is_scattered(t) and t.axis == 0)))
    cut = runner.cut(x, 0), runner.cut(weight, 0), bias if bias is None or bias.ndim < 2 else runner.cut(bias, 0)
    return runner.result(op.like(args=(*cut, *op.args[3:])), 0)


@rule(over_rows)
def by_rows(op: Op) -> Any:
    """Runs a rule of an Ensemble on each slot's own members, if the members are split over the devices."""
    function, rows, shared = op.args
    lead = next((x for x in rows if is_scattered(x) and x.axis == 0), None)
    if lead is None or runner_for(op, lead)[0].has_empty_piece():
        with op.transform.listening():
            return function(rows, shared)
    runner = runner_for(op, lead)[0]
    # What `cut` gives for a tensor that is not split in the same way must not be written.
    unaligned = [x for x in op.written() if not (isinstance(x, Split) and x.lines_up_with(lead))]
    copies = {id(x): lead.with_parts([piece.clone() for piece in runner.cut(x, 0)]) for x in unaligned}
    columns = [runner.cut(copies.get(id(x), x), 0) for x in rows]
    results = runner.run(op.like(function, (columns, shared), {}), random=op.is_random())
    if results[0] is None:
        return None
    for x in unaligned:
        assign(op.transform, x, copies[id(x)].full_tensor(), unseen=not version_of(copies[id(x)]))

    def joined(pieces: Sequence[Tensor]) -> Tensor:
        for x, own in zip(rows, columns, strict=True):
            if pieces[0] is own[0]:
                return x
            if isinstance(x, Split) and aliased(pieces[0], own[0]):
                return lead.with_parts(pieces).viewing(x)
        return lead.with_parts(pieces)

    return list(map(joined, zip(*results, strict=True)))


@rule(*families.POOLS, "F.interpolate pixel_shuffle pixel_unshuffle")
@rule("tril triu linalg.inv linalg.det linalg.slogdet linalg.cholesky linalg.matrix_exp inverse det logdet")
def on_last_axes(op: Op) -> Any:
    """Operators on images, and on matrices. Torch's kernels take an empty batch, but no other empty axis."""
    x, axis = first_scattered(op)
    is_shuffle = op.name in ("pixel_shuffle", "pixel_unshuffle")
    count = x.ndim - 2 if op.name == "interpolate" else 3 if is_shuffle else families.POOLS.get(op.name, 2)
    require(axis < x.ndim - count)
    return rowwise(op, takes_empty=(axis, x.ndim) == (0, count + 2) and not is_shuffle)


@rule("F.layer_norm torch.layer_norm F.rms_norm torch.rms_norm")
def layer_norm(op: Op) -> Any:
    x, axis = first_scattered(op)
    shape = op["normalized_shape"]
    require(axis < x.ndim - (1 if isinstance(shape, int) else len(shape)))
    return rowwise(op)


@rule("torch.group_norm torch.instance_norm")
def sample_norm(op: Op) -> Any:
    x, axis = first_scattered(op)
    require(axis == 0)
    if not (running := op.written()):
        return rowwise(op, takes_empty=op.name == "group_norm")
    runner = runner_for(op, x)[0]
    require(len(running) == 2 and not any(isinstance(each, Split) or each.requires_grad for each in running))
    require(not runner.has_empty_piece() and x.numel() and _torch.is_eager())
    shares = Pieces(rows / len(x) for rows in runner.rows())
    op = op.replace(input=runner.cut(x, 0))
    results, statistics = unzipped(runner.run(op.like(_instance_norm, (shares, *op.args))))
    for target, value in zip(running, x.group.total(statistics), strict=True):
        target.copy_(send(value, target.device))
    return runner.join(results, 0)


def _instance_norm(share: float, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The result, and this piece's share of the new running statistics, which are means over the samples."""
    op = Op(torch.instance_norm, args, kwargs)
    mean, variance = op["running_mean"].clone(), op["running_var"].clone()
    result = op.replace(running_mean=mean, running_var=variance).run()
    return result, torch.stack([mean, variance]).to(torch.promote_types(mean.dtype, torch.float32)) * share


@rule("F.pad")
def pad(op: Op) -> Any:
    x, axis = first_scattered(op)
    amounts, start = op["pad"], 2 * (x.ndim - 1 - axis)
    require(not any(amounts[start : start + 2]))
    return rowwise(op, takes_empty=op["mode"] == "constant" or (axis, x.ndim) == (0, len(amounts) // 2 + 2))


@rule("F.unfold F.fold channel_shuffle prelu")
def by_sample(op: Op) -> Any:
    x, axis = first_scattered(op)
    batched = x.ndim >= {"unfold": 4, "fold": 3}.get(op.name, 0)
    require(batched and (axis == 0 or (op.name == "prelu" and axis > 1)))
    return rowwise(op)


@rule("F.grid_sample F.max_unpool1d F.max_unpool2d F.max_unpool3d")
def paired(op: Op) -> Any:
    runner, axis = runner_for(op, leader(op, op.tensors()))
    require(axis == 0)
    return runner.result(runner.cut_all(op, 0), 0)


@rule("F.affine_grid")
def affine_grid(op: Op) -> Any:
    theta, axis = first_scattered(op)
    size, runner = op["size"], runner_for(op, theta)[0]
    require(axis == 0 and not isinstance(size, Tensor) and size[0] == len(theta) and not runner.has_empty_piece())
    return rowwise(op.replace(size=runner.shapes(size, 0)))
