"""Small tensors made from Python values. They are kept, so that a step whose values are unchanged copies nothing."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

# A CUDA graph reads its operands' memory at every replay, for as long as it lives.
_captured: dict[int, Tensor] = {}


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is recording the work on `device`."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=64)
def _made(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """`values` on `device`, to be read but not written."""
    tensor = _made(values, device, dtype)
    if type(tensor) is not Tensor:  # A dry run's stand-in, which has no data for later steps.
        _made.cache_clear()
    if is_capturing(device):
        _captured[id(tensor)] = tensor
    return tensor
