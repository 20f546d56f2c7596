"""Independent random draws on each device.

`torch.manual_seed` seeds all devices alike, so two of them would draw the same dropout mask. Each draw on an
accelerator takes a seed from the CPU's generator instead. Checkpoints restore that one, so recomputing draws the same.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU, made_current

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


def same_states(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Whether generators' states are equal. That is no work of the model's, so no mode sees it."""
    with _torch.no_interception(), _torch.no_dispatch():
        return all(map(torch.equal, first, second))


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
                with made_current(device):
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
    if _torch.is_watched() and not maybe_unused:
        BEGIN_DRAWS(device)
        try:
            yield
        finally:
            END_DRAWS()
        return
    with lock:
        host = generators_of([CPU] if maybe_unused else [])
        with seeded([device], draw_seed()):
            start = generators_of([CPU, device] if maybe_unused else [])
            yield
            if same_states(start.values(), generators_of(start).values()):
                set_generators(host)


# `own_draws` as two operators, so that a recorded graph holds it.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[ExitStack] = []


_thread = _Thread()


def _begin_draws(device: torch.device) -> None:
    with _torch.no_dispatch(), ExitStack() as block:
        block.enter_context(lock)
        block.enter_context(seeded([device], draw_seed()))
        _thread.blocks.append(block.pop_all())


def _end_draws() -> None:
    with _torch.no_dispatch():
        _thread.blocks.pop().close()


def end_all_draws() -> None:
    """For a graph that has raised between the two operators."""
    while _thread.blocks:
        _end_draws()


_library = torch.library.Library("abreast", "FRAGMENT")
_library.define("begin_draws(Device device) -> ()")
_library.define("end_draws() -> ()")
_library.impl("begin_draws", _begin_draws, "CompositeExplicitAutograd")
_library.impl("end_draws", _end_draws, "CompositeExplicitAutograd")
BEGIN_DRAWS, END_DRAWS = torch.ops.abreast.begin_draws.default, torch.ops.abreast.end_draws.default
