"""What the calls of one model share, on any thread. It is not on the wrapper, which is pickled."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._autograd.fingerprints import Fingerprint, changed, is_readable
from abreast._devices import CPU
from abreast._dispatch.stack import current_transform
from abreast._explain.report import warn_once
from abreast._state import seeds

_MOST_DRAWS = 4096
_WRITTEN = (
    "ModelParallel returned a parameter or a buffer from another device, as a copy. That copy was written to, and the "
    "model's own has not changed. Write to the model's attribute instead."
)
_RESTORED = (
    "The generator of {} was set back, but the CPU's was not. Over several devices abreast seeds each draw from the "
    "CPU's, so this draw does not repeat. Restore that too, with torch.set_rng_state or torch.random.fork_rng."
)


class SharedState:
    def __init__(self) -> None:
        self._returned_weights: list[Fingerprint] = []
        # From a device and the hash of its generator's state at a draw, to the hash of the CPU's state at that draw.
        self._draws: dict[tuple[torch.device, int], int] = {}

    def note_returned_weights(self, copies: Iterable[Tensor]) -> None:
        """Watch these copies of parameters and buffers, in place of those that the last call returned."""
        self.check_returned_weights()
        self._returned_weights = [Fingerprint(copy) for copy in copies if is_readable(copy)]

    def check_returned_weights(self) -> None:
        """Warn if the caller has written to such a copy, expecting the model to change."""
        if changed(self._returned_weights):
            self._returned_weights = []
            warn_once(_WRITTEN, category=RuntimeWarning)

    def note_draw(self, devices: Iterable[torch.device]) -> None:
        """Warn if the user has restored a device's generator but not the CPU's, which seeds the coming draw."""
        with seeds.lock, _torch.no_interception(), _torch.no_transforms():
            states = seeds.generators_of({CPU, *devices})
            hashes = {device: hash(ctypes.string_at(x.data_ptr(), x.nbytes)) for device, x in states.items()}
            on_cpu = hashes.pop(CPU)
            for device, state in hashes.items():
                if self._draws.pop((device, state), on_cpu) != on_cpu:
                    warn_once(_RESTORED.format(device), category=RuntimeWarning)
                self._draws[device, state] = on_cpu
                torch.rand(1, device=device)  # Advance the generator, so that a state recurs only if it is restored.
            while len(self._draws) > _MOST_DRAWS:
                del self._draws[next(iter(self._draws))]


_states, _states_lock = WeakIdKeyDictionary(), threading.RLock()


def shared_state(model: nn.Module) -> SharedState:
    with _states_lock:
        return _states.get(model) or _states.setdefault(model, SharedState())


def before_reading_weights(model: nn.Module) -> None:
    """`check_returned_weights`, unless the reader is a running call or torch.compile."""
    if not torch.compiler.is_compiling() and current_transform() is None:
        shared_state(model).check_returned_weights()
