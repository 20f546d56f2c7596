"""Keeps tensors equal that would share memory on one device, but are copies here.

A copy that stands for a tensor, or for a view of one, is called its mirror: a split argument mirrors the caller's
tensor. A write to either is carried to the other at once.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.originals import sent
from abreast._devices import send
from abreast._dispatch.shell import version_of
from abreast._dispatch.stack import no_modes
from abreast._explain.report import warn_once
from abreast._split.gradients import rewritten_from, standing_for
from abreast._split.later import is_queued
from abreast._split.tensor import AliasSet, Split, geometry

if TYPE_CHECKING:
    from abreast._split.base import SplitBase

_HOOKED_VIEW = (
    "The model writes to an argument that is a view and has a gradient hook. On one device, the gradient of the "
    "written values would not reach that hook, but here it does. Pass a clone() of the view, and hook that."
)
_ARGUMENT_LEFT = (
    "This tensor shared its memory with an argument of a call that has ended, and this write does not reach that "
    "argument. Write to the argument itself, or clone() the tensor first."
)


def _data(x: Tensor) -> Tensor:
    return x.with_parts([piece.data for piece in x.pieces]) if isinstance(x, Split) else x.data


def assign(transform: SplitBase, target: Tensor, source: Tensor, *, unseen: bool = False) -> None:
    """`target.copy_(source)` for any mix of split and plain tensors. It does not update mirrors.

    If `unseen`, it goes through `.data`, so that autograd neither records it nor refuses a tensor that it has saved.
    """
    if any(map(_torch.overlaps_itself, target.pieces if isinstance(target, Split) else [target])):
        raise transform.refusal(
            f"Cannot write to an expanded tensor of shape {tuple(target.shape)} across devices, as several of its "
            "elements are one place in memory. Call clone() on it first."
        )
    if unseen:
        target, source = _data(target), _data(source)
    parts = target.pieces if isinstance(target, Split) else [target]
    if isinstance(target, Split) and isinstance(source, Split) and target.lines_up_with(source):
        values = source.pieces
    else:
        whole = source.gathered_for("a write to an alias") if isinstance(source, Split) else source
        if isinstance(target, Split) and target.axis is not None:
            values = target.group.scatter(whole, target.axis, target.partition, transform)
        else:
            values = [send(whole, parts[0].device)]
    for part, value in zip(parts, values, strict=True):
        part.copy_(value)


class MirroredAliases(AliasSet):
    """The aliases of `copy`, which mirrors `source`: a split argument, or a gathered copy that a view was taken of.

    `copy` must not refer to this object, or only the garbage collector could free them.
    """

    #: The versions of the source and the copy when they last agreed. A write through `.data` changes neither.
    versions: tuple[int, int]
    #: The base of the argument that this mirrored, once its call has ended.
    left: weakref.ref[Tensor] | None = None

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self.copy = copy
        self.link(source)

    def link(self, source: Tensor) -> None:
        self.source = source
        self.note_versions()
        if isinstance(source, Split):
            parent = source.alias_set()
            parent.mirrors = [*(mirror for mirror in parent.mirrors if mirror()), weakref.ref(self)]

    def leave(self) -> None:
        """Stop mirroring an argument as its call ends, so that a copy which the model keeps does not keep it alive."""
        if self.source is not None and not isinstance(self.source, Split):
            self.left = weakref.ref(_torch.view_base(self.source))
        self.source = self.copy = None

    def note_versions(self) -> None:
        assert self.source is not None
        self.versions = version_of(self.source), version_of(self.copy)

    def _carry(self, transform: SplitBase, *, to_source: bool) -> None:
        assert self.source is not None
        target, written = (self.source, self.copy) if to_source else (self.copy, self.source)
        unseen = version_of(written) == self.versions[to_source] and not torch.is_inference_mode_enabled()
        is_recorded = torch.is_grad_enabled() and not isinstance(target, Split) and not unseen
        is_view = is_recorded and written.requires_grad and _torch.is_view(target)
        if is_view and _torch.has_hooks(target):
            warn_once(_HOOKED_VIEW, category=UserWarning)
        assign(transform, target, written, unseen=unseen)
        if is_recorded and written.requires_grad:
            rewritten_from(written, target)
        if is_view and to_source and isinstance(written, Split) and written.group.is_one_process:
            with _torch.uncounted_writes(tuple(written.pieces)):  # Later uses of the copy then reach the view's base.
                assign(transform, written, target)
        self.note_versions()

    def changed(self, transform: SplitBase, origin: AliasSet | None = None) -> None:
        """Carry a write to every mirror but `origin`, where it came from."""
        if self.left is not None and self.left() is not None:
            warn_once(_ARGUMENT_LEFT, category=UserWarning)
        if isinstance(self.source, Split):
            if self.source.aliases is not origin:
                self._carry(transform, to_source=True)
                self.source.alias_set().changed(transform, origin=self)
        elif self.source is not None and origin is not self:
            self._carry(transform, to_source=True)
            transform.wrote(self.source, origin=self)
        super().changed(transform, origin)

    def refresh(self, transform: SplitBase, origin: AliasSet | None = None) -> None:
        """Follow a write to the source."""
        self._carry(transform, to_source=False)
        self.changed(transform, origin or self)


def wrote(transform: SplitBase, tensor: Tensor) -> None:
    """Call this after every write, to carry it to the mirrors of `tensor`."""
    if isinstance(tensor, Split):
        if torch.is_grad_enabled():  # The write gives it a new `grad_fn`, with no uses and no hooks.
            tensor.used, tensor.node, tensor.hooks = tensor.aliases is not None, None, None
        if tensor.aliases is None:
            return
        if torch.is_grad_enabled() and tensor.aliases.base is not None and (base := tensor.aliases.base()) is not None:
            if base.slots != tensor.slots or not is_queued(base.pieces):  # A queued write treats all pieces alike.
                base.track_evenly()
                base.follow_write(tensor)
        elif torch.is_grad_enabled() and isinstance(argument := getattr(tensor.aliases, "copy", None), Split):
            argument.follow_write(tensor)
    # A write through `.data` or `detach()` must not enter the history of the aliases either.
    with torch.set_grad_enabled(torch.is_grad_enabled() and tensor.requires_grad):
        if isinstance(tensor, Split):
            tensor.alias_set().changed(transform)
        else:
            transform.wrote(tensor)


class Mirror(MirroredAliases):
    """Mirrors `source` with a plain `copy`, such as a moved argument or a gathered buffer, which it holds weakly."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self._copy, self._geometry, self._storage = weakref.ref(copy), geometry(copy), _torch.storage_id(copy)
        self.link(source)

    @property
    def copy(self) -> Any:
        """The copy in the shape that it had, or None if it no longer has that memory."""
        copy = self._copy()
        if copy is None or _torch.storage_id(copy) != self._storage:
            return None
        return copy if geometry(copy) == self._geometry else copy.as_strided(*self._geometry)

    def watch(self, transform: SplitBase) -> None:
        """Have `transform` report each write to either side."""
        assert self.source is not None
        transform.mirrors[self._storage] = self
        if not isinstance(self.source, Split):
            transform.arguments.setdefault(_torch.storage_id(self.source), []).append(self)

    def changed(self, transform: SplitBase, origin: AliasSet | None = None) -> None:
        if self.copy is not None:
            super().changed(transform, origin)

    def refresh(self, transform: SplitBase, origin: AliasSet | None = None) -> None:
        if self.copy is not None:
            super().refresh(transform, origin)
            transform.wrote(self.copy, origin=self)

    def catch_up(self, transform: SplitBase, written: bool = False) -> bool:
        """Carry a write to the source, if the copy's version shows one or `written` says so. Returns whether it did."""
        source, copy = self.source, self.copy
        if source is None or copy is None or (_torch.version(copy) == self.versions[1] and not written):
            return False
        with torch.set_grad_enabled(torch.is_grad_enabled() and not (source.is_leaf and source.requires_grad)):
            self.changed(transform)
        return True

    def track(self) -> None:
        """The model has called `requires_grad_` on the copy. Set that on the source, and let the gradient reach it."""
        source, copy = self.source, self._copy()
        if source is not None and copy is not None and copy.is_leaf and copy.requires_grad and source.is_leaf:
            with recording():
                copy.requires_grad_(False)
                copy.copy_(send(source.requires_grad_(), copy.device))
            self.note_versions()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. The version of a copy counts writes even in inference mode."""
    recorded = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recorded):
        return sent(tensor, device)


def plain_buffer(module: nn.Module, name: str, value: Any) -> Tensor | None:
    """The hook that gathers a split tensor as it becomes a buffer, so that no checkpoint holds one."""
    transform = Split.transform()
    return as_buffer(transform, value) if isinstance(value, Split) and transform.gathers_buffers else None


def as_buffer(transform: SplitBase, value: Split) -> Tensor:
    """`value`, gathered into a mirror."""
    with no_modes():
        buffer = standing_for(value, value.full_tensor())
        transform.mirrors = {key: mirror for key, mirror in transform.mirrors.items() if mirror.copy is not None}
        Mirror(value, buffer).watch(transform)
    return buffer
