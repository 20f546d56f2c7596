"""Runs SyncBatchNorm as plain BatchNorm inside a call, where that has the whole batch's statistics already."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.stack import running
from abreast._distributed import regions
from abreast._distributed.transform import RankTransform
from abreast._explain.report import warn_once
from abreast._placement.measure.tracer import Tracer
from abreast._split.tensor import Split


def _forward(stock: Callable[[nn.SyncBatchNorm, Tensor], Tensor], layer: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    """`per_device` code has the rank's own rows, so there the layer's own collectives are right."""
    region = regions.innermost()  # A checkpoint that is recomputed has none, and nor does a rank that measures a plan.
    is_in_call = bool(running(RankTransform) or running(Tracer)) if region is None else region is not regions.UNCHECKED
    return nn.BatchNorm1d.forward(layer, x) if is_in_call or isinstance(x, Split) else stock(layer, x)


def adapt(model: nn.Module, ranks: int) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.SyncBatchNorm):
            _torch.reroute_sync_batch_norm(_forward)
            if layer.process_group is not None and layer.process_group.size() != ranks:
                warn_once(
                    f"The SyncBatchNorm {name!r} has a group of {layer.process_group.size()} ranks, but under "
                    f"DataParallel it has the statistics of all {ranks}. Leave out its process_group.",
                    category=UserWarning,
                )
