"""Measures a training step: by a dry run if the model allows one, and otherwise on small real batches."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from abreast import _torch
from abreast._devices import CPU, default_devices
from abreast._explain.report import is_library
from abreast._placement.measure.dry_tensor import NeedsData, Phantoms
from abreast._placement.measure.sandbox import has_user_hooks
from abreast._placement.measure.step import Step, Way, trace
from abreast._placement.plan.profile import Profile, rescaled
from abreast._placement.run.batches import rows_of

# Two, because BatchNorm refuses one.
_SMALL_BATCHES = 2, 4


def _ways(step: Step, device: torch.device, hooks: bool, is_live: bool = False) -> Iterator[Way]:
    """The cheapest first. Values on the host, under tensors that report the device, keep its choice of kernels."""
    yield Way(device, Phantoms, hooks, is_live)
    if step.has_data():
        if device != CPU:
            yield Way(device, None, hooks, is_live)
            yield Way(device, partial(Phantoms, all_values=True), hooks, is_live)
        yield Way(CPU, None, hooks, is_live)


def _attempts(step: Step, device: torch.device) -> Iterator[tuple[Step, Way]]:
    """Ways to measure, the least intrusive first."""
    as_it_is = replace(step, switch_to_training=False)
    for each in (step, as_it_is) if step.switch_to_training else (step,):
        for hooks in (False, True) if has_user_hooks(step.model) else (False,):
            yield from ((each, way) for way in _ways(each, device, hooks))


def _longest(step: Step, way: Way) -> tuple[Profile, Way]:
    """One run of the step. If chance may have left layers out, the run that leaves out the fewest."""
    best = trace(step, way), way
    for luck in ("high", "low"):
        if best[0].unused and best[0].is_random:
            with contextlib.suppress(Exception):
                steered = replace(way, luck=luck)
                best = min(best, (trace(step, steered), steered), key=lambda each: each[0].unused)
    return best


def _scaled(step: Step, way: Way) -> Profile:
    rows, (few, more) = rows_of(step.arguments), _SMALL_BATCHES
    if way.phantoms is Phantoms or rows is None or rows <= more:
        return _longest(step, way)[0]
    large, way = _longest(step.with_rows(more), way)
    return rescaled((few, trace(step.with_rows(few), way)), (more, large), rows)


class _Failures:
    """Context manager: notes an attempt's error and goes on. It keeps no frame's variables, which hold memory."""

    def __init__(self) -> None:
        self.lines: set[tuple[str, int | None] | None] = set()
        self.errors: list[Exception] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.lines.add(None if isinstance(error, NeedsData) else _line_of(error))
        self.errors[:], cause = [error], error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__  # type: ignore[assignment]
        return True


def measure(step: Step) -> Profile:
    """The profile of `step`. The model, the arguments and all random state are left as they were."""
    device = step.device if step.device in default_devices() else CPU
    as_it_is, failures, last_resorts = replace(step, switch_to_training=False), _Failures(), _Failures()
    with _torch.no_modes(), _torch.no_transforms(), _torch.no_saved_tensor_hooks():
        try:
            for each, way in _attempts(step, device):
                with failures:
                    return _scaled(each, way)
            # A line that fails on the whole batch, and on a small one too, is not about the batch's size.
            is_rigid = (
                len(failures.lines) > 1 and step.has_data() and (rows_of(step.arguments) or 0) > _SMALL_BATCHES[1]
            )
            for way in _ways(step, device, hooks=True, is_live=True):
                with last_resorts:
                    return _scaled(as_it_is, way)
            for is_live in (False, True) if is_rigid else ():
                with last_resorts:
                    return _longest(as_it_is, Way(CPU, None, hooks=True, is_live=is_live))[0]
            if isinstance(last_resorts.errors[0], NeedsData):
                raise ValueError(
                    f"The model cannot be measured while it or its arguments are on 'meta': {last_resorts.errors[0]}. "
                    "Load its weights on the CPU and pass real arguments, or write the plan by hand."
                ) from last_resorts.errors[0]
            raise last_resorts.errors[0]
        finally:
            failures.errors.clear()  # Their tracebacks lead back to this frame.
            last_resorts.errors.clear()


def _line_of(error: Exception) -> tuple[str, int | None]:
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if not is_library(frame.filename)), frames[0])
    return last.filename, last.lineno
