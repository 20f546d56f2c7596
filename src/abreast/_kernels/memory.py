"""Whether the memory that a tensor's shape speaks of is there. No kernel, ours or torch's, looks before it reads."""

from __future__ import annotations

from torch import Tensor, nn

from abreast import _torch

#: The types whose elements certainly lie in their storage.
PLAIN = frozenset({Tensor, nn.Parameter})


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
