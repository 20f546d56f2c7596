"""Attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.rules import decompose
from abreast._ops.op import Op
from abreast._stacked.rules.layers import GRID_LIMIT
from abreast._stacked.tensor import RULES, Stacked, aligned, count_of, stack_of, wrap

_OPERANDS = ("query", "key", "value")


@RULES.family("F.multi_head_attention_forward")
def multi_head(op: Op) -> Any:
    """Torch takes query, key and value out of one result by index, and their gradients fill three times its memory."""
    packed = op.args[5]
    if type(packed) is Stacked and not op.kwargs["use_separate_proj_weight"] and len(packed) == 3 * op.args[3]:
        operands = {id(x): x for x in op.args[:3] if type(x) is Stacked}
        operands = {key: wrap(x.stack.contiguous()) for key, x in operands.items()}
        weights = dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), packed.chunk(3), strict=True))
        args = (*(operands.get(id(x), x) for x in op.args[:3]), *op.args[3:])
        op = op.like(op.func, args, {**op.kwargs, **weights, "use_separate_proj_weight": True})
    return decompose(op)


@RULES.family("F.scaled_dot_product_attention")
def attention(op: Op) -> Any:
    """Torch's fast kernels take exactly four axes, so members join the batch."""
    count, mask = count_of(*op.tensors()), op.arg(3, "attn_mask")
    operands = [op.arg(position, name) for position, name in enumerate(_OPERANDS)]
    ndim, batch = operands[0].ndim, operands[0].shape[0]
    if ndim < 2 or any(x.ndim != ndim for x in operands) or (mask is not None and mask.ndim > ndim):
        return NotImplemented
    merged = ndim == 4 and all(x.shape[0] == batch for x in operands)
    for position, (name, x) in enumerate(zip(_OPERANDS, operands, strict=True)):
        op = op.replace(position, name, stack_of(x, count).flatten(0, 1) if merged else stack_of(x, count))
    if merged and mask is not None and (type(mask) is Stacked or (mask.ndim == 4 and len(mask) > 1)):
        mask = aligned(mask, 4).expand(count, batch, -1, -1, -1).flatten(0, 1)
    op = op.replace(3, "attn_mask", aligned(mask, ndim))
    if ndim == 3 and (batch > GRID_LIMIT or _torch.needs_stock_operators()):
        # The fast kernels limit the heads too, and have no forward mode. With five axes it gets a lone member's kernel.
        return wrap(op.run(lambda x: x.unsqueeze(1) if x.ndim == 4 else x).squeeze(1))
    result = _in_chunks(op)
    return wrap(result.unflatten(0, (count, batch)) if merged else result)


def _in_chunks(op: Op) -> Tensor:
    """CUDA's fast kernels limit the batch."""
    query = op.arg(0, "query")
    if query.ndim != 4 or len(query) <= GRID_LIMIT:
        return op.run()
    chunks = {id(x): x.split(GRID_LIMIT) for x in op.tensors() if x.ndim == 4 and len(x) > 1}

    def attend(index: int) -> Tensor:
        return op.run(lambda x: chunks[id(x)][index] if id(x) in chunks else x)

    return torch.cat([attend(index) for index in range(len(chunks[id(query)]))])
