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
    """Its schedulers, among those `given` and all that live. Torch keeps no list of them, but the collector does.

    An object of another kind is among them if it has the optimizer and a list of rates, as a home-made scheduler does.
    """
    holders = gc.get_referrers(optimizer, optimizer.param_groups[0])
    owners = _owners(optimizer, holders)
    for owner in owners:  # The list grows, since a scheduler may have been given a wrapper of the optimizer.
        if issubclass(type(owner), Optimizer) and owner.param_groups is optimizer.param_groups:
            owners += [x for x in _owners(owner, gc.get_referrers(owner)) if not any(x is old for old in owners)]
    found = {id(x): x for x in (*given, *owners) if (schedules(x, optimizer) if is_scheduler(x) else _unknown_lists(x))}
    for scheduler in list(filter(is_scheduler, found.values())):
        found |= {id(x): x for x in getattr(scheduler, "_schedulers", ())}
    if not found and gc.get_freeze_count() and not any(x is optimizer.param_groups for x in holders):
        warn_once(
            "gc.freeze() has hidden this optimizer's schedulers, if it has any, so they cannot follow its members. "
            "Pass them to select_members beside the optimizer, or make the optimizer after gc.freeze().",
            category=UserWarning,
        )
    return list(found.values())


def warn_of_own_schedulers(optimizers: list[Optimizer]) -> None:
    """`optimizers` are those of members that are being copied. One search serves all, as it reads every object."""
    holders = gc.get_referrers(*optimizers) if optimizers else []
    tables = [x for x in holders if type(x) is dict and "optimizer" in x]
    for scheduler in filter(is_scheduler, (*holders, *(gc.get_referrers(*tables) if tables else ()))):
        if any(getattr(scheduler, "optimizer", None) is own for own in optimizers):
            warn_once(
                f"A member's own optimizer has a {type(scheduler).__name__}, which the member's copies do not get. "
                "Give the scheduler the PerMember itself, or make one for each copy and load the other's state_dict.",
                category=UserWarning,
            )


def _owners(value: Any, holders: list[Any]) -> list[Any]:
    """The objects that have `value` as an attribute. `holders` refer to it, and may be their dicts."""

    def has_it(table: Any) -> bool:
        return type(table) is dict and "__name__" not in table and any(x is value for x in list(table.values()))

    tables = list(filter(has_it, holders))
    found = (*holders, *(gc.get_referrers(*tables) if tables else ()))
    return [x for x in found if type(x).__dictoffset__ and has_it(vars(x))]


def _unknown_lists(owner: Any) -> dict[str, Any]:
    """Its lists that may have an item for each group, and that `follow` leaves alone."""
    lists = {name: x for name, x in vars(owner).items() if isinstance(x, (list, tuple))}
    known = (*_BY_GROUP, *_OTHER_LISTS)
    return {name: x for name, x in lists.items() if (name not in known if is_scheduler(owner) else "lr" in name)}


def unwrapped(optimizer: Any) -> Any:
    """Lightning and Accelerate wrap an optimizer in one that has no state of its own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and optimizer.state is inner.state:
        optimizer = inner
    return optimizer


def schedules(scheduler: Any, optimizer: Optimizer) -> bool:
    """Also if the scheduler was given a wrapper of the optimizer."""
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is optimizer.param_groups


def warn_of_unknown_lists(schedulers: list[Any], size: int) -> None:
    for scheduler in schedulers:
        for name, value in _unknown_lists(scheduler).items():
            if len(value) == size:
                warn_once(
                    f"{type(scheduler).__name__}.{name} has as many items as the optimizer had groups, and stays as it "
                    "is. If it has one for each group, rearrange it as the members were, or make a new scheduler.",
                    category=UserWarning,
                )


def follow(schedulers: list[Any], size: int, sources: Sequence[int]) -> None:
    """The optimizer had `size` groups, and its group j now comes from the old group `sources[j]`."""
    for scheduler in filter(is_scheduler, schedulers):
        for name in _BY_GROUP:
            if isinstance(old := vars(scheduler).get(name), (list, tuple)) and len(old) == size:
                setattr(scheduler, name, [old[source] for source in sources])


def copy_initial_rates(optimizer: Optimizer, groups: list[Group]) -> None:
    """Have the schedulers start from the `initial_lr` that these groups now have."""
    rates = {at: x["initial_lr"] for at, x in enumerate(optimizer.param_groups) if any(x is own for own in groups)}
    for scheduler in filter(is_scheduler, schedulers_of(optimizer)):
        for name in vars(scheduler).keys() & {"base_lrs", "base_values"}:
            # A new list, since an earlier `state_dict` holds the old.
            setattr(scheduler, name, [rates.get(at, rate) for at, rate in enumerate(getattr(scheduler, name))])


def can_join(schedulers: list[Any], origins: list[int]) -> bool:
    """Whether the groups with one of `origins` may become one again, as no scheduler was set up to tell them apart."""
    lists = [vars(scheduler).get(name) for scheduler in schedulers for name in ("lr_lambdas", "min_lrs", "max_lrs")]
    are_alike = all(x == [x[origins.index(at)] for at in origins] for x in lists if x and len(x) == len(origins))
    return are_alike and not any(isinstance(vars(scheduler).get("best"), list) for scheduler in schedulers)
