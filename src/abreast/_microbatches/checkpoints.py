"""Lets micro-batches overlap through `torch.utils.checkpoint` with `use_reentrant=False`.

Torch would run the region's Python again, for all micro-batches at once. So each is recomputed from a tape instead, as
under a plan's `recompute`. That gives the same unless running the region has an effect, such as BatchNorm's update,
which torch repeats. The first call therefore runs torch's own checkpoint, and watches for effects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from abreast import _torch
from abreast._dispatch.stack import no_modes, running
from abreast._explain.report import warn_once
from abreast._microbatches.schedule import Schedule
from abreast._placement.run.tape import Tapes
from abreast._state.snapshot import Snapshot

_NEW_EFFECT = (
    "This checkpointed region now writes to a tensor or runs a Function, as it did not in earlier calls. Backward does "
    "not repeat such a write for this one call, where torch's checkpoint would."
)


def gate(start: Callable[..., Iterator[None]], function: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """For `_torch.reroute_checkpoint`."""
    schedule = running(Schedule)
    if schedule is None or not schedule.is_queueing() or not torch.is_grad_enabled() or _torch.saved_tensor_hooks():
        yield from start(function, args, kwargs)
        return
    code = getattr(function, "func", function)
    name = getattr(code, "__qualname__", type(code).__qualname__)
    key, effects = (name, next(schedule.checkpoints)), schedule.effects
    if (had_effects := schedule.forecast.get(key)) is False:
        schedule.tapes = schedule.tapes or Tapes(schedule.placement)
        with schedule.tapes.recording():
            yield
        if schedule.effects != effects:
            schedule.forecast[key] = True
            warn_once(_NEW_EFFECT, category=UserWarning)
        return
    schedule.catch_up("checkpoint", quietly=had_effects is None)
    with no_modes():
        snapshot = None if had_effects else Snapshot([function, args, kwargs], "forward", lambda _: True)
    yield from start(function, args, kwargs)
    if snapshot is not None:
        schedule.forecast[key] = schedule.effects != effects or bool(snapshot.changed() or snapshot.missed(logs=True))
