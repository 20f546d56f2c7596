"""Keeps a saved copy of a tied weight equal to the weight.

After `weight.data.mul_(2)` between forward and backward, backward on one device reads the new values. A copy that
autograd has saved on another device must be updated too, or one gradient would mix old and new values.
"""

from __future__ import annotations

import weakref

from torch import Tensor

from abreast import _torch
from abreast._autograd.fingerprints import Fingerprint, Watch
from abreast._devices import send


class SavedWeightCopy(Watch):
    """Updates `copy` from `source` as a backward pass through the call begins. Making one registers it."""

    acts_first = True

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        super().__init__(copy, Fingerprint(source))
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
