"""Checks that each micro-batch runs the same operations as the first. A counter in a global would break that."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from abreast._ops.op import Op

UNSEEN_STATE = "If a global, a closure or an iterator changes at each call, read it outside and pass the value in"


def _numbers(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_numbers(item) for item in value]
    if isinstance(value, slice):
        return _numbers((value.start, value.stop, value.step))
    return repr(value) if isinstance(value, (int, float, complex)) else None  # As text, NaN equals itself.


class OpLog:
    """Remembers the first micro-batch's operations, and which micro-batch first wrote to each storage."""

    def __init__(self) -> None:
        self._first: list[Any] = []
        self._slot, self._position = -1, 0
        self._writers = weakref.WeakKeyDictionary[Any, int]()  # By storage.

    def start(self) -> None:
        """The next micro-batch begins."""
        self._slot, self._position = self._slot + 1, 0

    def agrees(self, op: Op) -> bool:
        """Whether the first micro-batch's operation at this point was the same, with the same Python numbers."""
        entry = op.name, _numbers((*op.args, *op.kwargs.values()))
        if self._slot < 1:
            self._first.append(entry)
        self._position += 1
        return self._first[self._position - 1 : self._position] == [entry]

    def is_complete(self) -> bool:
        """Whether this micro-batch has run as many operations as the first."""
        return self._position == len(self._first)

    def is_first_to_write(self, tensor: Tensor) -> bool:
        """Whether no earlier micro-batch wrote to this memory."""
        if tensor.layout != torch.strided:
            return True
        return self._writers.setdefault(tensor.untyped_storage(), self._slot) == self._slot
