"""Chooses how a call of a ModelParallel is cut into micro-batches and dealt to its replicas."""

from __future__ import annotations

from abreast import _torch
from abreast._explain.report import note_fallback
from abreast._microbatches.cuts import CutSplit, cut_weights
from abreast._microbatches.exact import ExactPipeline
from abreast._microbatches.separate import SeparatePipeline
from abreast._placement.run.batches import Arguments, rows_of
from abreast._placement.run.pipeline import Forecast
from abreast._placement.run.placement import Placement
from abreast._placement.run.transform import PlaceTransform
from abreast._state.tree import leaves


def transform_for(
    microbatches: int, statistics: str, placement: Placement, forecast: Forecast, arguments: Arguments
) -> PlaceTransform:
    """The transform for one call. The plan may be new, so this also cuts the weights that it names."""
    cut_weights(placement)
    transform = _chosen(microbatches, statistics, placement, forecast, arguments)
    if placement.cuts and not transform.is_under_split:
        transform.above = CutSplit(placement.stage_of)
    return transform


def _chosen(
    microbatches: int, statistics: str, placement: Placement, forecast: Forecast, arguments: Arguments
) -> PlaceTransform:
    if statistics == "microbatch":  # A batch with fewer rows than `microbatches` has one micro-batch for each row.
        count = min(microbatches, rows_of(arguments))
        return SeparatePipeline(placement, forecast, count) if count > 1 else PlaceTransform(placement)
    if microbatches * len(placement.replicas) == 1:
        return PlaceTransform(placement)
    # These cannot work on split tensors, and the whole batch gives the same answer.
    has_old_hooks = any(map(_torch.has_old_backward_hooks, placement.modules))
    if has_old_hooks or _torch.in_func_transform():
        note_fallback("register_backward_hook" if has_old_hooks else "torch.func", "the whole batch ran at once")
        return PlaceTransform(placement)
    return ExactPipeline(placement, forecast, microbatches, leaves(arguments))
