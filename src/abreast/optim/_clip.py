"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from abreast._devices import send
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
    limits = parse("max_norm", max_norm)
    count = len(limits) if isinstance(limits, list) else len(tensors[0]) if tensors[0].ndim else 0
    check_count("max_norm" if isinstance(limits, list) else "clip_grad_norm_", count, tensors)
    if not stacked:
        warn_if_plain("abreast.optim.clip_grad_norm_", tensors, "pass stacked=True")
    grads = [tensor.grad for tensor in tensors if tensor.grad is not None and tensor.numel()]
    if not grads:
        return tensors[0].new_zeros(count)
    order, device = float(norm_type), grads[0].device
    each = [send(torch.linalg.vector_norm(grad.reshape(count, -1), order, dim=1), device) for grad in grads]
    norms = torch.linalg.vector_norm(torch.stack(each), order, dim=0)
    if error_if_nonfinite and (bad := (~norms.isfinite()).nonzero().flatten().tolist()):
        raise RuntimeError(
            f"The gradients of members {bad} have a norm that is not finite, so they cannot be clipped. Freeze those "
            "members, or pass error_if_nonfinite=False."
        )
    limit = as_operand(tuple(limits), device) if isinstance(limits, list) else limits
    factors = (limit / (norms + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(broadcast(send(factors, grad.device), grad))
    return norms
