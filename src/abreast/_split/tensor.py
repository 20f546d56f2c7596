"""The split tensor: it reports the whole batch's shape, and holds a piece for each device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._devices import send
from abreast._dispatch.rules import Rules
from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import SPLIT
from abreast._explain.report import note_fallback
from abreast._split.group import Group, dense_like
from abreast._split.partition import Partition


class Split(Shell):
    """Either spread, with a piece for each slot of `partition` along `axis`, or resident: `axis` is None, and one slot
    holds all of it, as with `x[i]`. Both report the group's home as their device.
    """

    level = SPLIT
    rules = Rules()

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

    def memory_owner(self) -> Any:
        memory = self.shared_memory()
        return memory if memory.source is None else memory.source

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
            group, slot = self.group, self.slots[0]
            return lambda pieces: resident(group, slot, pieces[0])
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


def scattered(transform: Any, group: Group, tensor: Tensor, axis: int, partition: Partition) -> Split:
    """A copy of a plain tensor, split."""
    result = from_pieces(group, axis, partition, group.scatter(tensor, axis, partition, transform))
    if not tensor.is_contiguous():
        result._meta = dense_like(tensor, tensor.shape)
    return result


def geometry(tensor: Tensor) -> Any:
    return (tensor.shape, tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else None


class Memory:
    """Shared by split tensors whose pieces are views of each other. `memory.py` has the kinds that mirror a tensor."""

    #: The tensor that the first view was taken of.
    base: weakref.ref[Split] | None = None
    #: The tensor that this memory is a copy of, though plain PyTorch would have a view; and that copy.
    source: Tensor | None = None
    copy: Any = None
    #: The memories that are such copies of this one.
    mirrors: Sequence[weakref.ref[Any]] = ()

    def changed(self, transform: Any, origin: Memory | None = None) -> None:
        """Carry a write to every mirror but `origin`, where it came from."""
        for reference in self.mirrors:
            if (mirror := reference()) is not None and mirror is not origin:
                mirror.refresh(transform, origin=self)


def aliased(first: Tensor, second: Tensor) -> bool:
    return _torch.storage_id(first) == _torch.storage_id(second)
