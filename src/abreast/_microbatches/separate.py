"""Micro-batches that are each a batch of their own, for statistics="microbatch", and the joining of results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd import originals
from abreast._devices import send
from abreast._dispatch.shell import Shell, flatten
from abreast._dispatch.stack import SPLIT, no_modes, suspended
from abreast._explain.report import warn_once
from abreast._microbatches.means import Means
from abreast._microbatches.sliced_argument import SlicedArgument, spans
from abreast._ops.op import Op
from abreast._placement.run.batches import part_of
from abreast._placement.run.call_io import CallIO
from abreast._placement.run.in_order import backward_in_order
from abreast._placement.run.pipeline import Forecast, Lane, Pipeline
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
        if isinstance(first := column[0], Shell) and first.level > SPLIT:  # A stacked tensor that an Ensemble stored.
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

    def __init__(self, placement: Placement, forecast: Forecast, count: int) -> None:
        super().__init__(placement, forecast)
        self.count = count
        self._means = Means(placement.tensors.values())
        self._sliced: list[SlicedArgument] = []
        self._containers: dict[int, Any] = {}  # By id, the arguments' containers of which each micro-batch gets a copy.
        # By id, each joined result with its parts and the axis that they were joined on.
        self.joins: dict[int, tuple[Tensor, Sequence[Tensor], int]] = {}

    def run_function(self, op: Op, io: CallIO, output_device: torch.device) -> Any:
        arguments = op.args, op.kwargs
        with no_modes():
            batch = Batch(arguments)
            sizes = list(even(batch.size() or 0, self.count).rows.values())
            self._sliced = [SlicedArgument(self, tensor, sizes, axis) for tensor, axis in batch.with_rows()]
            self.start(leaves(arguments))
        runs = [self._run_one(op, slot, rows) for slot, rows in enumerate(spans(sizes))]
        with no_modes(), suspended():
            result, stored = joined(runs, lambda column: self._join(column, sizes))
            for key, changed in stored.items():
                put(self._containers[key], changed)
            for argument in self._sliced:
                argument.finish(partial(torch.cat, dim=argument.axis))
            backward_in_order(flatten(leaves(runs, ResultMap))[0])
        return result

    def _run_one(self, op: Op, slot: int, rows: slice) -> Any:
        """The result, and what the model has put in each of `_containers`."""
        with no_modes():
            pairs = [argument.take(slot) for argument in self._sliced]
            pieces = {id(argument.tensor): piece for argument, (_, piece) in zip(self._sliced, pairs, strict=True)}
            slicer = ResultMap(lambda x: pieces.get(id(x), x))
            args, kwargs = part_of((op.args, op.kwargs), slicer, rows)
        before = [(old, parts) for old, parts in slicer.copies() if not isinstance(old, list)]
        self._containers |= {id(old): old for old, _ in before}
        self._means.rows = rows.stop - rows.start
        self.lane = Lane(0, 0, self.forecast)
        self.number(self.lane, leaves((args, kwargs)))
        with self.argument_copies.tracking(pairs):
            result = op.func(*args, **kwargs)
        self.remember([self.lane])
        stored = {id(old): changes(parts, parts_of(slicer(old)) or {}) for old, parts in before}
        with no_modes():
            given = {id(argument.given[-1]): argument.tensor for argument in self._sliced}
            return map_tree(lambda x: given.get(id(x), x), (result, stored))

    def new_output(self, result: Tensor, output_device: torch.device) -> Tensor:
        if id(result) not in self.joins:
            return result if result.device == output_device else super().new_output(result, output_device)
        _, parts, axis = self.joins[id(result)]
        layouts = [(part.shape, part.dtype, part.device) for part in parts]  # The graph must not keep `parts` alive.

        def gradient(grads: Sequence[Tensor | None]) -> Tensor:
            zeros = [partial(torch.zeros, shape, dtype=dtype, device=device) for shape, dtype, device in layouts]
            pairs = zip(grads, zeros, strict=True)
            return torch.cat([send(zero() if x is None else x, output_device) for x, zero in pairs], axis)

        def shares(_: Any, grad: Tensor) -> list[Tensor]:
            cut = grad.split([shape[axis] for shape, _, _ in layouts], axis)
            return [send(share, device) for share, (_, _, device) in zip(cut, layouts, strict=True)]

        return originals.stands_for(send(result, output_device), parts, gradient, shares)

    def plain(self, op: Op) -> Any:
        if op.name in METADATA:
            return op.run()
        argument = next((argument for argument in self._sliced if op.args and argument.is_given(op.args[0])), None)
        result = super().plain(op) if argument is None else argument.run(op, super().plain)
        self._means.note(op, result)
        return result

    def opaque(self, op: Op, owner: Any) -> Any:
        if _torch.is_backward_hook(owner):
            warn_once(_HOOKED, category=RuntimeWarning)
        return super().opaque(op, owner)

    def _join(self, column: Sequence[Any], sizes: list[int]) -> Any:
        """Concatenate on the first axis whose lengths match `sizes`. With no such axis, take the weighted mean."""
        if isinstance(first := column[0], torch.Size):  # Such as a distribution's `batch_shape`.
            axis = self._row_axis(column, sizes)
            return torch.Size(sum(each[i] for each in column) if i == axis else n for i, n in enumerate(first))
        mean = self._means.of(first)
        if (
            isinstance(first, Tensor)
            and not (mean and mean.drops_rows)
            and (axis := self._row_axis([part.shape for part in column], sizes)) is not None
        ):
            whole = torch.cat([send(part, first.device) for part in column], axis)
            self.joins[id(whole)] = whole, column, axis
            return whole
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
        return skipped if len(set(shapes)) > 1 else None  # Unequal shapes mean selected rows, as from `x[mask]`.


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
