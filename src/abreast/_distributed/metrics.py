"""Keeps torchmetrics from summing over the ranks a state that is the whole batch's already.

A metric that is updated inside a call has seen all ranks' rows. Its `compute` may come inside a call or outside, where
nothing would notice the sum. One that is updated outside calls has the rank's own rows, and is left to synchronise.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class _Synchronises:
    """Takes the place of a metric's `distributed_available_fn`."""

    def __init__(self, metric: Any, stock: Callable[[], bool]) -> None:
        self.metric, self.stock = metric, stock
        #: The metric's count of updates as the latest call ended; None during a call.
        self.updates: int | None = None

    def is_whole(self) -> bool:
        return self.updates in (None, self.metric.update_count)

    def __call__(self) -> bool:
        return not self.is_whole() and self.stock()


@contextmanager
def whole_metrics(model: nn.Module) -> Iterator[None]:
    """The context for a call of `model`."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    metrics: list[Any] = [] if kind is None else [module for module in model.modules() if isinstance(module, kind)]
    watched = []
    for metric in metrics:
        asks = metric.distributed_available_fn
        is_ours = isinstance(asks, _Synchronises)
        if not metric.update_count or (is_ours and asks.is_whole()):
            metric.distributed_available_fn = asks = _Synchronises(metric, asks.stock if is_ours else asks)
            watched.append(asks)
    try:
        yield
    finally:
        for asks in watched:
            asks.updates = asks.metric.update_count
            if not asks.updates:
                asks.metric.distributed_available_fn = asks.stock
