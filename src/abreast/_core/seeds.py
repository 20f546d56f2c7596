"""Independent random draws on each device.

`torch.manual_seed` seeds all devices alike, so two of them would draw the same dropout mask. Each draw on an
accelerator takes a seed from the CPU's generator instead. Checkpoints restore that one, so recomputing draws the same.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_borrowing = threading.RLock()


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def own_draws(device: torch.device, *, perhaps: bool = False) -> Iterator[None]:
    """Give the block a stream of its own on `device`, and leave that device's generator as it was.

    With `perhaps`, a block that draws nothing leaves the CPU's generator as it was too.
    """
    if device.type == "cpu":
        yield
        return
    module = torch.get_device_module(device)
    with _borrowing:
        state, host = module.get_rng_state(device), torch.get_rng_state() if perhaps else None
        with torch.accelerator.device_index(device.index):
            module.manual_seed(_draw_seed())
        seeded = (module.get_rng_state(device), torch.get_rng_state()) if perhaps else ()
        try:
            yield
            if host is not None and all(
                map(torch.equal, seeded, (module.get_rng_state(device), torch.get_rng_state()))
            ):
                torch.set_rng_state(host)
        finally:
            module.set_rng_state(state, device)
