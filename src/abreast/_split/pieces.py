"""The steps of a rule: cut the operands to match one split tensor, the lead, run on each slot, and join the results.

A rule puts `Pieces` in the place of each argument that differs between slots. Every other tensor is sent whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import Decline, require
from abreast._explain.report import note_fallback
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, rebuild
from abreast._ops.signatures import dim_parameters
from abreast._split.group import Group
from abreast._split.later import Column, entries, unzipped
from abreast._split.partition import Partition
from abreast._split.tensor import Split, aliased, from_pieces, is_scattered

#: Decorators that register a rule. One of `rule` runs only if an operand is scattered, and one of `always` in any case.
rule, always = Split.rules.family, partial(Split.rules.family, always=True)


class Pieces(list[Any]):
    """An argument's value on each slot."""


def as_operand(values: Sequence[Any]) -> Sequence[Any]:
    """`Pieces(values)`, without waiting for those that have yet to be computed."""
    return values if type(values) is Column else Pieces(values)


class PieceRunner:
    """Runs an operation on each slot of `partition`. It cuts operands to those slots' rows, and joins the results."""

    __slots__ = ("group", "op", "partition", "slots")

    def __init__(self, op: Op, group: Group, partition: Partition) -> None:
        self.op, self.group, self.partition, self.slots = op, group, partition, group.slots(partition)

    def rows(self) -> list[int]:
        return [self.partition.rows.get(slot, 0) for slot in self.slots]

    def has_empty_piece(self) -> bool:
        return self.group.has_empty_piece(self.partition)

    def shapes(self, shape: Sequence[int], axis: int) -> Pieces:
        """The shape of each piece of a tensor of `shape` that is split on `axis`."""
        before, after = tuple(shape[:axis]), tuple(shape[axis + 1 :])
        return Pieces([(*before, rows, *after) for rows in self.rows()])

    def cut(self, tensor: Tensor, axis: int) -> Sequence[Any]:
        """Each slot's rows of `tensor`, along `axis`. Unless it is split so already, these are read-only copies."""
        if isinstance(tensor, Split):
            is_same = tensor.axis == axis and (tensor.partition is self.partition or self._has_runs(tensor.partition))
            if is_same and tensor.group is self.group:
                tensor.used = True
                return as_operand(tensor.pieces)
            if tensor.axis == axis and (pieces := self.group.pieces_of(tensor, self.partition)) is not None:
                tensor.used = True
                return Pieces(pieces)
        elif not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise Decline
        require(0 <= axis < tensor.ndim and tensor.shape[axis] == self.partition.total)
        group, partition, transform = self.group, self.partition, self.op.transform
        if isinstance(tensor, Split):
            return Pieces(group.scatter(self._plain(tensor, "split anew"), axis, partition, transform))
        key = group, axis, partition
        return transform.copies.get(tensor, key, lambda: Pieces(group.scatter(tensor, axis, partition, transform)))

    def _has_runs(self, other: Partition) -> bool:
        """Whether one of the partitions is a `Reordered` that the other was read from."""
        is_candidate = other.is_on_host != self.partition.is_on_host and other.rows == self.partition.rows
        return is_candidate and self.op.transform.waited and other.runs == self.partition.runs

    def cut_all(self, op: Op, axis: int) -> Op:
        """`op`, with every tensor among its arguments cut along `axis`."""
        args, kwargs = map_operands(lambda tensor: self.cut(tensor, axis), (op.args, op.kwargs))
        return op.like(op.func, args, kwargs)

    def broadcast(self, tensor: Any, from_end: int) -> Any:
        """`cut` along the axis that is `from_end` from the end, unless the tensor is broadcast along it."""
        if not isinstance(tensor, Tensor):
            return tensor
        axis = tensor.ndim - from_end
        if axis < 0 or (tensor.shape[axis] == 1 and self.partition.total != 1):
            return tensor
        return self.cut(tensor, axis)

    def replicate(self, tensor: Tensor, *, opaque: bool = False) -> Pieces:
        """All of `tensor`, on each slot. `opaque` code may write through `.data`, so it gets no snapshot."""
        if isinstance(tensor, Split):
            tensor = self._plain(tensor, "sent whole to each device")
        tensor, transform = self.group.shared(tensor, self.op.transform), self.op.transform
        if self.group.staged:  # The pipeline copies it. It must see the very parameter, to tell the operation's stage.
            return Pieces([tensor] * len(self.slots))
        devices = [self.group.devices[slot] for slot in self.slots]
        if opaque:
            return Pieces([transform.replica(tensor, device) for device in devices])
        return Pieces(transform.replicas(tensor, devices, self.op))

    def _plain(self, tensor: Split, how: str) -> Tensor:
        if tensor.axis is None:
            tensor.used = True
            return tensor.pieces[0]
        note_fallback(self.op.name, f"an operand was gathered and {how}")
        return tensor.full_tensor(tensor.group.device_near(0, tensor.pieces))

    def _each(self, value: Any) -> Sequence[Any] | None:
        """An argument's value on each slot, or None if it is the same on all."""
        kind = type(value)
        if kind is Pieces or kind is Column:
            return entries(value)
        if isinstance(value, Tensor):
            return self.replicate(value)
        if kind is tuple or kind is list:
            columns = [self._each(item) for item in value]
            if any(columns):
                filled = [column or [item] * len(self.slots) for column, item in zip(columns, value, strict=True)]
                return [kind(row) for row in zip(*filled, strict=True)]
        return None

    def run(self, op: Op, *, random: bool = False) -> Sequence[Any]:
        """The result of `op` on each slot."""
        count = len(self.slots)
        args = list(zip(*[self._each(value) or [value] * count for value in op.args], strict=True))
        kwargs = [op.kwargs] * count
        for name, value in op.kwargs.items():
            if column := self._each(value):
                kwargs = [{**others, name: item} for others, item in zip(kwargs, column, strict=True)]
        require(not random or op.kwargs.get("generator") is None)
        return self.group.run(op.func, self.slots, args, kwargs, random)

    def join(self, results: Sequence[Any], axis: int, operands: Sequence[Any] = ()) -> Any:
        """One result from those of the slots, with each tensor split along `axis`.

        A tensor may be a view of one of `operands`, by default of the operation's first argument.
        """
        first = results[0]
        if not isinstance(first, Tensor):
            return rebuild(first, [self.join(column, axis) for column in unzipped(results)])
        for x in operands or self.op.args[:1]:
            if isinstance(x, Split) and aliased(first, x.pieces[0]):
                return x if first is x.pieces[0] else from_pieces(self.group, axis, self.partition, results).viewing(x)
        return from_pieces(self.group, axis, self.partition, results)

    def result(self, op: Op, axis: int, *, random: bool = False) -> Any:
        return self.join(self.run(op, random=random), axis)


def on_each(x: Split, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Sequence[Any]:
    """`func(piece, *args, **kwargs)` for each piece of `x`. Of `args`, the first may be `Pieces`."""
    if args and type(args[0]) is Pieces:
        rows = [(piece, own, *args[1:]) for piece, own in zip(entries(x.pieces), args[0], strict=True)]
    else:
        rows = [(piece, *args) for piece in entries(x.pieces)]
    return x.group.run(func, x.slots, rows, [kwargs] * len(rows))


def same_on_each(op: Op) -> Sequence[Any]:
    """`op` on each piece of its first argument, which is its only tensor."""
    return on_each(op.args[0], op.func, *op.args[1:], **op.kwargs)


def runner_for(op: Op, lead: Any) -> tuple[PieceRunner, int]:
    """The runner for the slots of `lead`, and its split axis. Declines unless it is scattered."""
    if not isinstance(lead, Split) or lead.axis is None:
        raise Decline
    return PieceRunner(op, lead.group, lead.partition), lead.axis


def leader(op: Op, candidates: Iterable[Any]) -> Split:
    """The operand that the others are cut to match: the one that is written, or else the largest scattered one."""
    found = [tensor for tensor in op.written() or candidates if is_scattered(tensor)]
    require(found)
    return found[0] if len(found) == 1 else max(found, key=Split.numel)  # type: ignore[return-value, arg-type]


def rowwise(op: Op, axis: int | None = None, *, random: bool = False, takes_empty: bool = True) -> Any:
    """Run `op` on each piece of its first argument. The results are split along `axis`, by default the same one.

    `takes_empty` is False for a kernel that goes wrong on a piece with no rows.
    """
    runner, own = runner_for(op, op.args[0])
    if not takes_empty and runner.has_empty_piece():
        raise Decline
    op = op.like(args=(runner.cut(op.args[0], own), *op.args[1:]))
    return runner.join(runner.run(op, random=random), own if axis is None else axis)


def first_scattered(op: Op) -> tuple[Split, int]:
    """The first argument and its split axis. Declines unless it is scattered."""
    x = op.args[0] if op.args else None
    if not isinstance(x, Split) or x.axis is None:
        raise Decline
    return x, x.axis


def dims_of(dim: Any, ndim: int) -> list[int]:
    """A `dim` argument as a list of axes. None and () mean all. Declines a bad one, so that torch raises its error."""
    dims = list(dim) if isinstance(dim, (tuple, list)) else [] if dim is None else [dim]
    require(all(type(each) is int and -ndim <= each < ndim for each in dims))
    return [each % ndim for each in dims] or list(range(ndim))


def named_dims(op: Op) -> list[int]:
    """The axes that an operator such as `sort`, `roll` or `diagonal` works along."""
    return [axis for name in dim_parameters(op.func) for axis in dims_of(op[name], op.args[0].ndim)]
