"""The split tensor: it reports the whole batch's shape, and holds a piece for each device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._devices import send
from abreast._dispatch.rules import Decline as Decline
from abreast._dispatch.rules import Rules, decompose
from abreast._dispatch.shell import Shell
from abreast._explain.report import note_fallback, warn_once
from abreast._ops.op import Op
from abreast._split.group import Group, dense_like
from abreast._split.partition import Partition
from abreast._split.scope import current_scope

_HOOKED_VIEW = (
    "The model writes to an argument that is a view and has a gradient hook. On one device, the gradient of the "
    "written values would pass that hook by, and here the hook gets it. Pass a clone() of the view, and hook that."
)
_ARGUMENT_LEFT = (
    "This tensor shared its memory with an argument of a call that has ended, and this write does not reach that "
    "argument. Write to the argument itself, or clone() the tensor first."
)


class Split(Shell):
    """Either spread, with a piece for each slot of `partition` along `axis`, or resident: `axis` is None, and one slot
    holds all of it, as with `x[i]`. Both report the group's home as their device.
    """

    #: For operations with a spread argument.
    rules = Rules()
    #: For those that need a rule even if every split argument is resident. They must report their own writes.
    always: ClassVar[Rules] = Rules()

    group: Group
    pieces: list[Tensor]
    slots: tuple[int, ...]
    partition: Partition
    axis: int | None

    memory: Memory | None = None
    #: Whether an operation has read the pieces since they were last written. Gradient hooks need to know.
    used = False
    #: The `grad_fn` of the whole tensor that this one was split from, if it came from the fallback.
    node: Any = None
    #: The gradient hooks of the pieces as they are now.
    hooks: Any = None
    #: This tensor as it was before `unsqueeze_` or its kin. As in torch, a retained gradient keeps that shape.
    retaining: Split | None = None
    #: Whether this is a copy of a view that an autograd Function has returned.
    is_parted_view = False
    _meta: Tensor | None = None

    @property
    def meta(self) -> Tensor:
        """A tensor with no data, and the strides that the whole would have. It decides what is a view."""
        if self._meta is None:
            piece = max(self.pieces, key=Tensor.numel)
            if self.axis is None:
                self._meta = torch.empty_strided(self.shape, piece.stride(), dtype=self.dtype, device="meta")
            elif piece.is_contiguous() and (self.axis == 0 or piece.shape[self.axis] > 1):
                self._meta = torch.empty(self.shape, dtype=self.dtype, device="meta")
            else:
                self._meta = dense_like(piece, self.shape)
        return self._meta

    @property
    def argument(self) -> Tensor | None:
        """The caller's tensor, if this is an argument of the current call."""
        memory = self.memory
        if memory is None or memory.source is None or not isinstance(memory.copy, Split):
            return None
        return memory.source if memory.copy.pieces[0] is self.pieces[0] else None

    def lines_up_with(self, other: Split) -> bool:
        """Whether both are spread, and in the same way."""
        if self.axis is None or self.axis != other.axis:
            return False
        return self.partition is other.partition and self.group is other.group

    def shared_memory(self) -> Memory:
        if self.memory is None:
            self.memory = Memory()
            self.memory.base = weakref.ref(self)
        return self.memory

    def viewing(self, base: Split, meta: Tensor | None = None) -> Split:
        """Record that this tensor's pieces are views of those of `base`."""
        self.memory, self._meta = base.shared_memory(), meta
        return self

    def become(self, other: Split) -> Split:
        self.memory = self._meta = self.node = self.hooks = self.retaining = None
        with _torch.no_interception():
            was_inference = self.is_inference()
        with torch.inference_mode(was_inference):  # A shell cannot change in that respect.
            super().become(Split.make(other.shape, other.dtype, other.device))
        vars(self).update(vars(other))
        return self

    def track_evenly(self) -> None:
        """If some pieces require a gradient, have all do so, or the other rows' gradient would read as zero."""
        untracked = [piece for piece in self.pieces if not piece.requires_grad]
        if len(untracked) < len(self.pieces):
            with recording():
                for piece in untracked:
                    piece.sub_(piece.new_zeros((), requires_grad=True))

    def follow_write(self, view: Split) -> None:
        """Give the rows that `view` leaves out a new history too, or their gradient would count earlier uses."""
        own = dict(zip(self.slots, self.pieces, strict=True))
        root = own.get(view.slots[0])
        if self.axis is None or root is None or _torch.view_base(root) is not _torch.view_base(view.pieces[0]):
            return
        for slot, piece in own.items():
            if slot not in view.slots and piece.grad_fn is not None:
                piece.narrow(self.axis, 0, 0).zero_()

    def parts(self) -> list[Tensor]:
        return self.pieces

    def rebuilder(self) -> Callable[[Sequence[Tensor]], Split]:
        if self.axis is None:
            return partial(_resident_of, self.group, self.slots[0])
        return partial(from_pieces, self.group, self.axis, self.partition)

    def full_tensor(self, device: torch.device | None = None) -> Tensor:
        self.used = True
        if self.axis is None:
            return send(self.pieces[0], device or self.device, copy=True)
        return self.group.gather(self.pieces, self.axis, self.partition, device or self.device)

    def gathered_for(self, operator: str, device: torch.device | None = None) -> Tensor:
        """`whole`, listed as a slow path. Lengths, indices and masks, which the host often reads, are not."""
        if self.axis is not None and (self.dtype.is_floating_point or self.dtype.is_complex):
            note_fallback(operator, f"gathered on {device or self.device}")
        return self.full_tensor(device)

    @classmethod
    def dispatch_op(cls, op: Op) -> Any:
        given, op = op, op.respelled() if op.kwargs else op
        rule, written = Split.always.get(op.func), []
        if rule is None and (is_spread(op.args[0] if op.args else None) or any(map(is_spread, op.tensors()))):
            rule, written = Split.rules.get(op.func, decompose), op.written()
        try:
            result = NotImplemented if rule is None or op.kwargs.get("out") is not None else rule(op)
        except Decline:
            result = NotImplemented
        if result is NotImplemented:
            return cls.fallback(given)
        for tensor in written:
            wrote(tensor)
        return result

    @classmethod
    def fallback(cls, op: Op) -> Any:
        return _fallback.fallback(op)

    @classmethod
    def caught(cls, op: Op) -> Any:
        """A copy comes back plain, as the C++ that made it, such as `torch.tensor`, may set its `requires_grad`."""
        result = cls.fallback(op)
        return result.full_tensor() if op.func is _torch.TO_COPY and isinstance(result, Split) else result

    @classmethod
    def opaque(cls, op: Op, owner: Any) -> Any:
        return _opaque.run_opaque(op, owner)


def is_spread(value: Any) -> bool:
    return isinstance(value, Split) and value.axis is not None


@cache
def _keeping(kind: type[Tensor]) -> type[Split]:
    """A split tensor that is also an instance of the user's subclass, with its methods."""
    return Split if issubclass(kind, torch.nn.Parameter) else type(f"Split{kind.__name__}", (Split, kind), {})


def _shell(group: Group, piece: Tensor, shape: torch.Size) -> Split:
    kind = type(piece)
    self = (Split if kind is Tensor else _keeping(kind)).make(shape, piece.dtype, group.home)
    self.group = group
    return self


def resident(group: Group, slot: int, piece: Tensor) -> Split:
    """A split tensor that is all on one slot."""
    self = _shell(group, piece, piece.shape)
    self.pieces, self.slots, self.axis = [piece], (slot,), None
    return self


def _resident_of(group: Group, slot: int, pieces: Sequence[Tensor]) -> Split:
    return resident(group, slot, pieces[0])


def from_pieces(group: Group, axis: int, partition: Partition, pieces: Sequence[Tensor]) -> Split:
    """A split tensor with `pieces` on `group.slots(partition)`. It is resident if it has one slot in all."""
    slots, first = group.slots(partition), pieces[0]
    if len(partition.slots) < 2 and group.is_local:
        return resident(group, slots[0], first)
    if group.mixed and any(piece.dtype != first.dtype for piece in pieces):
        raise RuntimeError(
            f"The pieces of a split tensor came out as {[piece.dtype for piece in pieces]} on {group.devices}. "
            "Autocast treats kinds of device differently: turn it off, or use devices of one kind."
        )
    shape = list(first.shape)
    assert shape[axis] == partition.rows.get(slots[0], 0), "a rule has lost track of the split axis"
    shape[axis] = partition.total
    self = _shell(group, first, torch.Size(shape))
    self.pieces, self.slots, self.axis, self.partition = list(pieces), slots, axis, partition
    return self


def can_split(tensor: Tensor) -> bool:
    """Dense tensors can be split, and so can their subclasses, unless those redefine operators."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    classes = type(tensor).__mro__
    own = classes[: classes.index(Tensor)]
    return type(tensor) is torch.nn.Parameter or not any(
        {"__torch_function__", "__torch_dispatch__"} & vars(kind).keys() for kind in own
    )


def scattered(group: Group, tensor: Tensor, axis: int, partition: Partition) -> Split:
    """A copy of a plain tensor, split."""
    result = from_pieces(group, axis, partition, group.scatter(tensor, axis, partition))
    if not tensor.is_contiguous():
        result._meta = dense_like(tensor, tensor.shape)
    return result


def _data(x: Tensor) -> Tensor:
    return x.with_parts([piece.data for piece in x.pieces]) if isinstance(x, Split) else x.data


def _version(x: Tensor) -> int:
    return sum(map(_torch.version, x.pieces)) if isinstance(x, Split) else _torch.version(x)


def geometry(tensor: Tensor) -> Any:
    return (tensor.shape, tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else None


def assign(target: Tensor, source: Tensor, *, unseen: bool = False) -> None:
    """`target.copy_(source)` for any mix of split and plain tensors, with no word to their aliases.

    If `unseen`, it goes through `.data`, so that autograd neither records it nor refuses a tensor that it has saved.
    """
    if any(map(_torch.overlaps_itself, target.pieces if isinstance(target, Split) else [target])):
        raise current_scope().refusal(
            f"Cannot write to an expanded tensor of shape {tuple(target.shape)} across devices, as several of its "
            "elements are one place in memory. Call clone() on it first."
        )
    if unseen:
        target, source = _data(target), _data(source)
    if isinstance(target, Split) and isinstance(source, Split) and target.lines_up_with(source):
        for piece, rows in zip(target.pieces, source.pieces, strict=True):
            piece.copy_(rows)
        return
    whole = source.gathered_for("a write to an alias") if isinstance(source, Split) else source
    if not isinstance(target, Split):
        target.copy_(send(whole, target.device))
    elif target.axis is None:
        target.pieces[0].copy_(send(whole, target.pieces[0].device))
    else:
        for piece, rows in zip(target.pieces, target.group.scatter(whole, target.axis, target.partition), strict=True):
            piece.copy_(rows)


class Memory:
    """Shared by split tensors whose pieces are views of each other.

    Where plain PyTorch has a view and abreast had to copy, the copy's Memory mirrors its source, and a write to
    either side is carried over at once. That is so for the arguments of a call, and for views from the fallback.
    """

    #: The tensor that the first view was taken of.
    base: weakref.ref[Split] | None = None
    source: Tensor | None = None
    copy: Tensor
    mirrors: Sequence[weakref.ref[Memory]] = ()
    #: Of the source and the copy, when they last agreed. A write that leaves its version alone went through `.data`.
    versions: tuple[int, int]
    #: The base of the argument that this mirrored, once its call has ended.
    left: weakref.ref[Tensor] | None = None

    @staticmethod
    def mirroring(source: Tensor, copy: Tensor) -> Memory:
        """`copy` must not refer to the result, or only the garbage collector could free them."""
        self = Memory()
        self.copy = copy
        self.link(source)
        return self

    def link(self, source: Tensor) -> None:
        self.source = source
        self.note_versions()
        if isinstance(source, Split):
            parent = source.shared_memory()
            parent.mirrors = [*(mirror for mirror in parent.mirrors if mirror()), weakref.ref(self)]

    def leave(self) -> None:
        """Stop mirroring an argument, which must not outlive its call for the sake of a copy."""
        if self.source is not None and not isinstance(self.source, Split):
            self.left = weakref.ref(_torch.view_base(self.source))
        self.source = self.copy = None  # type: ignore[assignment]

    def note_versions(self) -> None:
        assert self.source is not None
        self.versions = _version(self.source), _version(self.copy)

    def _carry(self, *, to_source: bool) -> None:
        assert self.source is not None
        target, written = (self.source, self.copy) if to_source else (self.copy, self.source)
        unseen = _version(written) == self.versions[to_source] and not torch.is_inference_mode_enabled()
        is_recorded = torch.is_grad_enabled() and not isinstance(target, Split) and not unseen
        is_view = is_recorded and written.requires_grad and _torch.is_view(target)
        if is_view and _torch.has_hooks(target):
            warn_once(_HOOKED_VIEW, category=UserWarning)
        assign(target, written, unseen=unseen)
        if is_recorded and written.requires_grad:
            _gradients.rewritten_from(written, target)
        if is_view and to_source and isinstance(written, Split) and written.group.is_local:
            with _torch.uncounted_writes(tuple(written.pieces)):  # Later uses then lead to the base of the view.
                assign(written, target)
        self.note_versions()

    def changed(self, origin: Memory | None = None) -> None:
        """Carry a write to every mirror but `origin`, where it came from."""
        if self.left is not None and self.left() is not None:
            warn_once(_ARGUMENT_LEFT, category=UserWarning)
        if isinstance(self.source, Split):
            if self.source.memory is not origin:
                self._carry(to_source=True)
                self.source.shared_memory().changed(origin=self)
        elif self.source is not None and origin is not self:
            self._carry(to_source=True)
            current_scope().wrote(self.source, origin=self)
        for reference in self.mirrors:
            if (mirror := reference()) is not None and mirror is not origin:
                mirror.refresh(origin=self)

    def refresh(self, origin: Memory | None = None) -> None:
        """Follow a write to the source."""
        self._carry(to_source=False)
        self.changed(origin or self)


def wrote(tensor: Tensor) -> None:
    """Must follow every write, so that all copies that stand for the tensor's memory follow it."""
    if isinstance(tensor, Split):
        if torch.is_grad_enabled():  # Its history starts anew.
            tensor.used, tensor.node, tensor.hooks = tensor.memory is not None, None, None
        if tensor.memory is None:
            return
        if torch.is_grad_enabled() and tensor.memory.base is not None and (base := tensor.memory.base()) is not None:
            base.track_evenly()
            base.follow_write(tensor)
        elif torch.is_grad_enabled() and isinstance(argument := getattr(tensor.memory, "copy", None), Split):
            argument.follow_write(tensor)
    # A write through `.data` or `detach()` must not enter the history of the aliases either.
    with torch.set_grad_enabled(torch.is_grad_enabled() and tensor.requires_grad):
        if isinstance(tensor, Split):
            tensor.shared_memory().changed()
        else:
            current_scope().wrote(tensor)


def aliased(first: Tensor, second: Tensor) -> bool:
    return _torch.storage_id(first) == _torch.storage_id(second)


# These are written in terms of all the above.
from abreast._split import fallback as _fallback  # noqa: E402
from abreast._split import gradients as _gradients  # noqa: E402
from abreast._split import opaque as _opaque  # noqa: E402
