"""Chooses how a call of a ModelParallel is cut into micro-batches."""

from __future__ import annotations

from abreast import _torch
from abreast._microbatches.exact import ExactPipeline
from abreast._microbatches.separate import SeparatePipeline
from abreast._microbatches.split import MicrobatchSplit
from abreast._placement.run.batches import Arguments, rows_of
from abreast._placement.run.pipeline import Forecast
from abreast._placement.run.placement import Placement
from abreast._placement.run.transform import PlaceTransform


def transform_for(
    microbatches: int, statistics: str, placement: Placement, forecast: Forecast, arguments: Arguments
) -> PlaceTransform:
    """The transform for one call. A batch with fewer rows than `microbatches` has one micro-batch for each row."""
    count = min(microbatches, rows_of(arguments)) if microbatches > 1 else 1
    # Split tensors cannot hold those of a `torch.func` transform, and the whole batch gives the same answer.
    if count < 2 or (statistics == "batch" and _torch.in_func_transform()):
        return PlaceTransform(placement)
    if statistics == "batch":
        return ExactPipeline(placement, forecast, MicrobatchSplit(placement, count))
    return SeparatePipeline(placement, forecast, count)
