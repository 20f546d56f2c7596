"""Recomputation: a module's operations are recorded, and replayed in backward in place of saving their tensors.

Running the module's Python again would fire its hooks twice, update BatchNorm twice and read attributes that have
changed since. A replay has no effect outside itself, and cannot take another path.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from abreast._placement.run import autocast, routing
from abreast._placement.run.placement import Placement
from abreast._state import seeds

# Takes the place of each tensor in a recorded operation, so that the record keeps none alive.
_PLACEHOLDER = torch.empty(0, device="meta")
_MODIFIED = (
    "A tensor that a recomputed module needs for its gradient was modified by an inplace operation before backward. "
    "Make that operation out of place, or run backward first."
)
_CHANGED = (
    "A weight of a module that abreast recomputes was modified by an inplace operation, perhaps through .data, between "
    "forward and backward. Change it after backward, or take the module out of plan.recompute."
)


class _Input:
    """An operand from outside the tape. It is cloned if the call later writes to it."""

    __slots__ = ("__weakref__", "fingerprint", "requires_grad", "tensor", "version")

    def __init__(self, tensor: Tensor, fingerprint: Fingerprint | None) -> None:
        self.fingerprint = fingerprint
        self.tensor, self.version, self.requires_grad = tensor.detach(), _torch.version(tensor), tensor.requires_grad

    def clone(self) -> None:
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
    operands: list[_Input | int]  # An int is the number of an earlier result.
    written: set[int]  # Positions in `operands`.
    results: list[int | None]
    grad_enabled: bool
    casts: autocast.Settings
    generators: seeds.Generators

    def replay(self, results: dict[int, Tensor]) -> None:
        """Run the operation on the earlier `results`, and add its own."""
        # A repeated operand must be one object: attention takes another path if its query is its key and value.
        fetched = {x: x.fetch(i in self.written) for i, x in enumerate(self.operands) if isinstance(x, _Input)}
        values = (results[x] if isinstance(x, int) else fetched[x] for x in self.operands)
        with torch.set_grad_enabled(self.grad_enabled), autocast.using(self.casts), seeds.drawing_from(self.generators):
            made = tensors_in(self.op.run(lambda _: next(values)))
        results.update((number, x) for number, x in zip(self.results, made, strict=True) if number is not None)


def _is_own(step: _Step) -> bool:
    """Whether it is one of abreast's operators, such as `functional.linear`."""
    return (getattr(step.op.func, "__module__", None) or "").partition(".")[0] == "abreast"


class _Weights:
    """The fingerprints of the weights that the tapes of one call have read."""

    def __init__(self) -> None:
        self.all: list[Fingerprint] = []
        #: Comparing makes the host wait for a device. With micro-batches, it is done once in a pass, for all tapes.
        self.at_once = False
        self._pass, self._changed = -1, set[Fingerprint]()

    def have_changed(self, some: set[Fingerprint]) -> bool:
        if not self.at_once or _torch.backward_task() == -1:
            return bool(changed(some))
        if self._pass != _torch.backward_task():
            self._pass, self._changed = _torch.backward_task(), set(changed(self.all))
        return not self._changed.isdisjoint(some)


class _Tape:
    """The recorded operations of one call of a module. It lives for as long as the graph refers to it."""

    def __init__(self, weights: _Weights) -> None:
        self._weights = weights
        self.steps: list[_Step] = []
        self.numbers = itertools.count(1)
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
        inputs = (x for step in self.steps for x in step.operands if isinstance(x, _Input))
        if self._weights.have_changed({x.fingerprint for x in inputs if x.fingerprint is not None}):
            raise RuntimeError(_CHANGED)
        saved: list[tuple[Tensor, int]] = []
        results: dict[int, Tensor] = {}
        last_use = {x: n for n, step in enumerate(self.steps) for x in step.operands if isinstance(x, int)}
        with saved_tensors_hooks(lambda x: saved.append((x.detach(), _torch.version(x))), lambda _: _PLACEHOLDER):
            for position, step in enumerate(self.steps):
                step.replay(results)
                for number in (*step.operands, *step.results):
                    if isinstance(number, int) and last_use.get(number, position) <= position:
                        results.pop(number, None)
        found, saved[:] = list(saved), []  # The replay's graph holds the hook, which would keep these tensors alive.
        # In a `dual_level`, abreast's linear layer saves its weight transposed, which a square one's shape would hide.
        took_other_path = not _torch.is_eager() and any(map(_is_own, self.steps))
        if took_other_path or [(tensor.shape, tensor.dtype) for tensor, _ in found] != self.saved:
            raise RuntimeError(
                "A recomputed module saved other tensors in backward than in forward. Perhaps a backend setting "
                "changed in between. Run backward under the same settings, or take the module out of plan.recompute."
            )
        return found


@dataclass(eq=False)
class _Region:
    """One call of a recomputed module. Each micro-batch has its own tape, so that backward can take them in turn."""

    #: By storage, then by id: a result, its tape, its number and whether it required a gradient.
    results: dict[int, dict[int, tuple[weakref.ref[Tensor], _Tape, int, bool]]] = field(default_factory=dict)
    tapes: dict[Hashable, _Tape] = field(default_factory=dict)
    is_paused: bool = False

    def number_of(self, tensor: Tensor, tape: _Tape) -> int | None:
        known = self.results.get(_torch.storage_id(tensor), {}).get(id(tensor))
        is_same = known and known[0]() is tensor and known[1] is tape and known[3] == tensor.requires_grad
        return known[2] if known and is_same else None

    def add(self, tensor: Tensor, tape: _Tape) -> int:
        entry = weakref.ref(tensor), tape, next(tape.numbers), tensor.requires_grad
        self.results.setdefault(_torch.storage_id(tensor), {})[id(tensor)] = entry
        return entry[2]


class Tapes:
    """Records the modules that one call recomputes."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._devices = placement, list(dict.fromkeys([CPU, *placement.stage_of]))
        self._kinds = {device.type for device in self._devices}
        #: The call that is being recorded, and whose tape the next operation goes on.
        self.region: _Region | None = None
        self.lane: Hashable = 0
        self._inputs: dict[int, weakref.WeakSet[_Input]] = {}
        self._fingerprints: dict[int, Fingerprint] = {}  # Of weights, by storage.
        self._weights = _Weights()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record a block, unless it is inside one that is being recorded."""
        if self.region is not None or not torch.is_grad_enabled():
            yield
            return
        self.region = _Region()
        try:
            yield
        finally:
            self.region = None

    @contextmanager
    def paused(self, operands: Sequence[Tensor]) -> Iterator[None]:
        """Run a block that will not be replayed. What it saves and returns is kept, as without recomputation."""
        self.treat_as_inputs(operands)
        before = self.region
        self.region = before and _Region(before.results, is_paused=True)
        try:
            yield
        finally:
            self.region = before

    def treat_as_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Keep these tensors instead of recomputing them, because a replay would not repeat the writes to them."""
        if self.region is not None:
            for tensor in tensors:
                self.region.results.pop(_torch.storage_id(tensor), None)

    def before_writing(self, tensor: Tensor) -> None:
        self.keep_inputs(_torch.storage_id(tensor))

    def keep_inputs(self, storage: int) -> None:
        """Give each tape that has read this memory a copy of what it read."""
        self._fingerprints.pop(storage, None)
        for each in self._inputs.pop(storage, ()):
            each.clone()

    def _input(self, tensor: Tensor) -> _Input:
        storage = _torch.storage_id(tensor)
        if storage not in self._fingerprints and self._placement.holds(tensor) and is_readable(tensor):
            self._fingerprints[storage] = Fingerprint(_torch.view_base(tensor))
            self._weights.all.append(self._fingerprints[storage])
        operand = _Input(tensor, self._fingerprints.get(storage))
        self._inputs.setdefault(storage, weakref.WeakSet()).add(operand)
        return operand

    def run(self, op: Op, written: Sequence[Tensor]) -> Any:
        """Run an operation, and record it if a tape is open."""
        if (region := self.region) is None:
            return op.run()
        if region.is_paused or not routing.can_replay(op):
            self.treat_as_inputs(written)
            return op.run()
        if self.lane not in region.tapes:
            region.tapes[self.lane] = _Tape(self._weights)
            self._weights.at_once |= len(region.tapes) > 1
        tape, tensors = region.tapes[self.lane], op.tensors()
        numbers = {id(tensor): region.number_of(tensor, tape) for tensor in tensors}
        sources = {id(x): self._input(x) if (number := numbers[id(x)]) is None else number for x in tensors}
        outside = {_torch.storage_id(tensor) for tensor in tensors if numbers[id(tensor)] is None}
        for tensor in written:
            self.before_writing(tensor)
        self.treat_as_inputs([tensor for tensor in written if numbers[id(tensor)] is None])
        generators = seeds.generators_of(self._devices) if op.is_random() else {}
        # Leave out `op.transform`, which would keep the call's tensors alive.
        recorded = Op(op.func, *map_operands(lambda _: _PLACEHOLDER, (op.args, op.kwargs)))
        saved_before = len(tape.saved)
        try:
            with saved_tensors_hooks(tape.pack, tape.unpack):
                result = op.run()
        except Exception:  # The model may catch it and go on. The replay leaves this operation out.
            del tape.saved[saved_before:]
            raise

        results = [None if _torch.storage_id(x) in outside else region.add(x, tape) for x in tensors_in(result)]
        if written or len(tape.saved) > saved_before or any(number is not None for number in results):
            positions = {i for i, tensor in enumerate(tensors) if any(tensor is x for x in written)}
            operands = [sources[id(tensor)] for tensor in tensors]
            casts = autocast.settings_of(self._kinds)
            tape.steps.append(_Step(recorded, operands, positions, results, torch.is_grad_enabled(), casts, generators))
        return result
