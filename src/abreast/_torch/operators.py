"""Operators: where they are found, what their schemas declare, and what they cost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

#: Where rules look operators up by name.
NAMESPACES: dict[str, Any] = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "nn": torch._C._nn,
    "VF": torch._C._VariableFunctions,
    "special": torch.special,
    "linalg": torch.linalg,
    "fft": torch.fft,
    "autograd": torch.autograd,
    "init": torch.nn.init,
}
#: The dispatcher's operators behind `Tensor.to`, and behind a `reshape` that has had to copy.
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default
#: What `pack_padded_sequence` and `pad_packed_sequence` call.
PACKING = (torch._pack_padded_sequence, torch._pad_packed_sequence)
#: The FLOPs of abreast's own dispatcher operators, given their arguments. torch's registry is slow to import.
OWN_FLOPS: dict[Any, Callable[..., int]] = {}
#: The shared library behind `torch._C`.
EXTENSION_FILE: str = torch._C.__file__


def is_dispatcher_op(func: Any) -> bool:
    """Whether `func` comes from `torch.ops`, as `torch.ops.aten.add` and `torch.ops.aten.add.Tensor` do."""
    return isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def is_higher_order(func: Any) -> bool:
    """Whether `func` is an operator that takes functions, as `torch.cond` does."""
    return isinstance(func, torch._ops.HigherOrderOperator)


def kernel_name(op: Any) -> str:
    """A dispatcher operator's name, such as `aten::add`, whatever its overload."""
    return op._schema.name


def makes_new_tensors(op: Any) -> bool:
    """Whether a dispatcher operator is neither a view nor in place."""
    return all(returned.alias_info is None for returned in op._schema.returns)


def schemas_of(func: Any) -> list[Any]:
    """The schema of each overload of a C function or of an operator from `torch.ops`, the default one first."""
    if is_dispatcher_op(func):
        return [func._schema] if hasattr(func, "_schema") else list(func._schemas.values())
    name = getattr(func, "__name__", "")
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    # TorchScript has overloads of its own, such as a `sort` of lists.
    real = [each for each in schemas if torch._C._dispatch_has_kernel(f"{each.name}.{each.overload_name}".rstrip("."))]
    return sorted(real, key=lambda each: each.overload_name)


def flops_of(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """The FLOPs of one dispatcher operator, by torch's formulas; 0 where it has none."""
    from torch.utils.flop_counter import flop_registry  # Slow to import.

    if op in OWN_FLOPS:
        return OWN_FLOPS[op](*args)
    formula = flop_registry.get(getattr(op, "_overloadpacket", None))
    return 0 if formula is None else formula(*args, **kwargs, out_val=result)


def fused_adam(*lists: list[torch.Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
    """torch's Adam kernel. `lists` are parameters, gradients, counts of steps, and two moments or AMSGrad's three."""
    parameters, grads, steps, means, squares, *peaks = lists
    settings: dict[str, Any] = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps, "weight_decay": 0.0}
    torch._fused_adam_(
        parameters,
        grads,
        means,
        squares,
        peaks[0] if peaks else [],
        steps,
        amsgrad=bool(peaks),
        maximize=False,
        **settings,
    )
