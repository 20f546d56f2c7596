"""The ranks of a job: their process groups, exchanges of a few numbers, and saying why one has gone."""

from __future__ import annotations

import atexit
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch

from abreast import _torch
from abreast._devices import CPU
from abreast._split.partition import Partition

TIMEOUT_VARIABLE = "ABREAST_TIMEOUT"
# Seconds that a rank which has lost the others gives them to say why.
_GRACE = 2.0
# An exchange of more numbers than this takes a second round.
_WORDS = 48
NEXT_CALL = "the next call"
#: The points for `all_reach`.
SECOND_TRY, END = "second try", "end"
EVALUATION = (
    "To evaluate on one rank alone, or on unequal numbers of batches, call the wrapper's .module. With shard=True, "
    "have the other ranks pass batches with no rows."
)

dist: Any = torch.distributed  # Much of it is missing from its type stubs.


def named_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"Rank{'s' * (len(ranks) > 1)} {listed}"


def _new_groups(timeout: timedelta) -> list[Any]:
    """One on gloo, and two on the job's backend that take tensors of any device.

    `init_process_group("nccl")` takes none from the host. With `device_id`, it ties later groups to that device too.
    """
    default, backend = dist.group.WORLD, dist.get_backend_config()
    backend = None if "cpu:" in backend else f"cpu:gloo,{backend}"
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        return [dist.new_group(backend=each, timeout=timeout) for each in ("gloo", backend, backend)]
    finally:
        default.bound_device_id = bound


def has_lasting_store() -> bool:
    """Whether the job's store is torchrun's. Any other may go with rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class World:
    """Has three process groups.

    `rows` serves the rules, `gradients` the parameters, and `host` the numbers that Python needs, which it carries
    without waiting for a device. NCCL needs the collectives of the first two in one order on all ranks.
    """

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        self._default = weakref.ref(dist.group.WORLD)
        self._store = dist.PrefixStore("abreast", _torch.job_store())
        self._has_reported, self._visits = False, Counter[str]()
        #: Whether this rank has raised since all last met.
        self.failed = False
        if self.rank == 0:
            for key in ("cause", "waiting", SECOND_TRY, END):
                self._store.delete_key(key)
        self.host, self.rows, self.gradients = _new_groups(timeout)
        self.connect_on(device)
        #: Each holds parameters whose gradients it averages.
        self.reducers: weakref.WeakSet[Container[torch.Tensor]] = weakref.WeakSet()
        #: How many backward passes have reduced gradients.
        self.passes = 0
        #: The reducer's pass of the first wrapper that the running backward has reached, if any.
        self.leading_pass: Callable[[], Any] = lambda: None
        #: How many collectives on `rows` have run since the last such pass, outside backward and inside it.
        self.forward_turns = self.turn = 0
        #: The number of the latest collective of a forward, and a digest of what backward has sent since the last call.
        self.serial, self.trail, self._latest = 0, 0, -1
        #: The latest backward pass with `inputs` to reach a call's result, and the latest to reach a rank's own rows.
        self.pass_with_inputs = self.pass_through_rows = -1
        #: The `batch` of the latest wrapper. `abreast.split` documents it as its default.
        self.latest_batch = "whole"
        atexit.register(self._report_exit)

    def connect_on(self, device: torch.device) -> None:
        """NCCL connects at its first use on a device and blocks, which backward must not."""
        for group in (self.rows, self.gradients):
            dist.all_reduce(torch.zeros(1, device=device), group=group)

    def is_alive(self) -> bool:
        return dist.is_initialized() and self._default() is dist.group.WORLD

    def reduces(self, parameter: torch.Tensor) -> bool:
        """Whether a wrapper averages this tensor's gradient."""
        return any(parameter in reducer for reducer in self.reducers)

    def counts(self, partition: Partition) -> list[int]:
        """How many rows each rank has."""
        return [partition.rows.get(rank, 0) for rank in range(self.size)]

    def take_turn(self) -> Any:
        """The group for one collective on rows. The gradients that are due before it have been sent."""
        if _torch.backward_task() < 0:
            self.forward_turns += 1
            self.serial += 1
        else:
            if (ahead := self.leading_pass()) is not None:
                ahead.send_due_buckets()
            self.turn += 1
            # A node may also have a checkpoint's collectives made again, so it counts once.
            if (serial := getattr(_torch.running_node(), "abreast_serial", self._latest)) != self._latest:
                self._latest = serial
                self.note_sent(serial)
        return self.rows

    def number(self, node: Any, serial: int) -> None:
        """The backward of `node`, a Function's, may make a collective. `serial` is from before its forward."""
        node.abreast_serial = serial

    def note_sent(self, *numbers: int) -> None:
        """Backward sends the gradients that these numbers name. No backend notices if others send ones as large."""
        self.trail = hash((self.trail, *numbers))

    def check_trails(self, serials: Sequence[int], trails: Sequence[int]) -> None:
        """Takes every rank's `serial` and `trail`."""
        self.serial, self.trail, self._latest = max(serials), 0, -1
        if others := [rank for rank, trail in enumerate(trails) if trail != trails[0]]:
            raise RuntimeError(
                f"{named_ranks(others)} went backward through other parts of the model than rank 0, so the last "
                "gradients were wrong. Every rank must go through the same reductions across the batch, such as "
                "BatchNorm, and with shard=True the same weights. Add 0 * result.sum() to the loss for each result "
                "that only other ranks use."
            )

    def exchange(self, numbers: Sequence[int], what: str, words: int = _WORDS) -> list[list[int]]:
        """The numbers of every rank. The lists may differ in length, so ranks that disagree still understand it."""
        with _torch.no_interception(), self.waiting_for(what):
            mine = torch.tensor([len(numbers), *numbers[:words], *[0] * (words - len(numbers))], device=CPU)
            theirs = mine.new_empty(self.size * len(mine))
            _torch.all_gather_single(theirs, mine, group=self.host)
            rows = theirs.view(self.size, -1).tolist()
        self.failed = False
        if self._has_reported:  # This rank has caught its error, and gone on.
            self._has_reported = False
            self._store.delete_key("cause")
        longest = max(row[0] for row in rows)
        return self.exchange(numbers, what, longest) if longest > words else [row[1 : 1 + row[0]] for row in rows]

    def is_same(self, number: int, what: str) -> bool:
        """Whether every rank has this number."""
        return all(row == [number] for row in self.exchange([number], what))

    def objects(self, value: Any, what: str = "the details of how they differ") -> list[Any]:
        """The `value` of every rank."""
        values = [None] * self.size
        with _torch.no_interception(), self.waiting_for(what):
            dist.all_gather_object(values, value, group=self.host)
        return values

    def value_of_rank_0(self, value: Any, what: str) -> Any:
        values = [value]
        with _torch.no_interception(), self.waiting_for(what):
            dist.broadcast_object_list(values, 0, group=self.host)
        return values[0]

    def all_reach(self, point: str, seconds: float = _GRACE) -> bool:
        """Whether all ranks come to this point in time. It is no collective, as the others may be inside one."""
        wanted, deadline = self.size * (self._visits[point] + 1), time.monotonic() + seconds
        with suppress(RuntimeError):
            count = self._store.add(point, 1)
            while count < wanted and time.monotonic() < deadline:
                time.sleep(0.01)
                count = self._store.add(point, 0)
            if count >= wanted:
                self._visits[point] += 1
                return True
            self._store.add(point, -1)
        return False

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Turn the failure of a collective into an error that names its cause."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.failed = True
            advice = f" {EVALUATION}" * (what == NEXT_CALL and not torch.is_grad_enabled())
            raise RuntimeError(
                f"Rank {self.rank} lost the other ranks, waiting for {what}. {self._cause(what)}{advice}"
            ) from error

    def report_error(self, error: BaseException) -> None:
        """Put the error in the store, for the ranks that will wait for this one in vain."""
        self.failed = True
        self._report(f"Rank {self.rank} raised {type(error).__name__}: {error}")

    def _report(self, cause: str) -> None:
        with suppress(RuntimeError):
            self._has_reported = self._store.compare_set("cause", "", cause).decode() == cause

    def _report_exit(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            self.report_error(error)
        elif has_lasting_store():
            self._report(f"Rank {self.rank} came to the end of its script. Every rank must make the same calls.")

    def _cause(self, what: str) -> str:
        try:
            self._store.append("waiting", f"{self.rank}:{what}\n")
            deadline = time.monotonic() + _GRACE
            while time.monotonic() < deadline:
                if self._store.check(["cause"]):
                    return self._store.get("cause").decode()
                time.sleep(0.05)
            waiting = dict(line.split(":", 1) for line in self._store.get("waiting").decode().splitlines())
        except RuntimeError:
            return "The job's store has gone too, so rank 0 or its machine was probably killed."
        if missing := [rank for rank in range(self.size) if str(rank) not in waiting]:
            return (
                f"{named_ranks(missing)} did not answer: killed, or else busy for over "
                f"{self.timeout.total_seconds():g} s, which {TIMEOUT_VARIABLE} sets."
            )
        others = [f"Rank {rank} waited for {theirs}." for rank, theirs in waiting.items() if theirs != what]
        return " ".join([*others[:1], "Every rank must make the same calls and backward passes, in the same order."])
