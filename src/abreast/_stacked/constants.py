"""Small tensors made from Python values. They are kept, so that a step whose values are unchanged copies nothing."""

from __future__ import annotations

import functools
import weakref
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import is_capturing

# A CUDA graph reads its operands' memory at every replay, for as long as it lives.
_captured: dict[int, Tensor] = {}
_constants = weakref.WeakValueDictionary[int, Tensor]()


@functools.lru_cache(maxsize=64)
def _made(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False), _torch.no_dispatch_modes() if _torch.is_recording() else nullcontext():
        tensor = torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
    _constants[id(tensor)] = tensor
    return tensor


def is_constant(tensor: Tensor) -> bool:
    """Whether `constant` has made `tensor`."""
    return id(tensor) in _constants


def constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """`values` on `device`, to be read but not written."""
    tensor = _made(values, device, dtype)
    if type(tensor) is not Tensor:  # A dry run's stand-in, which has no data for later steps.
        _made.cache_clear()
    if is_capturing(device):
        _captured[id(tensor)] = tensor
    return tensor
