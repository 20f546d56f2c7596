"""Each operation of a placed model runs where its weights are, and its operands follow."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import Copies
from abreast._devices import CPU, as_device, send
from abreast._dispatch.stack import suspended
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.run import autocast, backward, conversions, routing
from abreast._placement.run.argument_copies import SETS_REQUIRES_GRAD, ArgumentCopies, overwrite
from abreast._placement.run.draws import note_draw
from abreast._placement.run.placement import ModulePlacement, Placement
from abreast._placement.run.scopes import ModuleTransform
from abreast._placement.run.tape import Tapes
from abreast._state.seeds import own_draws

_NO_MODULE = ModulePlacement()
_device_of = operator.attrgetter("device")
_TO_NUMPY = frozenset({"numpy", "__array__"})
# A copy of a leaf is no leaf, so these run on the caller's own tensor.
_ABOUT_LEAVES = SETS_REQUIRES_GRAD | {"grad", "grad=", "is_leaf", "register_post_accumulate_grad_hook"}
_SPECIAL = conversions.NAMES | _TO_NUMPY | routing.AUTOGRAD | _ABOUT_LEAVES
_SPECIAL |= {"_pack_padded_sequence", "data=", "register_hook"}


class Router(ModuleTransform):
    """Only tensors on the plan's devices are ever moved, so one that the model keeps elsewhere is still an error."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.ranks = {device: rank for rank, device in enumerate(placement.devices)}
        self.copies = Copies()
        #: That of the innermost running module that has a device of its own, or a tied weight on another.
        self.module_placement = _NO_MODULE
        self.tapes = Tapes(placement) if any(each.recompute for each in placement.rooms.values()) else None
        self.argument_copies = ArgumentCopies(self._before_unrecorded_write)
        self.ran_autograd = False
        self._from_host: set[int] = set()  # The storages of copies of CPU arguments, whose `numpy()` must work.
        self._borrowed: list[tuple[Tensor, weakref.ref[Tensor]]] = []  # Weights and their copies on other devices.
        self._refusal: str | None = None
        # If the plan has both the CPU and accelerators, their type. The CPU follows its autocast.
        self._cpu_follows = next((d.type for d in placement.devices if d != CPU), None) if CPU in self.ranks else None

    def resuming(self) -> backward.Resume:
        """The way to run more of the user's code as from here, after the call has ended."""
        raise NotImplementedError

    def _update_saved(self) -> None:
        if self.tapes is None:  # A replay must read what the first run read.
            self.copies.update_saved()

    def plain(self, op: Op) -> Any:
        name = op.name
        if name in routing.METADATA:
            return op.run()
        if name in _SPECIAL:
            if name in routing.AUTOGRAD and op.func.__name__ != "__get__":
                self.ran_autograd = True
                self._update_saved()
                with suspended():
                    return routing.with_gradients_at_outputs(op, self._gradient_to).run()
            if name in _ABOUT_LEAVES and (source := self.argument_copies.source_of(op.args[0])) is not None:
                return self._run_on_source(op, source)
            op = self._adapted(op)
        operands, written = op.tensors(), op.written()
        if self.argument_copies.is_pending:
            self.argument_copies.update_sources(operands)
        for tensor in written:
            self._before_write(tensor, name == "data=")
            if tensor.requires_grad:
                self.argument_copies.skip_view_hooks(tensor)
        if self.module_placement is _NO_MODULE and len(devices := set(map(_device_of, operands))) < 2:
            if devices:
                self._work_on(*devices)
            result = self.execute(op, written)
        else:
            result = self._route(op, operands, written)
        if written:
            self.argument_copies.note_writes(op, written)
        return result

    def _run_on_source(self, op: Op, source: Tensor) -> Any:
        """Run one of `_ABOUT_LEAVES` on the tensor that its operand is a copy of."""
        copy = op.args[0]
        if op.name == "grad=" and op.args[1] is not None:
            op = op.replace(value=send(op.args[1], source.device))
        result = Router.plain(self, op.replace(input=source))
        if op.name in SETS_REQUIRES_GRAD:
            self.argument_copies.match_requires_grad(copy, source)
            return None if result is None else copy
        if op.name == "grad" and result is not None and result.device != copy.device:
            self.argument_copies.add(result, result := send(result, copy.device))
        return result

    def _work_on(self, device: torch.device) -> None:
        """The current device follows the work, because custom kernels are launched on it."""
        index = device.index
        if index is not None and device in self.ranks and index != torch.accelerator.current_device_index():
            torch.accelerator.set_device_index(index)

    def execute(self, op: Op, written: Sequence[Tensor]) -> Any:
        """Run an operation whose operands are on one device."""
        kind = self._cpu_follows
        casts = kind and torch.is_autocast_enabled(kind) and any(x.is_cpu and x.ndim for x in op.tensors())
        if not casts and not op.is_random():
            return op.run() if self.tapes is None else self.tapes.run(op, written)
        with autocast.cpu_following(kind) if kind and casts else nullcontext(), self._draws_on(_drawn_on(op)):
            return op.run() if self.tapes is None else self.tapes.run(op, written)

    def _draws_on(self, device: Any, maybe_unused: bool = False) -> AbstractContextManager[None]:
        """Two devices that were seeded alike would draw the same mask, so each draw gets a seed from the CPU."""
        device = None if device is None else as_device(device, present=False)
        if device not in self.ranks or len(self.ranks) == 1:
            return nullcontext()
        if device != CPU and not maybe_unused:
            note_draw(self.placement.model, [device, self.placement.devices[0]])
        return own_draws(device, maybe_unused=maybe_unused)

    def _before_write(self, tensor: Tensor, rebound: bool = False) -> None:
        """Drop what was made from `tensor`, which is about to be written, or else `rebound` to other memory."""
        self.copies.drop(tensor, rebound=rebound)
        if self.tapes is not None:
            self.tapes.before_writing(tensor)

    def _before_unrecorded_write(self, tensor: Tensor, rebound: bool = False) -> None:
        """Likewise for a write that abreast makes, which a replay would not repeat."""
        self._before_write(tensor, rebound)
        if self.tapes is not None:
            self.tapes.treat_as_inputs([tensor])

    def _adapted(self, op: Op) -> Op:
        """The same operation, as it would behave if the plan's devices were one."""
        if op.name == "_pack_padded_sequence" and (lengths := op.lengths()) is not None:
            return op.replace(lengths=self.copies.on(lengths, CPU)) if self._moves(lengths) else op
        if op.name in _TO_NUMPY:
            return op.replace(input=op.args[0].cpu()) if _torch.storage_id(op.args[0]) in self._from_host else op
        if op.name == "register_hook" and not _torch.is_fsdp_hook(hook := op["hook"]):
            op = op.replace(hook=backward.tensor_hook(hook, self.resuming(), op.args[0].device))
            # On the caller's tensor, it runs after the caller's own hooks.
            return op.replace(input=self.argument_copies.original_of(op.args[0]))
        if op.name == "data=":
            self._refuse_sharing(*op.args)
        return conversions.without_move(op, self.ranks) if op.name in conversions.NAMES else op

    def _refuse_sharing(self, target: Tensor, value: Any) -> None:
        """A value from another device is copied, which would not do for one that the model goes on using."""
        if isinstance(value, Tensor) and target.device != value.device and target.device in self.ranks:
            for name, tensor in self.placement.tensors.items():
                if tensor.device in self.ranks and _torch.storage_id(tensor) == _torch.storage_id(value):
                    self._refusal = (
                        f"Assigning to .data would share the memory of {name!r}, on {value.device}, with a tensor on "
                        f"{target.device}. Use copy_ for a copy, or assign the Parameter itself to tie the two."
                    )
                    raise RuntimeError(self._refusal)

    def _gradient_to(self, gradient: Tensor, output: Tensor) -> Tensor:
        return send(gradient, output.device) if {gradient.device, output.device} <= self.ranks.keys() else gradient

    def _moves(self, tensor: Tensor) -> bool:
        # Every kernel takes a scalar from the CPU as it is.
        return tensor.device in self.ranks and not (tensor.ndim == 0 and tensor.device == CPU)

    def _location(self, tensor: Tensor) -> torch.device:
        """Where `tensor` counts as being. A tied weight is where the plan puts the running module."""
        borrowed = self.module_placement.borrowed
        if not borrowed:
            return tensor.device
        return borrowed.get(id(tensor)) or borrowed.get(id(_torch.view_base(tensor))) or tensor.device

    def _device_for(self, op: Op, movable: Sequence[Tensor], written: Sequence[Tensor]) -> torch.device:
        if written:
            return written[0].device
        if self.module_placement.device is not None:
            return self.module_placement.device
        if len(movable) == 1:
            return movable[0].device
        return self._location(
            routing.leader(op, movable, (), lambda x: self.ranks[self._location(x)], self.placement.is_parameter)
        )

    def follow(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`, to be read. It crosses the link once."""
        return self.copied(tensor, device, tensor)

    def copied(self, tensor: Tensor, device: torch.device, nearest: Tensor) -> Tensor:
        """The call's copy of `tensor` on `device`. If there is none yet, it is made from `nearest`."""

        def make() -> Tensor:
            copy = send(nearest, device)
            if self.placement.holds(tensor):
                self._borrowed.append((tensor, weakref.ref(copy)))
            return copy

        return tensor if tensor.device == device else self.copies.get(tensor, device, make)

    def _route(self, op: Op, operands: list[Tensor], written: Sequence[Tensor]) -> Any:
        lengths = op.lengths()
        movable = [tensor for tensor in operands if tensor is not lengths and self._moves(tensor)]
        if not movable or op.name in routing.NO_MOVES or op.func.__name__ == "__get__":
            return self.execute(op, written)
        device = self._device_for(op, movable, written)
        if device not in self.ranks:
            return self.execute(op, written)
        away = [tensor for tensor in movable if tensor.device != device]
        result, copies = self._run_on(device, op, away, written)
        if written or not away:
            return result
        # A view must be of the operand itself, or writes to the one would not reach the other.
        sources = {_torch.storage_id(copy): source for source, copy in zip(away, copies, strict=True)}
        for output in tensors_in(result):
            if (source := sources.get(_torch.storage_id(output))) is not None:
                return self._run_on(source.device, op, [x for x in movable if x.device != source.device], ())[0]
        return result

    def _run_on(
        self, device: torch.device, op: Op, away: list[Tensor], written: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        """Run `op` on `device`, with copies of the operands that are `away`. Returns its result and those copies."""
        self._work_on(device)
        if not away:
            return self.execute(op, written), []
        copies = {id(tensor): self.follow(tensor, device) for tensor in away}
        result = self.execute(op.mapped(lambda x: copies.get(id(x), x)), [copies.get(id(x), x) for x in written])
        if op.name in ("data=", "grad=", "set_"):  # The copy now belongs to another tensor.
            for tensor in away:
                self.copies.made_from(tensor).pop(device, None)
        stale = {id(copies[id(tensor)]): tensor for tensor in written if id(tensor) in copies}
        for tensor in stale.values():
            copy = copies[id(tensor)]
            self._before_unrecorded_write(tensor)
            overwrite(tensor, copy, differentiable=torch.is_grad_enabled() and copy.requires_grad, bump_version=True)
        return map_operands(lambda x: stale.get(id(x), x), result) if stale else result, [copies[id(x)] for x in away]


def _drawn_on(op: Op) -> Any:
    """The device on which `op` draws random numbers, if it does."""
    if not op.is_random():
        return None
    return next(map(_device_of, op.tensors()), None) if op.kwargs.get("device") is None else op.kwargs["device"]
