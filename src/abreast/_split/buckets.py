"""Sends a model's parameters to the other devices in a few large copies, and brings their gradients back likewise."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._autograd.copies import Copies, recording
from abreast._split import relay
from abreast._split.group import dense_like
from abreast._split.partial_backward import bucket_label, note_bucket

# A bucket is an eighth of the model, so that its flat copy adds little to the peak memory, but at least 256 KiB.
_SHARE, _SMALLEST = 8, 2**18
# In bytes. cuBLAS and cuDNN pick slower kernels for operands that are not aligned.
_ALIGNMENT = 128
# CUDA's kernel for a list of copies lacks some other dtypes, such as those of packed and block-scaled weights.
_COPIED_TOGETHER = torch.float16, torch.bfloat16, torch.float32, torch.float64

Devices = Sequence[torch.device]
#: For each model, by the ids of its tensors: whether another device has ever needed one. Only speed depends on it.
_needed = WeakIdKeyDictionary()


def _padded(tensor: Tensor) -> int:
    step = max(_ALIGNMENT // tensor.element_size(), 1)
    return -(-tensor.numel() // step) * step


class _Collect(torch.autograd.Function):
    """The identity on a bucket's tensors. Its node is among a call's oldest, so backward comes to it last."""

    @staticmethod
    def forward(ctx: Any, may_overlap: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.may_overlap, ctx.source = may_overlap, tensors[0].device
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.may_overlap:
            relay.wait_for_sums(ctx.source)
        return None, *grads


class _Broadcast(torch.autograd.Function):
    """From k results of `_Collect` to k copies on each target. A tensor that no device used gets no gradient.

    Its node is made as the bucket is first used. So backward comes to it as soon as the gradients are whole, and they
    travel while the earlier layers' are computed.
    """

    @staticmethod
    def forward(ctx: Any, parcel: _Parcel, places: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.source, ctx.shapes = tensors[0].device, [tensor.shape for tensor in tensors]
        ctx.streams, ctx.may_overlap = relay.current_streams([*parcel.targets, ctx.source]), bool(parcel.events)
        for flat, event, stream in zip(parcel.flats, parcel.events, ctx.streams, strict=False):
            event.wait(stream)
            flat.record_stream(stream)
        return tuple(flat.as_strided(*place) for flat in parcel.flats for place in places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count, summed, dense = len(ctx.shapes), {}, []
        with relay.resumed(ctx.streams, grads):
            for i in range(count):
                given = [grad for grad in grads[i::count] if grad is not None]
                if any(grad.layout != torch.strided for grad in given):
                    summed[i] = relay.summed(given[::-1], ctx.source, at_once=True)
                elif given:
                    dense.append(i)
            if dense:
                rows = [[grads[start + i] for i in dense] for start in range(0, len(grads), count)]
                sums = _summed_flat(rows, [ctx.shapes[i] for i in dense], ctx.source, may_overlap=ctx.may_overlap)
                summed.update(zip(dense, sums, strict=True))
        return None, None, *map(summed.get, range(count))


def _summed_flat(
    rows: Sequence[Sequence[Tensor | None]], shapes: Sequence[torch.Size], device: torch.device, *, may_overlap: bool
) -> list[Tensor]:
    """The sum on `device` of each column of gradients. A row is on one device, and travels as one vector."""
    sizes, flats = [shape.numel() for shape in shapes], []
    for row in reversed(rows):
        if (some := next((grad for grad in row if grad is not None), None)) is not None:
            parts = zip(row, sizes, strict=True)
            flats.append(torch.cat([some.new_zeros(size) if g is None else g.reshape(-1) for g, size in parts]))
    # Anomaly mode reads each result at once.
    is_special = torch.is_grad_enabled() or torch.is_anomaly_enabled() or not all(map(_torch.has_storage, flats))
    total = relay.summed(flats, device, at_once=is_special or not may_overlap)
    return [part.view(shape) for part, shape in zip(total.split(sizes), shapes, strict=True)]


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if sources[0].dtype in _COPIED_TOGETHER:
        _torch.copy_all(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


class _Parcel:
    """A bucket that is on its way to `targets`. `everyone` is all of the call's devices."""

    def __init__(self, members: list[Tensor], targets: Devices, everyone: Devices, copies: Copies) -> None:
        self.members, self.targets = members, targets
        self.places: list[Any] = []
        offset = 0
        for member in members:
            self.places.append((member.shape, dense_like(member, member.shape).stride(), offset))
            offset += _padded(member)
            copies.made_from(member)[_Parcel] = True  # A write to the member drops this mark.
        with recording(), _torch.unseen_by_checkpoints():
            with torch.no_grad():
                flat = members[0].new_empty(offset)
                _copy_all([flat.as_strided(*place) for place in self.places], members)
                self.flats, self.events = relay.spread(flat, targets, everyone)
            self.aliases = _Collect.apply(bool(self.events), *members)
        if self.aliases[0].grad_fn is not None and len(members) > 1:
            note_bucket(self.aliases[0].grad_fn, members)

    def unpack(self, copies: Copies) -> None:
        """Give `copies` those of the members that have not changed since they left."""
        kept = [i for i, member in enumerate(self.members) if copies.made_from(member).pop(_Parcel, False)]
        if not kept:
            return
        members = [self.members[i] for i in kept]
        with recording(), _torch.unseen_by_checkpoints():
            arrived = _Broadcast.apply(self, [self.places[i] for i in kept], *(self.aliases[i] for i in kept))
        if arrived[0].grad_fn is not None and len(self.members) > 1:
            note_bucket(arrived[0].grad_fn, members)
        for index, member in enumerate(members):
            copies.made_from(member).update(zip(self.targets, arrived[index :: len(members)], strict=True))


def send_alone(tensor: Tensor, targets: Devices, everyone: Devices, copies: Copies, *, is_dense: bool) -> None:
    """Give `copies` those of a tensor that is in no bucket, such as a weight that the model has computed or sliced.

    `is_dense` says that its gradient is. Only such a one can use the side streams.
    """
    if is_dense and relay.can_overlap([tensor.device, *targets], tensor.nbytes):
        _Parcel([tensor], targets, everyone, copies).unpack(copies)
    else:
        with recording(), _torch.unseen_by_checkpoints():
            copies.made_from(tensor).update(zip(targets, relay.passed_on(tensor, targets), strict=True))


class Buckets:
    """Sends all parameters as soon as another device first needs one. If `lazily`, it sends only that one's bucket.

    Each device waits for a bucket only when it comes to use it. After a model's first call, the buckets leave out what
    no other device has ever needed, such as a parameter from which the home device computes a weight.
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
        self._sent: dict[int, _Parcel] = {}
        self._needed: dict[int, bool] = {}

    def _filled(self) -> dict[int, list[Tensor]]:
        tensors, before = _bucketed_tensors(self.modules), _needed.get(self.modules[0], {})
        tensors = list(filterfalse(self._leaves_out, tensors)) if self._leaves_out else tensors
        self._needed = _needed[self.modules[0]] = {id(each): before.get(id(each), False) for each in tensors}
        tensors = [each for each in tensors if before.get(id(each), True)]
        capacity = max(sum(each.nbytes for each in tensors) // _SHARE, _SMALLEST)
        return {id(each): bucket for bucket in fill_buckets(tensors, _kind, capacity) for each in bucket}

    def send_ahead(self, tensor: Tensor, everyone: Devices, copies: Copies) -> None:
        if self._waiting is None:
            self._waiting = self._filled()
        if id(tensor) in self._needed:
            self._needed[id(tensor)] = True
        if id(tensor) in self._waiting and _torch.is_eager():  # Plain copies serve forward mode and `torch.func`.
            self._send(self._waiting[id(tensor)], everyone, copies)
            while self._waiting and not self._lazily:
                self._send(next(iter(self._waiting.values())), everyone, copies)
        if (parcel := self._sent.get(id(tensor))) is not None and _torch.is_eager():
            for member in parcel.members:
                del self._sent[id(member)]
            parcel.unpack(copies)

    def clear(self) -> None:
        """Let go of the buckets that the call has not used."""
        self._sent.clear()

    def _send(self, bucket: list[Tensor], everyone: Devices, copies: Copies) -> None:
        assert self._waiting is not None
        for member in bucket:
            del self._waiting[id(member)]
        # The call may have changed a member since the buckets were filled.
        bucket = [member for member in bucket if _kind(member) == _kind(bucket[0])]
        if targets := [device for device in self._devices if device != bucket[0].device]:
            self._sent.update(dict.fromkeys(map(id, bucket), _Parcel(bucket, targets, everyone, copies)))


def _bucketed_tensors(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The parameters and buffers that go to the other devices in buckets."""
    found: dict[int, Tensor] = {}
    for module in modules:
        if getattr(module, "sparse", False) is True:  # Its gradient cannot join a bucket's.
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
