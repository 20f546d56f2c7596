"""Measures a training step: by a dry run if the model allows one, and otherwise on small real batches."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Collection, Iterator
from dataclasses import replace

from abreast import _torch
from abreast._devices import CPU, default_devices
from abreast._dispatch.interrupts import raise_interrupt_behind
from abreast._dispatch.stack import no_modes
from abreast._explain.report import is_library
from abreast._placement.measure.dry_tensor import NeedsData
from abreast._placement.measure.sandbox import has_user_hooks
from abreast._placement.measure.step import Attempt, Step, trace
from abreast._placement.plan.profile import Profile, rescaled
from abreast._placement.run.batches import describe, elements_of, rows_of

# The batch sizes of real runs. BatchNorm refuses a single row.
_FEW, _MORE = 2, 4


def _attempts(step: Step, failed_lines: Collection[object]) -> Iterator[Attempt]:
    """Ways to measure, the cheapest and least intrusive first. The caller adds to `failed_lines` after each."""
    device = step.device if step.device in default_devices() else CPU
    kinds = [Attempt(device, "dry")]
    if step.has_data():
        kinds += [Attempt(device, "real"), Attempt(device, "host")] if device != CPU else []
        kinds.append(Attempt(CPU, "real"))
    for training in (True, False) if step.is_validation else (False,):
        for hooks in (False, True) if has_user_hooks(step.model) else (False,):
            yield from (replace(kind, switch_to_training=training, hooks=hooks) for kind in kinds)
    # If one line failed on the whole batch and on a small one too, the batch size was not the cause.
    needs_whole_batch = len(failed_lines) > 1 and step.has_data() and rows_of(step.arguments) > _MORE
    yield from (replace(kind, hooks=True, shadows=False) for kind in kinds)
    for shadows in (True, False) if needs_whole_batch else ():
        yield Attempt(CPU, "real", hooks=True, shadows=shadows, whole_batch=True)


def _most_complete(step: Step, attempt: Attempt) -> tuple[Profile, Attempt]:
    """Run the step. If random draws may have skipped layers, force them both ways and take the fullest run."""
    best = trace(step, attempt), attempt
    for extreme in ("high", "low"):
        if best[0].unused and best[0].is_random:
            with contextlib.suppress(Exception):
                forced = replace(attempt, forced_draws=extreme)
                best = min(best, (trace(step, forced), forced), key=lambda each: each[0].unused)
    return best


def _profile(step: Step, attempt: Attempt) -> Profile:
    rows = rows_of(step.arguments)
    if attempt.kind == "dry" or attempt.whole_batch or rows <= _MORE:
        profile, _ = _most_complete(step, attempt)
    else:
        large, attempt = _most_complete(step.with_rows(_MORE), attempt)
        profile = rescaled(trace(step.with_rows(_FEW), attempt), _FEW, large, _MORE, rows)
    called = type(step.model).__name__ + f".{step.method}".removesuffix(".__call__")
    made_for = f"{'training' if profile.has_backward else 'running'} {called}({describe(step.arguments)})"
    return replace(profile, made_for=made_for, input_elements=elements_of(step.arguments))


def measure(step: Step) -> Profile:
    """The profile of `step`. The model, the arguments and all random state are left as they were."""
    profile = _measure(replace(step, splitter=None))
    try:
        return profile if step.splitter is None else replace(profile, in_pieces=_measure(step))
    except Exception as error:
        if not step.may_stay_whole:
            raise
        return replace(profile, not_in_pieces=f"{type(error).__name__}: {error}")


def _measure(step: Step) -> Profile:
    failed_lines, handled = set[object](), sys.exc_info()[1]
    with no_modes(), _torch.no_transforms(), _torch.no_saved_tensor_hooks():
        try:
            for attempt in _attempts(step, failed_lines):
                try:
                    return _profile(step, attempt)
                except Exception as error:
                    raise_interrupt_behind(error, handled)
                    failed_lines.add(None if isinstance(error, NeedsData) else _users_line(error))
                    _free_frames(last_error := error)
            if isinstance(last_error, NeedsData):
                raise ValueError(
                    f"The model cannot be measured while it or its arguments are on 'meta': {last_error}. "
                    "Load its weights on the CPU and pass real arguments, or write the plan by hand."
                ) from last_error
            raise last_error
        finally:
            last_error = None  # type: ignore[assignment]  # Its traceback leads back to this frame.


def _free_frames(error: BaseException | None) -> None:
    """The variables in a failed attempt's frames hold memory that the next attempt needs."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _users_line(error: Exception) -> tuple[str, int | None]:
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if not is_library(frame.filename)), frames[0])
    return last.filename, last.lineno
