"""The state of the global random generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from abreast._devices import CPU
from abreast._stacked.binding import Binding
from abreast._stacked.constants import is_capturing
from abreast._state.seeds import Generators, generators_of
from abreast._state.variables import Reach, Variable

# The Mersenne Twister's 624 words, and its place among them.
_TWISTER_BYTES = 625 * 4


def torch_states(device: torch.device) -> Generators:
    """The state of the CPU's generator, and of `device`'s. A graph that is being captured cannot be rerun anyway."""
    return generators_of([CPU] if device.type in ("cpu", "meta") or is_capturing(device) else [CPU, device])


class _NumPyState(NamedTuple):
    #: Equal for equal states.
    key: Any
    state: Any


_latest = _NumPyState(None, None)


def _numpy_state(numpy: Any) -> _NumPyState:
    """`get_state` takes as long as a small layer, so it is asked again only if the generator's memory has changed."""
    global _latest
    source = numpy.get_bit_generator()
    if not isinstance(source, numpy.MT19937):
        state = numpy.get_state(legacy=False)
        return _NumPyState(repr(state), state)
    memory, latest = ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES), _latest
    # Normal draws come in pairs, and taking the spare one leaves that memory as it is.
    if latest.key != (memory, 0):
        state = numpy.get_state(legacy=False)
        _latest = latest = _NumPyState((memory, state["has_gauss"]), state)
    return latest


class PythonStates:
    """The global generators of Python and NumPy, and `others` of theirs, as they are now."""

    def __init__(self, others: Sequence[Any] = ()) -> None:
        self._python, self._numpy = random.getstate(), sys.modules.get("numpy.random")
        self._of_numpy = _numpy_state(self._numpy) if self._numpy else None
        self._others = [(generator, _state_of(generator)) for generator in others]

    def moved(self) -> bool:
        if self._of_numpy is not None and _numpy_state(self._numpy).key != self._of_numpy.key:
            return True
        return random.getstate() != self._python or any(_state_of(each) != was for each, was in self._others)

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None and self._of_numpy is not None:
            self._numpy.set_state(self._of_numpy.state)
        for generator, state in self._others:
            _stateful(generator).__setstate__(pickle.loads(state))


def _stateful(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _state_of(generator: Any) -> bytes:
    return pickle.dumps(_stateful(generator).__getstate__())


def is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, numpy.Generator, numpy.RandomState) if numpy else random.Random
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def generators_in_reach(binding: Binding) -> list[Any]:
    """The generators of Python and NumPy that the members' code has in attributes, globals and closures."""
    variables = _variables_of_classes(frozenset(map(type, binding.modules)))
    if binding.code:
        variables = variables + _variables((), binding.code)
    found = [*binding.code, *(value for variable in variables for value in variable.content())]
    return list({id(value): value for value in found if is_generator(value)}.values())


@functools.lru_cache(maxsize=256)
def _variables_of_classes(kinds: frozenset[type]) -> list[Variable]:
    return _variables(kinds, ())


def _variables(kinds: Collection[type], code: Iterable[Any]) -> list[Variable]:
    """Those that hold a generator, and that `code` or any method of these classes can reach."""
    found: list[Variable] = []
    waiting = list(code)

    def look(name: str, variable: Variable) -> None:
        for value in variable.content():
            if is_generator(value):
                found.append(variable)
            waiting.append(value)

    reach = Reach({name for kind in kinds for name in dir(kind)}, look)
    for kind in kinds:
        reach.add_class(kind)
    while waiting:
        reach.add_code(waiting.pop())
    return found
