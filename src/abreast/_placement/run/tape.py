"""Recomputation: a module's operations are recorded, and replayed in backward in place of saving their tensors.

Running the module's Python again would fire its hooks twice, update BatchNorm twice and read attributes that have
changed since. A replay has no effect outside itself, and cannot take another path.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from abreast import _torch
from abreast._autograd.fingerprints import Fingerprint, changed, is_readable
from abreast._devices import CPU
from abreast._dispatch.gates import recomputing_alone
from abreast._dispatch.stack import no_modes, suspended
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.run import ambient, routing
from abreast._placement.run.placement import Placement
from abreast._state import seeds

# Stands in a recorded operation for each tensor, so that the record keeps none alive.
_BLANK = torch.empty(0, device="meta")
_MODIFIED = (
    "A tensor that a recomputed module needs for its gradient was modified by an inplace operation before backward. "
    "Make that operation out of place, or run backward first."
)
_CHANGED = (
    "A weight of a module that abreast recomputes was modified by an inplace operation, perhaps through .data, between "
    "forward and backward. Change it after backward, or take the module out of plan.recompute."
)


class _Held:
    """An operand from outside the tape, as it was when it was read."""

    __slots__ = ("__weakref__", "fingerprint", "requires_grad", "tensor", "version")

    def __init__(self, tensor: Tensor, fingerprint: Fingerprint | None) -> None:
        self.fingerprint = fingerprint
        self.tensor, self.version, self.requires_grad = tensor.detach(), _torch.version(tensor), tensor.requires_grad

    def preserve(self) -> None:
        with torch.inference_mode(False):
            self.tensor = self.tensor.clone()
        self.version, self.fingerprint = _torch.version(self.tensor), None

    def fetch(self, to_write: bool) -> Tensor:
        if _torch.version(self.tensor) != self.version:
            raise RuntimeError(_MODIFIED)
        with torch.enable_grad():
            tensor = self.tensor.detach().requires_grad_(self.requires_grad)
            return tensor.clone() if to_write else tensor


@dataclass
class _Step:
    op: Op
    operands: list[_Held | int]  # An int is the slot of an earlier result.
    written: set[int]  # Positions in `operands`.
    results: list[int | None]
    grad_enabled: bool
    autocast: ambient.Autocast
    generators: seeds.Generators


class _Tape:
    """One call of a module. It lives for as long as the graph refers to it."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.saved: list[tuple[torch.Size, torch.dtype]] = []
        self._recomputed: dict[int, tuple[Tensor, int]] = {}

    def pack(self, tensor: Tensor) -> int:
        self.saved.append((tensor.shape, tensor.dtype))
        return len(self.saved) - 1

    def unpack(self, index: int) -> Tensor:
        with recomputing_alone:
            if index not in self._recomputed:
                with suspended(), no_modes(), torch.inference_mode(False):
                    self._recomputed = dict(enumerate(self._replay()))
            tensor, version = self._recomputed.pop(index)
        if _torch.version(tensor) != version:
            raise RuntimeError(_MODIFIED)
        return tensor

    def _replay(self) -> list[tuple[Tensor, int]]:
        held = (x for step in self.steps for x in step.operands if isinstance(x, _Held))
        if changed(list({x.fingerprint for x in held if x.fingerprint is not None})):
            raise RuntimeError(_CHANGED)
        saved: list[tuple[Tensor, int]] = []
        slots: dict[int, Tensor] = {}
        last_use = {x: n for n, step in enumerate(self.steps) for x in step.operands if isinstance(x, int)}
        with saved_tensors_hooks(lambda x: saved.append((x.detach(), _torch.version(x))), lambda _: _BLANK):
            for number, step in enumerate(self.steps):
                self._replay_step(step, slots)
                for slot in (*step.operands, *step.results):
                    if isinstance(slot, int) and last_use.get(slot, number) <= number:
                        slots.pop(slot, None)
        found, saved[:] = list(saved), []  # The replay's own graph holds the hook, and so this list.
        if [(tensor.shape, tensor.dtype) for tensor, _ in found] != self.saved:
            raise RuntimeError(
                "A recomputed module saved other tensors in backward than in forward. Perhaps a backend setting "
                "changed in between. Run backward under the same settings, or take the module out of plan.recompute."
            )
        return found

    @staticmethod
    def _replay_step(step: _Step, slots: dict[int, Tensor]) -> None:
        # One object stays one object: attention takes another path if its query, key and value are the same.
        fetched = {x: x.fetch(i in step.written) for i, x in enumerate(step.operands) if isinstance(x, _Held)}
        values = (slots[x] if isinstance(x, int) else fetched[x] for x in step.operands)
        with (
            torch.set_grad_enabled(step.grad_enabled),
            ambient.casting_as(step.autocast),
            seeds.drawing_from(step.generators),
        ):
            result = step.op.run(lambda _: next(values))
        slots.update((slot, x) for slot, x in zip(step.results, tensors_in(result), strict=True) if slot is not None)


class Tapes:
    """Records the modules that one call recomputes."""

    def __init__(self, placement: Placement) -> None:
        self._seating, self._devices = placement, list(dict.fromkeys([CPU, *placement.devices]))
        self._kinds = {device.type for device in self._devices}
        self._tape: _Tape | None = None
        self._paused = False
        # The open tape's results: by storage, then by id, the tensor, its slot and whether it required a gradient.
        self._results: dict[int, dict[int, tuple[weakref.ref[Tensor], int, bool]]] = {}
        self._slots = 0
        self._held: dict[int, weakref.WeakSet[_Held]] = {}
        self._fingerprints: dict[int, Fingerprint] = {}  # Of weights, by storage.

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record a block, unless it is inside one that is being recorded."""
        if self._tape is not None or not torch.is_grad_enabled():
            yield
            return
        self._tape = _Tape()
        try:
            yield
        finally:
            self._tape = None
            self._results.clear()

    @contextmanager
    def paused(self, operands: Sequence[Tensor]) -> Iterator[None]:
        """Run a block that will not be replayed. What it saves and returns is kept, as without recomputation."""
        self.keep(operands)
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def keep(self, tensors: Sequence[Tensor]) -> None:
        """Treat these as from outside from now on, because a replay would miss what is done to them."""
        for tensor in tensors:
            self._results.pop(_torch.storage_id(tensor), None)

    def before_writing(self, tensor: Tensor) -> None:
        """Give each tape that has read this memory a copy of what it read."""
        self._fingerprints.pop(_torch.storage_id(tensor), None)
        for held in self._held.pop(_torch.storage_id(tensor), ()):
            held.preserve()

    def _slot(self, tensor: Tensor) -> int | None:
        known = self._results.get(_torch.storage_id(tensor), {}).get(id(tensor))
        return known[1] if known and known[0]() is tensor and known[2] == tensor.requires_grad else None

    def _hold(self, tensor: Tensor) -> _Held:
        storage = _torch.storage_id(tensor)
        if storage not in self._fingerprints and self._seating.holds(tensor) and is_readable(tensor):
            self._fingerprints[storage] = Fingerprint(_torch.view_base(tensor))
        held = _Held(tensor, self._fingerprints.get(storage))
        self._held.setdefault(storage, weakref.WeakSet()).add(held)
        return held

    def run(self, op: Op, written: Sequence[Tensor]) -> Any:
        """Run an operation, and record it if a tape is open."""
        tape = self._tape
        if tape is None:
            return op.run()
        if self._paused or not routing.can_replay(op):
            self.keep(written)
            return op.run()
        tensors = op.tensors()
        slots = {id(tensor): self._slot(tensor) for tensor in tensors}
        sources = {id(x): self._hold(x) if (slot := slots[id(x)]) is None else slot for x in tensors}
        outside = {_torch.storage_id(tensor) for tensor in tensors if slots[id(tensor)] is None}
        for tensor in written:
            self.before_writing(tensor)
        self.keep([tensor for tensor in written if slots[id(tensor)] is None])
        generators = seeds.generators_of(self._devices) if op.is_random() else {}
        blank = Op(op.func, *map_operands(lambda _: _BLANK, (op.args, op.kwargs)))
        saved_before = len(tape.saved)
        with saved_tensors_hooks(tape.pack, tape.unpack):
            result = op.run()

        results = [None if _torch.storage_id(x) in outside else self._note(x) for x in tensors_in(result)]
        if written or len(tape.saved) > saved_before or any(slot is not None for slot in results):
            positions = {i for i, tensor in enumerate(tensors) if any(tensor is x for x in written)}
            operands = [sources[id(tensor)] for tensor in tensors]
            autocast = ambient.autocast_of(self._kinds)
            tape.steps.append(_Step(blank, operands, positions, results, torch.is_grad_enabled(), autocast, generators))
        return result

    def _note(self, tensor: Tensor) -> int:
        self._slots += 1
        entry = weakref.ref(tensor), self._slots, tensor.requires_grad
        self._results.setdefault(_torch.storage_id(tensor), {})[id(tensor)] = entry
        return self._slots
