"""Sparse tensors whose indices are known to be valid."""

from __future__ import annotations

import torch


def sparse_rows(index: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """`values` at the rows `index`. In torch 2.11, `sparse_coo_tensor` warns even if told to skip its checks."""
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default(
        1, len(shape) - 1, shape, index[None], values, dtype=values.dtype, layout=torch.sparse_coo, device=values.device
    )
