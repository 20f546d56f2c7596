"""Finds this rank's device, and starts and stops the job's process group."""

from __future__ import annotations

import atexit
import ipaddress
import math
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from abreast._devices import CPU, Device, as_device, as_devices, default_devices
from abreast._distributed.world import END, TIMEOUT_VARIABLE, World, dist, has_lasting_store, named_ranks

_DEFAULT_TIMEOUT = 600.0
_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_ROUTES = Path("/proc/net/route")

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


def connect(device: torch.device) -> World:
    """The job that this process belongs to. Starts the process group, unless the user has."""
    global _world
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    if _world is None or not _world.is_alive():
        timeout = _timeout()
        choose_interface()
        try:
            if not dist.is_initialized():
                _start(device, timeout)
            _world = World(device, timeout)
        except RuntimeError as error:
            raise RuntimeError(
                f"The ranks could not connect: {error}\nOn several machines, set {_INTERFACE_VARIABLE} to an interface "
                "on which they reach each other. abreast uses gloo on the host, also beside NCCL."
            ) from error
    return _world


def current_world() -> World | None:
    """The latest that `connect` has returned."""
    return _world


def _timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT))
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return timedelta(seconds=float(text))
    raise ValueError(f"{TIMEOUT_VARIABLE} is a number of seconds above 0, such as 600, but it is {text!r}.")


def _start(device: torch.device, timeout: timedelta) -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    store = dist.PrefixStore(_fresh_prefix(store, rank, size, timeout.total_seconds()), store)
    dist.init_process_group(_backend(device), store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_stop)


def _backend(device: torch.device) -> str:
    return "gloo" if device == CPU else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"


def _stop() -> None:
    """NCCL's shutdown waits for ranks that are in a collective. After an error they are, and this one must end.

    A script may catch its error and call `sys.exit`, which only shows in that the others do not end too.
    """
    if not dist.is_initialized() or hasattr(sys, "last_value") or _world is None or _world.failed:
        return
    if not has_lasting_store() or _world.all_reach(END):
        dist.destroy_process_group()


def _fresh_prefix(store: Any, rank: int, size: int, seconds: float) -> str:
    """A prefix for the store's keys that only the ranks now alive know.

    torchrun keeps its store over a restart, so a new rank could read a dead one's address. Its count of restarts would
    not do for a prefix, as that differs between machines.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"abreast/asks/{rank}", name)
        name = store.get(f"abreast/answer/{name}").decode()
        store.set(f"abreast/{name}/{rank}", "")
        return name
    missing, deadline = list(range(1, size)), time.monotonic() + seconds
    while missing := [other for other in missing if not store.check([f"abreast/{name}/{other}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{named_ranks(missing)} did not build a DataParallel within {seconds:g} s.")
        for key in (f"abreast/asks/{other}" for other in missing):
            if store.check([key]):
                store.set(f"abreast/answer/{store.get(key).decode()}", name)
        time.sleep(0.01)
    return name


def choose_interface() -> None:
    """Name a network interface for gloo, if the job is on several machines and gloo would listen on loopback.

    gloo takes the address that the machine's name resolves to, which is often loopback. NCCL looks at the interfaces.
    """
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    master = os.environ.get("MASTER_ADDR", "localhost")
    if _INTERFACE_VARIABLE in os.environ or on_one_machine or master == "localhost" or _is_loopback(master):
        return
    if not _has_outside_address() and (names := _chosen_by(os.environ.get("NCCL_SOCKET_IFNAME"), _routed())):
        os.environ[_INTERFACE_VARIABLE] = names[0]


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:  # It is a name.
        return False


def _has_outside_address() -> bool:
    try:
        return not _is_loopback(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]))
    except OSError:
        return False


def _routed() -> list[str]:
    """The interfaces that have a route, with that of the default route first. Only Linux lists them so."""
    try:
        routes = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    except OSError:
        return []
    return [route[0] for route in sorted(routes, key=lambda route: int(route[1], 16) != 0)]


def _chosen_by(setting: str | None, names: list[str]) -> list[str]:
    """NCCL's syntax: prefixes that commas separate, after `^` to exclude them, and after `=` for whole names."""
    setting = setting or "^docker,lo"
    excludes, exact, listed = setting.startswith("^"), "=" in setting[:2], tuple(setting.lstrip("^=").split(","))
    return [name for name in names if (name in listed if exact else name.startswith(listed)) != excludes]
