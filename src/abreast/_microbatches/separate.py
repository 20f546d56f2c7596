"""Cutting a ModelParallel call into micro-batches that each stand alone, and joining results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import SPLIT, no_modes, suspended
from abreast._explain.report import warn_once
from abreast._microbatches.cuts import Cut, spans
from abreast._microbatches.means import Means
from abreast._ops.op import Op
from abreast._placement.run.batches import part_of
from abreast._placement.run.pipeline import Needs, Pipeline
from abreast._placement.run.placement import Placement
from abreast._placement.run.routing import METADATA
from abreast._split.partition import even
from abreast._state.batch_axis import Batch, row_axes
from abreast._state.contents import changes, parts_of, put
from abreast._state.join import Column, Join
from abreast._state.modules import WrapperBase, is_wrapper
from abreast._state.objects import ResultMap
from abreast._state.tree import leaves, map_tree

_NO_MEAN = (
    "With statistics='microbatch', a result with no batch axis is the mean of the micro-batches'. This one is not a "
    "plain mean over the rows, so it may not be the whole batch's. For a sum, or a loss with ignore_index or class "
    "weights, return a value for each row and reduce outside the model."
)
_HOOKED = (
    "With statistics='microbatch', a module's backward hooks run once for each micro-batch. A tool that takes those "
    "for uses of one layer, as Opacus does, gets wrong per-sample gradients. For one, set model.microbatches = 1."
)
_AMBIGUOUS = (
    "With statistics='microbatch', abreast joins a result of shape {} on axis 0. If that axis counts an Ensemble's "
    "members, this is wrong: return the batch axis first, or choose another number of micro-batches."
)


def joined(results: Column, join: Callable[[Column], Any]) -> Any:
    """One result from the micro-batches', with `join` applied to each set of tensors or numbers that correspond.

    It also looks inside objects, such as a cache or a distribution, which would otherwise hold one micro-batch.
    """

    def leaf(column: Column) -> Any:
        if isinstance(first := column[0], Shell) and first.level > SPLIT:  # What an Ensemble's members have kept.
            return first.with_parts([join(parts) for parts in zip(*(x.parts() for x in column), strict=True)])
        differs = isinstance(column[0], (int, float)) and len(set(column)) > 1
        return join(column) if differs or isinstance(column[0], (Tensor, torch.Size)) else column[0]

    return Join(leaf, _refuse_mismatch)(results)


def _refuse_mismatch(column: Column) -> NoReturn:
    found = [f"{type(value).__name__} of {len(parts_of(value) or ())}" for value in column]
    raise RuntimeError(
        f"The micro-batches returned values with different items ({', '.join(found)}), which cannot be joined. "
        "Return a tensor with a row for each sample, or set model.microbatches = 1."
    )


class SeparatePipeline(Pipeline):
    """Each micro-batch is a batch of its own, with its own statistics."""

    def __init__(self, placement: Placement, needs: Needs, count: int) -> None:
        super().__init__(placement, needs)
        self.count = count
        self._means = Means(placement.tensors.values())
        self._cuts: list[Cut] = []
        self._containers: dict[int, Any] = {}  # By id, those among the arguments that the model gets a copy of.

    def run_function(self, op: Op) -> Any:
        arguments = op.args, op.kwargs
        with no_modes():
            batch = Batch(arguments)
            sizes = list(even(batch.size() or 0, self.count).rows.values())
            self._cuts = [Cut(self, tensor, sizes, axis) for tensor, axis in batch.with_rows()]
            self.start(arguments)
        runs = [self._run_one(op, slot, rows) for slot, rows in enumerate(spans(sizes))]
        with no_modes(), suspended():
            result, stored = joined(runs, lambda column: self._join(column, sizes))
            for key, changed in stored.items():
                put(self._containers[key], changed)
            for cut in self._cuts:
                cut.finish(partial(torch.cat, dim=cut.axis))
        return result

    def _run_one(self, op: Op, slot: int, rows: slice) -> Any:
        """The result, and what the model has put in each of `_containers`."""
        with no_modes():
            pairs = [cut.take(slot) for cut in self._cuts]
            pieces = {id(cut.tensor): piece for cut, (_, piece) in zip(self._cuts, pairs, strict=True)}
            inward = ResultMap(lambda x: pieces.get(id(x), x))
            args, kwargs = part_of((op.args, op.kwargs), inward, rows)
        before = [(old, parts) for old, parts in inward.copies() if not isinstance(old, list)]
        self._containers |= {id(old): old for old, _ in before}
        self._means.rows = rows.stop - rows.start
        with self.argument_copies.tracking(pairs), self.microbatch((args, kwargs)):
            result = op.func(*args, **kwargs)
        stored = {id(old): changes(parts, parts_of(inward(old)) or {}) for old, parts in before}
        with no_modes():
            given = {id(cut.given[-1]): cut.tensor for cut in self._cuts}
            tensors = [tensor for tensor in leaves((result, stored)) if id(tensor) not in given]
            held = dict(zip(map(id, tensors), self.ordered_in_backward(tensors), strict=True))
            for tensor in tensors:
                self._means.add_alias(held[id(tensor)], tensor)
            outward = given | held
            return map_tree(lambda x: outward[id(x)], (result, stored))

    def plain(self, op: Op) -> Any:
        if op.name in METADATA:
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
            axis = self._row_axis(column, sizes)
            return torch.Size(sum(each[i] for each in column) if i == axis else n for i, n in enumerate(first))
        mean = self._means.of(first)
        if (
            isinstance(first, Tensor)
            and not (mean and mean.drops_rows)
            and (axis := self._row_axis([part.shape for part in column], sizes)) is not None
        ):
            lengths = [part.shape[axis] for part in column]
            return self.join_parts(column, partial(torch.cat, dim=axis), lambda whole: whole.split(lengths, axis))
        result = _averaged([send(x, first.device) for x in column] if isinstance(first, Tensor) else column, sizes)
        if not self._means.is_exact(column, sizes):
            warn_once(_NO_MEAN, category=RuntimeWarning)
        return result

    def _row_axis(self, shapes: Sequence[torch.Size], sizes: list[int]) -> int | None:
        model = self.placement.model
        skipped = model._member_axes if isinstance(model, WrapperBase) else 0
        if axes := row_axes([shape[skipped:] for shape in shapes], sizes, flattened=True):
            has_members = not skipped and any(x._member_axes for x in self.placement.modules if is_wrapper(x))
            if axes[:2] == [0, 1] and has_members:
                warn_once(_AMBIGUOUS.format(list(shapes[0])), category=RuntimeWarning)
            return skipped + axes[0]
        return skipped if len(set(shapes)) > 1 else None  # A selection of rows.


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
