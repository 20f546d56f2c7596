"""An argument of which each micro-batch gets its own rows."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from abreast._dispatch.stack import no_modes
from abreast._ops.op import Op
from abreast._placement.run.argument_copies import REBINDS, RESHAPES, SETS_REQUIRES_GRAD
from abreast._placement.run.batches import take_rows
from abreast._placement.run.transform import PlaceTransform


def spans(sizes: Sequence[int]) -> list[slice]:
    """The rows of consecutive parts of these sizes."""
    return [slice(stop - size, stop) for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


class SlicedArgument:
    """Each micro-batch gets a copy. Views share a version counter, so a write to one would fail the others' backward.

    `ArgumentCopies` copies written values back. This class repeats in-place reshapes on the whole tensor.
    """

    def __init__(self, call: PlaceTransform, tensor: Tensor, sizes: Sequence[int], axis: int) -> None:
        self._call, self.tensor, self.axis, self._spans = weakref.proxy(call), tensor, axis, spans(sizes)
        #: What each micro-batch so far has been given.
        self.given: list[Any] = []
        self._reshapes: list[Op] = []
        self._is_rebound = False
        self._made_trainable = False  # The model called `requires_grad_`, which each micro-batch must do for itself.

    def take(self, slot: int) -> tuple[Tensor, Tensor]:
        """A micro-batch's rows, and the copy of them that the model gets."""
        rows = take_rows(self.tensor, self._spans[slot], self.axis)
        self.given.append(copy := (rows.detach() if self._made_trainable else rows).clone())
        return rows, copy

    def is_given(self, value: Any) -> bool:
        """Whether `value` is what the running micro-batch has been given."""
        return bool(self.given) and value is self.given[-1]

    def run(self, op: Op, run: Callable[[Op], Any]) -> Any:
        """`run(op)` for an `op` whose first operand `is_given`."""
        if op.name in SETS_REQUIRES_GRAD:
            self._made_trainable |= not self.tensor.requires_grad
            with no_modes():
                result = PlaceTransform.plain(self._call, op.replace(input=self.tensor))
                rows = take_rows(self.tensor, self._spans[len(self.given) - 1], self.axis)
                self._call.argument_copies.match_requires_grad(op.args[0], rows)
            return None if result is None else op.args[0]
        if op.name in RESHAPES and len(self.given) == 1:
            self._reshapes.append(Op(op.func, (self.tensor, *op.args[1:]), op.kwargs))
        self._is_rebound |= op.name in REBINDS or op.name in ("resize_", "resize_as_", "as_strided_")
        return run(op)

    def finish(self, join: Callable[[list[Any]], Tensor]) -> None:
        """After the last micro-batch, give the whole tensor the shape or the memory that the model gave its rows."""
        rebind = [Op(Tensor.data.__set__, (self.tensor, join(self.given).detach()), {})] if self._is_rebound else []  # type: ignore[attr-defined]
        for op in rebind or self._reshapes:
            PlaceTransform.plain(self._call, op)
