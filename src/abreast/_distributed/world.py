"""The ranks of a job: joining them, exchanging a few numbers, and saying why one has gone."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
import uuid
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch

from abreast import _torch
from abreast._devices import CPU, Device, as_device, as_devices, default_devices
from abreast._distributed import interface

TIMEOUT_VARIABLE, DEFAULT_TIMEOUT = "ABREAST_TIMEOUT", 600.0
# Seconds that a rank which has lost the others gives them to say why.
_GRACE = 2.0
# An exchange of more numbers than this takes a second round.
_WORDS = 48

dist: Any = torch.distributed  # Much of it is missing from its type stubs.
_world: World | None = None


def launched() -> bool:
    """Whether this process is a rank of a job."""
    variables = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"}
    return dist.is_available() and (dist.is_initialized() or variables <= os.environ.keys())


def own_device(devices: Iterable[Device] | None) -> torch.device:
    """This rank's device: the only one of `devices`, or else the one at its local rank."""
    choices = default_devices() if devices is None else as_devices(devices)
    if len(set(choices)) == 1:  # Some launchers show each rank only its own GPU.
        return choices[0]
    if "LOCAL_RANK" not in os.environ:
        return as_device(choices[0].type) if devices is None else choices[dist.get_rank() % len(choices)]
    if (index := int(os.environ["LOCAL_RANK"])) >= len(choices):
        raise ValueError(
            f"Each rank takes one device, but there is none for local rank {index} among {list(map(str, choices))}. "
            f"Start at most {len(choices)} processes on this machine, or name more devices."
        )
    return choices[index]


def join(device: torch.device) -> World:
    """The job that this process belongs to. Starts the process group, unless the user has."""
    global _world
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    if _world is None or not _world.is_alive():
        timeout = _timeout()
        interface.choose_interface()
        try:
            if not dist.is_initialized():
                _start(device, timeout)
            _world = World(device, timeout)
        except RuntimeError as error:
            raise RuntimeError(
                f"The ranks could not connect: {error}\nOn several machines, set {interface.VARIABLE} to an interface "
                "on which they reach each other. abreast uses gloo on the host, also beside NCCL."
            ) from error
    return _world


def current_world() -> World | None:
    """The latest that `join` has returned."""
    return _world


def _timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE, str(DEFAULT_TIMEOUT))
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return timedelta(seconds=float(text))
    raise ValueError(f"{TIMEOUT_VARIABLE} is a number of seconds above 0, such as 600, but it is {text!r}.")


def _start(device: torch.device, timeout: timedelta) -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    store = dist.PrefixStore(_attempt(store, rank, size, timeout), store)
    dist.init_process_group(_backend(device), store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_stop)


def _backend(device: torch.device) -> str:
    return "gloo" if device == CPU else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"


def _stop() -> None:
    """NCCL's shutdown waits for ranks that are in a collective. After an error they are, and this one must end."""
    if dist.is_initialized() and not hasattr(sys, "last_value") and not (_world is not None and _world.failed):
        dist.destroy_process_group()


def _attempt(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A name that only the ranks now alive know.

    torchrun keeps its store over a restart, so a new rank could read a dead one's address. Its count of restarts would
    not do for a name, as that differs between machines.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"abreast/asks/{rank}", name)
        name = store.get(f"abreast/answer/{name}").decode()
        store.set(f"abreast/{name}/{rank}", "")
        return name
    missing, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
    while missing := [other for other in missing if not store.check([f"abreast/{name}/{other}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{_ranks(missing)} did not build a DataParallel within {timeout.total_seconds():g} s.")
        for key in (f"abreast/asks/{other}" for other in missing):
            if store.check([key]):
                store.set(f"abreast/answer/{store.get(key).decode()}", name)
        time.sleep(0.01)
    return name


def _ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"Rank{'s' * (len(ranks) > 1)} {listed}"


class World:
    """Has three process groups.

    `rows` serves the rules, `gradients` the parameters, and `host` the numbers that Python needs, which it carries
    without waiting for a device. NCCL needs the collectives of the first two in one order on all ranks.
    """

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        self._default = weakref.ref(dist.group.WORLD)
        self._store = dist.PrefixStore("abreast", _torch.job_store())
        self._blamed = False
        #: Whether this rank has raised since all last met.
        self.failed = False
        if self.rank == 0:
            for key in ("cause", "waiting"):
                self._store.delete_key(key)
        self.host = dist.new_group(backend="gloo", timeout=timeout)
        backend = "gloo" if device == CPU else None
        self.rows, self.gradients = (dist.new_group(backend=backend, timeout=timeout) for _ in range(2))
        for group in (self.rows, self.gradients):  # NCCL connects at first use and blocks, which backward must not.
            dist.all_reduce(torch.zeros(1, device=device), group=group)
        #: Each holds parameters whose gradients it averages.
        self.reducers: weakref.WeakSet[Container[torch.Tensor]] = weakref.WeakSet()
        #: How many backward passes have reduced gradients.
        self.passes = 0
        #: Gives the first reducer's share of the latest backward pass, while that lasts.
        self.leading_pass: Callable[[], Any] = lambda: None
        #: How many collectives on `rows` have run since the last such pass, outside backward and inside it.
        self.forward_turns = self.turn = 0
        #: The `batch` of the latest wrapper.
        self.batch = "whole"
        atexit.register(self._leave)

    def is_alive(self) -> bool:
        return dist.is_initialized() and self._default() is dist.group.WORLD

    def reduces(self, parameter: torch.Tensor) -> bool:
        """Whether a wrapper averages this tensor's gradient."""
        return any(parameter in reducer for reducer in self.reducers)

    def take_turn(self) -> Any:
        """The group for one collective on rows. The gradients that are due before it have been sent."""
        if _torch.backward_task() < 0:
            self.forward_turns += 1
        else:
            if (ahead := self.leading_pass()) is not None:
                ahead.make_way()
            self.turn += 1
        return self.rows

    def exchange(self, numbers: Sequence[int], what: str, words: int = _WORDS) -> list[list[int]]:
        """The numbers of every rank. The lists may differ in length, so ranks that disagree still understand it."""
        with _torch.no_interception(), self.waiting_for(what):
            mine = torch.tensor([len(numbers), *numbers[:words], *[0] * (words - len(numbers))], device=CPU)
            theirs = mine.new_empty(self.size * len(mine))
            _torch.all_gather_single(theirs, mine, group=self.host)
            rows = theirs.view(self.size, -1).tolist()
        self.failed = False
        if self._blamed:  # This rank has caught its error, and gone on.
            self._blamed = False
            self._store.delete_key("cause")
        longest = max(row[0] for row in rows)
        return self.exchange(numbers, what, longest) if longest > words else [row[1 : 1 + row[0]] for row in rows]

    def is_same(self, number: int, what: str) -> bool:
        """Whether every rank has this number."""
        return all(row == [number] for row in self.exchange([number], what))

    def objects(self, value: Any) -> list[Any]:
        """The `value` of every rank, for an error's message."""
        values = [None] * self.size
        with _torch.no_interception(), self.waiting_for("an account of their difference"):
            dist.all_gather_object(values, value, group=self.host)
        return values

    # Faults

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Turn the failure of a collective into an error that names its cause."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.failed = True
            raise RuntimeError(
                f"Rank {self.rank} lost the other ranks, waiting for {what}. {self._cause(what)}"
            ) from error

    def blame(self, error: BaseException) -> None:
        """Leave word of an error for the ranks that will wait for this one in vain."""
        self.failed = True
        self._post(f"Rank {self.rank} raised {type(error).__name__}: {error}")

    def _post(self, cause: str) -> None:
        with suppress(RuntimeError):
            self._blamed = self._store.compare_set("cause", "", cause).decode() == cause

    def _leave(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            self.blame(error)
        elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # Any other store may have gone with rank 0.
            self._post(f"Rank {self.rank} came to the end of its script. Every rank must make the same calls.")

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
                f"{_ranks(missing)} did not answer: killed, or else busy for over {self.timeout.total_seconds():g} s, "
                f"which {TIMEOUT_VARIABLE} sets."
            )
        others = [f"Rank {rank} waited for {theirs}." for rank, theirs in waiting.items() if theirs != what]
        return " ".join([*others[:1], "Every rank must make the same calls and backward passes, in the same order."])
