"""Refuses indices that count from a rank's own first row, under `batch="local"`.

The model sees the joined batch, in which every rank's index 0 means the first row of rank 0. Class labels, token ids
and indices that count through the whole batch are integers too, and are right. So integer arguments are followed
through the model, and judged where they pick or pool rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast._core import private
from abreast._core.call import current_call
from abreast._core.op import Op
from abreast._core.report import user_line
from abreast._core.tree import leaves, tensors_in
from abreast._distributed.lookups import Lookup, lookups
from abreast._distributed.places import MOVES, Run, Watching, verb
from abreast._distributed.world import World
from abreast._split.partition import Partition
from abreast._split.scope import current_scope
from abreast._split.tensor import Split, is_spread

_ARITHMETIC = frozenset("add sub mul div truediv floordiv floor_divide mod remainder fmod floor round abs".split())
# These take only their values from the first operand. The others say where.
_PICKING = frozenset("getitem index_select masked_select gather take_along_dim repeat_interleave".split())
_FIRST_ONLY = _PICKING | {"to", "type_as", "view_as", "reshape_as", "expand_as", "masked_fill"}


@dataclass(frozen=True)
class Origin:
    """The argument that a tensor's values come from."""

    name: str
    world: World
    #: Who has which rows of each argument of that call.
    partitions: Sequence[Partition]
    #: The uses, by argument and line, that have been seen to be no rank's own indices. They are not checked again.
    cleared: set[Any]
    #: What this rank passed; None if arithmetic has changed the values since.
    passed: Tensor | None


class Followed(Split):
    """A split tensor that has an origin. Being of a subclass, it is asked first, also outside a call."""

    origin: Origin | None = None

    @classmethod
    def dispatch_op(cls, op: Op) -> Any:
        return follow(op, Split.dispatch_op)

    def rebuilder(self) -> Callable[[Sequence[Tensor]], Split]:
        build, origin = super().rebuilder(), self.origin
        return lambda pieces: mark(build(pieces), origin)  # type: ignore[return-value]


#: The origins of plain tensors.
whole_origins = WeakIdKeyDictionary()


def are_integers(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def origin_of(tensor: Any) -> Origin | None:
    if isinstance(tensor, Split):
        return tensor.origin if isinstance(tensor, Followed) else None
    return whole_origins.get(tensor) if isinstance(tensor, Tensor) else None


def mark(tensor: Tensor, origin: Origin | None) -> Tensor:
    if type(tensor) is Followed or (type(tensor) is Split and origin is not None):
        tensor.__class__, vars(tensor)["origin"] = Followed, origin
    elif origin is None:
        whole_origins.pop(tensor, None)
    elif type(tensor) is Tensor:
        whole_origins[tensor] = origin
    return tensor


def may_meet(op: Op) -> bool:
    """Whether an operation for which torch has asked no split tensor could have an operand with an origin."""
    return op.func is torch.sparse_coo_tensor or len(whole_origins) > 0


def follow(op: Op, run: Run) -> Any:
    """Run `op`, having judged the indices that it looks rows up by. Its results inherit their origin."""
    operands, name = op.tensors(), verb(op)
    if not any(map(origin_of, operands)):
        return run(op)
    with private.no_modes():
        for lookup in lookups(op.respelled() if op.kwargs else op, name):
            if (origin := origin_of(lookup.index)) is not None:
                _judge(op.name, lookup, origin)
    origin = _inherited(name, operands)
    result = run(op)
    for y in tensors_in(result):
        if origin is not None and y.dtype != torch.bool:
            mark(y, origin)
        elif name in _ARITHMETIC:  # Perhaps in place.
            mark(y, None)
    return result


def _inherited(name: str, operands: list[Tensor]) -> Origin | None:
    if name in MOVES:
        return next(filter(None, map(origin_of, operands[:1] if name in _FIRST_ONLY else operands)), None)
    if name not in _ARITHMETIC or (origin := origin_of(operands[0])) is None:
        return None
    # With other integers, or other rows, it is a new quantity: `arange(B) * T + lengths` counts through the batch.
    if any(isinstance(x, Split) or not x.is_floating_point() or x.requires_grad for x in operands[1:]):
        return None
    return replace(origin, passed=None)


def run_watched(op: Op, whole: Op) -> Any:
    """Run `whole`, which is opaque code on the gathered operands of `op`, and follow indices into it."""
    operands = leaves((op.args, op.kwargs))
    if not any(map(origin_of, operands)):
        return whole.run()
    for operand, plain in zip(operands, leaves((whole.args, whole.kwargs)), strict=False):
        mark(plain, origin_of(operand))
    with Watching(follow):
        return whole.run()


class _Values(NamedTuple):
    """What a rank tells the others of its indices."""

    length: int
    largest: int
    #: Whether they go 0, 0, 1, 2, 2 and so on.
    are_groups: int


def _summary(index: Tensor | None, axis: int = 0) -> _Values:
    if index is None or not index.numel():
        return _Values(0, -1, True)
    first = torch.atleast_1d(index).movedim(axis, 0)
    first = first.reshape(len(first), -1)[:, 0].long()
    steps = first.diff()
    are_groups = (first[0] == 0) & ((steps == 0) | (steps == 1)).all()
    return _Values(len(first), *torch.stack([index.max().long(), are_groups.long()]).tolist())


def _rows(lookup: Lookup, origin: Origin) -> Partition | None:
    """Who has which rows of the axis that is looked into, if it is one of rows."""
    target = lookup.target
    if isinstance(target, Split) and target.axis == lookup.axis:
        return target.partition
    # A table may have the batch's length by chance. It cannot hold the rows unless they have been gathered.
    may_hold_rows = current_call() is None or current_scope().gathered
    if isinstance(target, torch.nn.Parameter) or not (may_hold_rows or (lookup.writes and not is_spread(target))):
        return None
    return next((partition for partition in origin.partitions if partition.total == lookup.size), None)


def _judge(operation: str, lookup: Lookup, origin: Origin) -> None:
    """Raise on every rank, or on none."""
    index, rows = lookup.index, _rows(lookup, origin)
    if (rows is None and not lookup.pools) or (use := (origin.name, operation, user_line())) in origin.cleared:
        return
    here: Tensor | None = index.pieces[0] if isinstance(index, Split) else index
    if not is_spread(index) and origin.passed is not None:  # Some of all ranks' values would tell nothing.
        here = None
    with private.no_interception():
        numbers = [*_summary(here, getattr(index, "axis", 0) or 0), *_summary(origin.passed)]
    theirs = origin.world.exchange(numbers, f"a check of {origin.name!r}")
    is_clear = False
    for start in (0, len(_Values._fields)):
        values = {rank: _Values(*row[start:][:3]) for rank, row in enumerate(theirs) if row[start]}
        if rows is not None and rows.total and any(rank != rows.runs[0][0] for rank in values):
            is_clear = True
            if all(own.largest < rows.rows.get(rank, 0) for rank, own in values.items()):
                raise _own_rows(operation, origin, rows)
        elif rows is None and len(values) > 1:
            is_clear = True
            groups = [own.largest + 1 for own in values.values()]
            are_groups = all(own.are_groups for own in values.values()) and lookup.size in (max(groups), sum(groups))
            if are_groups and sum(groups) < sum(own.length for own in values.values()):
                raise _own_groups(operation, origin, groups)
    if is_clear:
        origin.cleared.add(use)


def _own_rows(operation: str, origin: Origin, rows: Partition) -> ValueError:
    counts = [rows.rows.get(rank, 0) for rank in range(origin.world.size)]
    return ValueError(
        f"{operation} picks rows by {origin.name!r}, which seems to count from each rank's own first row. But with "
        f"batch='local' the model sees all {rows.total} rows, of which the ranks have {counts}. Before the call, add "
        f"the rows of the earlier ranks to {origin.name!r} ({sum(counts[: origin.world.rank])} on this rank), or make "
        "the indices inside the model, as with torch.randperm(len(x))."
    )


def _own_groups(operation: str, origin: Origin, groups: list[int]) -> ValueError:
    return ValueError(
        f"{operation} pools rows by {origin.name!r}, which numbers its {groups} groups from 0 on every rank. But with "
        "batch='local' the model sees all ranks' rows, and would pool their groups together. Before the call, add the "
        f"groups of the earlier ranks to {origin.name!r}. If they are classes that the ranks share, shuffle the rows."
    )
