"""The autocast settings around an operation, which a second run of it must find again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

Autocast = tuple[tuple[str, bool, torch.dtype], ...]


def autocast_of(kinds: Iterable[str]) -> Autocast:
    """The autocast settings of these device types."""
    return tuple(
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in kinds
        if torch.amp.is_autocast_available(kind)
    )


@contextmanager
def casting_as(settings: Autocast) -> Iterator[None]:
    """Run a block under these settings."""
    with ExitStack() as stack:
        for kind, enabled, dtype in settings:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled))
        yield


def cpu_casting_as(kind: str) -> AbstractContextManager[None]:
    """Let the CPU, where it stands in for a device of this type, follow that one's autocast."""
    return casting_as(tuple(("cpu", on, dtype) for _, on, dtype in autocast_of([kind]) if on))
