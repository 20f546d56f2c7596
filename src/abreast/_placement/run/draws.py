"""Warns if only a GPU's generator was restored. On one GPU the draws would repeat, but here the CPU's seeds them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._devices import CPU
from abreast._explain.report import warn_once
from abreast._state import seeds

_MOST_DRAWS = 4096
_RESTORED = (
    "The generator of {} was set back, but the CPU's was not. Over several devices abreast seeds each draw from the "
    "CPU's, so this draw does not repeat. Restore that too, with torch.set_rng_state or torch.random.fork_rng."
)
# For each model: by a device and the state of its generator at a draw, the state of the CPU's.
_seen = WeakIdKeyDictionary()


def _digest(state: Tensor) -> int:
    return hash(ctypes.string_at(state.data_ptr(), state.nbytes))  # A list of its 5,000 bytes would be slow.


def note_draw(model: nn.Module, devices: Iterable[torch.device]) -> None:
    """`model` is about to draw. Move these devices' generators on, so that only a restored state comes again."""
    seen = _seen.setdefault(model, {})
    with seeds.lock, _torch.no_interception(), _torch.no_transforms():
        states = {d: _digest(x) for d, x in seeds.generators_of({CPU, *devices}).items()}
        host = states.pop(CPU)
        for device, state in states.items():
            if seen.pop((device, state), host) != host:
                warn_once(_RESTORED.format(device), category=RuntimeWarning)
            seen[device, state] = host
            torch.rand(1, device=device)
    while len(seen) > _MOST_DRAWS:
        seen.pop(next(iter(seen)), None)
