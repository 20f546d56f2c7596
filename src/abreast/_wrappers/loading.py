"""What lets a wrapper take a model that was built on `meta`, and load each tensor straight to its device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from abreast._devices import Device
from abreast._loading.constants import compute_constants
from abreast._loading.empty import NoMixing, Where, allocate, empty_tensors, fill, without_values
from abreast._state.tree import leaves
from abreast._wrappers.base import Path, Wrapper, descend, method_of

W = TypeVar("W", bound="LoadingWrapper")
Invoke = Callable[[W, Path, str, tuple[Any, ...], dict[str, Any]], Any]


class LoadingWrapper(Wrapper):
    """A subclass gives `_where` and `_place`, and decorates its `_invoke` with `needs_values`."""

    _moved_to: torch.device | None
    #: Whether some tensors may still be on `meta`.
    _is_empty = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._expect_values(self._wrapped)

    def _where(self) -> Where:
        """Where each parameter and buffer belongs, unless `to()` has moved the whole model."""
        raise NotImplementedError

    def _place(self) -> None:
        raise NotImplementedError

    def _to_be_cut(self) -> Container[int]:
        """The ids of the weights that `_place` cuts over several devices, once they have values."""
        return ()

    def _fill(self, state: dict[str, Any], prefix: str, *, assign: bool) -> None:
        if self._is_to_be_filled():
            fill(self._wrapped, state, prefix, self._homes(), assign=assign, lent=(cut := self._to_be_cut()))
            if cut:
                self._place()

    def _expect_values(self, module: nn.Module) -> None:
        if empty_tensors(module):
            compute_constants(module)
            self._own(_is_empty=True)

    def _write(self, path: Path, module: nn.Module, name: str, value: Any) -> None:
        super()._write(path, module, name, value)
        if isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.is_meta):
            self._expect_values(module)

    def _is_to_be_filled(self) -> bool:
        return self._moved_to != torch.device("meta") and bool(empty_tensors(self._wrapped))

    def _homes(self) -> Where:
        device = self._moved_to
        return self._where() if device is None else lambda _: device

    def _finish_loading(self) -> None:
        """Move the tensors that were assigned to the model itself, and not through the wrapper."""
        home, tensors = self._homes(), (*self._wrapped.parameters(), *self._wrapped.buffers())
        if self._moved_to is None and any(x.device != home(x) for x in tensors):
            with torch.inference_mode(False):
                self._place()
        self._own(_is_empty=False)

    def to_empty(self: W, *, device: Device | None = None, recurse: bool = True) -> W:
        """Give each tensor on `meta` memory on its own device, to be initialized. Floats are NaN until then."""
        if not self._is_to_be_filled():
            return super().to_empty(device=device, recurse=recurse)
        allocate(self._wrapped, self._homes())
        if self._to_be_cut():
            self._place()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._rename_keys(state_dict, prefix)
        self._fill(state_dict, prefix, assign=bool(args[0].get("assign_to_params_buffers")))
        self._wrapped._load_from_state_dict(state_dict, prefix, *args)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """As `nn.Module.load_state_dict`. Each tensor goes straight to its device, also in a model built on `meta`.

        It also takes the `module.` keys that `nn.DataParallel` saves.
        """
        state = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
        assign = bool(kwargs.get("assign", args[1:] == (True,)))
        self._rename_keys(state, "")
        self._fill(state, "", assign=assign)
        result = self._wrapped.load_state_dict(state, *args, **kwargs)
        if assign and self._moved_to is None:
            self._place()
        return result


def needs_values(invoke: Invoke[W]) -> Invoke[W]:
    """While tensors are on `meta`, a step raises. A method such as `tie_weights`, which needs no values, runs."""

    @wraps(invoke)
    def checked(self: W, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_empty:
            if self._is_to_be_filled():
                names = list(empty_tensors(self._wrapped))
                if method in ("__call__", "forward", "save_pretrained") or leaves((args, kwargs)):
                    raise without_values(names)
                with NoMixing(names):
                    return method_of(descend(self._wrapped, path), method)(*args, **kwargs)
            self._finish_loading()
        return invoke(self, path, method, args, kwargs)

    return checked
