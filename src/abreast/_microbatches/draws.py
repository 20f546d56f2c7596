"""A queued draw takes its seed as it is queued. So a `manual_seed` or a `fork_rng` in forward holds for all rows.

The steps are operators, so that a graph that abreast.compile records has them.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from abreast import _torch
from abreast._state import seeds


class _Thread(threading.local):
    def __init__(self) -> None:
        #: By key, the state that the CPU's generator had.
        self.states: dict[int, torch.Tensor] = {}


_thread = _Thread()


def _reserve(key: int) -> None:
    with _torch.no_dispatch():
        _thread.states[key] = torch.get_rng_state()
        seeds.draw_seed()


def _exchange(key: int, is_last: bool) -> None:
    with _torch.no_dispatch():
        now = torch.get_rng_state()
        torch.set_rng_state(_thread.states.pop(key))
        if not is_last:
            _thread.states[key] = now


_library = torch.library.Library("abreast", "FRAGMENT")
_library.define("reserve_seed(int key) -> ()")
_library.define("exchange_generator(int key, bool is_last) -> ()")
_library.impl("reserve_seed", _reserve, "CompositeExplicitAutograd")
_library.impl("exchange_generator", _exchange, "CompositeExplicitAutograd")


def reserve_seed(key: int) -> int:
    """Set the next seed aside under `key`, which is returned."""
    with _torch.no_interception():
        torch.ops.abreast.reserve_seed(key)
    return key


@contextmanager
def reserved_draws(device: torch.device, key: int) -> Iterator[None]:
    """`own_draws`, with the seed that was set aside."""
    with ExitStack() as stack:
        with seeds.lock, _torch.no_interception():
            torch.ops.abreast.exchange_generator(key, False)
            try:
                stack.enter_context(seeds.own_draws(device))
            finally:
                torch.ops.abreast.exchange_generator(key, True)
        yield
