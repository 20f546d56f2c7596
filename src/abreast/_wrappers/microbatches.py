"""Cutting a ModelParallel call into micro-batches that each stand alone, and joining results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.call import suspended
from abreast._core.devices import send
from abreast._core.op import Op
from abreast._core.tree import leaves, map_tree, rebuild
from abreast._placement.batches import cut_rows, rows_of
from abreast._placement.pipeline import Needs, PipelineCall
from abreast._placement.seating import Seating
from abreast._split.partition import even


def joined(results: Sequence[Any], join: Callable[[Sequence[Any]], Any], seen: dict[int, Any] | None = None) -> Any:
    """One result from the micro-batches', with `join` applied to each set of tensors or numbers that correspond.

    It also looks inside objects, such as a cache or a distribution, which would otherwise hold one micro-batch.
    """
    first, seen = results[0], {} if seen is None else seen
    if all(other is first for other in results) or isinstance(first, nn.Module) or callable(first):
        return first
    if id(first) in seen:
        return seen[id(first)]
    if isinstance(first, (int, float)):
        return first if len(set(results)) == 1 else join(results)
    if isinstance(first, Tensor):
        seen[id(first)] = join(results)
    elif isinstance(first, (tuple, list)):
        if len(set(map(len, results))) > 1:
            raise RuntimeError(
                f"The micro-batches returned lists of {[len(each) for each in results]} items, which cannot be joined. "
                "Return a tensor with a row for each sample, or set model.microbatches = 1."
            )
        seen[id(first)] = rebuild(first, [joined(column, join, seen) for column in zip(*results, strict=True)])
    elif isinstance(first, dict):
        whole = seen[id(first)] = copy.copy(first)
        for key in first:
            whole[key] = joined([each[key] for each in results], join, seen)
    elif hasattr(first, "__dict__"):
        whole = seen[id(first)] = copy.copy(first)
        vars(whole).update(joined([vars(each) for each in results], join, seen))
    return seen.get(id(first), first)


class SeparateCall(PipelineCall):
    """Each micro-batch is a batch of its own, with its own statistics."""

    def __init__(self, seating: Seating, needs: Needs, count: int) -> None:
        super().__init__(seating, needs)
        self.count = count

    def whole(self, op: Op) -> Any:
        with private.no_modes():
            sizes = list(even(rows_of((op.args, op.kwargs)) or 0, self.count).rows.values())
            parts = cut_rows((op.args, op.kwargs), sizes)
            self.start((op.args, op.kwargs))
        results = []
        for args, kwargs in parts:
            with self.microbatch((args, kwargs)):
                result = op.func(*args, **kwargs)
            with private.no_modes():
                held = iter(self.held_back(leaves(result)))
                results.append(map_tree(lambda _, held=held: next(held), result))  # type: ignore[misc]
        with private.no_modes(), suspended():
            return joined(results, lambda column: _join(column, sizes))


def _join(column: Sequence[Any], sizes: list[int]) -> Any:
    """Rows are joined, along the first axis whose length goes with the micro-batch's. The rest is averaged."""
    first, total = column[0], sum(sizes)
    if isinstance(first, Tensor):
        column = [send(part, first.device) for part in column]
        shapes = {part.shape for part in column}
        for axis in range(first.ndim):
            per_row = first.shape[0] // sizes[0] if axis == 0 else 1  # Rows are often flattened with what follows.
            if per_row and [part.shape[axis] for part in column] == [per_row * size for size in sizes]:
                return torch.cat(column, axis)
        if len(shapes) > 1:  # A selection of rows.
            return torch.cat(column)
    if isinstance(first, float) or (isinstance(first, Tensor) and (first.is_floating_point() or first.is_complex())):
        return sum(part * (size / total) for part, size in zip(column, sizes, strict=True))
    if isinstance(first, Tensor) and all(torch.equal(part, first) for part in column):
        return first
    raise RuntimeError(
        f"A result has no batch axis, and is a whole number that differs between micro-batches: {list(column)}. "
        "Return a value for each row, or set model.microbatches = 1."
    )
