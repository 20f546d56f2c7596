"""Layers that treat each sample by itself: convolutions, norms, pooling, padding and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from abreast import _kernels, functional
from abreast._dispatch.rules import Rule
from abreast._dispatch.shell import version_of
from abreast._ops.op import Op
from abreast._ops.over_rows import over_rows
from abreast._split.memory import assign
from abreast._split.partition import Partition
from abreast._split.pieces import Frame, Pieces, first_spread, leader, led_by, rowwise, rowwise_if_filled
from abreast._split.rules.products import cast_once
from abreast._split.tensor import Decline, Split, aliased, is_spread

rule = Split.rules.family

CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"


@rule(CONVOLUTIONS)
def convolution(op: Op) -> Any:
    """Convolutions, also with the batch folded into `groups`."""
    x, weight, bias = op.args[0], op.arg(1, "weight"), op.arg(2, "bias")
    if x.ndim != weight.ndim:
        raise Decline
    if is_spread(x) and x.axis == 0:
        return rowwise(cast_once(op, 1, "weight"))
    groups = op.arg(6, "groups", 1)
    if groups == 1 and is_spread(x) and len(x) > 1:  # Split along channels or space, after a wrong guess.
        frame = Frame(op, x.group, op.transform.partition(x.group, len(x)))
        return frame.result(op.replace(0, "input", frame.cut(x, 0)), 0)
    # Each slot takes whole groups: their input channels, their weights and their output channels.
    lead, axis = (x, 1) if is_spread(x) else (weight, 0)
    if not is_spread(lead) or lead.axis != axis or lead.shape[axis] % groups:
        raise Decline
    each = lead.shape[axis] // groups
    if any(length % each for _, length in lead.partition.runs) or x.shape[1] % groups or weight.shape[0] % groups:
        raise Decline
    by_group = Partition.of((slot, length // each) for slot, length in lead.partition.runs)
    outputs = weight.shape[1] if "transpose" in op.name else weight.shape[0] // groups
    inputs, weights, results, counts = (
        Frame(op, lead.group, by_group.stretched(size))
        for size in (x.shape[1] // groups, weight.shape[0] // groups, outputs, 1)
    )
    if counts.has_empty_piece():
        raise Decline
    op = op.replace(0, "input", inputs.cut(x, 1)).replace(1, "weight", weights.cut(weight, 0))
    if bias is not None:
        op = op.replace(2, "bias", results.cut(bias, 0))
    return results.result(op.replace(6, "groups", Pieces(counts.rows())), 1)


PER_SAMPLE = (_kernels.convolution, *(getattr(functional, name) for name in functional.__all__))


def sample_axes(op: Op) -> range:
    """For one of `PER_SAMPLE`: the axes of the input that count the samples of each weight."""
    x, weight = op.args[:2]
    return range(1, x.ndim - 1 if op.func is functional.linear else 1 + (x.ndim == weight.ndim))


@rule("", *PER_SAMPLE)
def per_sample(op: Op) -> Any:
    """`abreast.functional`: each device gets its own samples, and only their weights if those are split too."""
    x, weight, bias = op.args[:3]
    if is_spread(x) and x.axis in sample_axes(op) and not (is_spread(weight) and weight.axis == 0):
        return rowwise(op)
    frame, _ = led_by(op, leader(op, (each for each in (x, weight, bias) if is_spread(each) and each.axis == 0)))
    cut = frame.cut(x, 0), frame.cut(weight, 0), bias if bias is None or bias.ndim < 2 else frame.cut(bias, 0)
    return frame.result(op.like(args=(*cut, *op.args[3:])), 0)


@rule("", over_rows)
def by_rows(op: Op) -> Any:
    """Any rule of an Ensemble's, where its members are split over the devices."""
    function, rows, shared = op.args
    lead = next((x for x in rows if is_spread(x) and x.axis == 0), None)
    if lead is None or led_by(op, lead)[0].has_empty_piece():
        with op.transform.listening():
            return function(rows, shared)
    frame = led_by(op, lead)[0]
    # What `cut` gives for a tensor that is not split in the same way must not be written.
    unaligned = [x for x in op.written() if not (isinstance(x, Split) and x.lines_up_with(lead))]
    copies = {id(x): lead.with_parts([piece.clone() for piece in frame.cut(x, 0)]) for x in unaligned}
    columns = [frame.cut(copies.get(id(x), x), 0) for x in rows]
    results = frame.run(op.like(function, (columns, shared), {}), random=op.is_random())
    if results[0] is None:
        return None
    for x in unaligned:
        assign(x, copies[id(x)].full_tensor(), unseen=not version_of(copies[id(x)]))

    def joined(pieces: Sequence[Tensor]) -> Tensor:
        for x, own in zip(rows, columns, strict=True):
            if pieces[0] is own[0]:
                return x
            if isinstance(x, Split) and aliased(pieces[0], own[0]):
                return lead.with_parts(pieces).viewing(x)
        return lead.with_parts(pieces)

    return list(map(joined, zip(*results, strict=True)))


def _pools(rank: int) -> str:
    kinds = "F.avg_pool{0}d F.max_pool{0}d F.adaptive_avg_pool{0}d F.adaptive_max_pool{0}d F.lp_pool{0}d"
    return f"{kinds} F.max_pool{{0}}d_with_indices F.adaptive_max_pool{{0}}d_with_indices".format(rank)


# How many of the last axes each operator works on. Any axis before those is a batch axis.
_TRAILING = {
    _pools(1): 1,
    _pools(2): 2,
    _pools(3): 3,
    "pixel_shuffle pixel_unshuffle": 3,
    "tril triu linalg.inv linalg.det linalg.slogdet linalg.cholesky linalg.matrix_exp inverse det logdet": 2,
}


def _spatial(op: Op, count: int) -> Any:
    """Run on the last `count` axes. Torch's kernels take an empty batch, but no other empty axis."""
    x, axis = first_spread(op)
    return rowwise(op) if (axis, x.ndim) == (0, count + 2) and "shuffle" not in op.name else rowwise_if_filled(op)


def _trailing(count: int) -> Rule:
    def trailing(op: Op) -> Any:
        """Pooling, and others that work on the last axes."""
        x, axis = first_spread(op)
        return _spatial(op, count) if axis < x.ndim - count else NotImplemented

    return trailing


for _names, _count in _TRAILING.items():
    rule(_names)(_trailing(_count))


@rule("F.layer_norm torch.layer_norm F.rms_norm torch.rms_norm")
def layer_norm(op: Op) -> Any:
    x, axis = first_spread(op)
    shape = op.arg(1, "normalized_shape")
    return rowwise(op) if axis < x.ndim - (1 if isinstance(shape, int) else len(shape)) else NotImplemented


@rule("torch.group_norm torch.instance_norm")
def sample_norm(op: Op) -> Any:
    _, axis = first_spread(op)
    if axis != 0 or op.written():
        raise Decline
    return rowwise_if_filled(op) if op.name == "instance_norm" else rowwise(op)


@rule("F.pad")
def pad(op: Op) -> Any:
    x, axis = first_spread(op)
    amounts, start = op.arg(1, "pad"), 2 * (x.ndim - 1 - axis)
    if any(amounts[start : start + 2]):
        raise Decline
    return rowwise(op) if op.arg(2, "mode", "constant") == "constant" else _spatial(op, len(amounts) // 2)


@rule("F.interpolate")
def interpolate(op: Op) -> Any:
    x, axis = first_spread(op)
    return _spatial(op, x.ndim - 2) if axis < 2 else NotImplemented


@rule("F.unfold F.fold channel_shuffle prelu")
def by_sample(op: Op) -> Any:
    x, axis = first_spread(op)
    batched = x.ndim >= {"unfold": 4, "fold": 3}.get(op.name, 0)
    return rowwise(op) if batched and (axis == 0 or (op.name == "prelu" and axis > 1)) else NotImplemented


@rule("F.grid_sample F.max_unpool1d F.max_unpool2d F.max_unpool3d")
def paired(op: Op) -> Any:
    frame, axis = led_by(op, leader(op, op.tensors()))
    return frame.result(frame.cut_all(op, 0), 0) if axis == 0 else NotImplemented


@rule("F.affine_grid")
def affine_grid(op: Op) -> Any:
    theta, axis = first_spread(op)
    size, frame = op.arg(1, "size"), led_by(op, theta)[0]
    if axis != 0 or isinstance(size, Tensor) or size[0] != len(theta) or frame.has_empty_piece():
        raise Decline
    return rowwise(op.replace(1, "size", frame.shapes(size, 0)))
