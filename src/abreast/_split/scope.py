"""What the rules remember during one call: copies of plain tensors on the slots, and what the host knows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._core import private
from abreast._core.call import Call, current_call, suspended
from abreast._core.copies import Copies
from abreast._core.op import Op
from abreast._split.buckets import Buckets
from abreast._split.group import Group
from abreast._split.partition import Partition, even


class Scope(Call):
    """Outside a wrapped call, each operation has a new one, so that nothing is cached."""

    #: Whether the model's parameters are on several devices.
    sharded = False
    #: Among ranks: whether rows have been gathered, and the number of the call's first autograd node.
    gathered = False
    first_node = 0

    def __init__(self) -> None:
        self.copies = Copies()
        self.buckets: Buckets | None = None
        #: The Memory of each split argument, by the storage of the caller's tensor.
        self.arguments: dict[int, list[Any]] = {}
        #: Tensors known to hold 0, 1, 2 and so on, by storage.
        self.aranges: dict[int, Tensor] = {}
        #: Whether the user's code has waited for a device. Only then may a rule read an index back.
        self.waited = False
        #: Among ranks: autograd nodes that lead to nothing but parameters and collectives.
        self.own_nodes: set[Any] = set()

    def partition(self, group: Group, rows: int) -> Partition:
        """How to split an axis of `rows` that is not split yet."""
        return even(rows, group.size)

    def replica(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A plain tensor on `device`, to be read but not written."""
        source = tensor.device
        if source == device or (source.type == "cpu" and tensor.ndim == 0 and not tensor.requires_grad):
            return tensor
        if self.buckets is not None:
            self.buckets.send_ahead(tensor, self.copies)
        return self.copies.on(tensor, device)

    def on_pieces(self, op: Op) -> Any:
        """Run code that `per_device` vouches for, on one slot's plain tensors."""
        with suspended():
            return op.run()

    def cast(self, replica: Tensor, dtype: torch.dtype) -> Tensor:
        """A replica, cast once. Autocast does that for leaves, but would cast and save a replica at each use."""
        return self.copies.get(replica, dtype, lambda: replica.to(dtype))

    def wrote(self, tensor: Tensor, origin: Any = None, rebound: bool = False) -> None:
        """Note a write to a plain tensor; `rebound` if it was given other memory, by `.data =`."""
        self.copies.drop(tensor, rebound=rebound)
        if self.aranges or self.arguments:
            storage = private.storage_id(tensor)
            self.aranges.pop(storage, None)
            for memory in self.arguments.get(storage, ()):
                if memory is not origin:
                    memory.refresh()

    def is_arange(self, index: Tensor) -> bool:
        """Whether `index`, flattened, is known to be 0, 1, 2 and so on, without waiting for a device."""
        if index.device.type == "cpu":
            return torch.equal(index.flatten().long(), torch.arange(index.numel(), device="cpu"))
        known = self.aranges.get(private.storage_id(index))
        return known is not None and known.dtype == index.dtype and index.is_contiguous() and not index.storage_offset()


def current_scope() -> Scope:
    call = current_call()
    return call if isinstance(call, Scope) else Scope()
