"""Makes one outcome of what `per_device` code has returned and assigned on each device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from abreast._devices import send
from abreast._explain.report import warn_once
from abreast._split.pieces import Frame
from abreast._split.tensor import Split, aliased, from_pieces
from abreast._state.batch_axis import row_axes
from abreast._state.join import Column, Join
from abreast._state.objects import ResultMap
from abreast._state.tree import leaves


def _row_axis(pieces: Sequence[Tensor], frame: Frame, lead: Split) -> int | None:
    """The axis on which each of `pieces` has its slot's rows, if that is clear."""
    axes = row_axes([piece.shape for piece in pieces], frame.rows())
    if lead.axis in axes:
        return lead.axis
    # One piece's shape cannot show that the rows have moved to another axis.
    return axes[0] if len(axes) == 1 and lead.group.is_local else None


def join_results(results: list[Any], frame: Frame, lead: Split, splits: list[Split], name: str) -> Any:
    def refuse(what: str) -> NoReturn:
        raise frame.op.transform.refusal(
            f"{name} is marked per_device, but returned {what}. Work it out outside the marked code."
        )

    def join(pieces: Column) -> Any:
        if not isinstance(first := pieces[0], Tensor):
            if isinstance(first, (int, float)) and len(set(map(repr, pieces))) > 1:
                refuse(f"a number that differs between devices: {list(pieces)}")
            return first
        if (axis := _row_axis(pieces, frame, lead)) is None:
            raise frame.op.transform.refusal(
                f"{name} is marked per_device, but from {frame.rows()} rows it returned shapes "
                f"{[tuple(piece.shape) for piece in pieces]}. Each result must keep a row for each row of the batch; "
                "reduce outside the marked code."
            )
        base = next((x for x in splits if aliased(first, x.pieces[0])), None)
        if base is not None and first is base.pieces[0]:
            return base
        result = from_pieces(lead.group, axis, lead.partition, pieces)
        return result if base is None else result.viewing(base)

    return Join(join, lambda values: refuse(f"a {type(values[0]).__name__} with other items on each device"))(results)


def join_attribute(frame: Frame, lead: Split, splits: list[Split], name: str, key: str, values: list[Any]) -> Any:
    """An attribute with a row for each row is joined as a result is. Any other must be the same on all devices."""
    columns = [leaves(value, ResultMap) for value in values]
    is_regular = len(values) == len(frame.slots) and len(set(map(len, columns))) == 1 and columns[0]
    has_rows = is_regular and all(_row_axis(each, frame, lead) is not None for each in zip(*columns, strict=True))
    if has_rows and not (len(values) > 1 and _are_same(columns)):
        return join_results(values, frame, lead, splits, name)
    numbers = {repr(value) for value in values if isinstance(value, (int, float))}
    if len(numbers) > 1 or not _are_same(columns):
        warn_once(
            f"{name} is marked per_device, but its {key} came out differently on each device, and the first one's is "
            "kept. Set it outside the marked code.",
            category=UserWarning,
        )
    return values[0]


def _are_same(columns: list[list[Tensor]]) -> bool:
    return all(
        len(other) == len(columns[0])
        and all(x.shape == y.shape and x.equal(send(y, x.device)) for x, y in zip(columns[0], other, strict=True))
        for other in columns[1:]
    )
