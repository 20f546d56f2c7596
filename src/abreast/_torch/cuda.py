"""CUDA's allocator."""

from __future__ import annotations

from typing import Any

import torch


def abandon_capture(device: torch.device, pool: Any) -> bool:
    """Tell the allocator that a capture to `pool` is over, or it would never free its cache again.

    False if it knew, as it does unless ending the capture has raised.
    """
    if device.type != "cuda":
        return False
    try:
        torch._C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError:
        return False
    torch._C._cuda_releasePool(device.index, pool)
    return True
