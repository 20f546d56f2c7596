"""Plain copies that the model takes for another tensor: an argument from another device, or a buffer that was split."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.originals import sent
from abreast._devices import send
from abreast._split.gradients import standing_for
from abreast._split.scope import Scope, current_scope
from abreast._split.tensor import Memory, Split, geometry


class Mirror(Memory):
    """Carries writes between `source` and a plain `copy`, for as long as someone else keeps the copy."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self._copy, self._geometry, self._storage = weakref.ref(copy), geometry(copy), _torch.storage_id(copy)
        self.link(source)

    @property
    def copy(self) -> Any:  # type: ignore[override]
        """The copy in the shape that it had, or None if it no longer has that memory."""
        copy = self._copy()
        if copy is None or _torch.storage_id(copy) != self._storage:
            return None
        return copy if geometry(copy) == self._geometry else copy.as_strided(*self._geometry)

    def watch(self, scope: Scope) -> None:
        """Have `scope` report each write to either side."""
        assert self.source is not None
        scope.mirrors[self._storage] = self
        if not isinstance(self.source, Split):
            scope.arguments.setdefault(_torch.storage_id(self.source), []).append(self)

    def changed(self, origin: Memory | None = None) -> None:
        if self.copy is not None:
            super().changed(origin)

    def refresh(self, origin: Memory | None = None) -> None:
        if self.copy is not None:
            super().refresh(origin)
            current_scope().wrote(self.copy, origin=self)

    def catch_up(self, written: bool = False) -> bool:
        """Carry over a write that the version shows, or that the caller knows of. Says whether there was one."""
        source, copy = self.source, self.copy
        if source is None or copy is None or (_torch.version(copy) == self.versions[1] and not written):
            return False
        with torch.set_grad_enabled(torch.is_grad_enabled() and not (source.is_leaf and source.requires_grad)):
            self.changed()
        return True

    def track(self) -> None:
        """The model has made the copy require a gradient. The flag is the caller's to see, and so is the gradient."""
        source, copy = self.source, self._copy()
        if source is not None and copy is not None and copy.is_leaf and copy.requires_grad and source.is_leaf:
            with recording():
                copy.requires_grad_(False)
                copy.copy_(send(source.requires_grad_(), copy.device))
            self.note_versions()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A copy counts its writes, even in inference mode."""
    recorded = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recorded):
        return sent(tensor, device)


def plain_buffer(module: nn.Module, name: str, value: Any) -> Tensor | None:
    """A hook for the registration of buffers. A split tensor never gets in, so no checkpoint can meet one."""
    scope = current_scope()
    if not isinstance(value, Split) or not scope.gathers_buffers:
        return None
    with _torch.no_modes():
        buffer = standing_for(value, value.full_tensor())
        scope.mirrors = {key: mirror for key, mirror in scope.mirrors.items() if mirror.copy is not None}
        Mirror(value, buffer).watch(scope)
    return buffer
