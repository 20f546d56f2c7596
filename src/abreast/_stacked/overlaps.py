"""Tensors that share memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.shell import Shell, memory_id, shell_among

# By their memory, the copies of shells that may overlap. Those of one group have the same value.
_copied_apart: dict[int, object] = {}


def extent(tensor: Tensor) -> tuple[int, int]:
    """The first byte of `tensor` in its storage, and the byte after its last."""
    start = int(tensor.storage_offset())
    end = start + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, end * tensor.itemsize


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether a write to one may reach the other, or should, as they are copies of two that may overlap."""
    if (memory := memory_id(first)) != (other := memory_id(second)):
        return memory in _copied_apart and _copied_apart[memory] is _copied_apart.get(other)
    if not (first.numel() and second.numel()):
        return False
    if isinstance(first, Shell) or isinstance(second, Shell):  # Where it lies in that memory is not known.
        return True
    (start, end), (other_start, other_end) = extent(first), extent(second)
    return start < other_end and other_start < end


def same_values(first: Tensor, second: Tensor) -> bool:
    """`torch.equal` for two tensors of one shape, but NaN equals NaN."""
    first, second = first.detach(), second.detach()
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def cloned_apart(group: Sequence[Tensor], clone: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Copies of tensors that may overlap, each in its own memory. `overlap` remembers that the originals did."""
    copies, mark = list(map(clone, group)), object()
    for copy in copies:
        _copied_apart[memory_id(copy)] = mark
        weakref.finalize(copy, _copied_apart.pop, memory_id(copy), None)
    return copies


def is_copied_apart(tensor: Tensor) -> bool:
    return bool(_copied_apart) and memory_id(tensor) in _copied_apart


def cloned_together(tensors: Sequence[Tensor], clone: Callable[[Tensor], Tensor] = torch.clone) -> list[Tensor]:
    """A copy of each, differentiably. The copies of plain tensors that overlap do so too."""
    groups: list[list[Tensor]] = []
    for tensor in tensors:
        met = [group for group in groups if any(overlap(tensor, other) for other in group)]
        groups = [group for group in groups if not any(group is other for other in met)]
        groups.append([tensor, *(other for group in met for other in group)])
    copies = {id(x): copy for group in groups for x, copy in zip(group, _cloned(group, clone), strict=True)}
    return [copies[id(tensor)] for tensor in tensors]


def _cloned(group: list[Tensor], clone: Callable[[Tensor], Tensor]) -> list[Tensor]:
    tracked = list({id(base): base for x in group if (base := _torch.view_base(x)).requires_grad}.values())
    is_mixed = len(tracked) > 1 or len({x.dtype for x in group}) > 1
    if len(group) > 1 and (shell_among(group) or any(map(is_copied_apart, group))):
        return cloned_apart(group, clone)
    if len(group) == 1 or is_mixed or not _torch.is_eager():
        return list(map(clone, group))
    starts, ends = zip(*map(extent, group), strict=True)
    start, end = min(starts) // group[0].itemsize, max(ends) // group[0].itemsize
    memory = clone((tracked or group)[0].as_strided([end - start], [1], start))
    return [
        (memory if x.requires_grad else memory.detach()).as_strided(x.shape, x.stride(), x.storage_offset() - start)
        for x in group
    ]
