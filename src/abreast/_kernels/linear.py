"""The per-sample linear map."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from abreast._core.report import note_kernel
from abreast._kernels.checks import check_linear


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Map `input` [N, *, in] by `weight` [N, out, in] and `bias` [N, out] or [out], to [N, *, out]."""
    check_linear(input, weight, bias)
    note_kernel("linear", "bmm")
    rows = input.reshape(input.shape[0], math.prod(input.shape[1:-1]), input.shape[-1])
    result = torch.bmm(rows, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(-2), rows, weight.mT)
    return result.view(*input.shape[:-1], weight.shape[1])
