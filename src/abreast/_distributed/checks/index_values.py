"""Tells from their values whether indices count from each rank's own first row. It raises on every rank, or on none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._distributed.checks.operations import Lookup
from abreast._distributed.world import World
from abreast._explain.report import user_line, warn_once
from abreast._split.partition import Partition
from abreast._split.tensor import Split, is_scattered

_MEANT = "say so by passing the tensor through abreast.gather, in the model, before it is used."


@dataclass(frozen=True)
class Origin:
    """The argument that a tensor's values come from."""

    name: str
    world: World
    #: Who has which rows of each argument of that call.
    partitions: Sequence[Partition]
    #: The uses, by argument and line, that have passed their check. They are not checked again.
    checked: set[Any]
    #: What this rank passed; None if arithmetic has changed the values since.
    passed: Tensor | None
    #: The operations by which the model may have counted its groups.
    counted: list[str] = field(default_factory=list)

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        return self.world.exchange(numbers, f"a check of {self.name!r}")


class _Values(NamedTuple):
    """What a rank tells the others of its indices."""

    length: int
    largest: int
    #: Whether they go 0, 0, 1, 2, 2 and so on.
    are_groups: int


def _summary(index: Tensor | None, axis: int = 0) -> _Values:
    with _torch.no_interception():
        if index is None or not index.numel():
            return _Values(0, -1, True)
        first = torch.atleast_1d(index).movedim(axis, 0)
        first = first.reshape(len(first), -1)[:, 0].long()
        steps = first.diff()
        are_groups = (first[0] == 0) & ((steps == 0) | (steps == 1)).all()
        return _Values(len(first), *torch.stack([index.max().long(), are_groups.long()]).tolist())


def _by_rank(x: Any) -> Partition | None:
    """Which rank has each row. In a pipeline, a rank has several pieces."""
    return x.group.by_rank(x.partition) if is_scattered(x) else None


def _own(x: Split) -> Tensor:
    return x.pieces[0] if x.axis is None else x.group.own_piece(x.pieces, x.axis, x.partition)


def _rows(lookup: Lookup, origin: Origin, is_table: bool) -> Partition | None:
    """Who has which rows of the axis that is looked into, if it is one of rows."""
    target = lookup.target
    if isinstance(target, Split) and target.axis == lookup.axis:
        return _by_rank(target)
    # A plain table such as `eye(len(x))` has the batch's rows. Indices with several axes are tokens or positions.
    if isinstance(target, torch.nn.Parameter) or (is_table and (is_scattered(target) or lookup.indices.ndim != 1)):
        return None
    return next((partition for partition in origin.partitions if partition.total == lookup.size), None)


def check_lookup(operation: str, lookup: Lookup, origin: Origin, may_have_gathered: bool) -> None:
    """Refuse indices that all lie within their own rank's number of rows, or that number its groups from 0."""
    index, target = lookup.indices, lookup.target
    # Before any gather, the batch's rows can only be on a split axis, or in a plain tensor that is being written.
    may_hold_rows = getattr(target, "axis", None) == lookup.axis or (lookup.writes and not is_scattered(target))
    is_table = not may_hold_rows and not may_have_gathered
    rows = _rows(lookup, origin, is_table)
    if (rows is None and not lookup.pools) or (use := (origin.name, operation, user_line())) in origin.checked:
        return
    here: Tensor | None = _own(index) if isinstance(index, Split) else index
    # A selection from all ranks' values would not show how this rank counts.
    if not is_scattered(index) and origin.passed is not None:
        here = None
    theirs = origin.exchange([*_summary(here, getattr(index, "axis", 0) or 0), *_summary(origin.passed)])
    can_tell = False
    for start in (0, len(_Values._fields)):  # The indices as they are now, and as they were passed.
        values = {rank: _Values(*row[start:][:3]) for rank, row in enumerate(theirs) if row[start]}
        if rows is not None and rows.total and any(rank != rows.runs[0][0] for rank in values):
            can_tell = True
            if all(own.largest < rows.rows.get(rank, 0) for rank, own in values.items()):
                error = _own_rows(operation, origin, rows)
                reach_the_end = all(0 < own.largest == rows.rows[rank] - 1 for rank, own in values.items())
                if reach_the_end or not (is_table or _may_be_classes(lookup, rows)):
                    raise error
                if not is_table:
                    warn_once(f"Unless they are labels: {error}", category=UserWarning)
        elif rows is None and len(values) > 1:
            can_tell = True
            groups = [own.largest + 1 for own in values.values()]
            if _are_groups(list(values.values())) and lookup.size in (max(groups), sum(groups)):
                message = f"{operation} pools rows by {_own_groups(origin, groups)}"
                # Sorted labels look the same. But the number of classes is fixed, and no argument has a row for each.
                has_rows = any(each.rows == dict(zip(values, groups, strict=True)) for each in origin.partitions)
                if origin.counted or has_rows or lookup.size == sum(groups):
                    raise ValueError(message)
                warn_once(message, category=UserWarning)
    if can_tell:
        origin.checked.add(use)


def _may_be_classes(lookup: Lookup, rows: Partition) -> bool:
    """Whether the axis could be one of classes, which has the batch's length by chance."""
    target = lookup.target
    if _by_rank(lookup.indices) is not rows or getattr(target, "axis", None) == lookup.axis:
        return False
    return lookup.writes or lookup.axis > 0


def _are_groups(values: list[_Values]) -> bool:
    """Whether the values number groups of rows. If every row has a number of its own, they are more likely labels."""
    return all(own.are_groups for own in values) and any(own.largest + 1 < own.length for own in values)


def check_masks(operation: str, numbers: Tensor, origin: Origin) -> None:
    """Warn of masks that are made from numbers of groups. Sorted labels look the same, and masks need not pool."""
    if not isinstance(numbers, Split) or (numbers.axis, numbers.ndim) != (0, 1) or numbers.is_floating_point():
        return
    if (use := (origin.name, operation, user_line())) in origin.checked:
        return
    values = [_Values(*row) for row in origin.exchange(_summary(_own(numbers))) if row[0]]
    if len(values) > 1 and (groups := [own.largest + 1 for own in values]) != [1] * len(values):
        origin.checked.add(use)
        if _are_groups(values):
            warn_once(f"{operation} may single rows out by {_own_groups(origin, groups)}", category=UserWarning)


def error_if_local(operation: str, origin: Origin) -> ValueError | None:
    """For values that cannot be followed further: the error, if they are a permutation or offsets of a rank's rows."""
    if origin.passed is None or origin.passed.ndim != 1 or origin.name in origin.checked:
        return None
    with _torch.no_interception():
        values, rank = origin.passed.tolist(), origin.world.rank
    counts = [partition.rows.get(rank, 0) for partition in origin.partitions]
    # Two labels are often 0 and 1 by chance, so a permutation needs three values.
    is_permutation = len(values) > 2 and sorted(values) == list(range(len(values)))
    are_offsets = values[:1] == [0] and sorted(values) == values and len(values) > 1
    fits = [(is_permutation and n == len(values)) or (are_offsets and n == values[-1] != len(values)) for n in counts]
    if len(theirs := [row for row in origin.exchange([len(values), *fits]) if row[0]]) > 1:
        for index, partition in enumerate(origin.partitions, 1):
            if all(row[index] for row in theirs):
                return _own_rows(operation, origin, partition)
        origin.checked.add(origin.name)
    return None


def warn_of_shared(name: str, values: Tensor, rows: Partition, checked: set[Any]) -> None:
    """For integers that the ranks share: warn, at first sight, of a permutation or edges of one rank's rows."""
    if name in checked:
        return
    checked.add(name)
    counts, are_edges = set(rows.rows.values()), values.ndim == 2 and 2 in values.shape
    if len(rows.rows) < 2 or len(counts) > 1 or (count := counts.pop()) < 3 or not values.numel():
        return
    is_shuffled = values.shape == (count,) and len(values.unique()) == count and bool((values.diff() < 0).any())
    if (are_edges or is_shuffled) and values.max() == count - 1:
        warn_once(
            f"{name!r} is shared by the ranks, and may count a rank's own {count} rows. With batch='local' the model "
            f"sees all {rows.total}, so it would reach only those of rank 0. If so, give its axis in dims, and add "
            "the rows of the earlier ranks to it.",
            category=UserWarning,
        )


def _own_rows(operation: str, origin: Origin, rows: Partition) -> ValueError:
    counts, operation = origin.world.counts(rows), "Indexing" if operation.endswith("item__") else operation
    return ValueError(
        f"{operation} takes {origin.name!r}, which seems to count from each rank's own first row. But with "
        f"batch='local' the model sees all {rows.total} rows, of which the ranks have {counts}. Before the call, add "
        f"the rows of the earlier ranks to {origin.name!r} ({sum(counts[: origin.world.rank])} on this rank), or make "
        "the indices inside the model, as with torch.randperm(len(x)). "
        f"If the values are meant as they are, {_MEANT}"
    )


def _own_groups(origin: Origin, groups: list[int]) -> str:
    return (
        f"{origin.name!r}, which numbers its {groups} groups from 0 on every rank. But with "
        "batch='local' the model sees all ranks' rows, and would pool their groups together. Before the call, add the "
        f"groups of the earlier ranks to {origin.name!r}. If they are classes that the ranks share, {_MEANT}"
    )
