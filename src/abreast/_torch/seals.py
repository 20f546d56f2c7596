"""Tells for certain that nothing has written to a tensor's memory, which its version cannot.

Torch marks memory that it will copy at the next write. Every way to write takes the mark off: operators, `.data`, fused
kernels, NumPy and `data_ptr`. With no other tensor to keep the old values for, that copies nothing.
"""

from __future__ import annotations

import sys

import torch


def can_seal(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and (tensor.is_cpu or tensor.is_cuda)
    return is_plain and torch._C._has_storage(tensor) and tensor.numel() > 0


def seal(tensor: torch.Tensor) -> None:
    """Only for memory whose address nobody else has been given. It stays unsealed if torch cannot mark it."""
    try:
        if not torch._C._len_torch_dispatch_stack() and not torch._C._is_torch_function_mode_enabled():
            torch._lazy_clone(tensor)
            return
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            torch._lazy_clone(tensor)
    except RuntimeError:  # Its allocator keeps a context of its own beside the address.
        pass


def is_sealed(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def unseen_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Another tensor on the same memory, made where no mode sees it."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return tensor.data


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_ALONE = _holders(torch.empty(1, device="cpu"))


def is_sealed_and_unused(tensor: torch.Tensor) -> bool:
    """Whether it is sealed, and neither another tensor nor the user has its storage."""
    return is_sealed(tensor) and _holders(tensor) == _ALONE
