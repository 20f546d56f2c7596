"""Runs the wrappers with `shard=True` that a LightningModule holds, under torchrun."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch

from abreast._distributed.fsdp import FullyShard
from abreast._distributed.sharded import is_sharded
from abreast._ops.op import Op
from abreast.integrations._steps import replaced


class InnerShards:
    """To the wrapper around the module, it is a `FullyShard`. That wrapper averages the other weights' gradients."""

    def __init__(self, parts: Sequence[FullyShard]) -> None:
        self.parts = parts

    def run(self, call: Callable[[], Any]) -> Any:
        return reduce(lambda inner, part: partial(part.run, inner), self.parts, call)()

    def with_unsharded_weights(self, op: Op) -> Op:
        return reduce(lambda op, part: part.with_unsharded_weights(op), self.parts, op)

    def begin(self) -> None:
        for part in self.parts:
            part.begin()


@contextmanager
def stepping(optimizer: torch.optim.Optimizer, scaler: Any) -> Iterator[None]:
    """The context for unscaling, clipping and a step, in which lists may have both sharded and plain parameters."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    with ExitStack() as stack:
        if len(set(map(is_sharded, parameters))) == 2:
            from torch.distributed.tensor.experimental import implicit_replication

            stack.enter_context(implicit_replication())
            if scaler is not None:
                stack.enter_context(replaced(vars(scaler), unscale_=partial(_unscale, scaler.unscale_)))
        yield


def _unscale(stock: Callable[[Any], None], optimizer: torch.optim.Optimizer) -> None:
    """torch reads from the first gradient of a list which ranks are to hear of an overflow."""
    parameters = sorted((p for group in optimizer.param_groups for p in group["params"]), key=is_sharded, reverse=True)
    with replaced(vars(optimizer), param_groups=[{"params": parameters}]):
        stock(optimizer)
