"""Runs each operation of a placed model on the device of its weights, and copies its other operands there."""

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
from abreast._ops import families
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.run import autocast, backward, routing
from abreast._placement.run.argument_copies import SETS_REQUIRES_GRAD, ArgumentCopies, overwrite
from abreast._placement.run.module_calls import ModuleTransform
from abreast._placement.run.placement import ModulePlacement, Placement
from abreast._placement.run.shared import shared_state
from abreast._placement.run.tape import Tapes
from abreast._state.seeds import own_draws

_NO_MODULE = ModulePlacement()
_device_of = operator.attrgetter("device")
_CAST = frozenset({"linear", *families.CONVOLUTIONS})
_TO_NUMPY = frozenset({"numpy", "__array__"})
# A differentiable copy of a leaf is not a leaf, so these run on the caller's own tensor.
_LEAF_OPERATIONS = SETS_REQUIRES_GRAD | {"grad", "grad=", "is_leaf", "register_post_accumulate_grad_hook"}
_SPECIAL = routing.CONVERSIONS | _TO_NUMPY | routing.AUTOGRAD | _LEAF_OPERATIONS
_SPECIAL |= {"_pack_padded_sequence", "data=", "register_hook"}


class Router(ModuleTransform):
    """Only tensors on the plan's devices are ever moved, so one that the model keeps elsewhere is still an error."""

    #: Whether a split transform runs above. That one leaves out the model's own moves, and its rules mean theirs.
    is_under_split = False

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.positions = placement.stage_of
        self.copies = Copies()
        #: Belongs to the innermost running module that has a fixed device, or a tied weight on another device.
        self.module_placement = _NO_MODULE
        self.tapes = Tapes(placement) if any(each.recompute for each in placement.by_module.values()) else None
        self.argument_copies = ArgumentCopies(self._before_unrecorded_write)
        self._cpu_argument_copies: set[int] = set()  # By storage. `numpy()` must work on these, as on the arguments.
        self._weight_copies: list[tuple[Tensor, weakref.ref[Tensor]]] = []  # Each weight, and a copy of it.
        self._copies_of: dict[int, set[int]] = {}  # From the storage of a tensor to those of its copies.
        self._refusal: str | None = None  # An error that was raised into the model's code, which may catch it.
        # Set if the plan has both the CPU and accelerators. Operations on the CPU then use the accelerators' autocast.
        self._accelerator_type = next((d.type for d in placement.devices if d != CPU and CPU in self.positions), None)

    def backward_context(self) -> backward.Context:
        """The context for the user's code that runs in backward, with the placement of the module that runs now."""
        raise NotImplementedError

    def plain(self, op: Op) -> Any:
        name = op.name
        if name in routing.METADATA:
            return op.run()
        if name in _SPECIAL:
            if routing.runs_autograd(op):
                self.copies.update_saved()
                with suspended():
                    return routing.with_gradients_at_outputs(op, self.positions).run()
            if name in _LEAF_OPERATIONS and (source := self.argument_copies.source_of(op.args[0])) is not None:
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
                self._set_current_device(*devices)
            result = self.execute(op, written)
        else:
            result = self._route(op, operands, written)
        if written:
            self.argument_copies.note_writes(op, written)
        return result

    def _run_on_source(self, op: Op, source: Tensor) -> Any:
        """Run one of `_LEAF_OPERATIONS` on the tensor that its operand is a copy of."""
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

    def _set_current_device(self, device: torch.device) -> None:
        """Make `device` current, because custom kernels are launched on the current device."""
        index = device.index
        if index is not None and device in self.positions and index != torch.accelerator.current_device_index():
            torch.accelerator.set_device_index(index)

    def execute(self, op: Op, written: Sequence[Tensor]) -> Any:
        """Run an operation whose operands are on one device."""
        kind = self._accelerator_type
        casts = kind and torch.is_autocast_enabled(kind) and any(x.is_cpu and x.ndim for x in op.tensors())
        if not casts and not op.is_random():
            return op.run() if self.tapes is None else self.tapes.run(op, written)
        with autocast.cpu_following(kind) if kind and casts else nullcontext(), self._draws_on(_drawn_on(op)):
            return op.run() if self.tapes is None else self.tapes.run(op, written)

    def _draws_on(self, device: Any, maybe_unused: bool = False) -> AbstractContextManager[None]:
        """Two devices that were seeded alike would draw the same mask, so each draw gets a seed from the CPU."""
        device = None if device is None else as_device(device, present=False)
        if device not in self.positions or len(self.positions) == 1:
            return nullcontext()
        if device != CPU and not maybe_unused:
            shared_state(self.placement.model).note_draw([device, self.placement.devices[0]])
        return own_draws(device, maybe_unused=maybe_unused)

    def _before_write(self, tensor: Tensor, rebound: bool = False) -> None:
        """Drop the copies of `tensor`, which is about to be written to, or `rebound` to other memory."""
        self.copies.drop(tensor, rebound=rebound)
        if self.tapes is not None:
            self.tapes.before_writing(tensor)
            for storage in self._copies_of.pop(_torch.storage_id(tensor), ()):  # `update_saved` may write to them.
                self.tapes.keep_inputs(storage)

    def _before_unrecorded_write(self, tensor: Tensor, rebound: bool = False) -> None:
        """`_before_write`, for a write that abreast itself makes, and that recomputation would not repeat."""
        self._before_write(tensor, rebound)
        if self.tapes is not None:
            self.tapes.treat_as_inputs([tensor])

    def _adapted(self, op: Op) -> Op:
        """The same operation, as it would behave if the plan's devices were one."""
        if op.name == "_pack_padded_sequence" and (lengths := op.lengths()) is not None:
            return op.replace(lengths=self.copies.on(lengths, CPU)) if self._is_movable(lengths) else op
        if op.name in _TO_NUMPY and _torch.storage_id(op.args[0]) in self._cpu_argument_copies:
            return op.replace(input=op.args[0].cpu())
        if op.name == "register_hook" and not _torch.is_fsdp_hook(hook := op["hook"]):
            op = op.replace(hook=backward.tensor_hook(hook, self.backward_context(), op.args[0].device))
            # Register it on the caller's tensor, so that it runs after the hooks that the caller has put there.
            return op.replace(input=self.argument_copies.original_of(op.args[0]))
        if op.name == "data=":
            self._refuse_sharing(*op.args)
        is_left_out = op.name in routing.CONVERSIONS and not self.is_under_split and not self.placement.cuts
        return routing.without_move(op, self.positions) if is_left_out else op

    def _refuse_sharing(self, target: Tensor, value: Any) -> None:
        """Raise for `target.data = weight` across devices. On one device the two would share memory from then on."""
        if isinstance(value, Tensor) and target.device != value.device and target.device in self.positions:
            for name, tensor in self.placement.tensors.items():
                if tensor.device in self.positions and _torch.storage_id(tensor) == _torch.storage_id(value):
                    self._refusal = (
                        f"Assigning to .data would share the memory of {name!r}, on {value.device}, with a tensor on "
                        f"{target.device}. Use copy_ for a copy, or assign the Parameter itself to tie the two."
                    )
                    raise RuntimeError(self._refusal)

    def _is_movable(self, tensor: Tensor) -> bool:
        # Every kernel takes a scalar from the CPU as it is.
        return tensor.device in self.positions and not (tensor.ndim == 0 and tensor.device == CPU)

    def _location(self, tensor: Tensor) -> torch.device:
        """The device of `tensor`. For a tied weight, it is the device that the plan gives to the running module."""
        if not (tied := self.module_placement.tied_weights):
            return tensor.device
        return tied.get(id(tensor)) or tied.get(id(_torch.view_base(tensor))) or tensor.device

    def _device_for(self, op: Op, movable: Sequence[Tensor], written: Sequence[Tensor]) -> torch.device:
        if written:
            return written[0].device
        if self.module_placement.device is not None:
            return self.module_placement.device
        if self.module_placement.parts_meet_on is not None and op.name == "in_parts":
            return self.module_placement.parts_meet_on
        if len(movable) == 1:
            return movable[0].device
        position, is_parameter = lambda x: self.positions[self._location(x)], self.placement.is_parameter
        return self._location(routing.deciding_operand(op, movable, (), position, is_parameter))

    def copy_to(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`, only to be read. It is copied there at most once in a call."""
        return self.cached_copy(tensor, device, tensor)

    def cached_copy(self, tensor: Tensor, device: torch.device, nearest: Tensor) -> Tensor:
        """The call's copy of `tensor` on `device`. If there is none yet, it is made from `nearest`."""

        def make() -> Tensor:
            copy = send(nearest, device)
            self._copies_of.setdefault(_torch.storage_id(tensor), set()).add(_torch.storage_id(copy))
            if self.placement.holds(tensor):
                self._weight_copies.append((tensor, weakref.ref(copy)))
            return copy

        return tensor if tensor.device == device else self.copies.get(tensor, device, make)

    def _route(self, op: Op, operands: list[Tensor], written: Sequence[Tensor]) -> Any:
        fixed = set(map(id, routing.fixed_operands(op)))
        movable = [tensor for tensor in operands if id(tensor) not in fixed and self._is_movable(tensor)]
        if not movable or op.name in routing.NO_MOVES or routing.is_getter(op):
            return self.execute(op, written)
        device = self._device_for(op, movable, written)
        if device not in self.positions:
            return self.execute(op, written)
        result, copies = self._run_on(device, op, movable, written)
        if written or not copies:
            return result
        # If the result is a view of a copy, run again beside the operand, so that a write to the view reaches it.
        sources = {_torch.storage_id(copies[id(x)]): x for x in movable if id(x) in copies}
        for output in tensors_in(result):
            if (source := sources.get(_torch.storage_id(output))) is not None:
                return self._run_on(source.device, op, movable, ())[0]
        return result

    def _cast(self, weight: Tensor, copy: Tensor) -> Tensor:
        """Autocast casts a parameter once, but would cast and save its copy at each use."""
        if id(weight) not in self.placement.parameters or weight.dtype != torch.float32:
            return copy
        dtype = torch.get_autocast_dtype(copy.device.type)
        return self.copies.get(copy, dtype, lambda: copy.to(dtype))

    def _run_on(self, device: torch.device, op: Op, movable: list[Tensor], written: Sequence[Tensor]) -> Any:
        """Run `op` on `device`. Returns its result, and the copies that it used, by the id of their operand."""
        self._set_current_device(device)
        remote = [tensor for tensor in movable if tensor.device != device]
        copies = {id(tensor): self.copy_to(tensor, device) for tensor in remote}
        if op.name == "in_parts" and (self.tapes is None or self.tapes.region is None):  # A tape would keep the copies.
            inputs = [self.copies.on(op.args[0], part.device) for part in op.args[1]]
            return self.execute(op.mapped(lambda x: copies.get(id(x), x)).like(kwargs={"inputs": inputs}), ()), {}
        if not copies:
            return self.execute(op, written), copies
        if op.name in _CAST and torch.is_autocast_enabled(device.type) and id(weight := op["weight"]) in copies:
            copies[id(weight)] = self._cast(weight, copies[id(weight)])
        result = self.execute(op.mapped(lambda x: copies.get(id(x), x)), [copies.get(id(x), x) for x in written])
        if op.name in ("data=", "grad=", "set_"):  # Another tensor now uses the copy's memory, so stop caching it.
            for tensor in remote:
                self.copies.made_from(tensor).pop(device, None)
        originals = {id(copies[id(tensor)]): tensor for tensor in written if id(tensor) in copies}
        for tensor in originals.values():
            copy = copies[id(tensor)]
            self._before_unrecorded_write(tensor)
            overwrite(tensor, copy, differentiable=torch.is_grad_enabled() and copy.requires_grad, bump_version=True)
        return map_operands(lambda x: originals.get(id(x), x), result) if originals else result, copies


def _drawn_on(op: Op) -> Any:
    """The device on which `op` draws random numbers, if it does."""
    if not op.is_random():
        return None
    return next(map(_device_of, op.tensors()), None) if op.kwargs.get("device") is None else op.kwargs["device"]
