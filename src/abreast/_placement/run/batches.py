"""The batch in a call's arguments: the first tensor's first axis, and every other of that length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._state.tree import TreeMap, leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def rows_of(arguments: Arguments) -> int | None:
    """The batch size, if any tensor has an axis."""
    return next((len(tensor) for tensor in leaves(arguments) if tensor.ndim), None)


def batch_tensors(arguments: Arguments) -> list[Tensor]:
    """The tensors with a row for each sample."""
    rows = rows_of(arguments)
    return [tensor for tensor in leaves(arguments) if tensor.ndim and len(tensor) == rows]


def part_of(arguments: Arguments, inward: TreeMap, rows: slice) -> Arguments:
    """Some rows of the batch. `inward` cuts the tensors, and a list with an item for each row is cut too."""
    total, batch = rows_of(arguments), set(map(id, batch_tensors(arguments)))

    def cut(value: Any) -> Any:
        is_per_row = isinstance(value, list) and len(value) == total and batch.isdisjoint(map(id, value))
        return value[rows] if is_per_row else inward(value)

    return tuple(map(cut, arguments[0])), {name: cut(value) for name, value in arguments[1].items()}


def first_rows(arguments: Arguments, count: int) -> Arguments:
    """A smaller batch, for measuring."""
    batch = {id(x): take_rows(x, slice(0, count)) for x in batch_tensors(arguments)}
    return part_of(arguments, TreeMap(lambda x: batch.get(id(x), x)), slice(0, count))


def take_rows(tensor: Tensor, rows: slice) -> Tensor:
    """A view of these rows. A sparse tensor has no views, so for one it is a copy."""
    if tensor.layout == torch.strided:
        return tensor[rows]
    part = tensor.to_sparse().index_select(0, torch.arange(rows.start, rows.stop, device=tensor.device))
    return part if tensor.is_sparse else part.to_sparse(layout=tensor.layout)


def describe(arguments: Arguments) -> str:
    """The shapes of the first few tensors."""
    shapes = [str(list(tensor.shape)) for tensor in leaves(arguments)]
    return ", ".join(shapes[:4] + ["..."] * (len(shapes) > 4))


def elements_of(arguments: Arguments) -> int:
    """The size of the input, to compare one call with another."""
    return sum(tensor.numel() for tensor in leaves(arguments))
