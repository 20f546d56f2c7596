"""Keeps the schedulers of an optimizer right when its groups change. They hold lists with an item for each group."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from abreast._explain.report import warn_once
from abreast.optim._state import Group

# Those of torch's schedulers, and then those of timm's.
_BY_GROUP = "base_lrs _last_lr min_lrs max_lrs lr_lambdas base_momentums max_momentums base_values warmup_steps".split()
#: The lists in which a scheduler of abreast's has an item for each member.
BY_MEMBER = ("best", "num_bad_epochs", "cooldown_counter")
_OTHER_LISTS = {*BY_MEMBER, "_schedulers", "_milestones", "_schedule_phases"}


def is_scheduler(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, LRScheduler) or any(base.__name__.endswith("Scheduler") for base in kind.__mro__)


def schedulers_of(optimizer: Optimizer, given: Iterable[Any] = ()) -> list[Any]:
    """Its schedulers, among those `given` and all that live. Torch keeps no list of them, but the collector does."""
    first = optimizer.param_groups[0]
    holders = gc.get_referrers(optimizer, first)
    states = [x for x in holders if type(x) is dict and x.get("optimizer") is optimizer]
    candidates = [*given, *holders, *(gc.get_referrers(*states) if states else ())]
    found = {id(x): x for x in candidates if is_scheduler(x) and schedules(x, optimizer)}
    for scheduler in list(found.values()):
        found |= {id(x): x for x in getattr(scheduler, "_schedulers", ())}
    if not found and gc.get_freeze_count() and not any(x is optimizer.param_groups for x in holders):
        warn_once(
            "gc.freeze() has hidden this optimizer's schedulers, if it has any, so they cannot follow its members. "
            "Pass them to select_members beside the optimizer, or make the optimizer after gc.freeze().",
            category=UserWarning,
        )
    return list(found.values())


def schedules(scheduler: Any, optimizer: Optimizer) -> bool:
    """Also if the scheduler was given a wrapper of the optimizer."""
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is optimizer.param_groups


def warn_of_unknown_lists(schedulers: list[Any], size: int) -> None:
    for scheduler in schedulers:
        for name, value in vars(scheduler).items():
            if isinstance(value, (list, tuple)) and len(value) == size and name not in (*_BY_GROUP, *_OTHER_LISTS):
                warn_once(
                    f"{type(scheduler).__name__}.{name} has as many items as the optimizer had groups, and stays as it "
                    "is. If it has one for each group, rearrange it as the members were, or make a new scheduler.",
                    category=UserWarning,
                )


def follow(schedulers: list[Any], size: int, sources: Sequence[int]) -> None:
    """The optimizer had `size` groups, and its group j now comes from the old group `sources[j]`."""
    for scheduler in schedulers:
        for name in _BY_GROUP:
            if isinstance(old := vars(scheduler).get(name), (list, tuple)) and len(old) == size:
                setattr(scheduler, name, [old[source] for source in sources])


def copy_initial_rates(optimizer: Optimizer, groups: list[Group]) -> None:
    """Have the schedulers start from the `initial_lr` that these groups now have."""
    places = [place for place, group in enumerate(optimizer.param_groups) if any(group is x for x in groups)]
    for state in map(vars, schedulers_of(optimizer)):
        for name in state.keys() & {"base_lrs", "base_values"}:
            for place in places:
                state[name][place] = optimizer.param_groups[place]["initial_lr"]
