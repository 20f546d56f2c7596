"""For ranks that were seeded differently: what the model draws for the whole batch must be the same on all."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from abreast._distributed.digests import checksums, digest
from abreast._state import seeds


class _Generator(NamedTuple):
    """Python's or NumPy's global one."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]
    draw: Callable[[], Any]
    #: A number for a state, the same in every process.
    number: Callable[[Any], int]


def _generators() -> list[_Generator]:
    found = [_Generator(random.getstate, random.setstate, random.seed, random.random, lambda state: hash(state[1]))]
    if (numpy := sys.modules.get("numpy")) is not None:
        module = numpy.random
        found.append(
            _Generator(lambda: module.get_state(legacy=False), module.set_state, module.seed, module.random, _number)
        )
    return found


def _number(state: dict[str, Any]) -> int:
    values = [*state["state"].values(), state["gauss"]]
    return digest(b"".join(value.tobytes() if hasattr(value, "tobytes") else repr(value).encode() for value in values))


def states_of(devices: list[torch.device]) -> list[int]:
    """A number for the state of torch's generators, of Python's and of NumPy's."""
    numbers = [each.number(each.get()) for each in _generators()]
    return [digest(checksums(seeds.generators_of(devices).values())), *numbers, 0][:3]


@contextmanager
def drawing_alike(devices: list[torch.device], states: Sequence[Sequence[int]]) -> Iterator[None]:
    """The context for a call. `states` has, for each of the numbers of `states_of`, those of all ranks."""
    with ExitStack() as stack:
        if len(set(states[0])) > 1:
            seeds.draw_seed()  # So that the next call's seed differs.
            stack.enter_context(seeds.seeded(devices, states[0][0]))
        for generator, numbers in zip(_generators(), states[1:], strict=False):
            if len(set(numbers)) > 1:
                stack.enter_context(_seeded(generator, numbers[0] % 2**32))
        yield


@contextmanager
def _seeded(generator: _Generator, seed: int) -> Iterator[None]:
    """A block that draws nothing leaves the generator as it was."""
    before, start = generator.get(), None
    try:
        generator.seed(seed)
        start = generator.number(generator.get())
        yield
    finally:
        has_drawn = generator.number(generator.get()) != start
        generator.set(before)
        if has_drawn:  # So that the next call's seed differs.
            generator.draw()
