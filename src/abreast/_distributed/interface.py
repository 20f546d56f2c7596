"""The network interface for gloo, which carries the host's numbers also in a job on GPUs.

gloo takes the address that the machine's name resolves to. Many machines resolve their own name to loopback, and then
cannot reach each other, though NCCL, which looks at the interfaces, can.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from pathlib import Path

VARIABLE = "GLOO_SOCKET_IFNAME"
_ROUTES = Path("/proc/net/route")


def choose_interface() -> None:
    """Set gloo's variable, if the job is on several machines and gloo by itself would listen on loopback."""
    environment = os.environ
    on_one_machine = environment.get("LOCAL_WORLD_SIZE") == environment.get("WORLD_SIZE")
    master = environment.get("MASTER_ADDR", "localhost")
    if VARIABLE in environment or on_one_machine or master == "localhost" or _is_loopback(master):
        return
    if not _has_outside_address() and (names := _chosen_by(environment.get("NCCL_SOCKET_IFNAME"), _routed())):
        environment[VARIABLE] = names[0]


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
