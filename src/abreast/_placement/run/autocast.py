"""Saves autocast's settings, so that an operation can be run again under the same ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

#: For each device type, whether autocast is enabled, and its dtype.
Settings = tuple[tuple[str, bool, torch.dtype], ...]


def settings_of(kinds: Iterable[str]) -> Settings:
    """The autocast settings of these device types."""
    return tuple(
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in kinds
        if torch.amp.is_autocast_available(kind)
    )


@contextmanager
def using(settings: Settings) -> Iterator[None]:
    """Run a block under these settings."""
    with ExitStack() as stack:
        for kind, enabled, dtype in settings:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled))
        yield


def cpu_following(kind: str) -> AbstractContextManager[None]:
    """Turn on the CPU's autocast if that of the device type `kind` is on, with the same dtype."""
    return using(tuple(("cpu", on, dtype) for _, on, dtype in settings_of([kind]) if on))
