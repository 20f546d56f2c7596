"""Copies that the user's code gets in place of its arguments, and may write to. Their sources follow."""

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
from abreast._devices import send
from abreast._dispatch.stack import no_modes
from abreast._ops.op import Op

#: These change how a tensor sees its memory, and not what is there.
RESHAPES = frozenset("unsqueeze_ squeeze_ t_ transpose_ swapaxes_ swapdims_".split())
REBINDS = frozenset({"data=", "set_"})
#: These say whether a tensor requires a gradient.
FLAGS = frozenset({"requires_grad_", "requires_grad="})

#: Is told of a tensor that is about to be written, and whether it gets other memory.
Announce = Callable[[Tensor, bool], None]


def _node_of(tensor: Tensor) -> Any:
    """torch raises for the `grad_fn` of a view that was taken under `no_grad` or inference mode, and then written."""
    return tensor.grad_fn if _torch.has_history(tensor) else None


class Mark:
    """How far a tensor has got, in autograd's eyes."""

    def __init__(self, tensor: Tensor) -> None:
        self.version, self.node = _torch.version(tensor), _node_of(tensor)

    def is_behind(self, tensor: Tensor) -> bool:
        return _torch.version(tensor) != self.version or _node_of(tensor) is not self.node


def overwrite(target: Tensor, value: Tensor, *, tracked: bool, counted: bool) -> None:
    """Give `target` these values, as a write that autograd has `tracked`, or only `counted`, or else not seen."""
    if tracked and not (target.is_leaf and target.requires_grad):
        with recording():
            target.copy_(send(value, target.device))
        return
    with torch.no_grad():
        value = send(value, target.device)
        if target.shape != value.shape:
            target.resize_(value.shape)
        elif target.layout == torch.strided and torch.equal(target, value):
            return
        (target if counted else target.data).copy_(value)


class _Side:
    def __init__(self, tensor: Tensor, when_gone: Callable[[Any], object] | None = None) -> None:
        """With `when_gone`, this does not keep `tensor` alive."""
        self._get: Any = (lambda: tensor) if when_gone is None else weakref.ref(tensor, when_gone)
        self.is_weak = when_gone is not None
        self.link = _node_of(tensor)  # While both sides keep this node, the copy's gradient goes to the source.
        self.reset()

    @property
    def tensor(self) -> Tensor:
        return self._get()

    def reset(self) -> None:
        self.storage, self.mark = _torch.storage_id(self.tensor), Mark(self.tensor)
        self.is_written = self.is_rebound = False


class ArgumentCopies:
    """A write to a source reaches its copy at once. One to a copy waits until the source is needed, as that is slow."""

    def __init__(self) -> None:
        self._pairs: list[tuple[_Side, _Side]] = []
        #: Whether a source may be behind its copy.
        self.is_pending = False

    def source_of(self, copy: Tensor) -> Tensor | None:
        """The tensor in whose place the user's code has `copy`, if any."""
        return next((source.tensor for source, lent in self._pairs if lent.tensor is copy), None)

    def original_of(self, tensor: Tensor) -> Tensor:
        """The tensor that `tensor` stands for in autograd's graph, or else itself."""
        for source, copy in self._pairs:
            if copy.tensor is tensor and _node_of(tensor) is copy.link is not None and source.mark.node is source.link:
                return self.original_of(source.tensor)
        return tensor

    def linked(self, copy: Tensor) -> None:
        """`link` has changed `copy`, which is no write."""
        for _, lent in self._pairs:
            if lent.tensor is copy:
                lent.mark.node = lent.link = copy.grad_fn

    def add(self, source: Tensor, copy: Tensor) -> None:
        """Lend one more copy, for the rest of the call."""
        self._pairs = [*self._pairs, (_Side(source), _Side(copy))]

    def keep(self, source: Tensor, copy: Tensor) -> None:
        """Go on carrying writes between these two, for as long as both are in use."""
        gone = partial(_drop_dead, weakref.ref(self))
        self._pairs = [*self._pairs, (_Side(source, gone), _Side(copy, gone))]

    @contextmanager
    def block(
        self, pairs: Iterable[tuple[Tensor, Tensor]], announce: Announce, *, is_call: bool = False
    ) -> Iterator[None]:
        """Lend the copies in these (source, copy) pairs to a block. If it `is_call`, all lending ends with it."""
        own = [(_Side(source), _Side(copy)) for source, copy in pairs]
        try:
            self._pairs = [*self._pairs, *own]
            yield
            ending = self._pairs if is_call else own
            with no_modes() if ending else nullcontext():
                for source, copy in reversed(ending):
                    if copy.is_written or copy.mark.is_behind(copy.tensor):  # Scripts and Functions write unseen.
                        self._carry(copy, source, announce)
        finally:
            ended = set(own)
            self._pairs = [] if is_call else [pair for pair in self._pairs if pair not in ended]

    def before(self, operands: Sequence[Tensor], announce: Announce) -> None:
        """Bring the sources among `operands` up to date."""
        storages = set(map(_torch.storage_id, operands))
        for source, copy in reversed(self._pairs):
            if copy.is_written and source.storage in storages:
                self._carry(copy, source, announce)

    def before_writing(self, tensor: Tensor) -> None:
        """The gradient of a write to a view goes straight to the base, past the view's hooks. So must its copy's."""
        for source, copy in self._pairs if torch.is_grad_enabled() else ():
            view = source.tensor
            if copy.storage == _torch.storage_id(tensor) and _torch.is_view(view) and _torch.has_hooks(view):
                base = _torch.view_base(view)
                if base.dtype == view.dtype and not copy.is_written:
                    with _torch.uncounted_writes(copy.tensor):
                        fresh = base.as_strided(view.shape, view.stride(), view.storage_offset())
                        copy.tensor.copy_(send(fresh, copy.tensor.device))
                    copy.mark.node = copy.tensor.grad_fn

    def after(self, op: Op, written: Sequence[Tensor], announce: Announce) -> None:
        """Note what `op` has written to."""
        for tensor in written if self._pairs else ():
            if op.name in RESHAPES:
                self._reshape(op, tensor, None)
            elif op.name not in FLAGS:
                self._spread(tensor, op.name in REBINDS, None, announce)

    def _reshape(self, op: Op, tensor: Tensor, came_from: _Side | None) -> None:
        for pair in self._pairs:
            for side, other in (pair, pair[::-1]):
                if side.tensor is tensor and side is not came_from:
                    op.replace(0, "input", other.tensor).run()
                    self._reshape(op, other.tensor, other)

    def _spread(self, tensor: Tensor, rebound: bool, came_from: _Side | None, announce: Announce) -> None:
        storage = _torch.storage_id(tensor)
        for source, copy in self._pairs:
            for side in (source, copy):
                if side is came_from or not (side.tensor is tensor if rebound else side.storage == storage):
                    continue
                side.is_written, side.is_rebound = True, side.is_rebound or rebound
                if side is source:
                    self._carry(source, copy, announce)
                elif rebound or self._is_urgent(source, copy):
                    self._carry(copy, source, announce)
                else:
                    self.is_pending = True

    def catch_up(self, announce: Announce) -> None:
        """Note the writes that a Function has declared. Autograd records those only as it returns."""
        for source, copy in self._pairs:
            if _node_of(copy.tensor) is not copy.mark.node and self._is_urgent(source, copy):
                self._carry(copy, source, announce)

    def _is_urgent(self, source: _Side, copy: _Side) -> bool:
        """Whether a write to the copy shows in more tensors than the source, so that it cannot wait."""
        is_tracked_view = _torch.is_view(source.tensor) and source.tensor.requires_grad and copy.tensor.requires_grad
        return copy.is_weak or is_tracked_view or self._is_shared(source)

    def _is_shared(self, source: _Side) -> bool:
        """Whether another argument has the same memory, or did before both were copied."""
        return any(
            (other is not source and other.storage == source.storage)
            or (copy.storage == source.storage and self._is_shared(other))
            for other, copy in self._pairs
        )

    def _carry(self, side: _Side, other: _Side, announce: Announce) -> None:
        value, target, rebound = side.tensor, other.tensor, side.is_rebound
        announce(target, rebound)
        if rebound:
            target.data = send(value.data, target.device)
        else:
            counted = value.is_inference() or _torch.version(value) != side.mark.version
            tracked = (node := _node_of(value)) is not None and node is not side.mark.node
            overwrite(target, value, tracked=tracked, counted=counted)
            if tracked and (other, side) in self._pairs and not target.is_leaf:
                self._rejoin(other, side)
        side.reset()
        other.reset()
        self._spread(target, rebound, other, announce)

    def _rejoin(self, source: _Side, copy: _Side) -> None:
        """After a write that autograd has tracked, the source's gradient must still count what reads the copy."""
        if self._is_urgent(source, copy):  # Nothing has read it yet.
            with recording(), _torch.uncounted_writes(copy.tensor):
                copy.tensor.copy_(send(source.tensor, copy.tensor.device))
            source.link, copy.link = source.tensor.grad_fn, copy.tensor.grad_fn
        elif not _torch.is_view(source.tensor):
            originals.taken_for(source.tensor, copy.tensor)


def _drop_dead(reference: weakref.ref[ArgumentCopies], _: object) -> None:
    if (lending := reference()) is not None:
        lending._pairs = [pair for pair in lending._pairs if all(side.tensor is not None for side in pair)]


def link(copy: Tensor, source: Tensor) -> None:
    """Have `copy` require a gradient if `source` now does, and pass that gradient on."""
    if source.requires_grad == copy.requires_grad or copy.is_inference():
        return
    if copy.requires_grad:
        copy.detach_()
    else:
        with recording(), _torch.uncounted_writes(copy):
            copy.copy_(send(source, copy.device))
