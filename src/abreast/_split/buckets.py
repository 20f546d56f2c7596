"""Sends a model's parameters to the other devices in a few large copies, and brings their gradients back likewise."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import Copies, recording
from abreast._devices import send
from abreast._split.group import dense_like
from abreast._split.partial_backward import bucket_label, note_bucket

# A bucket is an eighth of the model, so that its flat copy adds little to the peak memory, but at least 256 KiB.
_SHARE, _SMALLEST = 8, 2**18
# In bytes. cuBLAS and cuDNN pick slower kernels for operands that are not aligned.
_ALIGNMENT = 128


def _padded(tensor: Tensor) -> int:
    step = max(_ALIGNMENT // tensor.element_size(), 1)
    return -(-tensor.numel() // step) * step


class _Broadcast(torch.autograd.Function):
    """From k tensors on one device to k copies on each of `targets`. A tensor that no device used gets no gradient."""

    @staticmethod
    def forward(ctx: Any, targets: Sequence[torch.device], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.source, ctx.shapes = tensors[0].device, [tensor.shape for tensor in tensors]
        flat = tensors[0].new_empty(sum(map(_padded, tensors)))
        places, offset = [], 0
        for tensor in tensors:
            strides = dense_like(tensor, tensor.shape).stride()
            places.append((tensor.shape, strides, offset))
            offset += _padded(tensor)
        _torch.copy_all([flat.as_strided(*place) for place in places], tensors)
        arrived = [send(flat, target) for target in targets]
        return tuple(copy.as_strided(*place) for copy in arrived for place in places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.shapes)
        by_device = [grads[start : start + count] for start in range(0, len(grads), count)]
        used = [i for i in range(count) if any(row[i] is not None for row in by_device)]
        sizes = [ctx.shapes[i].numel() for i in used]
        total = None
        for row in by_device:
            some = next((grad for grad in row if grad is not None), None)
            if some is not None:
                parts = [(row[i], size) for i, size in zip(used, sizes, strict=True)]
                flat = torch.cat([some.new_zeros(size) if grad is None else grad.reshape(-1) for grad, size in parts])
                flat = send(flat, ctx.source)
                total = flat if total is None else total + flat
        summed = {} if total is None else dict(zip(used, total.split(sizes), strict=True))
        return None, *(summed[i].view(ctx.shapes[i]) if i in summed else None for i in range(count))


class Buckets:
    """Sends all parameters as soon as another device first needs one. If `lazily`, it sends only that one's bucket.

    A copy between GPUs makes both wait for each other, so copies between the layers would stop them overlapping.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        devices: Sequence[torch.device],
        lazily: bool,
        leaves_out: Callable[[Tensor], bool] | None = None,
    ) -> None:
        self.modules, self._devices, self._lazily = modules, list(dict.fromkeys(devices)), lazily
        self._leaves_out = leaves_out
        self._waiting: dict[int, list[Tensor]] | None = None

    def send_ahead(self, tensor: Tensor, copies: Copies) -> None:
        if self._waiting is None:
            tensors = _bucketed_tensors(self.modules)
            tensors = list(filterfalse(self._leaves_out, tensors)) if self._leaves_out else tensors
            capacity = max(sum(each.nbytes for each in tensors) // _SHARE, _SMALLEST)
            self._waiting = {id(each): bucket for bucket in fill_buckets(tensors, _kind, capacity) for each in bucket}
        if id(tensor) in self._waiting and _torch.is_eager():  # Plain copies serve forward mode and `torch.func`.
            self._send(self._waiting[id(tensor)], copies)
            while self._waiting and not self._lazily:
                self._send(next(iter(self._waiting.values())), copies)

    def _send(self, bucket: list[Tensor], copies: Copies) -> None:
        assert self._waiting is not None
        for member in bucket:
            del self._waiting[id(member)]
        # The call may have changed a member since the buckets were filled.
        bucket = [member for member in bucket if _kind(member) == _kind(bucket[0])]
        targets = [device for device in self._devices if device != bucket[0].device]
        if targets:
            with recording(), _torch.unseen_by_checkpoints():
                arrived = _Broadcast.apply(targets, *bucket)
            if arrived[0].grad_fn is not None:
                note_bucket(arrived[0].grad_fn, bucket)
            for index, member in enumerate(bucket):
                copies.made_from(member).update(zip(targets, arrived[index :: len(bucket)], strict=True))


def _bucketed_tensors(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The parameters and buffers that go to the other devices in buckets."""
    found: dict[int, Tensor] = {}
    for module in modules:
        if getattr(module, "sparse", False) is True:  # A bucket's gradient is dense.
            continue
        if isinstance(module, _torch.BatchNorm) and module.training:  # The home device applies these.
            continue
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                continue
            # Backward visits all tensors of a bucket, even unused ones. Their hooks would fire with None, and the graph
            # behind a tensor that is no leaf would run again.
            if tensor.is_leaf and not _torch.has_hooks(tensor):
                found[id(tensor)] = tensor
    return list(found.values())


def _kind(tensor: Tensor) -> tuple[torch.device, torch.dtype, bool, int]:
    return tensor.device, tensor.dtype, tensor.requires_grad, bucket_label(tensor)


def fill_buckets(
    tensors: Iterable[Tensor], kind: Callable[[Tensor], Hashable], capacity: int, first: int | None = None
) -> list[list[Tensor]]:
    """`tensors`, in order, in buckets of one `kind`. A bucket is full at `capacity` bytes, and the first at `first`."""
    buckets: list[list[Tensor]] = []
    filling: dict[Hashable, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, free = filling.get(key := kind(tensor), ([], 0))
        if free <= 0:
            bucket, free = [], capacity if buckets or first is None else first
            buckets.append(bucket)
        bucket.append(tensor)
        filling[key] = bucket, free - tensor.nbytes
    return buckets
