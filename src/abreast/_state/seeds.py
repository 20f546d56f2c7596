"""Independent random draws on each device.

`torch.manual_seed` seeds all devices alike, so two of them would draw the same dropout mask. Each draw on an
accelerator takes a seed from the CPU's generator instead. Checkpoints restore that one, so recomputing draws the same.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from abreast._devices import CPU

Generators = dict[torch.device, Tensor]

#: Held while a device's generator is seeded for one block, since all threads share that generator.
lock = threading.RLock()


def generators_of(devices: Iterable[torch.device]) -> Generators:
    """The state of each device's default generator."""
    return {d: torch.get_rng_state() if d == CPU else torch.get_device_module(d).get_rng_state(d) for d in devices}


def set_generators(states: Generators) -> None:
    for device, state in states.items():
        if device == CPU:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def drawing_from(states: Generators) -> Iterator[None]:
    """Run a block from these states, then put the generators back as they were."""
    before = generators_of(states)
    set_generators(states)
    try:
        yield
    finally:
        set_generators(before)


def draw_seed() -> int:
    """A seed from the CPU's generator."""
    return int(torch.randint(2**62, (), device=CPU))


@contextmanager
def seeded(devices: Iterable[torch.device], seed: int) -> Iterator[None]:
    """Have a block draw from `seed` on these devices, and leave their generators as they were."""
    before = generators_of(devices)
    try:
        for device in before:
            if device == CPU:
                torch.default_generator.manual_seed(seed)
            else:
                with torch.accelerator.device_index(device.index):
                    torch.get_device_module(device).manual_seed(seed)
        yield
    finally:
        set_generators(before)


@contextmanager
def own_draws(device: torch.device, *, maybe_unused: bool = False) -> Iterator[None]:
    """Give the block a stream of its own on `device`, and leave that device's generator as it was.

    With `maybe_unused`, a block that draws nothing leaves the CPU's generator as it was too.
    """
    if device == CPU:
        yield
        return
    with lock:
        host = generators_of([CPU] if maybe_unused else [])
        with seeded([device], draw_seed()):
            start = generators_of([CPU, device] if maybe_unused else [])
            yield
            if all(map(torch.equal, start.values(), generators_of(start).values())):
                set_generators(host)
