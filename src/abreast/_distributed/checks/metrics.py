"""Keeps torchmetrics from summing over the ranks a state that is the whole batch's already.

A metric that is updated inside a call has seen all ranks' rows. Its `compute` may come inside a call or outside, where
nothing would notice the sum. One that is updated outside calls has the rank's own rows, and is left to synchronise.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from abreast import _torch
from abreast._dispatch.shell import Shell
from abreast._distributed import regions
from abreast._distributed.digests import digest_of_contents
from abreast._distributed.launch import current_world
from abreast._explain.report import warn_once
from abreast._state.tree import leaves

# A plain True among a metric's attributes, so that copies keep it and pickles open without abreast.
_MARK = "_updated_in_abreast_call"


def watch_metrics() -> None:
    """Does nothing unless the program has imported torchmetrics."""
    if (kind := getattr(sys.modules.get("torchmetrics"), "Metric", None)) is not None:
        _torch.watch_metric_updates(kind, _mark)
        _torch.reroute_metric_sync(kind, _sync)


def _mark(metric: Any) -> None:
    if regions.innermost() not in (None, regions.UNCHECKED):
        vars(metric)[_MARK] = True


def _sync(
    stock: Callable[..., None],
    metric: Any,
    dist_sync_fn: Any = None,
    process_group: Any = None,
    should_sync: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    if should_sync and (process_group or metric.process_group) is None:
        should_sync = not _is_whole(metric, kwargs.get("distributed_available") or metric.distributed_available_fn)
    regions.within(regions.UNCHECKED, partial(stock, metric, dist_sync_fn, process_group, should_sync, *args, **kwargs))


def _is_whole(metric: Any, is_distributed: Any) -> bool:
    """Whether the state of `metric` is the whole batch's. Every rank is here, as it is about to gather that state."""
    world, is_marked = current_world(), vars(metric).get(_MARK, False)
    if world is None or not world.is_alive() or not (callable(is_distributed) and is_distributed()):
        return False
    if any(isinstance(x, Shell) for x in leaves(metric.metric_state)):
        return True
    if not is_marked and world.latest_batch != "whole":
        return False
    name, is_same = type(metric).__name__, world.is_same(digest_of_contents(metric.metric_state), "a metric's state")
    if is_same and not is_marked and metric.update_count:
        warn_once(
            f"{name} has the same state on every rank, and is about to add them up. If each rank has shown it the "
            "whole batch, as with batch='whole', build it with sync_on_compute=False.",
            category=UserWarning,
        )
    elif is_marked and not is_same:
        warn_once(
            f"{name} has been updated both inside a DataParallel call, with all ranks' rows, and with a rank's own. "
            "Unless it was reset in between, the former count once for each rank. Keep a metric for each.",
            category=UserWarning,
        )
    return is_marked and is_same
