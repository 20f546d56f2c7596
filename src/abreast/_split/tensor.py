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
from abreast._split.later import so_far
from abreast._split.partition import Partition


class Split(Shell):
    """A split tensor is scattered, with a piece for each slot of `partition` along `axis`, or else on one slot.

    One that is on one slot, as `x[i]` is, has None for `axis`. Both kinds report the group's home as their device.
    """

    level = SPLIT
    rules = Rules()
    fields = Shell.fields.union(
        "group pieces slots partition axis aliases used node hooks retaining is_copied_view _meta".split()
    )

    group: Group
    pieces: Sequence[Tensor]
    slots: tuple[int, ...]
    partition: Partition
    axis: int | None

    aliases: AliasSet | None = None
    #: Whether an operation has read the pieces since they were last written. Gradient hooks need to know.
    used = False
    #: The `grad_fn` of the whole tensor that this one was split from, if it came from the fallback.
    node: Any = None
    #: The gradient hooks of the pieces as they are now.
    hooks: Any = None
    #: This tensor as it was before `unsqueeze_` or its kin. As in torch, a retained gradient keeps that shape.
    retaining: Split | None = None
    #: Whether this is a copy of a view that an autograd Function has returned.
    is_copied_view = False
    _meta: Tensor | None = None

    @property
    def meta(self) -> Tensor:
        """A tensor with no data, and the strides that one device would have. They decide what is a view."""
        if self._meta is None:
            piece = max(so_far(self.pieces), key=Tensor.numel)
            if self.axis is None:
                self._meta = torch.empty_strided(self.shape, piece.stride(), dtype=self.dtype, device="meta")
            elif piece.is_contiguous() and (self.axis == 0 or piece.shape[self.axis] > 1):
                self._meta = torch.empty(self.shape, dtype=self.dtype, device="meta")
            else:
                self._meta = dense_like(piece, self.shape)
        return self._meta

    @Shell.requires_grad.getter  # type: ignore[attr-defined, untyped-decorator]
    def requires_grad(self) -> bool:
        with _torch.no_interception():
            return any(piece.requires_grad for piece in so_far(self.pieces))

    @property
    def argument(self) -> Tensor | None:
        """The caller's tensor, if this is an argument of the current call."""
        aliases = self.aliases
        if aliases is None or aliases.source is None or not isinstance(aliases.copy, Split):
            return None
        return aliases.source if aliases.copy.pieces[0] is self.pieces[0] else None

    def lines_up_with(self, other: Split) -> bool:
        """Whether both are scattered, and in the same way."""
        if self.axis is None or self.axis != other.axis:
            return False
        return self.partition is other.partition and self.group is other.group

    def alias_set(self) -> AliasSet:
        if self.aliases is None:
            self.aliases = AliasSet()
            self.aliases.base = weakref.ref(self)
        return self.aliases

    def memory_owner(self) -> Any:
        aliases = self.alias_set()
        return aliases if aliases.source is None else aliases.source

    def viewing(self, base: Split, meta: Tensor | None = None) -> Split:
        """Record that this tensor's pieces are views of those of `base`."""
        self.aliases, self._meta = base.alias_set(), meta
        return self

    def become(self, other: Split) -> Split:
        self.aliases = self._meta = self.node = self.hooks = self.retaining = None
        with _torch.no_interception():
            was_inference = self.is_inference()
        with torch.inference_mode(was_inference):  # A tensor cannot start or stop being an inference tensor.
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
        """After a write to `view`, give the pieces that it leaves out a new `grad_fn` too, as one tensor would get."""
        own = dict(zip(self.slots, self.pieces, strict=True))
        root = own.get(view.slots[0])
        if self.axis is None or root is None or _torch.view_base(root) is not _torch.view_base(view.pieces[0]):
            return
        for slot, piece in own.items():
            if slot not in view.slots and piece.grad_fn is not None:
                piece.narrow(self.axis, 0, 0).zero_()

    def parts(self) -> list[Tensor]:
        return self.pieces  # type: ignore[return-value]

    def rebuilder(self) -> Callable[[Sequence[Tensor]], Split]:
        if self.axis is None:
            group, slot = self.group, self.slots[0]
            return lambda pieces: on_one_slot(group, slot, pieces[0])
        return partial(from_pieces, self.group, self.axis, self.partition)

    def full_tensor(self, device: torch.device | None = None) -> Tensor:
        self.used = True
        if self.axis is None:
            return send(self.pieces[0], device or self.device, copy=True)
        return self.group.gather(self.pieces, self.axis, self.partition, device or self.device)

    def gathered_for(self, operator: str, device: torch.device | None = None) -> Tensor:
        """`full_tensor`, listed as a slow path unless it has integers or bools, which the host often has to read."""
        if self.axis is not None and (self.dtype.is_floating_point or self.dtype.is_complex):
            note_fallback(operator, f"gathered on {device or self.device}")
        return self.full_tensor(device)


def is_scattered(value: Any) -> bool:
    return isinstance(value, Split) and value.axis is not None


@cache
def _split_class_of(kind: type[Tensor]) -> type[Split]:
    """A split tensor that is also an instance of the user's subclass, with its methods."""
    return Split if issubclass(kind, torch.nn.Parameter) else type(f"Split{kind.__name__}", (Split, kind), {})


def _shell(group: Group, piece: Tensor, shape: torch.Size) -> Split:
    kind = group.kind or (Split if type(piece) is Tensor else _split_class_of(type(piece)))
    self = kind.make(shape, piece.dtype, group.home)
    self.group = group
    return self


def on_one_slot(group: Group, slot: int, piece: Tensor) -> Split:
    """A split tensor that is all on one slot."""
    self = _shell(group, piece, piece.shape)
    self.pieces, self.slots, self.axis = group.held([piece], (slot,)), (slot,), None
    return self


def from_pieces(group: Group, axis: int, partition: Partition, pieces: Sequence[Tensor]) -> Split:
    """A split tensor with `pieces` on `group.slots(partition)`. If that is one slot, it is not scattered."""
    slots, first = group.slots(partition), pieces[0]
    if len(partition.slots) < 2 and group.is_one_process:
        return on_one_slot(group, slots[0], first)
    if group.mixed and any(piece.dtype != first.dtype for piece in pieces):
        raise RuntimeError(
            f"The pieces of a split tensor came out as {[piece.dtype for piece in pieces]} on {group.devices}. "
            "Autocast treats kinds of device differently: turn it off, or use devices of one kind."
        )
    shape = list(first.shape)
    assert shape[axis] == partition.rows.get(slots[0], 0), "a rule has lost track of the split axis"
    shape[axis] = partition.total
    self = _shell(group, first, torch.Size(shape))
    self.pieces, self.slots, self.axis, self.partition = group.held(pieces, slots, partition), slots, axis, partition
    if _torch.is_recording():
        made = so_far(pieces)
        _torch.label(made, slots[: len(made)])  # So that abreast.compile finds the work that is the same on every slot.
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


class AliasSet:
    """Stands for the memory that split tensors share if they are views of each other. See `writes` for mirrors."""

    #: The tensor that the first view was taken of.
    base: weakref.ref[Split] | None = None
    #: If these tensors mirror another: that tensor, and the copy of it that they are views of.
    source: Tensor | None = None
    copy: Any = None
    #: The alias sets that mirror this one.
    mirrors: Sequence[weakref.ref[Any]] = ()

    def changed(self, transform: Any, origin: AliasSet | None = None) -> None:
        """Carry a write to every mirror but `origin`, where it came from."""
        for reference in self.mirrors:
            if (mirror := reference()) is not None and mirror is not origin:
                mirror.refresh(transform, origin=self)


def aliased(first: Tensor, second: Tensor) -> bool:
    return _torch.storage_id(first) == _torch.storage_id(second)
