"""Finds the results of a micro-batch that are means over its rows, such as `2 * F.mse_loss(y, target)`.

Only for those does the mean of the micro-batches' results equal the whole batch's result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast._ops.op import Op
from abreast._ops.operands import tensors_in

_SUMS = frozenset("add sub add_ sub_ __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ stack cat".split())
_PRODUCTS = frozenset("mul mul_ __mul__ __rmul__ __imul__".split())
_LINEAR_IN_FIRST = frozenset(
    """
    div div_ __truediv__ __itruediv__ neg __neg__ to type_as float double half bfloat16 cpu detach data clone
    view reshape squeeze unsqueeze sum mean __getitem__
    """.split()
)


class Mean(NamedTuple):
    """A sum of constants and of means."""

    counts: tuple[int | Tensor, ...]  # How many terms each mean has.
    drops_rows: bool = False  # Whether it is known to have no batch axis.


_CONSTANT = Mean(())


class Means:
    """Sees each operation of a call. A tensor computed only from `constants` is the same in each micro-batch."""

    def __init__(self, constants: Iterable[Tensor]) -> None:
        self.rows = 0
        self._tensors = WeakIdKeyDictionary(dict.fromkeys(constants, _CONSTANT))
        self._numbers: dict[float, Mean] = {}

    def of(self, value: Any) -> Mean | None:
        """What is known of a tensor, or of a number that was read from one."""
        return self._tensors.get(value) if isinstance(value, Tensor) else self._numbers.get(value)

    def note(self, op: Op, result: Any) -> None:
        """Note whether the result of `op` is a mean."""
        operands = op.tensors()
        if isinstance(result, float) and operands and (known := self.of(operands[0])):
            self._numbers[result] = known
        if outputs := [*tensors_in(result), *op.written()]:
            known = self._linear(op, [self.of(x) for x in operands]) or self._averaged(op, operands, outputs[0])
            for output in outputs:
                self._tensors.pop(output, None) if known is None else self._tensors.update({output: known})

    @staticmethod
    def _linear(op: Op, operands: Sequence[Mean | None]) -> Mean | None:
        if any(each is None for each in operands):
            return None
        means = [each for each in operands if each is not None and each.counts]
        is_scaled = op.name in _PRODUCTS or (op.name in _LINEAR_IN_FIRST and bool(means) and means[0] is operands[0])
        if not means or op.name in _SUMS or (len(means) == 1 and is_scaled):
            return Mean(sum((each.counts for each in means), ()), any(each.drops_rows for each in means))
        return None

    def _averaged(self, op: Op, operands: Sequence[Tensor], result: Tensor) -> Mean | None:
        if op.name == "mean":
            dims = op.respelled()["dim"]
            over_first = dims is None or not {0, -operands[0].ndim}.isdisjoint(
                [dims] if isinstance(dims, int) else dims
            )
            drops_rows = over_first and operands[0].shape[:1] == (self.rows,)
            return Mean((operands[0].numel(),), drops_rows) if drops_rows or not result.ndim else None
        if op.kwargs.get("reduction") not in ("mean", "batchmean") or result.ndim:
            return None
        if op.name in ("cross_entropy", "nll_loss") and not operands[1].is_floating_point():
            is_weighted = op.kwargs.get("weight") is not None
            return None if is_weighted else Mean(((operands[1] != op.kwargs.get("ignore_index", -100)).sum(),))
        return Mean((operands[0].numel(),))

    def is_exact(self, column: Sequence[Any], sizes: Sequence[int]) -> bool:
        """Whether the mean of `column`, weighted by the micro-batches' `sizes`, is what the whole batch would give."""
        means = [self.of(value) for value in column]
        counts = [[int(count) for count in each.counts] for each in means if each is not None]
        return len(counts) == len(column) and all(
            [count * sizes[0] for count in own] == [count * size for count in counts[0]]
            for own, size in zip(counts, sizes, strict=True)
        )
