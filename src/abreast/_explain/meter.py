"""Counts the FLOPs and bytes of each device, forward and backward."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._ops.operands import tensors_in


class Meter(_torch.TorchDispatchMode):
    """Sees every kernel that runs on plain tensors. Devices are named as `str(device)` names them."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[str] = Counter()
        self.bytes_written: Counter[str] = Counter()
        self.bytes_copied: Counter[tuple[str, str]] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "dispatch_op") for kind in types):
            return NotImplemented  # The shell's own `__torch_dispatch__` checks that no gradient is lost.
        kwargs = kwargs or {}
        with _torch.as_without_modes(func, bool(types)):
            result = func(*args, **kwargs)
        with _torch.no_interception():
            outputs = [tensor for tensor in tensors_in(result) if not tensor.is_meta]
            if outputs:
                self._count(func, args, kwargs, result, outputs)
        return result

    def _count(self, func: Any, args: Any, kwargs: Any, result: Any, outputs: list[Tensor]) -> None:
        device = str(outputs[0].device)
        self.flops[device] += _torch.flops_of(func, args, kwargs, result)
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in outputs)
        if _torch.makes_new_tensors(func):
            self.bytes_written[device] += nbytes
        if func in (_torch.TO_COPY, torch.ops.aten.copy_.default):
            source = str(args[func is torch.ops.aten.copy_.default].device)
            if source != device:
                self.bytes_copied[source, device] += nbytes
