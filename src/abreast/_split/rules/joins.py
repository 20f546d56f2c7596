"""Operators that join or repeat tensors. Along the split axis, each slot joins its own rows and nothing moves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.rules import require
from abreast._ops.op import Op
from abreast._split.gradients import JointIdentity
from abreast._split.partition import Partition
from abreast._split.pieces import PieceRunner, always, dims_of, first_scattered, leader, rowwise, rule, runner_for
from abreast._split.tensor import Split, from_pieces, is_scattered


@always("torch.cat torch.concat torch.concatenate")
def cat(op: Op) -> Any:
    given = list(op.args[0])
    tensors = [tensor for tensor in given if tensor.shape != (0,)]  # Torch skips these, whatever the others' shape.
    splits = [tensor for tensor in tensors if isinstance(tensor, Split)]
    require(splits and len({tensor.ndim for tensor in tensors}) == 1)
    require(not any(x.shape == (0,) and x.requires_grad for x in given))  # Torch gives such a one an empty gradient.
    (dim,) = dims_of(op["dim"], splits[0].ndim)
    if any(tensor.axis not in (None, dim) for tensor in splits):
        runner, axis = runner_for(op, leader(op, (tensor for tensor in splits if tensor.axis != dim)))
        result = runner.result(op.like(torch.cat, ([runner.cut(tensor, axis) for tensor in tensors], dim), {}), axis)
    else:
        require(not _share_a_slot(splits))
        result = _cat_rows(op, tensors, splits, dim)
    return result if len(tensors) == len(given) else result.to(_promoted(given))


def _promoted(tensors: Sequence[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def _share_a_slot(splits: Sequence[Split]) -> bool:
    return all(tensor.axis is None and tensor.slots == splits[0].slots for tensor in splits)


def _cat_rows(op: Op, tensors: Sequence[Tensor], splits: Sequence[Split], dim: int) -> Tensor:
    group = splits[0].group
    others = {(*tensor.shape[:dim], *tensor.shape[dim + 1 :]) for tensor in tensors}
    require(len(others) == 1 and all(tensor.group is group for tensor in splits))
    parts: dict[int, list[Tensor]] = {}
    runs: list[tuple[int, int]] = []
    for tensor in tensors:
        size = tensor.shape[dim]
        if isinstance(tensor, Split) and (tensor.axis is not None or group.is_one_process):
            tensor.used, slots, pieces = True, tensor.slots, tensor.pieces
            runs += [(slots[0], size)] if tensor.axis is None else tensor.partition.runs
        else:
            alike = (other.partition for other in splits if other.axis == dim and other.shape[dim] == size)
            runner = PieceRunner(op, group, next(alike, None) or op.transform.partition(group, size))
            slots, pieces = runner.slots, runner.cut(tensor, dim)
            runs += runner.partition.runs
        for slot, piece in zip(slots, pieces, strict=True):
            parts.setdefault(slot, []).append(piece)
    partition = Partition.of(runs)
    require(partition.total)
    dtype = _promoted(tensors)
    joined = [torch.cat(parts[slot], dim).to(dtype) for slot in group.slots(partition)]
    is_uneven = len(joined) > 1 and any(len(parts[slot]) < len(tensors) for slot in group.slots(partition))
    if is_uneven and any(piece.requires_grad for piece in joined) and _torch.is_eager():
        # A slice may drop all the pieces that an operand went into. Its gradient is then zero, and not None.
        joined = JointIdentity.apply(tuple, *joined)
    return from_pieces(group, dim, partition, joined)


@always("torch.stack")
def stack(op: Op) -> Any:
    tensors = list(op.args[0])
    require(len({tensor.shape for tensor in tensors}) == 1)
    (dim,) = dims_of(op["dim"], tensors[0].ndim + 1)
    if not any(map(is_scattered, tensors)):
        require(not _share_a_slot([tensor for tensor in tensors if isinstance(tensor, Split)]))
        return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
    runner, axis = runner_for(op, leader(op, tensors))
    return runner.result(op.like(torch.stack, ([runner.cut(t, axis) for t in tensors], dim), {}), axis + (dim <= axis))


@always("torch.hstack torch.vstack")
def hstack(op: Op) -> Any:
    require(all(tensor.ndim >= 2 for tensor in op.args[0]))
    return torch.cat(op.args[0], int(op.name == "hstack"))


def _repartitioned(op: Op, x: Split, axis: int, partition: Partition) -> Any:
    """Run `op` on each piece of `x`. The result is split by `partition`, and not as `x` is."""
    runner, own = runner_for(op, x)
    require(partition.total)
    return from_pieces(x.group, axis, partition, runner.run(op.replace(input=runner.cut(x, own))))


@rule("Tensor.repeat tile")
def repeat(op: Op) -> Any:
    x, axis = first_scattered(op)
    times = op.listed("dims" if op.name == "tile" else "repeats")
    require(all(type(count) is int for count in times))
    from_end = x.ndim - axis
    partition = x.partition.repeated(times[-from_end] if len(times) >= from_end else 1)
    return _repartitioned(op, x, max(len(times), x.ndim) - from_end, partition)


@rule("repeat_interleave")
def repeat_interleave(op: Op) -> Any:
    x, axis = first_scattered(op)
    times, dim = op["repeats"], op["dim"]
    require(times is not None and (dim is not None or x.ndim <= 1))
    if dims_of(dim, x.ndim) != [axis]:
        return rowwise(op)
    require(type(times) is int and op.kwargs.get("output_size") is None)
    return _repartitioned(op, x, axis, x.partition.stretched(times))


@rule("flip")
def flip(op: Op) -> Any:
    x, axis = first_scattered(op)
    flips_rows = (dims := op.listed("dims")) and axis in dims_of(dims, x.ndim)
    return _repartitioned(op, x, axis, x.partition.reversed() if flips_rows else x.partition)
