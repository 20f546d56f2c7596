"""On one device, `x.to(y.device)` is x itself. That holds between a plan's devices too: x moves when it is used."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from abreast._devices import CPU
from abreast._ops.op import Op

NAMES = frozenset({"to", "type_as", "cuda", "xpu", "as_tensor", "asarray"})


def _is_among(target: Any, devices: Collection[torch.device]) -> bool:
    """Whether `target` names an accelerator of the plan. A move to the CPU is always meant."""
    if not isinstance(target, (torch.device, str, int)) or (device := torch.device(target)).type == "cpu":
        return False
    return device in devices or (device.index is None and any(device.type == each.type for each in devices))


def _has_foreign_memory(tensor: Tensor) -> bool:
    """Whether the memory is shared with code that writes unseen, as NumPy's is."""
    return tensor.device == CPU and tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def without_move(op: Op, devices: Collection[torch.device]) -> Op:
    """`op`, which is one of `NAMES`, less any move from one of `devices` to another."""
    tensor = op.args[0] if op.args else None
    if not isinstance(tensor, Tensor) or tensor.device not in devices or _has_foreign_memory(tensor):
        return op
    if op.get("copy"):
        return op
    if op.name in ("cuda", "xpu"):
        layout = op.kwargs.get("memory_format", torch.preserve_format)
        return Op(Tensor.to, (tensor,), {"memory_format": layout}) if _is_among(op.name, devices) else op
    target = op["other"] if op.name == "type_as" else op.kwargs.get("other", op.kwargs.get("tensor", op["device"]))
    if isinstance(target, Tensor):
        options = {key: value for key, value in op.kwargs.items() if value is not target}
        return Op(Tensor.to, (tensor, target.dtype, *op.args[2:]), options) if target.device in devices else op
    return op.replace(device=tensor.device) if _is_among(target, devices) else op
