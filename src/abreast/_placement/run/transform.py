"""One call of a placed model: moves its arguments and results, and runs its modules and autograd Functions."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd import originals
from abreast._autograd.copies import recording
from abreast._devices import CPU
from abreast._dispatch.encoder import padding_zeroed
from abreast._dispatch.shell import Shell, flatten
from abreast._dispatch.stack import SPLIT, no_modes
from abreast._dispatch.transform import Transform
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.run import autocast, backward
from abreast._placement.run.argument_copies import write_state
from abreast._placement.run.call_io import CallIO, copy_results
from abreast._placement.run.in_order import backward_in_order
from abreast._placement.run.module_calls import intercepting
from abreast._placement.run.placement import is_opaque
from abreast._placement.run.router import Router
from abreast._placement.run.saved import watch_copies
from abreast._state import seeds


class PlaceTransform(Router):
    """`run` is the whole call. Code that runs in backward, such as a hook or a checkpoint, gets a new transform."""

    #: After `run`: the results that are copies of the model's parameters or buffers.
    returned_weights: Sequence[Tensor] = ()
    #: The ids of the results that were joined from micro-batches. They need `new_output` even on the right device.
    joins: Container[int] = ()
    #: The ids of the arguments that `run_function` moves by itself.
    left_in_place: Container[int] = ()
    #: A transform to run on top of this one.
    above: Transform | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        _torch.wrap_module_backward_hooks(backward.module_hook)
        current = torch.accelerator.current_device_index() if self.positions.keys() - {CPU} else None
        guard, placement = torch.accelerator.device_index(current), self.placement
        above = nullcontext() if self.above is None else self.above.active()
        try:
            with intercepting(placement.by_module), padding_zeroed(placement.modules), guard, super().active(), above:
                yield
            self.copies.update_saved()
        finally:
            self.copies.clear()

    def run(self, func: Callable[..., Any], io: CallIO, output_device: torch.device) -> Any:
        """Run the user's `func`, with arguments from any device. The results come back on `output_device`."""
        moved_arguments: list[tuple[Tensor, Tensor]] = []

        def move_argument(tensor: Tensor) -> Tensor:
            stays = self.placement.holds(tensor) or id(tensor) in self.left_in_place
            if stays or tensor.device == self.placement.devices[0]:
                return tensor
            with recording(tensor.requires_grad):
                moved_arguments.append((tensor, copy := originals.sent(tensor, self.placement.devices[0])))
            if tensor.device == CPU:
                self._cpu_argument_copies.add(_torch.storage_id(copy))
            return copy

        args, kwargs = io.map_inputs(move_argument)
        with self.argument_copies.tracking(moved_arguments, is_call=True), self.active():
            result = self.run_function(Op(func, args, kwargs), io, output_device)
            if self._refusal is not None:  # The model caught this error, which one device would not have raised.
                raise RuntimeError(self._refusal)
        watch_copies((source, reference()) for source, reference in self._weight_copies)
        results = io.outputs_in(result)
        on_devices = [x for x in results if x.device in self.positions and not isinstance(x, Shell)]
        moving = [x for x in on_devices if x.device != output_device or id(x) in self.joins]
        arguments = [pair for pair in moved_arguments if pair[0].device == output_device]
        outputs = copy_results(moving, arguments, partial(self.new_output, output_device=output_device))
        self.returned_weights = [outputs[id(x)].detach() for x in moving if self.placement.holds(x)]
        if self.placement.cuts:
            backward_in_order(flatten(results)[0])
            # What is computed from a cut weight by no layer is cut too.
            cut = [x for x in results if isinstance(x, Shell) and x.level == SPLIT and not isinstance(x, nn.Parameter)]
            outputs |= {id(x): x.full_tensor(output_device) for x in cut}
        return io.map_outputs(result, lambda x: outputs.get(id(x), x))

    def new_output(self, result: Tensor, output_device: torch.device) -> Tensor:
        """A copy of `result` on `output_device`, which the caller can use in autograd as if it were `result`."""
        with recording(result.requires_grad):  # It may be a parameter, under `no_grad`.
            return backward.move_hooks(result, originals.sent(result, output_device))

    def run_function(self, op: Op, io: CallIO, output_device: torch.device) -> Any:
        """Run the user's function, once its arguments are on the first device."""
        return op.run()

    # Code that is not a single operation

    def opaque(self, op: Op, owner: Any) -> Any:
        if _torch.is_backward_hook(owner):
            return op.run()
        if getattr(owner, "is_pure", False) and owner.__module__.startswith("abreast."):  # It can be recomputed.
            return self.plain(op.like(owner.apply))
        movable = list({id(tensor): tensor for tensor in op.tensors() if self._is_movable(tensor)}.values())
        return self._opaque_on(self._device_for(op, movable, ()) if movable else None, op, owner)

    def _opaque_on(self, device: torch.device | None, op: Op, owner: Any) -> Any:
        operands = {id(tensor): tensor for tensor in op.tensors()}.values()
        moving = [] if device is None else [x for x in operands if self._is_movable(x) and x.device != device]
        pairs = [(x, self._function_input(x, device or CPU)) for x in moving]
        copies, states = {id(source): copy for source, copy in pairs}, {id(x): write_state(x) for _, x in pairs}
        op = Op(op.func, *map_operands(lambda x: copies.get(id(x), x), (op.args, op.kwargs))) if pairs else op
        unrecorded = nullcontext() if self.tapes is None else self.tapes.paused(list(operands))
        self._set_current_device(device or CPU)
        with self.argument_copies.tracking(pairs):
            with unrecorded, self.listening():
                result = op.run()
            returned = set(map(_torch.storage_id, tensors_in(result)))
            kept = [(source, copy) for source, copy in pairs if _torch.storage_id(copy) in returned]
            for source, _ in kept:  # The Function returned the copy, so the model may write to it.
                self.copies.made_from(source).clear()
        self.argument_copies.note_dirty()
        for pair in kept:
            self.argument_copies.add(*pair, weak=True)
        backward.place_function(op, pairs, result, self.backward_context(), owner)
        sources = {id(copy): source for source, copy in pairs if write_state(copy) != states[id(copy)]}
        return map_operands(lambda x: sources.get(id(x), x), result) if sources else result

    def _function_input(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Like `copy_to`, but `autograd.grad(f(tensor), copy)` works too, as in torchdiffeq's adjoint Function."""
        copy = self.copy_to(tensor, device)
        return self.copies.get(tensor, ("function input", device), lambda: originals.taken_for(copy, tensor))

    def nested(self, op: Op) -> Any:
        try:
            return super().nested(op)
        finally:
            self.copies.clear()  # The other wrapper's writes were not intercepted, so any copy may be out of date.

    def module(self, module: nn.Module, op: Op) -> Any:
        own = self.placement.by_module.get(module)
        if own is None:
            return op.run()
        outer = self.module_placement
        self._set_current_device(own.device or own.current_device or CPU)
        if own.device or own.tied_weights or own.parts_meet_on:
            self.module_placement = own
        try:
            if is_opaque(module):
                with no_modes(), self._draws_on(own.device, maybe_unused=True):
                    return self._opaque_on(own.device, op, module)
            with self.tapes.recording() if own.recompute and self.tapes is not None else nullcontext():
                return op.run()
        finally:
            self.module_placement = outer

    def backward_factory(self) -> Callable[[], PlaceTransform]:
        """A function that makes transforms like this one, for use in backward. It must hold no tensor of the call."""
        return partial(PlaceTransform, self.placement)

    def backward_context(self) -> backward.Context:
        make_transform, own = self.backward_factory(), self.module_placement

        @contextmanager
        def context(copies: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
            call = make_transform()
            call.module_placement, call.tapes = own, None
            with call.argument_copies.tracking(copies, is_call=True), call.active():
                yield

        return context

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        # Checkpoint restores the generators and autocast of only the devices that its arguments are on.
        with no_modes():
            generators = seeds.generators_of({CPU, *self.positions})
        casts, context = autocast.settings_of({d.type for d in self.positions}), self.backward_context()

        @contextmanager
        def recompute() -> Iterator[None]:
            with seeds.drawing_from(generators), autocast.using(casts), context(()):
                yield

        return recompute
