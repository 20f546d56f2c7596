"""Tensors: making subclasses, and asking about memory, views and writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
_META = torch.device("meta")

#: Whether a tensor is a view of another.
is_view = torch.Tensor._is_view
#: Exchanges what two Python objects stand for in C++. Graphs that have saved either go on seeing the same values.
swap_contents = torch._C._swap_tensor_impl
#: Context manager, given a tensor: writes to it in the block leave its `version` as it was.
uncounted_writes = torch.autograd.grad_mode._unsafe_preserve_version_counter
#: `copy_`, `add_` and `addcmul_` over lists of tensors, each in one call.
copy_all, add_all, addcmul_all = torch._foreach_copy_, torch._foreach_add_, torch._foreach_addcmul_


def new_shell(cls: type[_T], shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> _T:
    """An instance of a Tensor subclass with no data. On `meta`, misuse is an error where it would be a segfault."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=_META)  # type: ignore[type-var]


def new_without_memory(
    cls: type[_T], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _T:
    """An instance of a Tensor subclass that is on `device` and has a storage with a size, but no memory."""
    tensor = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)  # type: ignore[type-var]
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[arg-type]
    return tensor


def as_instance(cls: type[_T], tensor: torch.Tensor) -> _T:
    """An instance of a Tensor subclass that shares the memory of `tensor`, and not its graph."""
    return torch.Tensor._make_subclass(cls, tensor)  # type: ignore[type-var]


def as_parameter(tensor: _T) -> _T:
    """Have `isinstance(tensor, nn.Parameter)` hold."""
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, for as long as that memory lives."""
    if torch._C._has_storage(tensor):
        return torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    inner = torch.func.debug_unwrap(tensor)  # A `torch.func` transform wraps each tensor in one with no storage.
    return id(tensor) if inner is tensor else storage_id(inner)


def storage_ids(tensors: Sequence[torch.Tensor]) -> list[int]:
    """`storage_id` of each. It usually loops in C."""
    is_plain = all(map(torch._C._has_storage, tensors))
    return list(map(torch._C._storage_id if is_plain else storage_id, tensors))  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes, but not those through `.data`, BatchNorm, fused optimizers or on inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether some elements are certainly one place in memory, as after `expand`."""
    return torch._debug_has_internal_overlap(tensor) == 1


def has_own_kernels(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is of a subclass with a `__torch_dispatch__`, and so perhaps has no memory of its own."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_bare(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read the tensor's values straight from `data_ptr()`, with no dispatch mode to tell."""
    return (tensor.is_cpu or tensor.is_cuda) and not (
        torch._C._dispatch_isTensorSubclassLike(tensor) or tensor.is_neg() or tensor._is_zerotensor()
    )


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, torch.memory_format | None]:
    """The device, dtype and memory format that the arguments of `Tensor.to` ask for."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format
