"""Takes some rows of the batch from a call's arguments, and describes their sizes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._state.batch_axis import Batch, MemberAxis
from abreast._state.tree import TreeMap, leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def rows_of(arguments: Arguments) -> int:
    """The batch size, or 0 if no tensor has an axis."""
    return Batch(arguments).size() or 0


def part_of(arguments: Arguments, slicer: TreeMap, rows: slice) -> Arguments:
    """Some rows of the batch. `slicer` cuts the tensors, and a list with an item for each row is cut too."""
    batch = Batch(arguments)
    total, tensors = batch.size(), {id(x) for x, _ in batch.with_rows()}

    def cut(value: Any) -> Any:
        is_list = isinstance(value, list) and not isinstance(value, MemberAxis)
        is_per_row = is_list and len(value) == total and tensors.isdisjoint(map(id, value))
        return value[rows] if is_per_row else slicer(value)

    return tuple(map(cut, arguments[0])), {name: cut(value) for name, value in arguments[1].items()}


def first_rows(arguments: Arguments, count: int) -> Arguments:
    """A smaller batch, for measuring."""
    batch = {id(x): take_rows(x, slice(0, count), axis) for x, axis in Batch(arguments).with_rows()}
    return part_of(arguments, TreeMap(lambda x: batch.get(id(x), x)), slice(0, count))


def take_rows(tensor: Tensor, rows: slice, axis: int) -> Tensor:
    """A view of these rows. A sparse tensor has no views, so for one it is a copy."""
    if tensor.layout == torch.strided:
        return tensor[(*[slice(None)] * axis, rows)]
    part = tensor.to_sparse().index_select(axis, torch.arange(rows.start, rows.stop, device=tensor.device))
    return part if tensor.is_sparse else part.to_sparse(layout=tensor.layout)


def describe(arguments: Arguments) -> str:
    """The shapes of the first few tensors."""
    shapes = [str(list(tensor.shape)) for tensor in leaves(arguments)]
    return ", ".join(shapes[:4] + ["..."] * (len(shapes) > 4))


def elements_of(arguments: Arguments) -> int:
    """The size of the input, to compare one call with another."""
    return sum(tensor.numel() for tensor in leaves(arguments))
