"""Copies of tensors on other devices, each made once in a call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._autograd import fingerprints
from abreast._devices import send

T = TypeVar("T")

# In bytes, for each call. Up to here a snapshot costs less than a fingerprint, which the host has to read.
_SNAPSHOTS = 2**19


def recording(enabled: bool = True) -> AbstractContextManager[Any]:
    """Have autograd record. A copy that is first wanted under `no_grad` may be used again with gradients on."""
    if not enabled or (torch.is_grad_enabled() and not torch.is_inference_mode_enabled()):
        return nullcontext()
    return torch.inference_mode(False)  # It turns gradients on too.


@dataclass(slots=True)
class _Entry:
    """What has been `made` from `source`, and the state of that tensor at the time."""

    source: weakref.ref[Tensor]
    storage: int
    version: int
    requires_grad: bool
    made: dict[Hashable, Any]
    #: Copies that are no longer in `made`, but that a graph may still have.
    released: list[_SavedCopy] = field(default_factory=list)

    def copies(self) -> list[_SavedCopy]:
        held = [_SavedCopy(copy, self.version) for key, copy in self.made.items() if isinstance(key, torch.device)]
        return held + self.released


class _SavedCopy:
    """A weak reference to a copy that autograd may have saved, itself or as a view such as `weight.t()`."""

    def __init__(self, copy: Tensor, version: int) -> None:
        self.tensor, self.source_version, self._storage = weakref.ref(copy), version, None
        if type(copy) is Tensor and copy.layout == torch.strided and not _torch.in_func_transform():
            self._storage = weakref.ref(copy.untyped_storage())
            self._dtype, self._layout = copy.dtype, (copy.storage_offset(), copy.shape, copy.stride())

    def is_in_use(self) -> bool:
        return (self._storage or self.tensor)() is not None

    def memory(self) -> Tensor | None:
        """A tensor on the copy's memory, if that is still in use."""
        if self._storage is None or (storage := self._storage()) is None:
            return self.tensor()
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._layout)


#: For each tensor that a call has written to through `.data`: the copies that graphs of earlier calls may have saved.
_rewritten = WeakIdKeyDictionary()


class Copies:
    """What has been derived from plain tensors, until the source dies, is written to, or the call ends.

    Versions miss writes through `.data`, BatchNorm and fused optimizers, so the call reports each write to `drop`.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._by_storage: dict[int, set[int]] = {}
        # Dropped copies, each with its source and whether that was rebound.
        self._outdated: list[tuple[Tensor, _SavedCopy, bool]] = []
        self._snapshot_budget = _SNAPSHOTS
        self._aliases: list[weakref.ref[Tensor]] = []

    def made_from(self, tensor: Tensor) -> dict[Hashable, Any]:
        """The things made from `tensor`, by key, to read or add to."""
        entry, version = self._entries.get(id(tensor)), _torch.version(tensor)
        # A Function's result gains its gradient in place, after a copy without one may have been made.
        if entry is None or entry.version != version or entry.requires_grad != tensor.requires_grad:
            key = id(tensor)
            self._forget(key)
            source = weakref.ref(tensor, partial(_source_died, weakref.ref(self), key))
            entry = self._entries[key] = _Entry(source, _torch.storage_id(tensor), version, tensor.requires_grad, {})
            self._by_storage.setdefault(entry.storage, set()).add(key)
        return entry.made

    def get(self, tensor: Tensor, key: Hashable, make: Callable[[], T]) -> T:
        """What `make()` derives from `tensor`, made at most once."""
        made = self.made_from(tensor)
        if key not in made:
            with recording(), _torch.unseen_by_checkpoints():
                made[key] = make()
        return made[key]

    def on(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`, to be read but not written."""
        return tensor if tensor.device == device else self.get(tensor, device, lambda: send(tensor, device))

    def release(self, tensor: Tensor) -> None:
        """Let go of the copies of `tensor` on other devices. Those that stay in use still follow writes to it."""
        if (entry := self._entries.get(id(tensor))) is not None:
            others = [key for key in entry.made if isinstance(key, torch.device) and key != tensor.device]
            entry.released += [_SavedCopy(entry.made.pop(key), entry.version) for key in others]
            entry.released = [copy for copy in entry.released if copy.is_in_use()]

    def note_saved(self, tensor: Tensor, copy: Tensor) -> None:
        """Have `copy`, which was not made here, follow writes to `tensor` as the other copies do."""
        entry, saved = self._entries.get(id(tensor)), _SavedCopy(copy, _torch.version(tensor))
        (_rewritten.get(tensor, []) if entry is None else entry.released).append(saved)

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A copy on the tensor's own device, which keeps its values as the other devices' copies do.

        It shares the tensor's version, so autograd still refuses the writes that it would on one device. A second set
        of large weights could fill the device, so those are only watched, and backward raises if they have changed.
        """

        def make() -> Tensor:
            if tensor.nbytes > self._snapshot_budget and tensor.ndim > 1:
                alias = fingerprints.watched_alias(tensor)
                self._aliases.append(weakref.ref(alias))
            else:
                self._snapshot_budget -= tensor.nbytes
                alias = tensor[...]
                alias.data = tensor.detach().clone()
            self.made_from(tensor)["source"] = tensor  # `update_saved` needs it, even a temporary like `weight.T`.
            return alias

        return tensor if _torch.is_recording() else self.get(tensor, tensor.device, make)

    def drop(self, written: Tensor, *, rebound: bool = False) -> None:
        """Forget what was made from `written` or shares its memory; `rebound` if `.data =` gives it other memory."""
        for source, earlier in list(_rewritten.items()) if _rewritten and not rebound else ():
            if _torch.storage_id(source) == _torch.storage_id(written):
                self._outdated += [(source, copy, False) for copy in earlier]
                earlier.clear()
        if not self._entries:
            return
        for key in {id(written), *self._by_storage.get(_torch.storage_id(written), ())}:
            if (entry := self._forget(key)) is not None and (source := entry.source()) is not None:
                self._outdated += [(source, copy, rebound and source is written) for copy in entry.copies()]

    def update_saved(self, *, counted_too: bool = False) -> None:
        """Write the new values to the dropped copies, as backward on one device reads them after a `.data` write.

        Under saved-tensor hooks, such as a checkpoint's, it also does so after a write that autograd has counted.
        """
        outdated, self._outdated = self._outdated, []
        for source, copy, rebound in outdated:
            is_unseen = counted_too or _torch.version(source) == copy.source_version
            if is_unseen and (saved := copy.tensor() if rebound else copy.memory()) is not None:
                if rebound:
                    saved.data = self.on(source, saved.device).data
                elif saved.shape == source.shape:
                    saved.data.copy_(send(source.data, saved.device))
                    _rewritten.setdefault(source, []).append(copy)
                fingerprints.accept(copy.tensor())

    def clear(self) -> None:
        """Forget everything, as the call ends. A model that has written to a weight may do so again next time."""
        for source, earlier in list(_rewritten.items()):
            if (entry := self._entries.get(id(source))) is not None:
                earlier += entry.copies()
            earlier[:] = [copy for copy in earlier if copy.is_in_use()]
        while self._aliases:
            fingerprints.end_call(self._aliases.pop()())
        self._entries.clear()
        self._by_storage.clear()

    def _forget(self, key: int) -> _Entry | None:
        entry = self._entries.pop(key, None)
        if entry is not None:
            sharers = self._by_storage[entry.storage]
            sharers.discard(key)
            if not sharers:
                del self._by_storage[entry.storage]
        return entry


def _source_died(reference: weakref.ref[Copies], key: int, _: object) -> None:
    if (copies := reference()) is not None:
        copies._forget(key)
