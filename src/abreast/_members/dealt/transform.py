"""The transform under a block of members. It brings them what they use from other devices, and their own draws."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import Copies
from abreast._devices import CPU, made_current, send
from abreast._dispatch.stack import PLACE
from abreast._dispatch.transform import Transform
from abreast._members.dealt.dealing import Dealing
from abreast._ops.op import Op, updates_statistics
from abreast._state.seeds import own_draws

# These are about the very tensor, and not its values.
_ABOUT_A_TENSOR = frozenset(
    "grad backward grad_fn is_leaf retain_grad register_hook register_post_accumulate_grad_hook".split()
)
_MAKING_A_LEAF = "requires_grad_", "requires_grad="


class BlockTransform(Transform):
    """`trunk` has the ids of the shared tensors. `entered` and `leaves` are a `Visit`'s."""

    level = PLACE

    def __init__(
        self,
        dealing: Dealing,
        slot: int,
        trunk: Container[int],
        entered: Mapping[int, Tensor],
        leaves: list[Tensor] | None = None,
    ) -> None:
        self._dealing, self._slot, self._trunk, self._entered, self._leaves = dealing, slot, trunk, entered, leaves
        self._device = dealing.dealer.devices[slot]
        self._others, self._copies = set(dealing.dealer.devices) - {self._device}, Copies()
        #: The ids of the memory that has been written to.
        self.written: set[int] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        """`active`, with the block's device as the current one."""
        with made_current(self._device):
            try:
                with self.active():
                    yield
                self._copies.update_saved()
            finally:
                self._copies.clear()

    def recomputing(self) -> Any:
        return lambda: BlockTransform(self._dealing, self._slot, self._trunk, self._entered).running()

    def plain(self, op: Op) -> Any:
        written = op.written() if op.has_effects() else ()
        if not self._dealing.dealer.is_one_process:
            return self._among_ranks(op, written)
        if any(x.device in self._others for x in op.tensors()):
            return self._across_devices(op, written)
        return self._run(op, written)

    def opaque(self, op: Op, owner: Any) -> Any:
        own = {id(x): self._entered[id(x)] if id(x) in self._entered else self._here(x) for x in op.tensors()}
        if any(own[id(x)] is not x for x in op.tensors()):  # Otherwise a Function gets the caller's very lists.
            op = op.mapped(lambda x: own[id(x)])
        with self._draws(maybe_unused=True):
            return super().opaque(op, owner)

    def _draws(self, *, maybe_unused: bool = False) -> AbstractContextManager[None]:
        """Devices that were seeded alike would give their members the same masks."""
        return own_draws(self._device, maybe_unused=maybe_unused) if self._others else nullcontext()

    def _run(self, op: Op, written: Any) -> Any:
        for tensor in written:
            self._copies.drop(tensor, rebound=op.name == "data=")
            self.written.add(_torch.storage_id(tensor))
        if (lengths := op.lengths()) is not None:  # They have come here with the other arguments.
            op = op.mapped(lambda x: x.cpu() if x is lengths else x)
        if not op.is_random():
            return op.run()
        where = op.kwargs.get("device") or next((x.device for x in op.tensors()), CPU)
        with self._draws() if torch.device(where).type != "cpu" and self._is_own(where) else nullcontext():
            return op.run()

    def _is_own(self, where: Any) -> bool:
        return torch.device(where).index in (None, self._device.index)

    def _here(self, x: Tensor) -> Tensor:
        if x.device not in self._others or (x.is_cpu and not x.ndim and not x.requires_grad):
            return x
        replica = self._dealing.replicas.on(x, self._device) if id(_torch.view_base(x)) in self._trunk else None
        return self._copies.on(x, self._device) if replica is None else replica

    def _across_devices(self, op: Op, written: Any) -> Any:
        """An operation that has no operand here stays where it is, so a view of a shared tensor is a true one."""
        if op.name in _ABOUT_A_TENSOR or not any(x.device == self._device for x in op.tensors()):
            return self._run(op, written)
        away = [x for x in written if x.device != self._device]
        if away and not updates_statistics(op.func):
            return self._run(op.mapped(lambda x: send(x, away[0].device)), written)
        moved = {id(x): send(x, self._device) for x in away}
        result = self._run(op.mapped(lambda x: moved[id(x)] if id(x) in moved else self._here(x)), written)
        for statistic in away:
            _torch.data_of(statistic).copy_(send(moved[id(statistic)], statistic.device))
        return result

    def _among_ranks(self, op: Op, written: Any) -> Any:
        if any(id(_torch.view_base(x)) in self._trunk for x in written if op.name not in ("grad=", "requires_grad_")):
            raise changes_trunk(f"{op.name} writes to it")
        is_used = self._entered and op.name not in _ABOUT_A_TENSOR and op.name not in _MAKING_A_LEAF
        is_used = is_used and not any(id(x) in self._entered for x in written)
        result = self._run(op.mapped(lambda x: self._entered.get(id(x), x)) if is_used else op, written)
        if self._leaves is not None and (op.name in _MAKING_A_LEAF or op.kwargs.get("requires_grad")):
            self._leaves.append(op.args[0] if op.name in _MAKING_A_LEAF else result)
        return result


def changes_trunk(how: str) -> RuntimeError:
    return RuntimeError(
        f"Under torchrun each rank has a copy of the shared trunk, which its members cannot change, but {how}. Call "
        "eval() on the trunk, or leave that part out of shared."
    )
