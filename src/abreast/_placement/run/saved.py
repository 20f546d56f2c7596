"""Notices a weight that changes unseen, as through `.data`, between forward and backward.

On one device, backward then reads the new values. A copy that autograd has saved on another must follow, or one
gradient would mix both.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._dispatch.transform import suspended


def _sums(tensor: Tensor) -> Tensor:
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    if not values.is_floating_point() or values.element_size() == 1:
        values = values.to(dtype)
    return torch.stack([values.sum(dtype=dtype), torch.linalg.vector_norm(values, dtype=dtype)])


class Fingerprint:
    """Two sums of a tensor's values. They stay on its device, so taking them never makes the host wait."""

    __slots__ = ("sums", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        with _torch.no_interception():
            self.tensor = tensor.detach()
            self.sums = _sums(self.tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether a `Fingerprint` can be taken."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return is_dense and not _torch.has_own_kernels(tensor) and not _torch.in_func_transform()


def changed(prints: Sequence[Fingerprint]) -> list[Fingerprint]:
    """Those whose tensors have other values by now. It waits once for each device."""
    groups = defaultdict(list)
    for each in prints:
        groups[each.sums.device, each.sums.dtype].append(each)
    found = []
    with _torch.no_interception():
        for group in groups.values():
            before, now = torch.stack([x.sums for x in group]), torch.stack([_sums(x.tensor) for x in group])
            same = ((before == now) | (before.isnan() & now.isnan())).all(1).tolist()
            found += [each for each, is_same in zip(group, same, strict=True) if not is_same]
    return found


class _Watch:
    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self.source, self.version, self.values = weakref.ref(source), _torch.version(source), Fingerprint(source)
        self.copy = weakref.ref(copy, partial(_watches.pop, id(copy)))


_watches: dict[int, _Watch] = {}  # By the id of the copy, for as long as autograd keeps that.


def watch(source: Tensor, copy: Tensor) -> None:
    """Bring `copy` up to date with `source` whenever a backward pass starts."""
    if is_readable(source):
        _install()
        _watches[id(copy)] = _Watch(source, copy)


@cache
def _install() -> None:
    _torch.reroute_backward(_backward)


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    _refresh()
    return run(request)


def _refresh() -> None:
    if not _watches or _torch.backward_task() != -1 or _torch.in_func_transform():
        return
    with suspended(), _torch.no_interception():
        # After a write that autograd sees, one device raises. The old values are then the right ones.
        watches = [each for each in _watches.copy().values() if _torch.version(each.values.tensor) == each.version]
        written = set(changed([each.values for each in watches]))
        for each in watches:
            source, copy, old = each.source(), each.copy(), each.values.tensor
            if copy is None:
                continue
            if source is not None and _torch.storage_id(source) != _torch.storage_id(old):
                copy.data, each.values = send(source.data, copy.device, copy=True), Fingerprint(source)
            elif each.values in written:
                copy.data.copy_(send(old, copy.device))
                each.values = Fingerprint(old)
