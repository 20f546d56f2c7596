"""Copies of a frozen trunk on the other devices, which outlast a call so that no weight crosses a link in a step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import send


class Counted(nn.Parameter):
    """A parameter whose version also counts the writes through `.data`, so that its copies can be trusted."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


def count_writes(tensor: Tensor) -> None:
    """From now on, if it is a frozen parameter."""
    if type(tensor) is nn.Parameter and not tensor.requires_grad:
        tensor.__class__ = Counted


def _may_train(parameter: Tensor) -> bool:
    """An optimizer also steps a frozen parameter that has a gradient left."""
    return parameter.requires_grad or parameter.grad is not None


@contextmanager
def as_plain_parameters(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For one operator that is being recorded. Torch's recorder refuses a subclass."""
    counted: list[Tensor] = [x for x in tensors if type(x) is Counted]
    try:
        for x in counted:
            x.__class__ = nn.Parameter
        yield
    finally:
        for x in counted:
            x.__class__ = Counted


class Replicas:
    """Only of frozen parameters: an optimizer's fused kernel or BatchNorm would write without counting."""

    def __init__(self) -> None:
        # By the source's id and the device: the copy; and the source, with its version when it was copied.
        self._copies: dict[tuple[int, torch.device], Tensor] = {}
        self._sources: dict[tuple[int, torch.device], tuple[Tensor, int]] = {}
        # The ids of those that were copied and then thawed. A replayed step could train them again unseen.
        self._thawed: set[int] = set()

    def clear(self) -> None:
        self._copies.clear()
        self._sources.clear()

    def on(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """`tensor`, which may be a view of the parameter, on `device`. None if its copy could not be trusted."""
        source = _torch.view_base(tensor)
        is_current = (key := (id(source), device)) in self._copies and self._catch_up(key)
        if type(source) not in (nn.Parameter, Counted) or _may_train(source) or id(source) in self._thawed:
            return None
        if source.is_inference() or not source.is_contiguous() or source.dtype != tensor.dtype:
            return None
        if not is_current:
            if not _torch.is_eager() or _torch.is_recording():  # The copy would belong to a graph or a transform.
                return None
            count_writes(source)
            with torch.inference_mode(False):
                self._copies[key], self._sources[key] = send(source.detach(), device), (source, _torch.version(source))
        copy, offset = self._copies[key], tensor.storage_offset() - source.storage_offset()
        return copy if tensor is source else copy.as_strided(tensor.shape, tensor.stride(), offset)

    def _catch_up(self, key: tuple[int, torch.device]) -> bool:
        """Bring a copy up to date in place, since a compiled step holds it. If that cannot be, drop it."""
        copy, (source, version) = self._copies[key], self._sources[key]
        if _may_train(source):
            self._thawed.add(id(source))
        if id(source) in self._thawed or (copy.shape, copy.dtype) != (source.shape, source.dtype):
            del self._copies[key], self._sources[key]
            return False
        if version != _torch.version(source):
            copy.copy_(send(source.detach(), copy.device))
            self._sources[key] = source, _torch.version(source)
        return True

    def current(self) -> dict[Any, Tensor]:
        """All copies, up to date."""
        for key in list(self._copies):
            self._catch_up(key)
        return self._copies
