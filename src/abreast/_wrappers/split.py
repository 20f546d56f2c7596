"""`split`: a split tensor, for use without a wrapper."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from abreast._devices import Device, as_devices
from abreast._dispatch import gates
from abreast._dispatch.stack import no_modes
from abreast._distributed.padding import check_pad
from abreast._distributed.ranks import check_batch, group_for, split_over
from abreast._split.group import group_of
from abreast._split.partition import even
from abreast._split.tensor import Split, can_split, scattered


def split(
    tensor: Tensor,
    devices: Iterable[Device] | None = None,
    dim: int = 0,
    *,
    batch: str | None = None,
    pad: float | None = None,
) -> Tensor:
    """Copy `tensor` to `devices`, a piece each, differentiably. The result behaves as the whole tensor on the first.

    Under torchrun every rank must call it, and each holds one piece.

    Args:
        tensor: Any dense tensor. Its size along `dim` need not divide evenly.
        devices: By default, every device of the accelerator. A device may be repeated.
        dim: The axis to split.
        batch: Under torchrun, whether `tensor` is the "whole" batch or the rank's "local" rows. By default, as for
            the latest DataParallel.
        pad: For local rows, the value to pad with if the ranks' other axes differ.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"split takes a tensor, but got {type(tensor).__name__}. Split each tensor in it by itself.")
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"Cannot split a tensor of shape {tuple(tensor.shape)} on dim {dim}. Pass one of its axes.")
    check_batch(batch or "whole")
    check_pad(None if pad is None else {"tensor": pad})
    gates.install()
    with no_modes():
        whole, batch = (tensor.full_tensor(), "whole") if isinstance(tensor, Split) else (tensor, batch)
        if not can_split(whole):
            raise TypeError(
                f"Cannot split a {type(whole).__name__} of layout {whole.layout}. Pass a dense torch.Tensor."
            )
        ranks = group_for(devices := None if devices is None else as_devices(devices))
        if ranks is not None and ranks.size > 1:
            return split_over(Split.transform(), ranks, whole, dim % whole.ndim, batch, pad)
        group = group_of(tuple(as_devices(devices)))
        return scattered(None, group, whole, dim % whole.ndim, even(whole.shape[dim], group.size))
