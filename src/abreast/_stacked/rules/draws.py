"""Random numbers. Each member has a draw of its own, also where all the operands are shared."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import require
from abreast._ops import families
from abreast._ops.op import Op
from abreast._stacked.fallback import loop
from abreast._stacked.rules.layers import on_batch
from abreast._stacked.rules.pointwise import CHANNELS_LAST
from abreast._stacked.tensor import RULES, rewrap, stack_of, wrap


def draw(op: Op, count: int) -> Any:
    """Run a random operation that has no stacked argument."""
    if op.func in (torch.rand, torch.randn) and not op.kwargs.get("requires_grad"):
        kwargs = {key: value for key, value in op.kwargs.items() if key != "size"}
        return wrap(op.func((count, *op.listed("size")), **kwargs))
    op = op.respelled()
    if op.args and isinstance(op.args[0], Tensor):
        shared, own = op.args[0], wrap(stack_of(op.args[0], count))
        # Attention asks whether its query is its key.
        return op.transform.run_rule(op.like(args=tuple(own if x is shared else x for x in op.args)))
    result = loop(op, count)
    if op.kwargs.get("requires_grad"):
        result.hold(result.stack.detach().requires_grad_())
    return result


@RULES.family("dropout alpha_dropout rand_like randn_like rrelu")
@RULES.family("Tensor.normal_ Tensor.uniform_ Tensor.exponential_ Tensor.random_ Tensor.bernoulli_ torch.bernoulli")
def by_element(op: Op) -> Any:
    x = op.args[0]
    require(len(op.tensors()) == 1 and op.kwargs.get("memory_format") not in CHANNELS_LAST)
    # A result takes the layout of its operand, which must not be one that members share.
    stack = x.stack.contiguous() if x.stack.stride(0) == 0 else x.stack
    return rewrap(op.run_on(stack), x)


@RULES.family(*families.CHANNEL_DROPOUTS, "F.feature_alpha_dropout")
def by_channel(op: Op) -> Any:
    x = op.args[0]
    if not op.is_random():
        return x
    rank = families.CHANNEL_DROPOUTS.get(op.name)
    require(x.ndim >= 2 if rank is None else x.ndim == rank + 2)  # It has a batch axis.
    if op.kwargs.get("inplace"):
        x.stack.copy_(on_batch(op.replace(inplace=False)).stack)
        return x
    return on_batch(op)
