"""The batch in a call's arguments: the first tensor's first axis, and every other of that length."""

from __future__ import annotations

import itertools
from typing import Any

from abreast._core.tree import leaves, map_tree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def rows_of(arguments: Arguments) -> int | None:
    """The batch size, if any tensor has an axis."""
    return next((len(tensor) for tensor in leaves(arguments) if tensor.ndim), None)


def cut_rows(arguments: Arguments, sizes: list[int]) -> list[Arguments]:
    """Consecutive parts of the batch, with these numbers of rows. A list with an item for each row is cut too."""
    rows, parts = sum(sizes), []
    # Unlike views, these count their writes separately, so that a write to one does not spoil the others' gradients.
    pieces = {id(x): x.unsafe_split_with_sizes(sizes) for x in leaves(arguments) if x.ndim and len(x) == rows}
    for index, stop in enumerate(itertools.accumulate(sizes)):

        def cut(value: Any, index: int = index, stop: int = stop) -> Any:
            if isinstance(value, list) and len(value) == rows and not any(id(item) in pieces for item in value):
                return value[stop - sizes[index] : stop]
            return map_tree(lambda x: pieces[id(x)][index] if id(x) in pieces else x, value)

        parts.append((tuple(map(cut, arguments[0])), {name: cut(value) for name, value in arguments[1].items()}))
    return parts


def first_rows(arguments: Arguments, count: int) -> Arguments:
    """A smaller batch, for measuring."""
    return cut_rows(arguments, [count, (rows_of(arguments) or 0) - count])[0]


def describe(arguments: Arguments) -> str:
    """The shapes of the first few tensors."""
    shapes = [str(list(tensor.shape)) for tensor in leaves(arguments)]
    return ", ".join(shapes[:4] + ["..."] * (len(shapes) > 4))


def elements_of(arguments: Arguments) -> int:
    """The size of the input, to compare one call with another."""
    return sum(tensor.numel() for tensor in leaves(arguments))
