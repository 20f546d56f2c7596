"""Finding, saving and restoring the random generators of Python and NumPy. `seeds` deals with torch's."""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Collection, Iterable, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from abreast._state.variables import CodeSearch, Variable

# The Mersenne Twister's 624 words, and its place among them.
_TWISTER_BYTES = 625 * 4

# The memory of NumPy's default generator when its state was last read, and that state.
_latest: tuple[bytes | None, bytes] = None, b""


def default_generators() -> list[Any]:
    """The modules `random` and, if NumPy is in use, `numpy.random`. Each stands for the generator behind it."""
    numpy = sys.modules.get("numpy")
    return [random, numpy.random] if numpy else [random]


def is_generator(value: Any) -> bool:
    """Whether `value` is a generator of Python or NumPy whose state can be saved."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, numpy.Generator, numpy.RandomState) if numpy else random.Random
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    """A tuple for one of Python's, and bytes for one of NumPy's. Equal states give equal values."""
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, ModuleType):
        return _default_numpy_state(generator)
    return pickle.dumps(getattr(generator, "bit_generator", generator).__getstate__())


def set_state(generator: Any, state: Any) -> None:
    global _latest
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, ModuleType):
        generator.set_state(pickle.loads(state))
        _latest = None, b""
    else:
        getattr(generator, "bit_generator", generator).__setstate__(pickle.loads(state))


@functools.lru_cache(maxsize=1)
def _memory_of(twister: Any) -> Any:
    """`BitGenerator.ctypes` is NumPy's public way to a generator's memory. The cache keeps the generator alive."""
    return (ctypes.c_char * _TWISTER_BYTES).from_address(twister.ctypes.state_address)


def _default_numpy_state(numpy: Any) -> bytes:
    """`get_state` takes as long as a small layer, so it is asked again only if the generator's memory has changed."""
    global _latest
    source, latest = numpy.get_bit_generator(), _latest
    memory = _memory_of(source).raw if type(source) is numpy.MT19937 else None
    if memory is None or memory != latest[0]:
        state = numpy.get_state(legacy=False)
        # Normal draws come in pairs, and taking the spare one leaves that memory as it is.
        _latest = latest = None if state["has_gauss"] else memory, pickle.dumps(state)
    return latest[1]


class PythonStates:
    """The present states of the `default_generators` and of `others`."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._saved = [(generator, state_of(generator)) for generator in (*default_generators(), *others)]

    def moved(self) -> list[tuple[Any, Any]]:
        """Each generator that has been drawn from or seeded since, with its saved state."""
        return [(generator, state) for generator, state in self._saved if state_of(generator) != state]

    def restore(self) -> None:
        for generator, state in self.moved():
            set_state(generator, state)


def generators_in_reach(modules: Sequence[nn.Module], values: Sequence[Any]) -> list[Any]:
    """The generators among `values`, and those that the modules' methods or the functions among `values` can name."""
    variables = _variables_of_classes(frozenset(map(type, modules)))
    if values:
        variables = variables + _variables((), values)
    elif not variables:
        return []
    found = [*values, *(variable.value for variable in variables)]
    return list({id(value): value for value in found if is_generator(value)}.values())


@functools.lru_cache(maxsize=256)
def _variables_of_classes(kinds: frozenset[type]) -> list[Variable]:
    return _variables(kinds, ())


def _variables(kinds: Collection[type], code: Iterable[Any]) -> list[Variable]:
    """Those that hold a generator, and that `code` or any method of these classes can reach."""
    found: list[Variable] = []
    waiting = list(code)

    def look(name: str, variable: Variable) -> None:
        if is_generator(variable.value):
            found.append(variable)
        waiting.append(variable.value)

    search = CodeSearch({name for kind in kinds for name in dir(kind)}, look)
    for kind in kinds:
        search.add_class(kind)
    while waiting:
        search.add_code(waiting.pop())
    return found
