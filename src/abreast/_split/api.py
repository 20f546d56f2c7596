"""`split`: a split tensor, for use without a wrapper."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from abreast._core import gates, private
from abreast._core.devices import Device, as_devices
from abreast._split.group import group_of
from abreast._split.partition import even
from abreast._split.tensor import Split, scattered


def split(tensor: Tensor, devices: Iterable[Device] | None = None, dim: int = 0) -> Tensor:
    """Copy `tensor` to `devices`, a piece each, differentiably. The result behaves as the whole tensor on the first.

    Args:
        tensor: Any dense tensor. Its size along `dim` need not divide evenly.
        devices: By default, every device of the accelerator. A device may be repeated.
        dim: The axis to split.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"split takes a tensor, but got {type(tensor).__name__}. Split each tensor in it by itself.")
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"Cannot split a tensor of shape {tuple(tensor.shape)} on dim {dim}. Pass one of its axes.")
    group = group_of(tuple(as_devices(devices)))
    gates.install()
    with private.no_modes():
        whole = tensor.whole() if isinstance(tensor, Split) else tensor
        if not can_split(whole):
            raise TypeError(
                f"Cannot split a {type(whole).__name__} of layout {whole.layout}. Pass a dense torch.Tensor."
            )
        return scattered(group, whole, dim % whole.ndim, even(whole.shape[dim], group.size))


def can_split(tensor: Tensor) -> bool:
    """Dense tensors can be split, and so can their subclasses, unless those redefine operators."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    classes = type(tensor).__mro__
    own = classes[: classes.index(Tensor)]
    return type(tensor) is torch.nn.Parameter or not any(
        {"__torch_function__", "__torch_dispatch__"} & vars(kind).keys() for kind in own
    )
