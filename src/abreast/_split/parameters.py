"""Dealt tensors: weights, buffers and optimizer state that lie on several devices for good, cut on their first axis."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU, send
from abreast._dispatch import gates
from abreast._dispatch.shell import version_of
from abreast._ops.op import Op
from abreast._split import lists
from abreast._split.group import Group
from abreast._split.partition import Partition, even
from abreast._split.tensor import Split, from_pieces
from abreast._state.contents import Closed

_IN_PIECES = "The parameter lies on several devices, so {}. Do that after backward, with the parameter's .grad."


def _only_reading(hook: Callable[[Tensor], Any], grad: Tensor) -> None:
    before = version_of(grad)
    if ((new := hook(grad)) is not None and new is not grad) or version_of(grad) != before:
        raise RuntimeError(_IN_PIECES.format("a hook cannot change its gradient"))


class Dealt(Split):
    """What is computed from one piece by piece, as optimizer state is, is dealt too. A parameter's pieces are leaves.

    A pickle of one is a plain tensor on the CPU, so that no file depends on the devices, and no device holds it all.
    """

    group: Dealer

    @classmethod
    def dispatch_op(cls, op: Any) -> Any:
        if op.name == "_has_compatible_shallow_copy_type":  # `nn.Module.to` then keeps a parameter the same object.
            return True
        if op.name == "untyped_storage" and op.args[0].axis is not None:
            raise RuntimeError(
                "The parameter lies on several devices, so it has no storage of its own. To export the model, call "
                "to('cpu') on it first."
            )
        if op.func is torch.autograd.grad:
            group = next(x.group for x in op.tensors() if isinstance(x, Dealt))
            return group.gradients(op, super().dispatch_op)
        if op.name == "register_post_accumulate_grad_hook":
            raise RuntimeError(_IN_PIECES.format("there is no moment at which all of its gradient arrives"))
        if op.name == "register_hook" and op.args[0].is_leaf and op.args[0].axis is not None:
            op = op.replace(hook=partial(_only_reading, op["hook"]))
        if getattr(op.func, "__module__", None) == "torch.nn.init":  # These turn gradients off only further in.
            return torch.no_grad()(super().dispatch_op)(op)
        if lists.takes_lists(op):
            op.transform = cls.transform()
            return lists.run(op)
        return super().dispatch_op(op)

    def __deepcopy__(self, memo: dict[int, Any]) -> Dealt:
        new = self.with_parts([copy.deepcopy(piece, memo) for piece in self.pieces])
        vars(new).update(copy.deepcopy(attributes_of(self), memo))
        return new

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.group.refuse_whole("be pickled")
        return leaf_like(self.full_tensor(CPU).detach(), self).__reduce_ex__(protocol)

    # How torch.distributed.checkpoint asks a tensor for its parts.

    def __create_chunk_list__(self) -> list[Any]:
        return [_torch.checkpoint_chunk(rows.start, piece) for rows, piece in blocks_of(self) if rows]

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        return [_torch.checkpoint_item(name, self, chunk) for chunk in self.__create_chunk_list__()]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(piece for rows, piece in blocks_of(self) if rows and rows.start == index.offset[0])


class Visit:
    """Context manager around this process's share of some work. Where there is only one, it has nothing to do."""

    #: By the id of a tensor that all slots use: what this process must use for it, so that it gets its whole gradient.
    entered: Mapping[int, Tensor] = MappingProxyType({})
    #: If `check_weights` is due, a list for the leaves that the work makes for itself.
    leaves: list[Tensor] | None = None

    def __enter__(self) -> Visit:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
        return None

    def check_weights(self, results: list[Tensor], stacks: list[Tensor]) -> None:
        """Refuse `results` that pass a gradient to anything but the slot's own `stacks` and what has `entered`."""

    def exchanged(self, outcomes: list[Any], changes: list[Any], known: list[Any]) -> tuple[Any, Any]:
        """Afterwards: both lists, with the items of all processes. Of the others' `changes`, tensors are on `meta`.

        Every process has its own of each of the objects `known`.
        """
        return outcomes, changes

    def leaving(self, result: Tensor) -> Tensor:
        """What the caller gets for a tensor that was put together from all outcomes."""
        return result


class Dealer(Group, Closed):
    """The slots of dealt tensors. Unlike a batch's, their gradients are the true ones wherever the slots are."""

    kind = Dealt

    def __deepcopy__(self, memo: dict[int, Any]) -> Dealer:
        return self

    def __reduce__(self) -> Any:
        self.refuse_whole("be pickled")
        return dealer_of, (self.devices,)

    def refuse_whole(self, what: str) -> None:
        """Raise if this process cannot have all of a tensor by itself, which it would need in order to do `what`."""

    def holds(self, slot: int) -> bool:
        """Whether this process has the slot's pieces."""
        return True

    def agree(self, what: str, values: Any = ()) -> None:
        """Raise unless every process does `what`, with equal `values`."""

    def objects(self, value: Any) -> list[Any]:
        """The `value` of every process."""
        return [value]

    def align(self, tensor: Tensor) -> None:
        """Give a tensor that every process has the values that it has in the first."""

    def visit(self, root: nn.Module, method: str, tensors: Sequence[Tensor], generator: Any) -> Visit:
        """For a `method` of `root` that each slot runs by itself. All use `tensors`, and perhaps a `generator`."""
        return Visit()

    def gradients(self, op: Op, run: Callable[[Op], Any]) -> Any:
        """`run(op)`, for `torch.autograd.grad`. Every process must find the same inputs unused."""
        return run(op)

    def row(self, x: Dealt, index: int) -> Tensor:
        """A copy of `x[index]`, on the device that has it."""
        return next(piece.detach()[index - rows.start].clone() for rows, piece in blocks_of(x) if index in rows)

    def carried(self, x: Dealt, rows: Mapping[int, Mapping[int, list[int]]], target: int) -> list[Tensor]:
        """From each slot s of `rows[target]` in order, a copy of the rows `rows[target][s]` of its piece of `x`."""
        pieces = dict(zip(x.slots, x.pieces, strict=True))
        return [send(select(pieces[slot], own), self.devices[target]) for slot, own in sorted(rows[target].items())]


@cache
def dealer_of(devices: tuple[torch.device, ...]) -> Dealer:
    """One for equal lists, so that tensors that were dealt separately still line up."""
    return Dealer(devices)


def select(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return tensor.detach().index_select(0, torch.tensor(rows, dtype=torch.int64, device=CPU).to(tensor.device))


def ranges_of(partition: Partition) -> dict[int, range]:
    """Each slot's rows, where each has one run."""
    found, start = {}, 0
    for slot, length in partition.runs:
        found[slot] = range(start, start := start + length)
    return found


def blocks_of(x: Tensor) -> list[tuple[range, Tensor]]:
    """The plain tensors that this process has of `x`, each with its rows. A plain `x` is its own one block."""
    if not isinstance(x, Split):
        return [(range(x.shape[0] if x.ndim else 0), x)]
    if x.axis is None:
        return blocks_of(x.pieces[0])
    rows = ranges_of(x.partition)
    return [(rows.get(slot, range(0)), piece) for slot, piece in zip(x.slots, x.pieces, strict=True)]


def locate(x: Tensor, row: int) -> tuple[Tensor, int] | None:
    """The block of `x` that has this row, and the row's place there. None if another process has it."""
    return next(((piece, row - rows.start) for rows, piece in blocks_of(x) if row in rows), None)


def attributes_of(x: Tensor) -> dict[str, Any]:
    """What is in the tensor's `__dict__` and is no part of a split tensor's own state."""
    return {name: value for name, value in vars(x).items() if not isinstance(x, Split) or name not in Split.fields}


def leaf_like(values: Tensor, like: Tensor) -> Tensor:
    """`values`, which has no graph, as a parameter or a leaf if `like` is one, and with its attributes."""
    is_parameter, tracks = isinstance(like, nn.Parameter), like.requires_grad and like.is_leaf
    if isinstance(values, Split):
        values = values.with_parts([leaf_like(piece, _blank(like)) for piece in values.pieces])
    elif is_parameter:
        values = nn.Parameter(values, tracks)
    else:
        values.requires_grad_(tracks)
    vars(values).update({name: x for name, x in attributes_of(like).items() if name != "_is_param"})
    return _torch.as_parameter(values) if is_parameter and isinstance(values, Split) else values


def _blank(like: Tensor) -> Tensor:
    """A tensor of the same kind, with no elements and no attributes."""
    empty, tracks = torch.empty(0, dtype=like.dtype, device=CPU), like.requires_grad and like.is_leaf
    return nn.Parameter(empty, tracks) if isinstance(like, nn.Parameter) else empty.requires_grad_(tracks)


def dealt_from(dealer: Dealer, partition: Partition, pieces: Sequence[Tensor], like: Tensor | None = None) -> Any:
    """The dealt tensor with these pieces. With `like`, it is a parameter or a leaf if that is one."""
    gates.install()
    lists.install(Dealt, laid_out_like)
    x = from_pieces(dealer, 0, partition, pieces)
    return x if like is None else leaf_like(x, like)


def deal(x: Tensor, dealer: Dealer, partition: Partition | None = None) -> Dealt:
    """A copy of `x`, by default in even blocks. Of a tensor on `meta`, the pieces have memory but no values."""
    partition = partition or even(len(x), dealer.size)
    rows, pieces = ranges_of(partition), []
    with torch.inference_mode(False), torch.no_grad():
        whole = x.full_tensor(CPU) if isinstance(x, Split) else x
        for slot in dealer.slots(partition):
            own, device = rows.get(slot, range(0)), dealer.devices[slot]
            part = whole.detach()[own.start : own.stop]
            pieces.append(torch.empty_like(part, device=device) if x.is_meta else send(part, device, copy=True))
        return dealt_from(dealer, partition, [piece.contiguous() for piece in pieces], x)


def laid_out_like(x: Tensor, like: Tensor) -> Tensor:
    """`x`, with its rows on the devices that have those of `like`. It is copied only if they are not."""
    if not isinstance(like, Dealt):
        return x.full_tensor(like.device) if isinstance(x, Dealt) else x
    partition = Partition.of([(like.slots[0], len(like))]) if like.axis is None else like.partition
    is_there = isinstance(x, Dealt) and x.group is like.group and x.slots == like.slots
    return x if is_there and (like.axis is None or x.lines_up_with(like)) else deal(x, like.group, partition)  # type: ignore[attr-defined]


def whole(x: Dealt, device: torch.device) -> Tensor:
    """The inverse of `deal`."""
    x.group.refuse_whole(f"move to {device}")
    with torch.inference_mode(False):
        return leaf_like(x.full_tensor(device).detach(), x)


def turn_into(parameter: Tensor, other: Tensor) -> None:
    """Have the object `parameter`, which optimizers may hold, be `other` from now on. Its gradient moves with it."""
    grad = None if parameter.is_meta or not parameter.is_leaf else parameter.grad
    grad = None if grad is None else send(laid_out_like(grad, other), other.device)
    _torch.swap_contents(parameter, other)
    parameter.__class__, other.__class__ = other.__class__, parameter.__class__
    parameter.__dict__, other.__dict__ = other.__dict__, parameter.__dict__
    parameter.grad = grad


def rows_from(x: Dealt, indices: Sequence[int]) -> Dealt:
    """`x[indices]`, dealt in even blocks. Only the rows that change their slot cross a link, and they go straight."""
    dealer, partition = x.group, even(len(indices), x.group.size)
    old = Partition.of([(x.slots[0], len(x))]) if x.axis is None else x.partition
    wanted = {slot: [indices[row] for row in rows] for slot, rows in ranges_of(partition).items()}
    sources = {slot: {s: own for s, own in old.taken(rows)[1].items() if own} for slot, rows in wanted.items()}
    pieces = []
    for slot in dealer.slots(partition):
        parts, rows = dealer.carried(x, sources, slot), wanted.get(slot, [])
        arrived = sorted(range(len(rows)), key=lambda place: old.owners[rows[place]])
        piece = parts[0] if len(parts) == 1 else torch.cat(parts)
        is_in_order = arrived == sorted(arrived)
        pieces.append(piece if is_in_order else select(piece, sorted(range(len(rows)), key=arrived.__getitem__)))
    return dealt_from(dealer, partition, [piece.contiguous() for piece in pieces])
