"""Records each allocation of a step, the layer that it belongs to, and which other layers use it and for how long."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._placement.measure.dry_tensor import DryRun, is_uninitialized, is_view
from abreast._placement.measure.work import Held, WorkLog
from abreast._placement.plan.profile import CALLER, NEVER, Allocation, Kind, Profile, Scope, Use


def nbytes_of(tensor: Tensor) -> int:
    """The size of a copy of `tensor`."""
    if tensor.layout == torch.strided or tensor.is_mkldnn:
        return tensor.numel() * tensor.element_size()
    with _torch.no_dispatch(), torch.no_grad():
        entries = tensor.to_sparse().coalesce()  # The compressed layouts take no more.
        return entries.indices().nbytes + entries.values().nbytes


def _storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


class Recorder(_torch.TorchDispatchMode):
    """Sees every kernel, and fills in `profile`. With a `dry_run` the kernels take no memory on the device."""

    def __init__(self, device: torch.device, dry_run: DryRun | None) -> None:
        super().__init__()
        self.device, self.dry_run, self.profile = device, dry_run, Profile()
        self.log = WorkLog(self.profile)
        #: Gives the layer that the running kernel belongs to.
        self.current_layer: Callable[[], int] = lambda: CALLER
        #: The number of kernels so far, and that number as backward began.
        self.now, self.backward_start = 0, NEVER
        #: Whether a kernel has made a list of tensors from another, as the `foreach` kernels of optimizers do.
        self.ran_foreach = False
        self._allocations: dict[int, Allocation] = {}  # By storage.
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._references: list[weakref.ref[Any]] = []
        self._gradient_uses: dict[Allocation, dict[int, Use]] = {}  # Then by layer.
        self._sums: list[tuple[Allocation, Allocation]] = []
        self._recording = True

    # Allocations and their uses

    def allocation_of(self, tensor: Tensor) -> Allocation | None:
        """The allocation that holds `tensor`, unless that is from outside the measured step."""
        return self._allocations.get(_torch.storage_id(tensor))

    def held(self, tensors: Iterable[Tensor]) -> Held:
        return [(tensor, self.allocation_of(tensor)) for tensor in tensors]

    def is_scaffolding(self, op: Op) -> bool:
        """Whether the split transform runs `op` only to find a shape or strides."""
        return self.log.is_split and (str(op.kwargs.get("device")) == "meta" or any(x.is_meta for x in op.tensors()))

    def end_with(self, value: Any, span: Allocation | Use) -> None:
        """End `span` when `value` is freed, if that happens during the step."""
        self._references.append(weakref.ref(value, lambda _: setattr(span, "end", min(span.end, self.now + 1))))

    def add(self, tensor: Tensor, layer: int, kind: Kind = "activation", origin: str = "") -> Allocation:
        """Record the memory of a new tensor."""
        storage = _storage_of(tensor)
        size = nbytes_of(tensor) if storage is tensor else storage.nbytes()
        self.profile.allocations.append(allocation := Allocation(layer, size, self.now, kind=kind, origin=origin))
        self.count_as(tensor, allocation)
        self.end_with(storage, allocation)
        return allocation

    def count_as(self, tensor: Tensor, allocation: Allocation) -> Tensor:
        """Treat the memory of `tensor` as `allocation`, even if it is a copy of that. Returns `tensor`."""
        self._allocations[key := _torch.storage_id(tensor)] = allocation
        self._references.append(weakref.ref(_storage_of(tensor), lambda _: self._allocations.pop(key, None)))
        return tensor

    def use(self, tensor: Tensor, layer: int, **fields: Any) -> Use | None:
        """Record that `layer` uses `tensor` from now on, unless that is from outside the measured step."""
        if (allocation := self.allocation_of(tensor)) is None:
            return None
        self.profile.uses.append(use := self.log.scoped(Use(allocation, layer, nbytes_of(tensor), self.now, **fields)))
        return use

    def use_gradient(self, tensor: Tensor, layer: int) -> None:
        """Record that `layer` uses `tensor` now, if backward made it. Autograd copies it there right away."""
        if (allocation := self.allocation_of(tensor)) is not None and allocation.start > self.backward_start:
            uses = self._gradient_uses.setdefault(allocation, {})
            if layer not in uses:
                use = Use(allocation, layer, nbytes_of(tensor), allocation.start, keeps_alive=True)
                uses[layer] = self.log.scoped(use, is_gradient=True)
            uses[layer].end = self.now + 1

    # Copies that are not part of the step

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Do not record the kernels of a block, because they belong to the measuring and not to the step."""
        before, self._recording = self._recording, False
        try:
            with _torch.no_interception():
                yield
        finally:
            self._recording = before

    def copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A copy with no history, which is a dry tensor in a dry run. Call it under `unrecorded`."""
        return self.dry_run.copy(tensor, device) if self.dry_run else tensor.detach().to(device, copy=True)

    def stand_in(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The copy that the step uses in place of the user's `tensor`, so that it and its gradient do not change."""
        if id(tensor) not in self._stand_ins:
            with self.unrecorded():
                plain, dry_run = _torch.untransformed(tensor), self.dry_run
                if isinstance(tensor, nn.Parameter):
                    copy = dry_run.like if dry_run and not dry_run.all_values else self.copy
                    made: Tensor = nn.Parameter(copy(plain, device), tensor.requires_grad)
                else:
                    made = self.copy(plain, device)
                    if type(made) is Tensor and type(tensor) is not Tensor:
                        made = made.as_subclass(type(tensor))
                    made.requires_grad_(tensor.requires_grad)
            vars(made).update(vars(tensor))
            self._stand_ins[id(tensor)] = tensor, made
        return self._stand_ins[id(tensor)][1]

    def known_stand_in(self, tensor: Tensor) -> Tensor:
        """The stand-in that `tensor` has been given, or else itself."""
        return self._stand_ins.get(id(tensor), (None, tensor))[1]

    # Kernels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_interception():
            op = Op(func, args, kwargs or {})
            if self.is_scaffolding(op):
                return op.run()
            result = self.dry_run.run(op) if self.dry_run else op.run()
            if self._recording and (not is_view(func) or func is torch.ops.aten.lift_fresh.default):
                self._record(op, result)
            return result

    def _record(self, op: Op, result: Any) -> None:
        self.now += 1
        layer = self.current_layer()
        made = [self.add(x, layer, origin=op.name) for x in tensors_in(result) if self.allocation_of(x) is None]
        if made and isinstance(result, list):
            self.ran_foreach |= any(isinstance(x, list) and tensors_in(x) for x in op.args)
        flops, operands = _torch.flops_of(op.func, op.args, op.kwargs, result), op.tensors()
        held = self.held(operands), self.held(tensors_in(result))
        self.log.kernel(self.now, layer, flops, *held, made, is_idle=is_uninitialized(op.func))
        if layer != CALLER:
            self.profile.layers[layer].flops += flops
            self.profile.layers[layer].bytes_written += sum(each.nbytes for each in made)
        if self.now > self.backward_start:
            for tensor in operands:
                self.use_gradient(tensor, layer)
            if op.func is torch.ops.aten.add.Tensor and (total := self.allocation_of(operands[0])) is not None:
                self._sums += [(total, each) for each in made]

    def finish(self) -> Profile:
        """Stop recording. Whatever is alive now outlasts the step."""
        self._references.clear()
        for before, after in self._sums:  # Autograd adds up gradients in place, but not under a dispatch mode.
            if before.end == after.start + 1 and before.nbytes == after.nbytes:
                before.end = after.start
        for gradient, uses in self._gradient_uses.items():
            # The layer that made it frees it once it has been sent.
            if any(use.layer != gradient.layer or use.scope != Scope.FIRST for use in uses.values()):
                last = max(uses.values(), key=lambda use: use.end)
                last.end, gradient.end = gradient.end, gradient.start + 1
                for use in uses.values():
                    use.tensor = last.tensor
                self.profile.uses += uses.values()
        self.log.finish()
        return self.profile

    def release(self) -> None:
        """Drop every tensor, and break the cycles that would keep them alive until the garbage collector runs."""
        self._references.clear()
        self._stand_ins.clear()
        self.current_layer, self.dry_run = lambda: CALLER, None
