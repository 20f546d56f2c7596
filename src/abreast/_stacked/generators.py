"""The state of the global random generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import ctypes
import random
import sys
from typing import Any, NamedTuple

import torch

from abreast._core.devices import CPU
from abreast._core.seeds import Generators, generators_of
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
    """The global generators of Python and NumPy, as they are now."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), sys.modules.get("numpy.random")
        self._of_numpy = _numpy_state(self._numpy) if self._numpy else None

    def moved(self) -> bool:
        if self._of_numpy is not None and _numpy_state(self._numpy).key != self._of_numpy.key:
            return True
        return random.getstate() != self._python

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None and self._of_numpy is not None:
            self._numpy.set_state(self._of_numpy.state)
