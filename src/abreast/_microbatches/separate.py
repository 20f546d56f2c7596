"""Cutting a ModelParallel call into micro-batches that each stand alone, and joining results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import send
from abreast._dispatch.transform import suspended
from abreast._explain.report import warn_once
from abreast._microbatches.cuts import Cut, spans
from abreast._microbatches.means import Means
from abreast._ops.op import Op
from abreast._ops.operands import rebuild
from abreast._placement.run.batches import batch_tensors, part_of, rows_of
from abreast._placement.run.pipeline import Needs, Pipeline
from abreast._placement.run.placement import Placement
from abreast._placement.run.routing import DESCRIPTIONS
from abreast._split.partition import even
from abreast._state.batch_axis import row_axes
from abreast._state.objects import Missing, ResultMap
from abreast._state.tree import entries, leaves, map_tree, put

_NO_MEAN = (
    "With statistics='microbatch', a result with no batch axis is the mean of the micro-batches'. This one is not a "
    "plain mean over the rows, so it may not be the whole batch's. For a sum, or a loss with ignore_index or class "
    "weights, return a value for each row and reduce outside the model."
)
_HOOKED = (
    "With statistics='microbatch', a module's backward hooks run once for each micro-batch. A tool that takes those "
    "for uses of one layer, as Opacus does, gets wrong per-sample gradients. For one, set model.microbatches = 1."
)


def joined(results: Sequence[Any], join: Callable[[Sequence[Any]], Any], seen: dict[int, Any] | None = None) -> Any:
    """One result from the micro-batches', with `join` applied to each set of tensors or numbers that correspond.

    It also looks inside objects, such as a cache or a distribution, which would otherwise hold one micro-batch.
    """
    first, seen = results[0], {} if seen is None else seen
    if all(other is first for other in results) or isinstance(first, nn.Module) or callable(first):
        return first
    if isinstance(first, torch.Size):
        return join(results)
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


class SeparatePipeline(Pipeline):
    """Each micro-batch is a batch of its own, with its own statistics."""

    def __init__(self, placement: Placement, needs: Needs, count: int) -> None:
        super().__init__(placement, needs)
        self.count = count
        self._means = Means(placement.tensors.values())
        self._cuts: list[Cut] = []

    def run_function(self, op: Op) -> Any:
        arguments = op.args, op.kwargs
        with _torch.no_modes():
            sizes = list(even(rows_of(arguments) or 0, self.count).rows.values())
            self._cuts = [Cut(self, tensor, sizes) for tensor in batch_tensors(arguments)]
            self.start(arguments)
        runs = [self._run_one(op, slot, rows) for slot, rows in enumerate(spans(sizes))]
        with _torch.no_modes(), suspended():
            result, stored = joined(runs, lambda column: self._join(column, sizes))
            for container, key, item in stored:
                put(container(), key, item)
            for cut in self._cuts:
                cut.finish(lambda parts: torch.cat(list(parts)))
        return result

    def _run_one(self, op: Op, slot: int, rows: slice) -> Any:
        """The result, and what the model has put in the containers among its arguments."""
        with _torch.no_modes():
            pairs = [cut.take(slot) for cut in self._cuts]
            pieces = {id(cut.tensor): piece for cut, (_, piece) in zip(self._cuts, pairs, strict=True)}
            inward = ResultMap(lambda x: pieces.get(id(x), x))
            args, kwargs = part_of((op.args, op.kwargs), inward, rows)
        copied = [(old, new, dict(entries(new))) for old, new in inward.pairs() if new is not old]
        self._means.rows = rows.stop - rows.start
        with self.argument_copies.block(pairs, self.announce), self.microbatch((args, kwargs)):
            result = op.func(*args, **kwargs)
        stored = [
            (lambda old=old: old, key, item)  # As a function, it is not looked into.
            for old, new, before in copied
            for key, item in entries(new)
            if not isinstance(old, list) and before.get(key, Missing) is not item
        ]
        with _torch.no_modes():
            given = {id(cut.given[-1]): cut.tensor for cut in self._cuts}
            tensors = [tensor for tensor in leaves((result, stored)) if id(tensor) not in given]
            held = dict(zip(map(id, tensors), self.held_back(tensors), strict=True))
            for tensor in tensors:
                self._means.alike(held[id(tensor)], tensor)
            outward = given | held
            return map_tree(lambda x: outward[id(x)], (result, stored))

    def plain(self, op: Op) -> Any:
        if op.name in DESCRIPTIONS:
            return op.run()
        cut = next((cut for cut in self._cuts if op.args and cut.is_given(op.args[0])), None)
        result = super().plain(op) if cut is None else cut.run(op, op.args[0], super().plain)
        self._means.note(op, result)
        return result

    def opaque(self, op: Op, owner: Any) -> Any:
        if _torch.is_backward_hook(owner):
            warn_once(_HOOKED, category=RuntimeWarning)
        return super().opaque(op, owner)

    def _join(self, column: Sequence[Any], sizes: list[int]) -> Any:
        """Rows are joined, along the first axis whose length goes with the micro-batch's. The rest is averaged."""
        if isinstance(first := column[0], torch.Size):  # As a distribution keeps.
            axis = _row_axis(column, sizes)
            return torch.Size(sum(each[i] for each in column) if i == axis else n for i, n in enumerate(first))
        mean = self._means.of(first)
        if (
            isinstance(first, Tensor)
            and not (mean and mean.drops_rows)
            and (axis := _row_axis([part.shape for part in column], sizes)) is not None
        ):
            lengths = [part.shape[axis] for part in column]
            return self.put_together(column, partial(torch.cat, dim=axis), lambda whole: whole.split(lengths, axis))
        result = _averaged([send(x, first.device) for x in column] if isinstance(first, Tensor) else column, sizes)
        if not self._means.add_up(column, sizes):
            warn_once(_NO_MEAN, category=RuntimeWarning)
        return result


def _row_axis(shapes: Sequence[torch.Size], sizes: list[int]) -> int | None:
    if axes := row_axes(shapes, sizes, flattened=True):
        return axes[0]
    return 0 if len(set(shapes)) > 1 else None  # A selection of rows.


def _averaged(column: Sequence[Any], sizes: list[int]) -> Any:
    first, total = column[0], sum(sizes)
    if isinstance(first, float) or (isinstance(first, Tensor) and (first.is_floating_point() or first.is_complex())):
        return sum(part * (size / total) for part, size in zip(column, sizes, strict=True))
    if isinstance(first, Tensor) and all(torch.equal(part, first) for part in column):
        return first
    raise RuntimeError(
        f"A result has no batch axis, and is a whole number that differs between micro-batches: {list(column)}. "
        "Return a value for each row, or set model.microbatches = 1."
    )
