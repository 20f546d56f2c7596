"""For ranks that were seeded differently: what the model draws for the whole batch must be the same on all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from abreast._distributed.digests import checksums, digest
from abreast._state import seeds
from abreast._state.generators import default_generators, set_state, state_of


def states_of(devices: list[torch.device]) -> list[int]:
    """A number for the state of torch's generators, of Python's and of NumPy's. It is the same in every process."""
    python, *numpy = map(state_of, default_generators())
    return [digest(checksums(seeds.generators_of(devices).values())), hash(python[1]), digest(b"".join(numpy))]


@contextmanager
def drawing_alike(devices: list[torch.device], states: Sequence[Sequence[int]]) -> Iterator[None]:
    """The context for a call. `states` has, for each of the numbers of `states_of`, those of all ranks."""
    with ExitStack() as stack:
        if len(set(states[0])) > 1:
            seeds.draw_seed()  # So that the next call's seed differs.
            stack.enter_context(seeds.seeded(devices, states[0][0]))
        for generator, numbers in zip(default_generators(), states[1:], strict=False):
            if len(set(numbers)) > 1:
                stack.enter_context(_seeded(generator, numbers[0] % 2**32))
        yield


@contextmanager
def _seeded(generator: Any, seed: int) -> Iterator[None]:
    """A block that draws nothing leaves the generator as it was."""
    before, start = state_of(generator), None
    try:
        generator.seed(seed)
        start = state_of(generator)
        yield
    finally:
        has_drawn = state_of(generator) != start
        set_state(generator, before)
        if has_drawn:  # So that the next call's seed differs.
            generator.random()
