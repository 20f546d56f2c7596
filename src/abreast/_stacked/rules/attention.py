"""Attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.rules import decompose, require
from abreast._ops.op import Op
from abreast._stacked.rules.layers import GRID_LIMIT, is_over_limit
from abreast._stacked.tensor import RULES, Stacked, aligned, count_of, stack_of, wrap

_OPERANDS = ("query", "key", "value")


@RULES.family("F.multi_head_attention_forward")
def multi_head(op: Op) -> Any:
    """Torch takes query, key and value out of one result by index, and their gradients fill three times its memory."""
    packed = op["in_proj_weight"]
    if type(packed) is Stacked and not op["use_separate_proj_weight"] and len(packed) == 3 * op["embed_dim_to_check"]:
        operands = {name: x for name in _OPERANDS if type(x := op[name]) is Stacked}
        dense = {key: wrap(x.stack.contiguous()) for key, x in {id(x): x for x in operands.values()}.items()}
        q, k, v = packed.chunk(3)
        op = op.replace(use_separate_proj_weight=True, q_proj_weight=q, k_proj_weight=k, v_proj_weight=v)
        op = op.replace(**{name: dense[id(x)] for name, x in operands.items()})  # Torch asks if the query is the key.
    return decompose(op)


@RULES.family("F.scaled_dot_product_attention")
def attention(op: Op) -> Any:
    """Torch's fast kernels take exactly four axes, so members join the batch."""
    count, mask = count_of(*op.tensors()), op["attn_mask"]
    operands = [op[name] for name in _OPERANDS]
    ndim, batch = operands[0].ndim, operands[0].shape[0]
    require(ndim >= 2 and all(x.ndim == ndim for x in operands) and (mask is None or mask.ndim <= ndim))
    merged = ndim == 4 and all(x.shape[0] == batch for x in operands)
    query, key, value = (stack_of(x, count).flatten(0, 1) if merged else stack_of(x, count) for x in operands)
    if merged and mask is not None and (type(mask) is Stacked or (mask.ndim == 4 and mask.shape[0] > 1)):
        mask = aligned(mask, 4).expand(count, batch, -1, -1, -1).flatten(0, 1)
    op = op.replace(query=query, key=key, value=value, attn_mask=aligned(mask, ndim))
    if ndim == 3 and (is_over_limit(batch) or _torch.needs_stock_operators()):
        # The fast kernels limit the heads too, and have no forward mode. With five axes it gets a lone member's kernel.
        return wrap(op.run(lambda x: x.unsqueeze(1) if x.ndim == 4 else x).squeeze(1))
    result = _in_chunks(op)
    return wrap(result.unflatten(0, (count, batch)) if merged else result)


def _in_chunks(op: Op) -> Tensor:
    """CUDA's fast kernels limit the batch."""
    query = op["query"]
    if query.ndim != 4 or not is_over_limit(query.shape[0]):
        return op.run()
    chunks = {id(x): x.split(GRID_LIMIT) for x in op.tensors() if x.ndim == 4 and len(x) > 1}

    def attend(index: int) -> Tensor:
        return op.run(lambda x: chunks[id(x)][index] if id(x) in chunks else x)

    return torch.cat([attend(index) for index in range(len(chunks[id(query)]))])
