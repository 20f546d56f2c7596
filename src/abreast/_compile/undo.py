"""Takes back a dry run: its writes to tensors, the gradients that it assigned, and its random draws."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU
from abreast._state.seeds import generators_of, set_generators


def values_of(tensor: Tensor) -> Tensor:
    """A copy on the CPU, so that a check cannot fill the device."""
    with _torch.no_dispatch_modes(), _torch.no_interception():
        return tensor.detach().to(CPU, copy=True)


class Undo:
    """Context manager, which may be entered again: afterwards, all is as it was when this was made."""

    def __init__(self, leaves: Iterable[Tensor], devices: Iterable[torch.device]) -> None:
        self._grads = [(leaf, leaf.grad, leaf.requires_grad) for leaf in leaves]
        self._generators = generators_of({CPU, *(device for device in devices if device.type != "meta")})
        #: By the id of each tensor that is guarded: that, and its values.
        self.saved: dict[int, tuple[Tensor, Tensor]] = {}

    def guard(self, tensor: Tensor) -> None:
        """Call this before the first write to `tensor`."""
        if id(tensor) not in self.saved:
            self.saved[id(tensor)] = tensor, values_of(tensor)

    def __enter__(self) -> Undo:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._restore()
        except BaseException:  # Ctrl-C must not leave half of the weights stepped.
            self._restore()
            raise

    def _restore(self) -> None:
        with torch.inference_mode():
            for tensor, values in reversed(self.saved.values()):
                if not _torch.overlaps_itself(tensor):
                    tensor.data.copy_(values)
        for leaf, grad, requires_grad in self._grads:
            leaf.grad = grad
            if leaf.requires_grad and not requires_grad:
                leaf.requires_grad_(False)
        set_generators(self._generators)
