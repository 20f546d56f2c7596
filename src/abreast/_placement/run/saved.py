"""Keeps a saved copy of a weight, which is tied or has replicas, equal to the weight.

After `weight.data.mul_(2)` between forward and backward, backward on one device reads the new values. A copy that
autograd has saved on another device must be updated too, or one gradient would mix old and new values.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from copy import copy as shallow_copy

from torch import Tensor

from abreast import _torch
from abreast._autograd.fingerprints import Fingerprint, Watch, is_readable
from abreast._devices import send


class _Shared(Fingerprint):
    """Its copies, one for each watch, take the sums once in a backward pass."""

    __slots__ = ("_latest",)

    def __init__(self, tensor: Tensor) -> None:
        self._latest: dict[int, Tensor] = {}
        super().__init__(tensor)

    def current_sums(self) -> Tensor:
        if (task := _torch.backward_task()) == -1:
            return super().current_sums()
        if task not in self._latest:
            self._latest.clear()
            self._latest[task] = super().current_sums()
        return self._latest[task]


def watch_copies(pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
    """Each pair is a weight and a copy, or None if autograd has not saved that."""
    prints: dict[int, Fingerprint] = {}
    for source, saved in pairs:
        if saved is not None and is_readable(source):
            prints[id(source)] = shallow_copy(prints[id(source)]) if id(source) in prints else _Shared(source)
            SavedWeightCopy(source, saved, prints[id(source)])


class SavedWeightCopy(Watch):
    """Updates `copy` from `source` as a backward pass through the call begins. Making one registers it."""

    acts_first = True

    def __init__(self, source: Tensor, copy: Tensor, values: Fingerprint) -> None:
        super().__init__(copy, values)
        self._source = weakref.ref(source)

    def prepare(self, tensor: Tensor) -> bool:
        if not super().prepare(tensor):
            return False
        source = self._source()
        if source is None or _torch.storage_id(source) == _torch.storage_id(self.values.tensor):
            return True
        # The weight has other memory, as after `weight.data = other`, so copy it again without comparing.
        tensor.data, self.values = send(source.data, tensor.device, copy=True), Fingerprint(source)
        return False

    def on_change(self, request: _torch.Backward) -> None:
        if (copy := self.tensor()) is not None:
            copy.data.copy_(send(self.values.tensor, copy.device))
            self.values = Fingerprint(self.values.tensor)
