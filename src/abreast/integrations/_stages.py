"""Makes each rank one replica of a ModelParallel, for a library that runs whole steps inside a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from abreast._devices import CPU
from abreast._distributed.undo import saved_state
from abreast._distributed.world import World
from abreast._placement.plan.plan import Plan
from abreast._state.tree import leaves
from abreast._wrappers.base import Path, Wrapper, descend, method_of
from abreast._wrappers.model_parallel import ModelParallel
from abreast._wrappers.ranks_of_stages import check_one_replica, first_device, plan_alike

GIVE_A_PLAN = "Give it a plan, from abreast.plan, on the rank's own devices."


def stages_of(wrapper: Any) -> ModelParallel | None:
    return wrapper if isinstance(wrapper, ModelParallel) else vars(wrapper).get("_stages")


def take_devices(stages: ModelParallel, firsts: Sequence[torch.device], local_rank: int) -> None:
    """Unless its devices were named, a rank takes its own of `firsts`, and a share of those that no rank has."""
    options = stages._placer.options
    if not stages._names_devices and stages.plan is None and set(firsts) <= options.budgets.keys():
        spare = [device for device in options.budgets if device not in firsts]
        devices = firsts[local_rank], *spare[local_rank :: len(firsts)][: len(spare) // len(firsts)]
        stages._placer.options = replace(options, budgets={device: options.budgets[device] for device in devices})
        stages._own(_names_devices=True)
    first_device(stages, None, shard=False)


def check_first_device(first: torch.device, given: torch.device, library: str) -> None:
    """The library's own collectives use both devices. NCCL hangs if they are the same on only some ranks."""
    if given.type != "cpu" and given != first:
        raise ValueError(
            f"{library} has given this rank {given}, but its model begins on {first}. Make {given} the first of its "
            "devices: of n ranks, rank r can take [r, r + n, ...]. A ModelParallel does so if it is given no devices, "
            "and no DataParallel around it."
        )


class _Reached(BaseException):
    """Ends a step at its first call of the model. It has the method's dotted name, and the arguments."""


class _FirstCall(Wrapper):
    def _invoke(self, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if leaves((args, kwargs)):
            raise _Reached(".".join([*path, method]), (args, kwargs))
        return method_of(descend(self._wrapped, path), method)(*args, **kwargs)


def needs_plan(stages: ModelParallel) -> bool:
    return stages._placer._needs_plan("__call__", True)


def plan_by_first_call(
    world: World, stages: ModelParallel, step: Callable[[Wrapper], Any], owner: nn.Module, batch: Any, *, local: bool
) -> None:
    """A step cannot be measured, as it logs. So start it on a stand-in for the model, to learn what it passes to that.

    What it has done by then to the `batch`, and to the `owner` of the model, is undone.
    """
    restore = saved_state(owner, "forward", batch, {CPU, stages._target_devices()[0]})
    try:
        step(_FirstCall(stages.module))
    except _Reached as reached:
        method, arguments = reached.args
    else:
        raise ValueError(f"The first step does not call the ModelParallel, so it cannot be planned. {GIVE_A_PLAN}")
    finally:
        restore()
    plan_alike(world, stages.module, stages._placer, method, arguments, local=local)


def joined_plan(plans: Mapping[str, Plan], rest: torch.device) -> Plan:
    """The plan of a module whose parts, by name, have these `plans`."""
    placement, recompute, cuts = {"": rest}, [], dict[str, Any]()
    for prefix, plan in plans.items():
        check_one_replica(plan)
        placement |= {f"{prefix}.{name}".rstrip("."): device for name, device in plan.placement.items()}
        recompute += [f"{prefix}.{name}".rstrip(".") for name in plan.recompute]
        cuts |= {f"{prefix}.{name}": devices for name, devices in plan.cuts.items()}
    return Plan(placement, recompute=recompute, cuts=cuts)
