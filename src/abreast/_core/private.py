"""Every private torch name that abreast uses. Checked on torch 2.11 to 2.14."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

#: Context manager: neither modes nor subclasses see the calls inside.
no_interception = torch._C.DisableTorchFunction


def flops_of(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """The FLOPs of one dispatcher operator, by torch's formulas; 0 where it has none."""
    from torch.utils.flop_counter import flop_registry  # Slow to import.

    formula = flop_registry.get(getattr(op, "_overloadpacket", None))
    return 0 if formula is None else formula(*args, **kwargs, out_val=result)


def makes_new_tensors(op: Any) -> bool:
    """Whether a dispatcher operator is neither a view nor in place."""
    return all(returned.alias_info is None for returned in op._schema.returns)
