"""Records each allocation of a step, the unit that it belongs to, and who else uses it and for how long."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.measure.dry_tensor import Phantom, Phantoms, is_view
from abreast._placement.plan.profile import CALLER, NEVER, Block, Kind, Loan, Profile


def nbytes_of(tensor: Tensor) -> int:
    """The size of a copy of `tensor`."""
    if tensor.layout == torch.strided or tensor.is_mkldnn:
        return tensor.numel() * tensor.element_size()
    with _torch.no_dispatch(), torch.no_grad():
        entries = tensor.to_sparse().coalesce()  # The compressed layouts take no more.
        return entries.indices().nbytes + entries.values().nbytes


def _storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


class Ledger(_torch.TorchDispatchMode):
    """Sees every kernel. With `phantoms` they take no memory on the device; without, they really run, on stand-ins."""

    def __init__(self, device: torch.device, phantoms: Phantoms | None) -> None:
        super().__init__()
        self.device, self.phantoms = device, phantoms
        #: Says whose work the running kernel is.
        self.unit_now: Callable[[], int] = lambda: CALLER
        self.profile = Profile()
        self.now = 0
        #: Blocks from this index on were made in backward.
        self.first_gradient: int | None = None
        self._blocks: dict[int, int] = {}  # By storage.
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._watches: list[weakref.ref[Any]] = []
        self._gradient_loans: dict[int, dict[int, Loan]] = {}
        self._sums: list[tuple[Block, Block]] = []
        self._tensor_numbers = itertools.count()
        self._recording = True

    # Tensors

    def block_of(self, tensor: Tensor) -> int | None:
        """The index of the block that holds `tensor`, unless it is from outside the measured step."""
        return self._blocks.get(_torch.storage_id(tensor))

    def when_gone(self, value: Any, then: Callable[[], object]) -> None:
        """Call `then` when `value` is freed, if that happens during the step."""
        self._watches.append(weakref.ref(value, lambda _: then()))

    def new_tensor_number(self) -> int:
        """A number for `Loan.tensor`."""
        return next(self._tensor_numbers)

    def add(self, tensor: Tensor, unit: int, kind: Kind = "activation", origin: str = "") -> int:
        """Enter the memory of a new tensor."""
        storage, key = _storage_of(tensor), _torch.storage_id(tensor)
        size = nbytes_of(tensor) if storage is tensor else storage.nbytes()
        index = self._blocks[key] = len(self.profile.blocks)
        self.profile.blocks.append(block := Block(unit, size, self.now, kind=kind, origin=origin))

        def free() -> None:
            self._blocks.pop(key, None)
            block.end = self.now + 1

        self.when_gone(storage, free)
        return index

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Run kernels that are the measurement's own."""
        before, self._recording = self._recording, False
        try:
            with _torch.no_interception():
                yield
        finally:
            self._recording = before

    def _copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        if self.phantoms is not None:
            return self.phantoms.of(tensor, device)
        return tensor.detach().to(device, copy=True)

    def stand_in(self, tensor: Tensor, device: torch.device) -> Tensor:
        """What takes the place of one of the user's tensors, so that the tensor and its gradient are never touched."""
        if id(tensor) not in self._stand_ins:
            with self.unrecorded():
                plain = _torch.untransformed(tensor)
                if isinstance(tensor, nn.Parameter):
                    is_hollow = self.phantoms is not None and not self.phantoms.all_values
                    data = self.phantoms.like(plain, device) if is_hollow else self._copy(plain, device)  # type: ignore[union-attr]
                    made: Tensor = nn.Parameter(data, tensor.requires_grad)
                else:
                    made = self._copy(plain, device)
                    if type(made) is Tensor and type(tensor) is not Tensor:
                        made = made.as_subclass(type(tensor))
                    made.requires_grad_(tensor.requires_grad)
            vars(made).update(vars(tensor))
            self._stand_ins[id(tensor)] = tensor, made
        return self._stand_ins[id(tensor)][1]

    def known_stand_in(self, tensor: Tensor) -> Tensor:
        """The stand-in that `tensor` has been given, or else itself."""
        return self._stand_ins.get(id(tensor), (None, tensor))[1]

    def double(self, tensor: Tensor) -> Tensor:
        """An equal tensor that counts as the same block, but does not keep that block alive."""
        with self.unrecorded():
            return self.same_block(self._copy(tensor, tensor.device), tensor)

    def same_block(self, double: Tensor, tensor: Tensor) -> Tensor:
        """Count `double` as the block of `tensor`, and return it."""
        if (block := self.block_of(tensor)) is not None:
            key = _torch.storage_id(double)
            self._blocks[key] = block
            self.when_gone(_storage_of(double), lambda: self._blocks.pop(key, None))
        return double

    # Kernels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_interception():
            op = Op(func, args, kwargs or {})
            operands = op.tensors()
            if self.phantoms is None:
                result = op.run()
            else:
                if not all(isinstance(tensor, Phantom) for tensor in operands):
                    op = Op(func, *map_operands(self._phantom, (op.args, op.kwargs)))
                    operands = op.tensors()
                result = self.phantoms.run(op, operands, [] if _torch.makes_new_tensors(func) else op.written())
            if self._recording and (not is_view(func) or func is torch.ops.aten.lift_fresh.default):
                self._record(op, operands, result)
            return result

    def _phantom(self, tensor: Tensor) -> Tensor:
        assert self.phantoms is not None
        return tensor if isinstance(tensor, Phantom) else self.phantoms.of(tensor, tensor.device)

    def _record(self, op: Op, operands: list[Tensor], result: Any) -> None:
        self.now += 1
        unit, written = self.unit_now(), 0
        for tensor in tensors_in(result):
            if self.block_of(tensor) is None:
                written += self.profile.blocks[self.add(tensor, unit, origin=op.name)].nbytes
        if unit >= 0:
            self.profile.units[unit].flops += _torch.flops_of(op.func, op.args, op.kwargs, result)
            self.profile.units[unit].bytes_written += written
        if self.first_gradient is not None:
            for tensor in operands:
                self.pass_gradient(tensor, unit, self.now + 1)
            if op.func is torch.ops.aten.add.Tensor and (total := self.block_of(operands[0])) is not None:
                self._sums.append((self.profile.blocks[total], self.profile.blocks[-1]))

    def pass_gradient(self, tensor: Tensor, unit: int, until: int) -> None:
        """Note that `unit` uses something that backward made. Autograd sends it over as soon as it is made."""
        index = self.block_of(tensor)
        if index is None or self.first_gradient is None or index < self.first_gradient:
            return
        loans = self._gradient_loans.setdefault(index, {})
        if unit not in loans:
            start = self.profile.blocks[index].start
            loans[unit] = Loan(index, unit, self.new_tensor_number(), nbytes_of(tensor), start, keeps=True)
        loans[unit].end = until

    def close(self) -> Profile:
        """Stop recording. Whatever is alive now outlasts the step."""
        self._watches.clear()
        for before, after in self._sums:  # Autograd adds up gradients in place, but not while a mode is watching.
            if before.end == after.start + 1 and before.nbytes == after.nbytes:
                before.end = after.start
        for index, loans in self._gradient_loans.items():
            block = self.profile.blocks[index]
            if loans.keys() - {block.unit}:  # Its own unit lets go of it once it has been sent.
                last = max(loans.values(), key=lambda loan: loan.end)
                last.end, block.end = NEVER if last.end == NEVER else block.end, block.start + 1
                shared = self.new_tensor_number()
                self.profile.loans += loans.values()
                for loan in loans.values():
                    loan.tensor = shared
        return self.profile

    def forget(self) -> None:
        """Let go of every tensor, and of the cycles that would keep them until the collector runs."""
        self._watches.clear()
        self._stand_ins.clear()
        self.unit_now, self.phantoms = lambda: CALLER, None
