"""Lets pickles from earlier releases open, although the classes and functions that they name have moved.

A pickle names a class by its module, as in `abreast._stacked.objects.PerMember`. `install` makes each such name
resolve again. When you move or rename something in the table, change its right-hand side, and never its left.
"""

from __future__ import annotations

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

from abreast._explain.meter import Meter
from abreast._explain.report import Report

#: Every name that a pickle from 0.1.0 can hold, and where that object is now. Both are relative to `abreast`.
NAMES = {
    # Wrappers and what they keep
    "_wrappers.base.Wrapper": "_wrappers.base.Wrapper",
    "_wrappers.base._Name": "_wrappers.base._Name",
    "_wrappers.data_parallel.DataParallel": "DataParallel",
    "_wrappers.ensemble.Ensemble": "Ensemble",
    "_wrappers.ensemble._Lock": "_members.members.CallLock",
    "_wrappers.model_parallel.ModelParallel": "ModelParallel",
    "_wrappers.planning.Request": "_placement.planning.PlanOptions",
    # What abreast puts in the attributes of a user's module
    "_split.opaque._Forward": "_split.opaque._Forward",
    "_stacked.binding.keep_weights_apart": "_state.modules.skip_flatten_parameters",
    "_stacked.objects.Missing": "_state.variables.Missing",
    "_stacked.objects.PerMember": "_members.objects.PerMember",
    "_stacked.stacking.ignore": "_members.stacking.ignore",
    "_stacked.tensor._restore": "_stacked.tensor._restore",
    # Optimizers
    "optim._adam.Adam": "optim.Adam",
    "optim._adam.AdamW": "optim.AdamW",
    "optim._sgd.SGD": "optim.SGD",
    # What public functions return
    "_core.report.Fallback": "_explain.report.Fallback",
    "_core.report.Report": "_released._Report",
    "_placement.plan.ByDevice": "_placement.plan.plan.ByDevice",
    "_placement.plan.Plan": "Plan",
    "_stacked.arguments.Each": "_released._Each",
    # Other public names, which a module may keep, as in `self.collect = abreast.gather`
    "_core.gather.gather": "gather",
    "_core.report.SlowPathWarning": "SlowPathWarning",
    "_core.report.explain": "explain",
    "_split.opaque.per_device": "per_device",
    "_stacked.arguments.each": "each",
    "_wrappers.call_each.call_each": "call_each",
    "_wrappers.planning.plan": "plan",
    "_wrappers.split.split": "split",
    "optim._clip.clip_grad_norm_": "optim.clip_grad_norm_",
}


class _Each:
    """0.1.0 stored `each(values)` as the tuple `(values,)`."""

    def __new__(cls, stored: tuple[Any]) -> Any:
        return _current("each")(stored[0])


class _Report:
    """0.1.0's reports have fewer attributes. Pickle writes them over those of an empty report."""

    def __new__(cls) -> Any:
        return Report(Meter())


def _current(name: str) -> Any:
    return pkgutil.resolve_name(f"abreast:{name}")


def _look_up(module: str, name: str) -> Any:
    if f"{module}.{name}" not in NAMES:
        raise AttributeError(f"module 'abreast.{module}' has no attribute {name!r}")
    return _current(NAMES[f"{module}.{name}"])


def install() -> None:
    """Have each module of the table look up the names that it lacks. An empty module stands in for one that is gone."""
    for name in NAMES:
        while name := name.rpartition(".")[0]:
            module = sys.modules.setdefault(f"abreast.{name}", ModuleType(f"abreast.{name}"))
            vars(module)["__getattr__"] = partial(_look_up, name)
