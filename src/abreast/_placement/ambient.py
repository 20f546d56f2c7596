"""The state around an operation that a second run of it must find again: generators and autocast."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor

Generators = dict[torch.device, Tensor]
Autocast = tuple[tuple[str, bool, torch.dtype], ...]


def generators_of(devices: Iterable[torch.device]) -> Generators:
    """The state of each device's default generator."""
    return {
        d: torch.get_rng_state() if d.type == "cpu" else torch.get_device_module(d).get_rng_state(d) for d in devices
    }


def _set(states: Generators) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def drawing_from(states: Generators) -> Iterator[None]:
    """Run a block from these states, then put the generators back as they were."""
    before = generators_of(states)
    _set(states)
    try:
        yield
    finally:
        _set(before)


def autocast_of(kinds: Iterable[str]) -> Autocast:
    """The autocast settings of these device types."""
    return tuple(
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in kinds
        if torch.amp.is_autocast_available(kind)
    )


@contextmanager
def casting_as(settings: Autocast) -> Iterator[None]:
    """Run a block under these settings."""
    with ExitStack() as stack:
        for kind, enabled, dtype in settings:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled))
        yield


def cpu_casting_as(kind: str) -> AbstractContextManager[None]:
    """Let the CPU, where it stands in for a device of this type, follow that one's autocast."""
    return casting_as(tuple(("cpu", on, dtype) for _, on, dtype in autocast_of([kind]) if on))
