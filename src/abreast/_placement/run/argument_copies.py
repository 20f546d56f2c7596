"""The user's code gets a copy in place of an argument from another device. A write to either reaches the other.

After `def forward(self, x): x.mul_(2)`, the caller's x is doubled, and autograd knows of it, as on one device.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd import originals
from abreast._autograd.copies import recording
from abreast._autograd.parts import original_of
from abreast._devices import send
from abreast._dispatch.stack import no_modes
from abreast._ops import families
from abreast._ops.op import Op

#: These change a tensor's shape and strides, and not its values.
RESHAPES = frozenset(families.IN_PLACE_VIEWS)
#: These give a tensor other memory.
REBINDS = frozenset({"data=", "set_"})
SETS_REQUIRES_GRAD = frozenset({"requires_grad_", "requires_grad="})


def _node_of(tensor: Tensor) -> Any:
    """torch raises for the `grad_fn` of a view that was taken under `no_grad` or inference mode, and then written."""
    return tensor.grad_fn if _torch.has_history(tensor) else None


def write_state(tensor: Tensor) -> tuple[int, Any]:
    """A tensor's version and `grad_fn`. One of them changes with each write that autograd sees."""
    return _torch.version(tensor), _node_of(tensor)


def overwrite(target: Tensor, value: Tensor, *, differentiable: bool, bump_version: bool) -> None:
    """Give `target` these values. With neither flag, autograd does not see the write, as for one through `.data`."""
    if differentiable and not (target.is_leaf and target.requires_grad):
        with recording():
            target.copy_(send(value, target.device))
        return
    with torch.no_grad():
        value = send(value, target.device)
        if target.shape != value.shape:
            target.resize_(value.shape)
        elif target.layout == torch.strided and torch.equal(target, value):
            return
        (target if bump_version else target.data).copy_(value)


def _connect(copy: Tensor, source: Tensor) -> None:
    """Send the gradient of `copy` to `source`. Their values are equal, so this does not count as a write."""
    with recording(), _torch.uncounted_writes(copy):
        copy.copy_(send(source, copy.device))


class _Side:
    """A source or its copy, and its state when the two were last equal."""

    def __init__(self, tensor: Tensor, when_freed: Callable[[Any], object] | None = None) -> None:
        """With `when_freed`, this does not keep `tensor` alive."""
        self._get: Any = (lambda: tensor) if when_freed is None else weakref.ref(tensor, when_freed)
        self.is_weak = when_freed is not None
        self.reset()
        self.connected_node = self.node  # The copy's gradient goes to the source while both keep this `grad_fn`.

    @property
    def tensor(self) -> Tensor:
        return self._get()

    def reset(self) -> None:
        self.storage = _torch.storage_id(self.tensor)
        self.version, self.node = write_state(self.tensor)
        self.is_written = self.is_rebound = False


class ArgumentCopies:
    """A write to a source is copied at once. A write to a copy is copied back only when the source is next used."""

    def __init__(self, before_write: Callable[[Tensor, bool], None]) -> None:
        """The method `before_write` gets each tensor that is about to be updated, and whether it gets other memory."""
        self._before_write: Any = weakref.WeakMethod(before_write)
        self._pairs: list[tuple[_Side, _Side]] = []
        #: Whether some write to a copy may not have been copied back yet.
        self.is_pending = False

    def add(self, source: Tensor, copy: Tensor, *, weak: bool = False) -> None:
        """Keep these two equal for the rest of the call; if `weak`, only until one of them is freed."""
        when_freed = partial(_drop_freed, weakref.ref(self)) if weak else None
        self._pairs = [*self._pairs, (_Side(source, when_freed), _Side(copy, when_freed))]

    @contextmanager
    def tracking(self, pairs: Iterable[tuple[Tensor, Tensor]], *, is_call: bool = False) -> Iterator[None]:
        """Keep these (source, copy) pairs equal for a block. If `is_call`, all other pairs end with the block too."""
        own = [(_Side(source), _Side(copy)) for source, copy in pairs]
        try:
            self._pairs = [*self._pairs, *own]
            yield
            ending = self._pairs if is_call else own
            with no_modes() if ending else nullcontext():
                for source, copy in reversed(ending):
                    # Scripted code and Functions write without a call of `note_writes`, so compare the state too.
                    if copy.is_written or write_state(copy.tensor) != (copy.version, copy.node):
                        self._update(source, copy)
        finally:
            ended = set(own)
            self._pairs = [] if is_call else [pair for pair in self._pairs if pair not in ended]

    # Gradients

    def source_of(self, tensor: Tensor) -> Tensor | None:
        """The source of which `tensor` is the tracked copy, if there is one."""
        return next((source.tensor for source, copy in self._pairs if copy.tensor is tensor), None)

    def original_of(self, tensor: Tensor) -> Tensor:
        """The first source to which the gradient of `tensor` goes unchanged, or else `tensor` itself."""
        for source, copy in self._pairs:
            is_connected = copy.tensor is tensor and _node_of(tensor) is copy.connected_node is not None
            if is_connected and source.node is source.connected_node:
                return self.original_of(source.tensor)
        return tensor

    def match_requires_grad(self, tensor: Tensor, source: Tensor) -> None:
        """Have the copy `tensor` require a gradient if `source` now does, and pass that gradient on."""
        if source.requires_grad != tensor.requires_grad and not tensor.is_inference():
            tensor.detach_() if tensor.requires_grad else _connect(tensor, source)
        for _, copy in self._pairs:
            if copy.tensor is tensor:
                copy.node = copy.connected_node = tensor.grad_fn

    def skip_view_hooks(self, written: Tensor) -> None:
        """After a write to a view, autograd skips the view's hooks. Make a write to a copy of the view do the same."""
        for source, copy in self._pairs if torch.is_grad_enabled() else ():
            view = source.tensor
            if copy.storage == _torch.storage_id(written) and _torch.is_view(view) and _torch.has_hooks(view):
                base = _torch.view_base(view)
                if base.dtype == view.dtype and not copy.is_written:
                    _connect(copy.tensor, base.as_strided(view.shape, view.stride(), view.storage_offset()))
                    copy.node = copy.tensor.grad_fn

    # Writes

    def update_sources(self, operands: Sequence[Tensor]) -> None:
        """Bring the sources among `operands` up to date."""
        storages = set(map(_torch.storage_id, operands))
        for source, copy in reversed(self._pairs):
            if copy.is_written and source.storage in storages:
                self._update(source, copy)

    def note_writes(self, op: Op, written: Sequence[Tensor]) -> None:
        """Repeat the write of `op` on the sources and copies of the `written` tensors, now or when they are used."""
        for tensor in written if self._pairs else ():
            if op.name in RESHAPES:
                self._reshape(op, tensor, None)
            elif op.name not in SETS_REQUIRES_GRAD:
                self._propagate(tensor, op.name in REBINDS, None)

    def note_dirty(self) -> None:
        """Call this after a Function returns, which is when autograd records the writes declared by `mark_dirty`."""
        for source, copy in self._pairs:
            if _node_of(copy.tensor) is not copy.node and self._must_update_now(source, copy):
                self._update(source, copy)

    def _reshape(self, op: Op, tensor: Tensor, origin: _Side | None) -> None:
        for pair in self._pairs:
            for side, other in (pair, pair[::-1]):
                if side.tensor is tensor and side is not origin:
                    op.replace(input=other.tensor).run()
                    self._reshape(op, other.tensor, other)

    def _propagate(self, tensor: Tensor, rebound: bool, origin: _Side | None) -> None:
        storage = _torch.storage_id(tensor)
        for source, copy in self._pairs:
            for side, other in ((source, copy), (copy, source)):
                if side is not origin and (side.tensor is tensor if rebound else side.storage == storage):
                    side.is_written, side.is_rebound = True, side.is_rebound or rebound
                    if side is source or rebound or self._must_update_now(source, copy):
                        self._update(other, side)
                    else:
                        self.is_pending = True

    def _must_update_now(self, source: _Side, copy: _Side) -> bool:
        """Whether a write to the copy shows in more tensors than the source, such as in the base of a view."""
        is_tracked_view = _torch.is_view(source.tensor) and source.tensor.requires_grad and copy.tensor.requires_grad
        return copy.is_weak or is_tracked_view or self._is_shared(source)

    def _is_shared(self, source: _Side) -> bool:
        """Whether another argument has the same memory, or did before both were copied."""
        return any(
            (other is not source and other.storage == source.storage)
            or (copy.storage == source.storage and self._is_shared(other))
            for other, copy in self._pairs
        )

    def _update(self, stale: _Side, written: _Side) -> None:
        """Copy the values of `written` to `stale`. Autograd records this write if it recorded the original one."""
        value, target, rebound = written.tensor, stale.tensor, written.is_rebound
        self._before_write()(target, rebound)
        if rebound:
            target.data = send(value.data, target.device)
        else:
            version, node = write_state(value)
            differentiable = node is not None and node is not written.node
            is_seen = value.is_inference() or version != written.version
            overwrite(target, value, differentiable=differentiable, bump_version=is_seen)
            if differentiable and (stale, written) in self._pairs and not target.is_leaf:
                self._reconnect(stale, written)
        written.reset()
        stale.reset()
        self._propagate(target, rebound, stale)

    def _reconnect(self, source: _Side, copy: _Side) -> None:
        """After a differentiable copy back, make the source's gradient include the later uses of the copy."""
        if self._must_update_now(source, copy):  # The write has only just happened, so there are no such uses yet.
            _connect(copy.tensor, source.tensor)
            source.connected_node, copy.connected_node = source.tensor.grad_fn, copy.tensor.grad_fn
        elif not _torch.is_view(source.tensor):
            originals.taken_for(source.tensor, copy.tensor)
            if (original := original_of(source.tensor)) is not None:
                original.look_through_copies()  # A loop of members has used rows of its own, and then written them.


def _drop_freed(reference: weakref.ref[ArgumentCopies], _: object) -> None:
    if (copies := reference()) is not None:
        copies._pairs = [pair for pair in copies._pairs if all(side.tensor is not None for side in pair)]
