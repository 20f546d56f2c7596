"""`split`: a split tensor, for use without a wrapper."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from abreast._devices import Device, as_devices, send
from abreast._dispatch import gates
from abreast._dispatch.stack import current_transform, no_modes
from abreast._distributed.agreement import agree
from abreast._distributed.checks import indices
from abreast._distributed.checks.index_values import Origin
from abreast._distributed.group import RankGroup
from abreast._distributed.local_rows import join_rows
from abreast._distributed.padding import Padding, check_pad
from abreast._distributed.ranks import check_batch, group_for
from abreast._split.arguments import Arguments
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
    """Copy a chunk of `tensor` to each device, differentiably. The result behaves as the whole tensor on the first.

    Under torchrun every rank must call it, and each holds one chunk.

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
            return _split_over(Split.transform(), ranks, whole, dim % whole.ndim, batch, pad)
        group = group_of(tuple(as_devices(devices)))
        return scattered(None, group, whole, dim % whole.ndim, even(whole.shape[dim], group.size))


def _split_over(
    transform: Any, group: RankGroup, tensor: Tensor, axis: int, batch: str | None, pad: float | None
) -> Tensor:
    """`abreast.split` in a job."""
    if current_transform() is None:  # Inside a call, every plain tensor is whole.
        arguments = Arguments(lambda tensor: None, (tensor,), {}, axis, {})
        local = (batch or group.world.latest_batch) == "local"
        padding = Padding({"tensor": pad} if local and pad is not None else {})
        padding.choose(arguments)
        partitions, columns = agree(
            group.world, "calls abreast.split", arguments, local=local, state=padding.shapes(), padded=padding.tensors
        )
        if partitions:
            padding.learn(columns)
            padding.pad(arguments, group.home)
            rows = send(arguments.ready.get(id(tensor), tensor), group.home, copy=True)
            partition = partitions[id(tensor)]
            origin = Origin("the tensor given to abreast.split", group.world, [partition], set(), rows)
            joined = join_rows(group, rows, axis, partition)
            return indices.set_origin(joined, origin if indices.are_integers(rows) else None)
    return scattered(transform, group, tensor, axis, transform.partition(group, tensor.shape[axis]))
