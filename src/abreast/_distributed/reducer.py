"""Averages the parameters' gradients over the ranks, in buckets, while backward goes on.

DDP's reducer has to be told of each call, and of what that call used. This one listens to backward alone, so it serves
any method, any number of calls, and uses of a parameter outside a call. It averages `.grad` itself, so doing that twice
does no harm.

The rules' collectives run in backward too, and NCCL hangs unless all ranks interleave them with the buckets alike. But
a bucket may fill at different times on different ranks. So each has a turn: the number of the rules' collectives after
which it was full on every rank in earlier passes. It is sent at that turn even if it is not full, and what comes late
follows at the end. In the first pass, all buckets wait for the end.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._distributed.collectives import all_mean
from abreast._distributed.world import World
from abreast._split.buckets import fill_buckets

# In bytes, as in DDP. The model's first parameters get their gradients last, when no work is left to hide a long wait.
BUCKET, FIRST_BUCKET = 25 * 2**20, 2**20
# The number of bits in which a turn is sent among the flags, and the most kinds of step whose turns are kept.
_BITS, _KINDS_OF_STEP = 24, 64

#: By id.
Parameters = dict[int, Tensor]


def _remove(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def _call_weakly(method: weakref.WeakMethod[Any], *args: Any) -> Any:
    return None if (found := method()) is None else found(*args)


def is_reducers_hook(hook: Any) -> bool:
    return getattr(hook, "func", None) is _call_weakly


class Reducer:
    """Averages one model's gradients. Each call's graph keeps it alive, and its hooks are removed when it is freed."""

    def __init__(self, world: World) -> None:
        self.world = world
        #: False inside `no_sync`.
        self.syncing = True
        #: Whether buckets may leave before backward ends.
        self.overlaps = True
        self.parameters: Parameters = {}
        #: In the order in which gradients usually come.
        self.buckets: list[Parameters] = []
        #: The ids of the parameters whose `.grad` holds something that has not been averaged.
        self.unreduced: set[int] = set()
        #: Whether the last pass left parameters unused, and whether one ever got a gradient that the graph did not
        #: show.
        self.left_unused = self.had_unexpected = False
        #: The turn of each bucket, by the number of collectives in the step's forward, which tells kinds of step apart.
        self.turns: dict[int, list[int]] = {}
        self._kinds: dict[int, tuple[torch.dtype, torch.device]] = {}
        self._averaged_early: set[int] = set()
        self._pass: Callable[[], _Pass | None] = lambda: None
        self._lock = threading.RLock()
        self._handles = handles = WeakIdKeyDictionary()
        weakref.finalize(self, lambda: _remove(handle for pair in handles.values() for handle in pair))
        world.reducers.add(self)

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in self.parameters

    def set_syncing(self, value: bool) -> None:
        self.syncing = value

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Follow the model, whose parameters may have been added, frozen or cast since the last call.

        One that is frozen or swapped out leaves the buckets but keeps its hooks, as an earlier call may have used it.
        """
        parameters = [p for p in parameters if p.requires_grad and p.is_leaf]
        if (kinds := {id(p): (p.dtype, p.device) for p in parameters}) == self._kinds:
            return
        self.parameters, self._kinds, self.turns = {id(p): p for p in parameters}, kinds, {}
        self.unreduced &= kinds.keys()
        buckets = fill_buckets(parameters, lambda p: kinds[id(p)], BUCKET, FIRST_BUCKET)
        self.buckets = [{id(p): p for p in bucket} for bucket in reversed(buckets)]
        before, after = weakref.WeakMethod(self._before_accumulating), weakref.WeakMethod(self._after_accumulating)
        for p in parameters:
            _remove(self._handles.get(p, ()))
            first = _torch.register_first_hook(p, unserializable_hook(partial(_call_weakly, before, id(p))))
            self._handles[p] = first, p.register_post_accumulate_grad_hook(partial(_call_weakly, after))

    def unhook(self, parameters: Iterable[Tensor]) -> None:
        """Take the hooks off these until the next `watch`."""
        self._kinds = {}
        for p in parameters:
            _remove(self._handles.pop(p, ()))

    def begin(self) -> _Pass:
        """The running pass. A call's result asks first, so it is the outer pass and not a reentrant checkpoint's."""
        with self._lock:
            # Only autograd holds a pass, so one that failed is forgotten.
            if (current := self._pass()) is None or current.finished:
                current = _Pass(self)
                self._pass = weakref.ref(current)
                _torch.after_backward(current.finish)
            return current

    def _before_accumulating(self, key: int, grad: Tensor | None) -> Tensor | None:
        """A gradient that no bucket carries, or that the user sees before backward ends, is averaged at once."""
        if grad is None:
            return None
        if key in self.parameters and _torch.is_accumulating():
            if not torch.is_grad_enabled() and all(map(is_reducers_hook, _torch.hooks_of(self.parameters[key]))):
                return None
            self._averaged_early.add(key)
        return all_mean(grad, self.world)

    def _after_accumulating(self, parameter: Tensor) -> None:
        if (key := id(parameter)) not in self.parameters:
            return
        with self._lock:
            if key in self._averaged_early:
                self._averaged_early.remove(key)
            elif parameter.grad is not None:
                self.unreduced.add(key)
            if self.syncing:
                self.begin().arrived(key)


class _Pass:
    """One backward. Every rank sends the same buckets in the same order, whichever parameters it used."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer, self.world, self.parameters = reducer, reducer.world, reducer.parameters
        self.finished = self._started = False
        self._buckets, self._awaited = reducer.buckets, set(self.parameters)
        # Waiting for an unused parameter would hold up all later buckets.
        if reducer.left_unused and not reducer.had_unexpected:
            self._awaited = {key for key, p in self.parameters.items() if _torch.will_accumulate(p)}
        self._expected = frozenset(self._awaited)
        # The parameters whose gradient came twice or unexpectedly, so perhaps after their bucket had been sent.
        self._late: set[int] = set()
        self._sent: list[tuple[Parameters, Tensor]] = []
        self._unfinished: list[Any] = []
        # The turn at which each parameter last came.
        self._came: dict[int, int] = {}
        self._kind = self.world.forward_turns
        # Buckets fill at other times on each rank, so two models could send theirs in different orders. Only the first
        # model that backward reaches sends early.
        leads = (ahead := self.world.leading_pass()) is None or ahead.finished
        if leads and self.parameters:
            self.world.leading_pass = weakref.ref(self)
        # A pass with `inputs` may bring no gradient to send. The last bucket has no turn, as it carries the flags.
        sends_early = leads and reducer.overlaps and reducer.syncing and not _torch.backward_has_inputs()
        self._turns = reducer.turns.get(self._kind, []) if sends_early else []

    def arrived(self, key: int) -> None:
        self._started = True
        if key not in self._awaited:
            self._late.add(key)
            self.reducer.had_unexpected |= key not in self._expected
        self._awaited.discard(key)
        self._came[key] = self.world.turn
        while (bucket := self._due()) and self._awaited.isdisjoint(bucket):
            self._send(bucket)

    def send_due_buckets(self) -> None:
        """Send and await the buckets that are due before a rule's collective. NCCL needs one order on all ranks."""
        while not self.finished and (bucket := self._due()):
            self._started = True
            self._awaited.difference_update(bucket)
            self._send(bucket)
        self._wait()

    def _due(self) -> Parameters | None:
        """The next bucket, if its turn has come."""
        at = len(self._sent)
        return self._buckets[at] if at < len(self._turns) and self._turns[at] <= self.world.turn else None

    def _wait(self) -> None:
        with self.world.waiting_for("gradients"):
            while self._unfinished:
                self._unfinished.pop(0).wait()

    @torch.no_grad()
    def _send(self, bucket: Parameters, flags: Sequence[bool] = ()) -> None:
        """Each of `flags` comes back set if any rank has set it."""
        parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.to_dense().reshape(-1) for p in bucket.values()]
        if flags:
            parts.append(torch.tensor(flags, dtype=parts[0].dtype, device="cpu").to(parts[0].device, non_blocking=True))
        flat = torch.cat(parts).div_(self.world.size)
        with self.world.waiting_for("gradients"):
            self._unfinished.append(dist.all_reduce(flat, group=self.world.gradients, async_op=True))
        self._sent.append((bucket, flat))

    @torch.no_grad()
    def finish(self) -> None:
        self.finished = True
        if not self._started:
            return
        reducer, keys = self.reducer, list(self.parameters)
        flags = [key in which for which in (reducer.unreduced, self._late) for key in keys]
        for bucket in self._buckets[:-1]:
            turn = max(self._came.get(key, 0) for key in bucket)
            flags += [bool(turn >> bit & 1) for bit in range(_BITS)]
        for bucket in self._buckets[len(self._sent) : -1]:
            self._send(bucket)
        self._send(self._buckets[-1], flags)
        self._wait()
        # The host waits for the device here, since any other rank may have asked for a second round.
        flags = (self._sent[-1][1][-len(flags) :] != 0).tolist()
        used, late = set(compress(keys, flags)), set(compress(keys, flags[len(keys) :]))
        self._learn_turns(flags[2 * len(keys) :])
        self._write_back(used - late)
        for bucket in self._buckets:
            if bucket := {key: p for key, p in bucket.items() if key in used and key in late}:
                self._send(bucket)
                self._wait()
                self._write_back(used)
        reducer.left_unused = len(reducer.unreduced) < len(keys)
        reducer.unreduced.clear()
        self.world.passes += 1
        self.world.forward_turns = self.world.turn = 0

    def _learn_turns(self, bits: list[bool]) -> None:
        """Each bit is set if any rank set it, so each turn is the same on all, and no earlier than any rank's own."""
        turns = [sum(bit << at for at, bit in enumerate(bits[i : i + _BITS])) for i in range(0, len(bits), _BITS)]
        known = self.reducer.turns
        turns = list(map(max, turns, known.pop(self._kind, turns)))
        if len(known) == _KINDS_OF_STEP:
            del known[next(iter(known))]
        known[self._kind] = list(accumulate(turns, max))

    def _write_back(self, wanted: set[int]) -> None:
        """Copy the means of the `wanted` parameters to `.grad`, and free each bucket that was sent."""
        while self._sent:
            bucket, flat = self._sent.pop()
            sizes, targets, sources = [p.numel() for p in bucket.values()], [], []
            for (key, p), mean in zip(bucket.items(), flat[: sum(sizes)].split(sizes), strict=True):
                if key in wanted and p.grad is not None and p.grad.is_sparse:
                    p.grad = mean.view(p.shape).to_sparse(p.grad.sparse_dim())
                elif key in wanted:
                    if p.grad is None:
                        p.grad = torch.empty_like(p)
                    targets.append(p.grad)
                    sources.append(mean.view(p.shape))
            if targets:
                _torch.copy_all(targets, sources)
