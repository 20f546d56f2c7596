"""The per-sample linear map: batched matrix products, which the project's own kernels do not beat."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._explain.report import note_kernel
from abreast._kernels import compositions, native
from abreast._kernels.checks import autocast, check_dtypes, check_linear


def _product(input: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    return torch.bmm(input, matrices) if bias is None else torch.baddbmm(bias.unsqueeze(-2), input, matrices)


class _Linear(torch.autograd.Function):
    """torch's own backward would give the weight's gradient transposed, and then copy it to store it.

    It saves what `_product` does, in the same order. A checkpoint that first ran in forward mode, and so without this
    Function, recomputes with it.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        ctx.order = -1 if bias is None else 1
        ctx.save_for_backward(*(input, matrices if ctx.needs_input_grad[0] else None)[:: ctx.order])
        return _product(input, matrices, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (gradient,), (input, matrices) = gradients, ctx.saved_tensors[:: ctx.order]
        of_input, _, of_bias = ctx.needs_input_grad
        return (
            torch.bmm(gradient, matrices.mT) if of_input else None,
            _weight_gradient(gradient, input).mT,
            gradient.sum(1) if of_bias else None,  # Autograd sums over N too, for a shared bias.
        )


def _weight_gradient(gradient: Tensor, input: Tensor) -> Tensor:
    count, _, outputs = gradient.shape
    large = input.is_cpu and count * outputs * input.shape[2] * input.itemsize >= native.HUGE_BYTES
    if (
        large
        and not torch.is_grad_enabled()
        and _torch.is_eager()
        and _torch.is_bare(gradient)
        and _torch.is_bare(input)
    ):
        return compositions.product(gradient.mT, input)
    return torch.bmm(gradient.mT, input)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Map `input` [N, *, in] by `weight` [N, out, in] and `bias` [N, out] or [out], to [N, *, out]."""
    check_linear(input, weight, bias)
    input, weight, bias = autocast(input, weight, bias)
    check_dtypes("linear", input, weight, bias)
    return unchecked_linear(input, weight, bias)


def unchecked_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` after autocast, for a caller who does not need its errors. Torch still refuses what does not fit."""
    shape = input.shape
    rows = input if len(shape) == 3 else input.reshape(shape[0], math.prod(shape[1:-1]), shape[-1])
    eager = not torch.compiler.is_compiling()
    if eager:
        note_kernel("linear", "bmm")
    if eager and weight.requires_grad and weight.is_floating_point() and torch.is_grad_enabled() and _torch.is_eager():
        result = _Linear.apply(rows, weight.mT, bias)
    else:
        result = _product(rows, weight.mT, bias)
    return result if len(shape) == 3 else result.view(*shape[:-1], weight.shape[1])
