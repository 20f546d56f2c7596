"""The state of the global random generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from abreast._core.devices import CPU
from abreast._core.objects import contents_of
from abreast._core.report import is_library
from abreast._core.seeds import Generators, generators_of
from abreast._stacked.binding import Binding
from abreast._stacked.constants import is_capturing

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
    """The generators of Python and NumPy that the members' code has in globals, closures and class attributes."""
    places = [place for kind in set(map(type, binding.modules)) for place in _places_of_class(kind)]
    if binding.code:
        places += [*_places(binding.code), *(partial(_same, value) for value in binding.code)]
    return list({id(found): found for place in places if is_generator(found := place())}.values())


def _same(value: Any) -> Any:
    return value


@functools.lru_cache(maxsize=1024)
def _places_of_class(kind: type) -> list[Callable[[], Any]]:
    tables = [vars(base) for base in kind.__mro__]
    named = [partial(table.get, name) for table in tables for name, value in table.items() if is_generator(value)]
    return [*named, *_places(value for table in tables for value in table.values())]


def _places(functions: Iterable[Any]) -> list[Callable[[], Any]]:
    """What gives each generator that these functions name, or the functions of their own files that they name."""
    waiting, seen, found = list(functions), set(), []
    while waiting:
        function = waiting.pop()
        function = function.__func__ if type(function) in (MethodType, staticmethod, classmethod) else function
        if type(function) is not FunctionType or id(function) in seen or is_library(function.__code__.co_filename):
            continue
        seen.add(id(function))
        names = _names_in(function.__code__)
        places: list[Callable[[], Any]] = [partial(function.__globals__.get, name) for name in names]
        places += [partial(contents_of, cell) for cell in function.__closure__ or ()]
        for place in places:
            if is_generator(value := place()):
                found.append(place)
            elif type(value) is ModuleType:
                found += [partial(vars(value).get, name) for name in names if is_generator(vars(value).get(name))]
            elif type(value) is FunctionType and value.__globals__ is function.__globals__:
                waiting.append(value)
    return found


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if type(inner) is CodeType))
