"""Orders the work of a split tensor's pieces, so that each micro-batch runs through all stages before the next.

The model's Python runs once. The first micro-batch of each replica runs each operation at once, which also shows what
the operation returns. The others only queue it. When something needs their values, that is a meeting point, and the
queues run, one after the other:

    Python     a       b       c            mean   d       e
    issued     a0      b0      c0 a1 b1 c1  mean   d0      e0 d1 e1

Queued work must not notice the delay. So it keeps the settings and the seeds of its own moment, and the queues also run
before anything writes to a tensor that they read.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU, as_device
from abreast._dispatch import stack
from abreast._explain.report import note_fallback, noted, user_line, warn_once
from abreast._microbatches.draws import reserve_seed, reserved_draws
from abreast._microbatches.moments import Moment, Streams, can_wait
from abreast._ops import families
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.run import routing
from abreast._placement.run.pipeline import Forecast, Lane, Pipeline
from abreast._placement.run.placement import Placement, is_opaque
from abreast._split import later
from abreast._split.later import Column, Later, filled
from abreast._split.tensor import Split, aliased
from abreast._state.seeds import own_draws

# After one of these, a tensor can be written to with no torch call.
_EXPOSING = frozenset({"numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__"})
# These take most of a model's time.
_LAYERS = {*families.CONVOLUTIONS, *families.RNNS, *families.RNN_CELLS, "scaled_dot_product_attention"}
_LAYERS.update("linear bilinear convolution matmul __matmul__ mm bmm addmm baddbmm einsum in_parts".split())
_MOST_KEPT = 2**28  # In bytes. It is well within the headroom that a plan leaves on a GPU.
_WAITING = "the micro-batches wait for each other here"
_NO_VIEW = (
    "{} gave a view for the first micro-batch, but a copy for another, so a write to its result will not reach those "
    "rows of its operand. Call contiguous() on the operand first."
)


class _Step(NamedTuple):
    """An operation that one slot has yet to run."""

    moment: Moment
    op: Op
    results: list[Later]
    seeds: list[int]
    is_view: bool


class Schedule(Pipeline):
    """With `microbatches` of 1 it queues nothing, as in backward."""

    is_under_split = True

    def __init__(
        self, placement: Placement, forecast: Forecast | None = None, stage: int = 0, microbatches: int = 1
    ) -> None:
        super().__init__(placement, forecast, stage)
        self.microbatches, self.lanes = microbatches, {0: self.lane}
        #: The user's operation that is running, for `explain`.
        self.operation = ""
        #: How often something other than a step has written to a tensor or run opaque code, or a step had a new mode.
        self.effects = 0
        self.checkpoints = itertools.count()
        self._queues: dict[int, deque[_Step]] = {}
        self._read: set[int] = set()  # The storages of the tensors that queued steps hold.
        self._kept = 0  # The bytes of those that would otherwise have been freed.
        # What was in force as `queueing` began.
        self._first_hooks: Any = None
        self._first_modes: list[Any] = []
        self._streams = Streams(())
        self._is_catching_up = self._is_in_step = False
        self._draws: list[bool] = []  # For each draw of the running step, whether it took a seed of its own.
        self._seeds: list[int] = []  # The keys of those that were set aside for the running step.
        self._seed_keys = itertools.count()
        self._failure: Exception | None = None
        # A meeting point costs overlap only between layers.
        self._has_run_layers = False
        self._meeting: tuple[str, str, tuple[str, int]] | None = None

    def backward_factory(self) -> Callable[[], Schedule]:
        return partial(Schedule, self.placement, None, self.lane.stage)

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """All work that is queued in the block has run by its end, also if the model raises to stop early."""
        self._first_hooks, self._first_modes = _torch.saved_tensor_hooks(), _torch.mode_stacks()[1]
        self._streams = Streams(self.positions)
        outer, later.thread.schedule = later.thread.schedule, self
        try:
            try:
                yield
            except Exception as error:
                if not isinstance(error, torch.OutOfMemoryError):
                    self.catch_up()
                raise
            self.catch_up()
            if self._failure is not None:  # The model caught it, at another line than on one device.
                raise self._failure
            self.remember(self.lanes.values())
        finally:
            later.thread.schedule, self._queues, self._failure = outer, {}, None

    # Queueing

    def run_slots(
        self, func: Any, slots: Sequence[int], args: Sequence[Sequence[Any]], kwargs: Sequence[dict[str, Any]]
    ) -> Sequence[Any]:
        """`Group.run`. The results of the slots that have to wait hold a `Later` for each tensor."""
        ops = [Op(func, tuple(row), named) for row, named in zip(args, kwargs, strict=True)]
        ahead = sum(slot < len(self.replicas) for slot in slots)
        if ahead > 1:
            self._share(ops[0], ops[1], slots[:ahead])
        results = [self._run(slot, op) for slot, op in zip(slots[:ahead], ops, strict=False)]
        if ahead < len(slots) and not (ahead and self._may_queue(ops, results[0])):
            self.catch_up()
            results += [self._run(slot, op) for slot, op in zip(slots[ahead:], ops[ahead:], strict=True)]
        elif ahead < len(slots):
            moment, is_view = Moment.of(self), _is_view(results[0], ops[0])
            if ops[0].name in _LAYERS:
                if self._meeting is not None:
                    note_fallback(*self._meeting)
                self._has_run_layers, self._meeting = True, None
            for slot, op in zip(slots[ahead:], ops[ahead:], strict=True):
                results.append(self._queue(slot, moment, op, results[0], is_view))
        return Column(results, slots)

    def _share(self, first: Op, second: Op, slots: Sequence[int]) -> None:
        """Send the whole operands to all replicas before any begins. A copy would wait for the first one's kernel."""
        with stack.no_modes():
            stage = max((self.positions.get(x.device, 0) for x in first.tensors()), default=0)
            for x in _whole_operands(first, second):
                if self.positions.get(x.device) == stage and not self.placement.holds(x):
                    for slot in slots if self._is_movable(x) else ():
                        self.cached_copy(x, self.replicas[slot][stage], x)

    def is_queueing(self) -> bool:
        return self.microbatches > 1 and later.thread.schedule is self and not self._is_in_step and _torch.is_eager()

    def _may_queue(self, ops: Sequence[Op], result: Any) -> bool:
        if not self.is_queueing():
            return False
        if not all(self._draws):  # A generator that is not seeded for each draw can only serve them in order.
            return False
        # A checkpoint counts the tensors that are saved, and must find the same order when it recomputes.
        if _torch.saved_tensor_hooks() != self._first_hooks:
            self.effects += _torch.mode_stacks()[1] != self._first_modes  # It has a `context_fn`.
            return False
        with _torch.no_interception():
            return can_wait(ops, result) and self._streams.are_same() and self._has_room_for(ops[0], ops[-1])

    def _has_room_for(self, first: Op, last: Op) -> bool:
        """The queues keep whole operands alive, such as weights that are computed for each layer and not saved."""
        if not torch.is_grad_enabled() or (self.tapes is not None and self.tapes.region is not None):
            new = [x for x in _whole_operands(first, last) if _torch.storage_id(x) not in self._read]
            self._kept += sum(x.numel() * x.element_size() for x in new if not self.placement.holds(x))
        return self._kept <= _MOST_KEPT

    def _queue(self, slot: int, moment: Moment, op: Op, like: Any, is_view: bool) -> Any:
        results: list[Later] = []
        placeholders = map_operands(lambda _: results.append(Later()) or results[-1], like)  # type: ignore[func-returns-value]
        drawn = [reserve_seed(next(self._seed_keys)) for _ in self._draws]
        self._read.update(map(_torch.storage_id, op.tensors()))
        op = op.mapped(lambda x: x)  # The caller may go on to change a list.
        self._queues.setdefault(slot, deque()).append(_Step(moment, op, results, drawn, is_view))
        return placeholders

    def _run(self, slot: int, op: Op) -> Any:
        outer = self.lane, self._is_in_step
        if slot not in self.lanes:
            self.lanes[slot] = Lane(slot, slot % len(self.replicas), self.forecast)
        try:
            self._enter(self.lanes[slot], True)
            self._draws = []
            return op.func(*filled(op.args), **filled(op.kwargs))
        finally:
            self._enter(*outer)

    def _enter(self, lane: Lane, is_in_step: bool) -> None:
        self.lane, self._is_in_step = lane, is_in_step
        if self.tapes is not None:
            self.tapes.lane = lane.key

    def _draws_on(self, device: Any, maybe_unused: bool = False) -> AbstractContextManager[None]:
        if device is not None:
            device = as_device(device, present=False)
            if self._seeds:
                return reserved_draws(device, self._seeds.pop(0))
            self._draws.append(device != CPU and device in self.positions and len(self.positions) > 1)
            # The check for a restored generator needs draws that come in one order, whether or not others are queued.
            if self._draws[-1] and self.lane.key not in range(len(self.replicas)):
                return own_draws(device, maybe_unused=maybe_unused)
        return super()._draws_on(device, maybe_unused)

    # Meeting

    def is_behind(self, slot: int) -> bool:
        return slot in self._queues and not self._is_catching_up

    def catch_up(self, operation: str = "", how: str = _WAITING, quietly: bool = False) -> None:
        self._kept = 0
        if not self._queues or self._is_catching_up:
            return
        if self._has_run_layers and not quietly and noted() is not None and len(self.placement.devices) > 1:
            operation = operation or self.operation or "reading all rows"
            self._meeting = operation, f"{how}, which stalls the pipeline", user_line()
        self._has_run_layers, self._is_catching_up, draws = False, True, self._draws
        try:
            with self._streams.first(), _torch.no_transforms():
                for slot, queue in sorted(self._queues.items()):
                    # Each step is dropped once it has run, and with it the last reference to its operands.
                    steps = (queue.popleft() for _ in range(len(queue)))
                    for moment, run in itertools.groupby(steps, key=lambda step: step.moment):
                        with moment.restored(self):
                            deque(map(partial(self._run_step, slot), run), maxlen=0)
        except Exception as error:
            self._failure = error
            raise
        finally:
            self._queues, self._is_catching_up, self._draws, self._seeds = {}, False, draws, []
            self._read.clear()

    def _run_step(self, slot: int, step: _Step) -> None:
        self._seeds = step.seeds
        result = self._run(slot, step.op)
        if step.is_view and not _is_view(result, step.op):
            warn_once(_NO_VIEW.format(step.op.name), category=UserWarning)
        for place, tensor in zip(step.results, tensors_in(result), strict=True):
            place.tensor = tensor

    def stall(self, source: torch.device, target: torch.device) -> None:
        """Once the others have caught up, the earlier stage is idle, and the copy holds up nothing."""
        way = "back to" if self.positions[target] < self.positions[source] else "late to"
        if self._first_hooks is not None:  # The caller's checkpoint needs an order that no forecast changes.
            super().stall(source, target)
        else:  # A first call has no forecast, so most of its copies are late.
            self.catch_up("copy", f"from {source} {way} {target}", way == "late to" and self.lane.expected is None)

    def _before_write(self, tensor: Tensor, rebound: bool = False) -> None:
        self.effects += not self._is_in_step
        self._before_using([tensor])
        super()._before_write(tensor, rebound)

    def _before_using(self, tensors: Sequence[Tensor]) -> None:
        """These tensors may be about to change."""
        if not self._read.isdisjoint(map(_torch.storage_id, tensors)):
            self.catch_up()

    def plain(self, op: Op) -> Any:
        if op.name in _EXPOSING:
            self._before_using(op.tensors())
        elif op.name == "in_parts" and self.microbatches > 1 and not self._is_catching_up:
            if len({self.positions.get(x.device) for x in (op.args[0], *op.args[1])} - {None}) > 1:
                note_fallback(op.args[3], "its weight has parts on other stages, which stalls the pipeline")
        elif routing.runs_autograd(op):
            self.effects += 1
            self.catch_up()
        return super().plain(op)

    def opaque(self, op: Op, owner: Any) -> Any:
        if not self._is_in_step:
            self.effects += 1
            self._before_using(op.tensors())
        return super().opaque(op, owner)

    def nested(self, op: Op) -> Any:
        self.effects += 1
        self.catch_up()
        return super().nested(op)

    def module(self, module: nn.Module, op: Op) -> Any:
        if not is_opaque(module):
            return super().module(module, op)
        self.effects += 1
        self.catch_up(type(module).__name__)
        if not any(isinstance(x, Split) for x in op.tensors()):
            return super().module(module, op)
        outer, self.module_placement = self.module_placement, self.placement.by_module[module]
        try:
            return op.run()  # The split transform gathers the arguments, and then hands the code to `opaque`.
        finally:
            self.module_placement = outer


def _whole_operands(first: Op, other: Op) -> list[Tensor]:
    """Those that two slots have in common."""
    others = set(map(id, other.tensors()))
    return [x for x in first.tensors() if id(x) in others]


def _is_view(result: Any, op: Op) -> bool:
    first = filled(op.args[0]) if op.args else None
    return isinstance(result, Tensor) and isinstance(first, Tensor) and aliased(result, first)
