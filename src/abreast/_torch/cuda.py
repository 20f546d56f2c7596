"""CUDA's allocator, and kernels that only GPUs have."""

from __future__ import annotations

from collections.abc import Iterable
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


def has_kernels(operators: Iterable[str], device: torch.device) -> bool:
    """Whether this kind of device has a kernel of its own for each of these operators of ATen."""
    key = "PrivateUse1" if device.type == torch._C._get_privateuse1_backend_name() else device.type.upper()
    is_known = key in ("PrivateUse1", "CPU", "CUDA", "XPU")
    return is_known and all(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for name in operators)


#: False for a tensor that stands for a batch of them, as under `is_grads_batched`. A GPU's kernels cannot read one.
has_storage = torch._C._has_storage
