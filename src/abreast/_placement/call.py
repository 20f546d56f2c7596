"""A call of a placed model: each operation runs where its weights are, and its operands follow."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private, seeds
from abreast._core.call import suspended
from abreast._core.copies import Copies
from abreast._core.devices import CPU, as_device, send
from abreast._core.encoder import padding_zeroed
from abreast._core.op import Op
from abreast._core.seeds import own_draws
from abreast._core.tree import TreeMap, map_operands, tensors_in
from abreast._placement import ambient, conversions, routing
from abreast._placement.scopes import ScopedCall, watching
from abreast._placement.seating import Room, Seating, is_sealed
from abreast._placement.tape import Tapes

_NO_ROOM = Room()
_TO_NUMPY = frozenset({"numpy", "__array__"})
_NOTABLE = conversions.NAMES | _TO_NUMPY | routing.AUTOGRAD | {"_pack_padded_sequence", "data="}


class PlacedCall(ScopedCall):
    """Only tensors on the plan's devices are ever moved, so one that the model keeps elsewhere is still an error."""

    def __init__(self, seating: Seating) -> None:
        self.seating = seating
        self.ranks = {device: rank for rank, device in enumerate(seating.devices)}
        self.copies = Copies()
        self.room = _NO_ROOM
        self.tapes = Tapes(seating.devices) if any(room.recompute for room in seating.rooms.values()) else None
        # Copies that other code may write to, by storage, and whether it has. If so, their sources follow.
        self._lent: dict[int, bool] = {}
        self.ran_autograd = False
        self._from_host: set[int] = set()
        # If the CPU is among accelerators, their type.
        self._mixed = next((d.type for d in seating.devices if d != CPU), None) if CPU in self.ranks else None

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with watching(self.seating.rooms), padding_zeroed(self.seating.modules), super().active():
                yield
            self._update_saved()
        finally:
            self.copies.clear()

    def _update_saved(self) -> None:
        if self.tapes is None:  # A replay must read what the first run read.
            self.copies.update_saved()

    def run(self, op: Op, home: torch.device) -> Any:
        """Run the user's `op.func`, with arguments from any device. The results come back on `home`."""
        arrivals: list[tuple[Tensor, Tensor]] = []

        def arrive(tensor: Tensor) -> Tensor:
            if tensor.device == self.seating.devices[0] or id(tensor) in self.seating.parameters:
                return tensor
            arrivals.append((tensor, copy := send(tensor, self.seating.devices[0])))
            if tensor.device == CPU:
                self._from_host.add(private.storage_id(copy))
            return copy

        inward = TreeMap(arrive)
        args, kwargs = inward((op.args, op.kwargs))
        with self._lending(arrivals), self.active():
            result = self.whole(Op(op.func, args, kwargs))
        return inward.write_back(lambda x: send(x, home) if x.device in self.ranks else x)(result)

    def whole(self, op: Op) -> Any:
        """Run the user's function, once its arguments have arrived."""
        return op.run()

    # Operations

    def plain(self, op: Op) -> Any:
        name = op.name
        if name in routing.DESCRIPTIONS:
            return op.run()
        if name in _NOTABLE:
            if name in routing.AUTOGRAD and op.func.__name__ != "__get__":
                self.ran_autograd = True
                self._update_saved()
                with suspended():
                    return routing.with_gradients_at_outputs(op, self._beside).run()
            op = self._adapted(op)
        operands, written = op.tensors(), op.written()
        if written:
            self._before_writing(written, rebound=name == "data=")
        if self.room is _NO_ROOM and (len(operands) < 2 or len({tensor.device for tensor in operands}) == 1):
            return self.execute(op, written)
        return self._routed(op, operands, written)

    def execute(self, op: Op, written: Sequence[Tensor]) -> Any:
        """Run an operation whose operands are together."""
        if self._mixed and torch.is_autocast_enabled(self._mixed) and any(x.is_cpu and x.ndim for x in op.tensors()):
            with ambient.cpu_casting_as(self._mixed):
                return self._drawing(op, written)
        return self._drawing(op, written)

    def _drawing(self, op: Op, written: Sequence[Tensor]) -> Any:
        if op.is_random():
            with self._draws_on(op.kwargs.get("device") or next((x.device for x in op.tensors()), None)):
                return op.run() if self.tapes is None else self.tapes.run(op, written)
        return op.run() if self.tapes is None else self.tapes.run(op, written)

    def _draws_on(self, device: Any, perhaps: bool = False) -> AbstractContextManager[None]:
        """Layers on two devices that were seeded alike would draw the same mask, so the CPU's generator leads."""
        device = None if device is None else as_device(device, present=False)
        return own_draws(device, perhaps=perhaps) if device in self.ranks and len(self.ranks) > 1 else nullcontext()

    def _before_writing(self, written: Sequence[Tensor], rebound: bool = False) -> None:
        for tensor in written:
            self.copies.drop(tensor, rebound=rebound)
            if private.storage_id(tensor) in self._lent:
                self._lent[private.storage_id(tensor)] = True
            if self.tapes is not None:
                self.tapes.before_writing(tensor)

    def _adapted(self, op: Op) -> Op:
        """The same operation, as it would behave if the plan's devices were one."""
        if op.name == "_pack_padded_sequence":
            lengths = routing.lengths_of(op)
            return (
                op.replace(1, "", self.copies.on(lengths, CPU)) if lengths is not None and self._moves(lengths) else op
            )
        if op.name in _TO_NUMPY:
            return op.replace(0, "", op.args[0].cpu()) if private.storage_id(op.args[0]) in self._from_host else op
        if op.name == "data=":
            self._refuse_sharing(*op.args)
        return conversions.staying(op, self.ranks) if op.name in conversions.NAMES else op

    def _refuse_sharing(self, target: Tensor, value: Any) -> None:
        """A value from another device is copied, which would not do for one that the model goes on using."""
        if isinstance(value, Tensor) and target.device != value.device and target.device in self.ranks:
            for name, tensor in self.seating.tensors.items():
                if tensor.device in self.ranks and private.storage_id(tensor) == private.storage_id(value):
                    raise RuntimeError(
                        f"Assigning to .data would share the memory of {name!r}, on {value.device}, with a tensor on "
                        f"{target.device}. Use copy_ for a copy, or assign the Parameter itself to tie the two."
                    )

    def _beside(self, gradient: Tensor, output: Tensor) -> Tensor:
        return send(gradient, output.device) if {gradient.device, output.device} <= self.ranks.keys() else gradient

    def _moves(self, tensor: Tensor) -> bool:
        # Every kernel takes a scalar from the CPU as it is.
        return tensor.device in self.ranks and not (tensor.ndim == 0 and tensor.device == CPU)

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the model's parameters, or a view of one."""
        return id(private.view_base(tensor)) in self.seating.parameters or id(tensor) in self.seating.parameters

    def _location(self, tensor: Tensor) -> torch.device:
        borrowed = self.room.borrowed
        if not borrowed:
            return tensor.device
        return borrowed.get(id(tensor)) or borrowed.get(id(private.view_base(tensor))) or tensor.device

    def _device_for(self, op: Op, movable: Sequence[Tensor], written: Sequence[Tensor]) -> torch.device:
        if written:
            return written[0].device
        if self.room.device is not None:
            return self.room.device
        if len(movable) == 1:
            return movable[0].device
        return self._location(
            routing.leader(op, movable, (), lambda x: self.ranks[self._location(x)], self.is_parameter)
        )

    def follow(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`, to be read. It crosses the link once."""
        return self.copies.on(tensor, device)

    def _routed(self, op: Op, operands: list[Tensor], written: Sequence[Tensor]) -> Any:
        lengths = routing.lengths_of(op)
        movable = [tensor for tensor in operands if tensor is not lengths and self._moves(tensor)]
        if not movable or op.name in routing.IN_PLACE_OF_OPERANDS or op.func.__name__ == "__get__":
            return self.execute(op, written)
        device = self._device_for(op, movable, written)
        if device not in self.ranks:
            return self.execute(op, written)
        away = [tensor for tensor in movable if tensor.device != device]
        result, copies = self._run_on(device, op, away, written)
        if written or not away:
            return result
        # A view must be of the operand itself, or writes to the one would not reach the other.
        sources = {private.storage_id(copy): source for source, copy in zip(away, copies, strict=True)}
        for output in tensors_in(result):
            if (source := sources.get(private.storage_id(output))) is not None:
                return self._run_on(source.device, op, [x for x in movable if x.device != source.device], ())[0]
        return result

    def _run_on(
        self, device: torch.device, op: Op, away: list[Tensor], written: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        if not away:
            return self.execute(op, written), []
        copies = {id(tensor): self.follow(tensor, device) for tensor in away}
        args, kwargs = map_operands(lambda x: copies.get(id(x), x), (op.args, op.kwargs))
        result = self.execute(Op(op.func, args, kwargs), [copies.get(id(x), x) for x in written])
        if op.name in ("data=", "grad=", "set_"):  # The copy now belongs to another tensor.
            for tensor in away:
                self.copies.made_from(tensor).pop(device, None)
        stale = {id(copies[id(tensor)]): tensor for tensor in written if id(tensor) in copies}
        for tensor in stale.values():
            self._write_back(tensor, copies[id(tensor)])
        return map_operands(lambda x: stale.get(id(x), x), result) if stale else result, [copies[id(x)] for x in away]

    def _write_back(self, source: Tensor, copy: Tensor) -> None:
        self._before_writing([source])
        if self.tapes is not None:
            self.tapes.keep([source])
        with torch.no_grad() if source.is_leaf and source.requires_grad else nullcontext():
            source.copy_(send(copy, source.device))

    @contextmanager
    def _lending(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Let a block write to the copies in these (source, copy) pairs. Yields a list that then has those it did."""
        watched = [(source, copy, private.storage_id(copy), private.version(copy)) for source, copy in pairs]
        self._lent.update((storage, False) for _, _, storage, _ in watched)
        changed: list[tuple[Tensor, Tensor]] = []
        try:
            yield changed
            changed += [
                (x, copy) for x, copy, key, was in watched if self._lent.get(key) or private.version(copy) != was
            ]
        finally:
            for _, _, storage, _ in watched:
                self._lent.pop(storage, None)
        for source, copy in changed:
            if copy.shape != source.shape:
                raise RuntimeError(
                    f"An argument of shape {list(source.shape)} was reshaped in place, after it had been copied from "
                    f"{source.device} to {copy.device}. Pass it on {copy.device}, or reshape it out of place."
                )
            if any(x is not source and private.storage_id(x) == private.storage_id(source) for x, _ in pairs):
                raise RuntimeError(
                    f"Two arguments share memory on {source.device}, and one was written to after each had been "
                    f"copied to {copy.device}. Pass them on {copy.device}, or clone one."
                )
            if not torch.equal(source, send(copy.detach(), source.device)) or copy.grad_fn is not None:
                self._write_back(source, copy)

    # Code that is not a single operation

    def opaque(self, op: Op, owner: Any) -> Any:
        if private.is_backward_hook(owner):
            return op.run()
        movable = list({id(tensor): tensor for tensor in op.tensors() if self._moves(tensor)}.values())
        return self._opaque_on(self._device_for(op, movable, ()) if movable else None, op)

    def _opaque_on(self, device: torch.device | None, op: Op) -> Any:
        operands = {id(tensor): tensor for tensor in op.tensors()}.values()
        if device is None:
            device = CPU
            away = []
        else:
            away = [(x, self.follow(x, device)) for x in operands if self._moves(x) and x.device != device]
        copies = {id(source): copy for source, copy in away}
        guard = nullcontext() if device == CPU else torch.accelerator.device_index(device.index)
        unrecorded = nullcontext() if self.tapes is None else self.tapes.paused(list(operands))
        with self._lending(away) as changed, guard, unrecorded, self.listening():
            result = op.run(lambda x: copies.get(id(x), x)) if away else op.run()
        self._place_backward(op, copies, result)
        sources = {id(copy): source for source, copy in changed}
        return map_operands(lambda x: sources.get(id(x), x), result) if sources else result

    def _place_backward(self, op: Op, copies: dict[int, Tensor], result: Any) -> None:
        """A Function's backward may run layers again, as home-made checkpoints and reversible networks do."""
        inputs = [copies.get(id(x), x).device if isinstance(x, Tensor) else None for x in op.args]

        def to_inputs(grads: Any) -> Any:
            pairs = itertools.zip_longest(grads if isinstance(grads, tuple) else [grads], inputs)
            sent = [send(x, device) if isinstance(x, Tensor) and device else x for x, device in pairs]
            return tuple(sent[: len(grads)]) if isinstance(grads, tuple) else sent[0]

        for node in {tensor.grad_fn for tensor in tensors_in(result)}:
            private.wrap_backward(node, getattr(op.func, "__self__", op), self._resuming(), to_inputs)

    def nested(self, op: Op) -> Any:
        try:
            return super().nested(op)
        finally:
            self.copies.clear()  # Its writes were not seen.

    def module(self, module: nn.Module, op: Op) -> Any:
        room = self.seating.rooms.get(module)
        if room is None:
            return op.run()
        outer = self.room
        if room.device is not None or room.borrowed:
            self.room = room
        try:
            if is_sealed(module):
                with private.no_modes(), self._draws_on(room.device, perhaps=True):
                    return self._opaque_on(room.device, op)
            with self.tapes.recording() if room.recompute and self.tapes is not None else nullcontext():
                return op.run()
        finally:
            self.room = outer

    def successor(self) -> Callable[[], PlacedCall]:
        """Makes a call that goes on from here as this one does. It must keep none of this one's tensors alive."""
        return partial(PlacedCall, self.seating)

    def _resuming(self) -> Callable[[], AbstractContextManager[Any]]:
        successor, room = self.successor(), self.room

        def resume() -> AbstractContextManager[Any]:
            call = successor()
            call.room, call.tapes = room, None
            return call.active()

        return resume

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        # Checkpoint restores the generators and autocast of only the devices that its arguments are on.
        with private.no_modes():
            generators = seeds.generators_of({CPU, *self.ranks})
        autocast, resume = ambient.autocast_of({d.type for d in self.ranks}), self._resuming()

        @contextmanager
        def again() -> Iterator[None]:
            with seeds.drawing_from(generators), ambient.casting_as(autocast), resume():
                yield

        return again
