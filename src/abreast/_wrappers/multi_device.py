"""What DataParallel and ModelParallel share: the user's own module, spread over several devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from abreast._devices import send
from abreast._dispatch.shell import Shell
from abreast._wrappers.loading import LoadingWrapper

S = TypeVar("S", bound="MultiDeviceWrapper")


class MultiDeviceWrapper(LoadingWrapper):
    """A subclass gives `_target_devices` and `_place`, and calls the model directly while `_moved_to` is set."""

    #: Where `to()` has put the whole model, when that is not the kind of device that it is spread over.
    _moved_to: torch.device | None = None

    def __init__(self, module: nn.Module) -> None:
        if isinstance(module, MultiDeviceWrapper):
            raise TypeError(
                f"The model is a {type(module).__name__} already, and cannot be spread twice. Wrap its .module instead."
            )
        super().__init__(module)

    @property
    def module(self) -> nn.Module:
        """The original model, with the same Parameter objects."""
        return self._wrapped

    def _target_devices(self) -> Sequence[torch.device]:
        raise NotImplementedError

    def _place(self) -> None:
        """Move each parameter and buffer to where it belongs, if it is not there."""
        raise NotImplementedError

    def _leave_for(self, device: torch.device) -> None:
        """The whole model is about to move to `device`."""

    def _apply(self: S, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> S:
        """Like `.cuda()`, a move to the kind of device that the model is spread over leaves each tensor in place."""
        devices = self._target_devices()
        main = next((device for device in devices if device.type != "cpu"), devices[0])
        target = fn(torch.empty(0, device=self._moved_to or main)).device
        if target.type != main.type:
            self._leave_for(target)
            self._own(_moved_to=target)
            return super()._apply(fn, recurse)

        def on_same_device(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Shell):  # A cut weight, which may fit no device.
                return tensor.with_parts(list(map(on_same_device, tensor.parts())))
            return fn(tensor) if tensor.is_meta else send(fn(tensor), tensor.device)

        super()._apply(on_same_device, recurse)
        if self._moved_to is not None:
            self._own(_moved_to=None)
            self._place()
        return self
