"""Checks that a tensor's storage is large enough for its shape. No kernel, ours or torch's, checks before it reads."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch

#: The types whose elements certainly lie in their storage.
PLAIN = frozenset({Tensor, nn.Parameter})
_DENSE_ON_CPU_OR_CUDA = {(torch.strided, True, False), (torch.strided, False, True)}
_kind, _nbytes = attrgetter("layout", "is_cpu", "is_cuda"), attrgetter("nbytes")


def span(tensor: Tensor) -> int:
    """How many elements of its storage lie from a dense tensor's first to its last."""
    if tensor.is_contiguous():  # As every empty tensor is.
        return tensor.numel()
    return 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])


def lacks_memory(tensor: Tensor) -> bool:
    """Sharding libraries free a parameter by resizing its storage, which leaves its shape as it was."""
    if (type(tensor) not in PLAIN and _torch.has_own_kernels(tensor)) or not (tensor.is_cpu or tensor.is_cuda):
        return False
    needed = span(tensor)
    return needed > 0 and (tensor.storage_offset() + needed) * tensor.itemsize > tensor.untyped_storage().nbytes()


def fill_their_memory(tensors: list[Any]) -> bool:
    """Whether all are plain and contiguous, and each takes up its whole storage. Quicker than `lacks_memory`."""
    return (
        PLAIN.issuperset(map(type, tensors))
        and _DENSE_ON_CPU_OR_CUDA.issuperset(map(_kind, tensors))
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.storage_offset, tensors))
        and list(map(_nbytes, tensors)) == list(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))
    )
