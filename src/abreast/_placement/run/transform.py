"""A call of a placed model: its way in and out, and the code in it that is not a single operation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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
from abreast._dispatch.stack import no_modes
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.run import autocast, backward, saved
from abreast._placement.run.argument_copies import write_state
from abreast._placement.run.crossing import Crossing
from abreast._placement.run.placement import is_sealed
from abreast._placement.run.results import for_the_caller
from abreast._placement.run.router import Router
from abreast._placement.run.scopes import watching
from abreast._state import seeds


class PlaceTransform(Router):
    """`run` is the whole call. What autograd runs later, such as a hook or a checkpoint, gets a `successor`."""

    #: After `run`: the results that are copies of the model's parameters or buffers.
    copied_state: Sequence[Tensor] = ()

    @contextmanager
    def active(self) -> Iterator[None]:
        backward.install()
        current = torch.accelerator.current_device_index() if self.ranks.keys() - {CPU} else None
        guard = torch.accelerator.device_index(current)
        try:
            with watching(self.placement.rooms), padding_zeroed(self.placement.modules), guard, super().active():
                yield
            self._update_saved()
        finally:
            self.copies.clear()

    def run(self, func: Callable[..., Any], crossing: Crossing, home: torch.device) -> Any:
        """Run the user's `func`, with arguments from any device. The results come back on `home`."""
        arrivals: list[tuple[Tensor, Tensor]] = []

        def arrive(tensor: Tensor) -> Tensor:
            if tensor.device == self.placement.devices[0] or self.placement.holds(tensor):
                return tensor
            with recording() if tensor.requires_grad else nullcontext():
                arrivals.append((tensor, copy := originals.sent(tensor, self.placement.devices[0])))
            if tensor.device == CPU:
                self._from_host.add(_torch.storage_id(copy))
            return copy

        args, kwargs = crossing.enter(arrive)
        with self.argument_copies.tracking(arrivals, is_call=True), self.active():
            result = self.run_function(Op(func, args, kwargs))
            if self._refusal is not None:  # The model caught it, and took a path that one device would not have.
                raise RuntimeError(self._refusal)
        for source, reference in self._borrowed:
            if (copy := reference()) is not None:  # Autograd has saved it.
                saved.watch(source, copy)
        away = [x for x in crossing.results_in(result) if x.device in self.ranks and self.must_hand_out(x, home)]
        given = for_the_caller(
            away, [pair for pair in arrivals if pair[0].device == home], partial(self.hand_out, home=home)
        )
        self.copied_state = [given[id(x)].detach() for x in away if self.placement.holds(x)]
        return crossing.leave(result, lambda x: given.get(id(x), x))

    def must_hand_out(self, result: Tensor, home: torch.device) -> bool:
        """Whether the caller cannot have `result` as it is."""
        return result.device != home

    def hand_out(self, result: Tensor, home: torch.device) -> Tensor:
        """What the caller gets for `result`."""
        with recording() if result.requires_grad else nullcontext():  # It may be a parameter, under `no_grad`.
            return backward.pass_hooks_on(result, originals.sent(result, home))

    def run_function(self, op: Op) -> Any:
        """Run the user's function, once its arguments have arrived."""
        return op.run()

    # Code that is not a single operation

    def opaque(self, op: Op, owner: Any) -> Any:
        if _torch.is_backward_hook(owner):
            return op.run()
        movable = list({id(tensor): tensor for tensor in op.tensors() if self._moves(tensor)}.values())
        return self._opaque_on(self._device_for(op, movable, ()) if movable else None, op, owner)

    def _opaque_on(self, device: torch.device | None, op: Op, owner: Any) -> Any:
        operands = {id(tensor): tensor for tensor in op.tensors()}.values()
        moving = [] if device is None else [x for x in operands if self._moves(x) and x.device != device]
        away = [(x, self._lent(x, device or CPU)) for x in moving]
        copies, marks = {id(source): copy for source, copy in away}, [write_state(copy) for _, copy in away]
        op = Op(op.func, *map_operands(lambda x: copies.get(id(x), x), (op.args, op.kwargs))) if away else op
        unrecorded = nullcontext() if self.tapes is None else self.tapes.paused(list(operands))
        self._work_on(device or CPU)
        with self.argument_copies.tracking(away):
            with unrecorded, self.listening():
                result = op.run()
            returned = set(map(_torch.storage_id, tensors_in(result)))
            escaped = [(source, copy) for source, copy in away if _torch.storage_id(copy) in returned]
            for source, _ in escaped:  # The model may write to its copy from now on.
                self.copies.made_from(source).clear()
        self.argument_copies.note_dirty()
        for pair in escaped:
            self.argument_copies.add(*pair, weak=True)
        backward.place_function(op, away, result, self.resuming(), owner)
        sources = {
            id(copy): source for (source, copy), mark in zip(away, marks, strict=True) if write_state(copy) != mark
        }
        return map_operands(lambda x: sources.get(id(x), x), result) if sources else result

    def _lent(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`follow`, for a Function. Its backward may differentiate a closure over `tensor` by the copy."""
        copy = self.follow(tensor, device)
        return self.copies.get(tensor, ("lent", device), lambda: originals.taken_for(copy, tensor))

    def nested(self, op: Op) -> Any:
        try:
            return super().nested(op)
        finally:
            self.copies.clear()  # Its writes were not seen.

    def module(self, module: nn.Module, op: Op) -> Any:
        room = self.placement.rooms.get(module)
        if room is None:
            return op.run()
        outer = self.module_placement
        self._work_on(room.device or room.current or CPU)
        if room.device is not None or room.borrowed:
            self.module_placement = room
        try:
            if is_sealed(module):
                with no_modes(), self._draws_on(room.device, maybe_unused=True):
                    return self._opaque_on(room.device, op, module)
            with self.tapes.recording() if room.recompute and self.tapes is not None else nullcontext():
                return op.run()
        finally:
            self.module_placement = outer

    def successor(self) -> Callable[[], PlaceTransform]:
        """Makes a call that goes on from here as this one does. It must keep none of this one's tensors alive."""
        return partial(PlaceTransform, self.placement)

    def resuming(self) -> backward.Resume:
        successor, room = self.successor(), self.module_placement

        @contextmanager
        def resume(lent: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
            call = successor()
            call.module_placement, call.tapes = room, None
            with call.argument_copies.tracking(lent, is_call=True), call.active():
                yield

        return resume

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        # Checkpoint restores the generators and autocast of only the devices that its arguments are on.
        with no_modes():
            generators = seeds.generators_of({CPU, *self.ranks})
        casts, resume = autocast.settings_of({d.type for d in self.ranks}), self.resuming()

        @contextmanager
        def again() -> Iterator[None]:
            with seeds.drawing_from(generators), autocast.using(casts), resume(()):
                yield

        return again
