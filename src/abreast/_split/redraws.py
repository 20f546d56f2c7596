"""Lets a Function repeat its draws by restoring the home device's generator, as it would on one device.

The pieces' draws take their seeds from the CPU's generator, which such a Function need not restore.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU
from abreast._state import seeds


class Redraws(NamedTuple):
    """`seen` has the state of the CPU's generator at each draw of forward, by the state that home's had."""

    seen: dict[bytes, Tensor]
    is_forward: bool = True

    @contextmanager
    def drawing(self, home: torch.device) -> Iterator[None]:
        """The context for an operation that draws. The host does not wait for the device."""
        with seeds.lock:
            with _torch.no_interception(), _torch.no_dispatch():
                states = seeds.generators_of({CPU, home})
                key, now = bytes(states[home].tolist()), states[CPU]
                torch.rand((), device=home)  # So that the next draw has another key.
            then = self.seen.setdefault(key, now) if self.is_forward else self.seen.get(key, now)
            with nullcontext() if seeds.same_states([then], [now]) else seeds.drawing_from({CPU: then}):
                yield
