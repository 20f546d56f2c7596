"""The devices that a tensor is split over, and the few operations that move data between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from abreast._devices import send, send_each
from abreast._explain.report import note_gather
from abreast._ops.op import Op
from abreast._split.partition import Partition
from abreast._state.seeds import own_draws


class Group:
    """Slot i is on `devices[i]`, and `home` is the first. All the methods are differentiable.

    Rules reach other slots through these methods alone, so a subclass can put each slot in a process of its own.
    """

    #: Whether this process holds every slot. If not, each split tensor has one piece here, which may have no rows.
    is_one_process = True
    #: The gradient that autograd gives a piece is this many times the true one.
    gradient_scale = 1
    #: The subclass of `Split` that its tensors have, if any.
    kind: Any = None
    #: Whether its tensors are parts of layers' weights, to which the layers' inputs must travel.
    cuts_layers = False
    #: In a pipeline, pieces move on from the devices of their slots. This has the stage of every device.
    staged: Mapping[torch.device, int] = {}

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = tuple(devices)
        self.home = self.devices[0]
        self.size = len(self.devices)
        self.mixed = len({device.type for device in devices}) > 1

    @property
    def is_placed(self) -> bool:
        """Whether its pieces belong to a ModelParallel's step, which may be running or being measured."""
        return bool(self.staged)

    def slots(self, partition: Partition) -> tuple[int, ...]:
        """The slots for which a tensor with this partition has a piece."""
        return partition.slots or (0,)

    def has_empty_piece(self, partition: Partition) -> bool:
        return len(partition.slots) < (1 if self.is_one_process else self.size)

    def held(
        self, pieces: Sequence[Tensor], slots: Sequence[int], partition: Partition | None = None
    ) -> Sequence[Tensor]:
        """`pieces`, as a split tensor is to hold them."""
        return list(pieces)

    def run(
        self,
        func: Callable[..., Any],
        slots: Sequence[int],
        args: Sequence[Sequence[Any]],
        kwargs: Sequence[dict[str, Any]],
        random: bool = False,
    ) -> Sequence[Any]:
        """The result of `func` on each slot, given that slot's arguments. A pipeline may run some of them later."""
        if not random:
            return [func(*row, **named) for row, named in zip(args, kwargs, strict=True)]
        results = []
        for slot, row, named in zip(slots, args, kwargs, strict=True):
            with self.draws(slot):
                results.append(func(*row, **named))
        return results

    def placing(self) -> AbstractContextManager[Any]:
        """The context for an operation outside a call, in which a piece can meet the other operands."""
        return nullcontext()

    def device_near(self, slot: int, tensors: Sequence[Tensor]) -> torch.device:
        """The device of `slot`. In a pipeline, it is on the last stage that has one of `tensors`."""
        return self.devices[slot]

    def by_rank(self, partition: Partition) -> Partition:
        """`partition`, with a rank's micro-batches as one slot."""
        return partition

    def own_piece(self, pieces: Sequence[Tensor], axis: int, partition: Partition) -> Tensor:
        """The piece that this rank would have under `by_rank`."""
        return pieces[0]

    def near(self, tensor: Tensor) -> list[Tensor]:
        """For `device_near`: what the pieces of a whole tensor are to be near."""
        return []

    def pieces_of(self, x: Any, partition: Partition) -> Sequence[Tensor] | None:
        """The pieces, only to be read, of a tensor that another group has split, if no row has to leave its rank."""
        return None

    def draws(self, slot: int, *, maybe_unused: bool = False) -> AbstractContextManager[None]:
        """The context for a piece's random draws. See `own_draws`."""
        return own_draws(self.devices[slot], maybe_unused=maybe_unused)

    def shared(self, tensor: Tensor, transform: Any) -> Tensor:
        """A whole tensor, as an operand of the pieces in an operation that `transform` runs."""
        return tensor

    def true_gradient(self, grad: Tensor) -> Tensor:
        """The true gradient of a whole tensor, from the one that autograd gives it."""
        return grad

    def correct_gradients(self, result: Any) -> Any:
        """Return `result`. In backward, the nodes that made its whole tensors will get their true gradients."""
        return result

    def run_whole(self, op: Op, whole: Op, opaque: bool) -> Any:
        """Run `whole`, which is `op` with plain tensors in the place of split ones."""
        return whole.run()

    def run_piece(self, op: Op, run: Callable[[Op], Any]) -> Any:
        """Have `run` do `op`, which is code that is marked `per_device`, on one slot's plain tensors."""
        return run(op)

    def scatter(self, tensor: Tensor, axis: int, partition: Partition, transform: Any) -> list[Tensor]:
        """Copies of a whole tensor's rows, a piece for each slot."""
        devices = [self.device_near(slot, self.near(tensor)) for slot in self.slots(partition)]
        return send_each(cut_up(tensor, axis, partition), devices)

    def gather(self, pieces: Sequence[Tensor], axis: int, partition: Partition, device: torch.device) -> Tensor:
        """The whole tensor, as a copy."""
        whole = put_together([send(piece, device) for piece in pieces], axis, partition)
        note_gather(tuple(whole.shape))
        return whole

    def stacked(self, partials: Sequence[Tensor]) -> Tensor:
        """A tensor from each slot that has a piece, along a new first axis."""
        device = self.device_near(0, partials)
        return torch.stack([send(partial, device) for partial in partials])

    def total(self, partials: Sequence[Tensor]) -> Tensor:
        """The sum of a tensor from each slot that has a piece."""
        return self.stacked(partials).sum(0, dtype=partials[0].dtype)

    def counted(self, partition: Partition, counts: Sequence[int]) -> Partition:
        """`partition`, which has one run for each slot, with each slot's number of rows taken from `counts`."""
        rows = dict(zip(self.slots(partition), counts, strict=True))
        return Partition.of((slot, rows[slot]) for slot, _ in partition.runs)


@cache
def group_of(devices: tuple[torch.device, ...]) -> Group:
    """One Group for equal lists, so that tensors that were split separately still line up."""
    return Group(devices)


def dense_like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A meta tensor of `shape` with no gaps, whose axes lie in memory in the order that those of `tensor` do."""
    strides = tensor.stride()
    order = sorted(range(tensor.ndim), key=lambda dim: -(strides[dim] or math.inf))
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device="meta")


def _is_shuffled(partition: Partition) -> bool:
    return not partition.is_on_host or len(partition.period[0]) > len(partition.slots)


def _order(partition: Any) -> Tensor:
    """The indices of all rows, in the order in which the pieces hold them."""
    return torch.tensor(partition.owners, device="cpu").argsort(stable=True) if partition.is_on_host else partition.held


def cut_up(tensor: Tensor, axis: int, partition: Partition) -> list[Tensor]:
    """The rows of each of `partition.slots`, on the tensor's own device."""
    if len(partition.slots) < 2:
        return [tensor]
    if _is_shuffled(partition):
        ordered = tensor.index_select(axis, *send_each([_order(partition)], [tensor.device]))
        return list(ordered.split([partition.rows[slot] for slot in partition.slots], axis))
    runs, repeats = partition.period
    lengths = [length for _, length in runs]
    if repeats == 1:
        parts = list(tensor.split(lengths, axis))
    else:
        blocks = tensor.unflatten(axis, (repeats, sum(lengths))).split(lengths, axis + 1)
        parts = [block.flatten(axis, axis + 1) for block in blocks]
    by_slot = {slot: part for (slot, _), part in zip(runs, parts, strict=True)}
    return [by_slot[slot] for slot in partition.slots]


def put_together(parts: Sequence[Tensor], axis: int, partition: Partition) -> Tensor:
    """The inverse of `cut_up`. The result shares no memory with the parts."""
    if len(partition.slots) < 2:
        return torch.cat(list(parts), axis)
    if _is_shuffled(partition):
        (places,) = send_each([_order(partition).argsort()], [parts[0].device])
        return torch.cat(list(parts), axis).index_select(axis, places)
    runs, repeats = partition.period
    by_slot = dict(zip(partition.slots, parts, strict=True))
    if repeats == 1:
        return torch.cat([by_slot[slot] for slot, _ in runs], axis)
    blocks = [by_slot[slot].unflatten(axis, (repeats, length)) for slot, length in runs]
    return torch.cat(blocks, axis + 1).flatten(axis, axis + 1)
