"""Averages the parameters' gradients over the ranks, in buckets, while backward goes on.

DDP's reducer has to be told of each call, and of what that call used. This one listens to backward alone, so it serves
any method, any number of calls, and uses of a parameter outside a call. It averages `.grad` itself, so doing that twice
does no harm.

The rules' collectives run in backward too, and NCCL hangs unless all ranks interleave them with the buckets alike. When
a bucket fills may differ between ranks. So a bucket leaves at the turn, counted in the rules' collectives, by which it
was full on every rank in earlier passes. If it is not full by then it leaves all the same, and what comes late follows
at the end. With no earlier pass to go by, all buckets wait for the end.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._distributed.collectives import average
from abreast._distributed.world import World
from abreast._split.buckets import fill_buckets

# In bytes, as in DDP. The model's first parameters get their gradients last, when no work is left to hide a long wait.
BUCKET, FIRST_BUCKET = 25 * 2**20, 2**20
# The bits in which a turn travels among the flags, and how many kinds of step a reducer keeps the turns of.
_BITS, _KINDS_OF_STEP = 24, 64


def _remove(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def _relay(reducer: weakref.ref[Reducer], method: str, key: int, tensor: Tensor | None) -> Any:
    return None if (found := reducer()) is None else getattr(found, method)(found.positions.get(key), tensor)


def is_relay(hook: Any) -> bool:
    """Whether a gradient hook is a reducer's own."""
    return getattr(hook, "func", None) is _relay


class Reducer:
    """Its hooks go with it, and the graph of each call keeps it alive."""

    def __init__(self, world: World) -> None:
        self.world = world
        #: False inside `no_sync`.
        self.syncing = True
        self.parameters: list[Tensor] = []
        #: The position of each, by its id.
        self.positions: dict[int, int] = {}
        self.buckets: list[list[int]] = []
        #: The parameters whose `.grad` holds something that has not been averaged.
        self.owing: set[int] = set()
        #: Whether the last pass left parameters unused, and whether any has come that the graph did not show.
        self.left_unused = self.surprised = False
        #: The turn of each bucket, by the number of collectives in the step's forward, which tells kinds of step apart.
        self.turns: dict[int, list[int]] = {}
        self._kinds: dict[int, tuple[torch.dtype, torch.device]] = {}
        self._settled: set[int] = set()
        self._pass: weakref.ref[_Pass] | None = None
        self._lock = threading.RLock()
        self._handles = handles = WeakIdKeyDictionary()
        weakref.finalize(self, lambda: _remove(handle for pair in handles.values() for handle in pair))
        world.reducers.add(self)

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in self._kinds

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Follow the model, whose parameters may have been added, frozen or cast since the last call.

        One that is frozen or swapped out leaves the buckets but keeps its hooks, as an earlier call may have used it.
        """
        parameters = [p for p in parameters if p.requires_grad and p.is_leaf]
        kinds = {id(p): (p.dtype, p.device) for p in parameters}
        if kinds == self._kinds:
            return
        owing = {id(self.parameters[index]) for index in self.owing}
        self.owing = {index for index, p in enumerate(parameters) if id(p) in owing}
        self.parameters, self._kinds, self.turns = parameters, kinds, {}
        self.positions = {key: index for index, key in enumerate(kinds)}
        buckets = fill_buckets(parameters, lambda p: p.dtype, BUCKET, FIRST_BUCKET)
        self.buckets = [[self.positions[id(p)] for p in bucket] for bucket in reversed(buckets)]  # As gradients come.
        for p in parameters:
            _remove(self._handles.get(p, ()))
            before, after = (partial(_relay, weakref.ref(self), name, id(p)) for name in ("_coming", "_arrived"))
            first = _torch.register_first_hook(p, unserializable_hook(before))
            self._handles[p] = first, p.register_post_accumulate_grad_hook(after)

    def begin(self, *_: Any) -> None:
        """Told that backward has reached a call's result. A reentrant checkpoint then cannot pass for the whole."""
        self._current()

    def _current(self) -> _Pass:
        with self._lock:
            # Only autograd holds a pass, so one that failed is forgotten.
            current = None if self._pass is None else self._pass()
            if current is None or current.finished:
                current = _Pass(self)
                self._pass = weakref.ref(current)
                _torch.after_backward(current.finish)
            return current

    def _coming(self, index: int | None, grad: Tensor | None) -> Tensor | None:
        """A gradient that no bucket carries, or that the user sees before backward ends, is averaged at once."""
        if grad is None:
            return None
        if index is None or not _torch.is_accumulating():
            return average(grad, self.world)
        if torch.is_grad_enabled() or not all(map(is_relay, _torch.hooks_of(self.parameters[index]))):
            self._settled.add(index)
            return average(grad, self.world)
        return None

    def _arrived(self, index: int | None, parameter: Tensor) -> None:
        if index is None:
            return
        with self._lock:
            if index in self._settled:
                self._settled.remove(index)
            elif parameter.grad is not None:
                self.owing.add(index)
            if self.syncing:
                self._current().arrived(index)


class _Pass:
    """One backward. Every rank sends the same buckets in the same order, whichever parameters it used."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer, self.world, self.parameters = reducer, reducer.world, reducer.parameters
        self.finished = self._started = False
        self._buckets = reducer.buckets
        self._awaited = set(range(len(self.parameters)))
        if reducer.left_unused and not reducer.surprised:  # One that never comes would hold up all later buckets.
            self._awaited = {index for index in self._awaited if _torch.will_accumulate(self.parameters[index])}
        self._expected = frozenset(self._awaited)
        #: Those that came a second time, or unannounced, perhaps after their bucket had left.
        self._late: set[int] = set()
        self._sent: list[tuple[list[int], Tensor]] = []
        self._unfinished: list[Any] = []
        #: The turn at which each parameter last came.
        self._came: dict[int, int] = {}
        self._kind = self.world.forward_turns
        # When a bucket fills may differ between ranks, so those of two models could cross. Only the first sends early.
        leads = (ahead := self.world.leading_pass()) is None or ahead.finished
        if leads and self.parameters:
            self.world.leading_pass = weakref.ref(self)
        # A pass for named inputs may bring no gradient to send. The last bucket has no turn, as it carries the flags.
        self._turns = (
            reducer.turns.get(self._kind, []) if leads and reducer.syncing and not _torch.backward_has_inputs() else []
        )

    def arrived(self, index: int) -> None:
        self._started = True
        if index not in self._awaited:
            self._late.add(index)
            self.reducer.surprised |= index not in self._expected
        self._awaited.discard(index)
        self._came[index] = self.world.turn
        while (bucket := self._due()) and self._awaited.isdisjoint(bucket):
            self._send(bucket)

    def make_way(self) -> None:
        """Told that one of the rules' collectives comes next. NCCL wants one group's work done before another's."""
        while not self.finished and (bucket := self._due()):
            self._started = True
            self._awaited.difference_update(bucket)
            self._send(bucket)
        self._wait()

    def _due(self) -> list[int]:
        """The next bucket, if its turn has come."""
        at = len(self._sent)
        return self._buckets[at] if at < len(self._turns) and self._turns[at] <= self.world.turn else []

    def _wait(self) -> None:
        with self.world.waiting_for("gradients"):
            while self._unfinished:
                self._unfinished.pop(0).wait()

    @torch.no_grad()
    def _send(self, bucket: list[int], flags: Sequence[bool] = ()) -> None:
        members = [self.parameters[index] for index in bucket]
        parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.to_dense().reshape(-1) for p in members]
        flat = torch.cat([*parts, _on_device(flags, members[0])] if flags else parts).div_(self.world.size)
        with self.world.waiting_for("gradients"):
            self._unfinished.append(dist.all_reduce(flat, group=self.world.gradients, async_op=True))
        self._sent.append((bucket, flat))

    @torch.no_grad()
    def finish(self) -> None:
        self.finished = True
        if not self._started:
            return
        reducer, count = self.reducer, len(self.parameters)
        flags = [index in which for which in (reducer.owing, self._late) for index in range(count)]
        for bucket in self._buckets[:-1]:
            turn = max(self._came.get(index, 0) for index in bucket)
            flags += [bool(turn >> bit & 1) for bit in range(_BITS)]
        for bucket in self._buckets[len(self._sent) : -1]:
            self._send(bucket)
        self._send(self._buckets[-1], flags)
        self._wait()
        # The host waits for the device here, since any other rank may have asked for a second round.
        flags = (self._sent[-1][1][-len(flags) :] != 0).tolist()
        used, late = flags[:count], flags[count : 2 * count]
        self._learn(flags[2 * count :])
        while self._sent:
            bucket, flat = self._sent.pop()
            self._deliver(bucket, flat, [used[index] and not late[index] for index in bucket])
        for bucket in self._buckets:
            if bucket := [index for index in bucket if used[index] and late[index]]:
                self._send(bucket)
                self._wait()
                self._deliver(*self._sent.pop(), [True] * len(bucket))
        reducer.left_unused = len(reducer.owing) < count
        reducer.owing.clear()
        self.world.passes += 1
        self.world.forward_turns = self.world.turn = 0

    def _learn(self, bits: list[bool]) -> None:
        """Each bit is set if any rank set it, so each turn is the same on all, and no earlier than any rank's own."""
        turns = [sum(bit << at for at, bit in enumerate(bits[i : i + _BITS])) for i in range(0, len(bits), _BITS)]
        known = self.reducer.turns
        turns = list(map(max, turns, known.pop(self._kind, turns)))
        if len(known) == _KINDS_OF_STEP:
            del known[next(iter(known))]
        known[self._kind] = list(itertools.accumulate(turns, max))

    def _deliver(self, bucket: list[int], flat: Tensor, wanted: list[bool]) -> None:
        members = [self.parameters[index] for index in bucket]
        sizes = [p.numel() for p in members]
        targets, sources = [], []
        for p, mean, is_wanted in zip(members, flat[: sum(sizes)].split(sizes), wanted, strict=True):
            if not is_wanted:
                continue
            if p.grad is not None and p.grad.is_sparse:
                p.grad = mean.view(p.shape).to_sparse(p.grad.sparse_dim())
                continue
            if p.grad is None:
                p.grad = torch.empty_like(p)
            targets.append(p.grad)
            sources.append(mean.view(p.shape))
        if targets:
            _torch.copy_all(targets, sources)


def _on_device(flags: Sequence[bool], like: Tensor) -> Tensor:
    return torch.tensor(flags, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)
