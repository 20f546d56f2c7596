"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from abreast._devices import send
from abreast._members import registry
from abreast._members.axes import shared_among
from abreast._split.parameters import Dealt, blocks_of
from abreast._stacked import absence
from abreast._stacked.few_rows import Memory, index_of
from abreast.optim._dealt import by_block
from abreast.optim._values import Values, as_operand, broadcast, check_count, parse, warn_if_plain


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: Values,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    stacked: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for each member by itself, so that one member's NaN stays its own.

    Args:
        parameters: An ensemble's parameters, each [N, *shape].
        max_norm: One threshold, or a list or tensor of N.
        norm_type: The order of the norm, which may be `inf`.
        error_if_nonfinite: Raise, naming the members, if a norm is NaN or infinite. This waits on the device.
        stacked: Says that parameters which are not an Ensemble's have a row for each member all the same.

    Returns:
        [N]: the norm of each member's gradient, before clipping.
    """
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not tensors:
        raise ValueError(
            "clip_grad_norm_ got no parameters. A generator can be used only once: call parameters() again."
        )
    is_plain = not torch.compiler.is_compiling() and bool(registry.outside_ensembles(tensors))
    tensors = _without_shared(tensors) if is_plain else tensors
    limits = parse("max_norm", max_norm)
    count = len(limits) if isinstance(limits, list) else len(tensors[0]) if tensors[0].ndim else 0
    check_count("max_norm" if isinstance(limits, list) else "clip_grad_norm_", count, tensors)
    if is_plain and not stacked:
        warn_if_plain("abreast.optim.clip_grad_norm_", tensors, "pass stacked=True")
    order = float(norm_type)
    like: Any = tensors[0]
    if Dealt not in map(type, tensors):
        blocks = {range(count): _Gradients(tensors, order)}
        norms = blocks[range(count)].norms
    elif all(isinstance(tensor, Dealt) and tensor.group is like.group for tensor in tensors):
        blocks = {rows: _Gradients(own, order) for rows, own in by_block(tensors).items()}
        empty = torch.empty(0, dtype=like.dtype.to_real(), device=like.device)
        norms = like.with_parts([blocks[rows].norms if rows else empty for rows, _ in blocks_of(like)]).full_tensor()
    else:
        raise ValueError(
            "clip_grad_norm_ got parameters of an Ensemble with devices, and others that do not lie on those. Clip "
            "them apart, or make one Ensemble whose members have both parts."
        )
    if error_if_nonfinite and (bad := (~norms.isfinite()).nonzero().flatten().tolist()):
        raise RuntimeError(
            f"The gradients of members {bad} have a norm that is not finite, so they cannot be clipped. Freeze those "
            "members, or pass error_if_nonfinite=False."
        )
    for rows, gradients in blocks.items():
        gradients.clip(limits[rows.start : rows.stop] if isinstance(limits, list) else limits)
    return norms


class _Gradients:
    """Those of plain stacks, and each member's `norms` [N]."""

    def __init__(self, stacks: list[Tensor], order: float) -> None:
        count, tensors = len(stacks[0]), [tensor for tensor in stacks if tensor.grad is not None and tensor.numel()]
        self._grads: list[Any] = [tensor.grad for tensor in tensors]
        if not tensors:
            self.norms = stacks[0].new_zeros(count, dtype=stacks[0].dtype.to_real())
            return
        self._memories, device = _memories(tensors), self._grads[0].device
        rows = self._rows = self._memories[0].rows if self._memories else range(count)
        self._parts = list(map(Memory.read, self._memories, self._grads)) if self._memories else self._grads
        each = [send(torch.linalg.vector_norm(x.reshape(len(rows), -1), order, dim=1), device) for x in self._parts]
        own = self._own = torch.linalg.vector_norm(torch.stack(each), order, dim=0)
        self.norms = own.new_zeros(count).index_copy_(0, index_of(rows, device), own) if self._memories else own

    def clip(self, limits: float | list[float]) -> None:
        if not self._grads:
            return
        device = self._own.device
        limit = as_operand(tuple(limits[row] for row in self._rows), device) if isinstance(limits, list) else limits
        factors = (limit / (self._own + 1e-6)).clamp(max=1.0)
        for part in self._parts:
            part.mul_(broadcast(send(factors, part.device), part))
        for memory, grad, part in zip(self._memories, self._grads, self._parts, strict=False):
            memory.write(grad, part)


def _memories(tensors: list[Tensor]) -> list[Memory]:
    """Those of the gradients, if all are known to be filled in the same few rows. Else an empty list."""
    if torch.compiler.is_compiling() or not absence.anyone_absent():
        return []
    memories = [known[0] for tensor in tensors if (known := absence.sealed(tensor)) is not None]
    rows = memories[0].rows if len(set(map(id, memories))) == len(tensors) else ()
    return memories if rows and all(memory.rows == rows for memory in memories) else []


def _without_shared(tensors: list[Tensor]) -> list[Tensor]:
    shared = shared_among(tensors)
    for tensor in tensors:
        if id(tensor) in shared and (tensor.grad is not None or len(shared) == len(tensors)):
            raise ValueError(
                f"A parameter of shape {list(tensor.shape)} is shared by all members, so its gradient is their sum and "
                "belongs to no member's norm. Leave it out, and clip it with torch.nn.utils.clip_grad_norm_."
            )
    return [tensor for tensor in tensors if id(tensor) not in shared]
