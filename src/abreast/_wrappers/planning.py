"""`abreast.plan`: measure a step, then plan for it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from abreast._devices import CPU, Device, as_devices
from abreast._microbatches.probe import run_split
from abreast._placement.measure.optimizers import MakeOptimizer
from abreast._placement.plan.layout import checked_layout, is_count
from abreast._placement.plan.machine import Speeds
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.sizes import Memory, given_budgets
from abreast._placement.planning import PlanOptions, plan_call
from abreast._wrappers.base import unwrap
from abreast._wrappers.multi_device import MultiDeviceWrapper


def plan_options(
    devices: Iterable[Device] | None,
    memory: Memory | None,
    *,
    present: bool,
    optimizer: MakeOptimizer | None,
    recompute: bool,
    headroom: float,
    replicas: int | Literal["auto"] = 1,
    microbatches: int | None = 1,
    speeds: Mapping[str, float] | None = None,
) -> PlanOptions:
    """The user's options, checked. If `microbatches` is None, `replicas="auto"` chooses it, and otherwise it is 1.

    With one replica they stay out of the plan, since the wrapper may change them later.
    """
    if not (is_auto := isinstance(replicas, str) and replicas == "auto") and not is_count(replicas):
        raise ValueError(f"replicas is a whole number from 1 up, or 'auto', but got {replicas!r}.")
    if microbatches is not None and not is_count(microbatches):
        raise ValueError(f"microbatches is a whole number from 1 up, but got {microbatches!r}.")
    listed = None if devices is None else as_devices(devices, present=present)
    budgets = given_budgets(listed, memory, present=present)
    count = None if is_auto else int(replicas)
    if count is not None and count > len(listed or budgets) and list(budgets) != [CPU]:
        raise ValueError(
            f"replicas={count} needs {count} devices or more, but there are only {list(map(str, listed or budgets))}. "
            "Pass fewer replicas or more devices; a device may be repeated."
        )
    microbatches = microbatches or (None if is_auto else 1)
    options = PlanOptions(budgets, optimizer, recompute, headroom, count, microbatches, Speeds.of(speeds), run_split)
    return replace(options, microbatches_may_change=count == 1)


def replicated(plan: Plan, replicas: int, devices: Iterable[torch.device]) -> Plan:
    """`plan` with so many replicas, of which the new ones are on those of `devices` that it does not use."""
    if plan.replicas == replicas:
        return plan
    if plan.replicas > 1:
        raise ValueError(f"The plan has {plan.replicas} replicas, but replicas={replicas}. Pass only the plan.")
    stages, free = plan.devices, list(devices)
    for device in stages:
        if device in free:
            free.remove(device)
    # Replicas share the CPU, as there is only one.
    wanted = [device for _ in range(replicas - 1) for device in stages if device != CPU]
    spare = [device for device in free if device != CPU]
    if len(spare) < len(wanted):
        raise ValueError(
            f"replicas={replicas} needs {len(wanted)} devices besides the plan's {list(map(str, stages))}, but there "
            f"are only {list(map(str, spare))}. Pass fewer replicas, or more devices."
        )
    rows = [stages, *([CPU if device == CPU else spare.pop(0) for device in stages] for _ in range(replicas - 1))]
    return Plan._of(checked_layout(plan.placement, plan.recompute, rows, plan.microbatches, plan.cuts, stages))


def plan(
    module: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    devices: Iterable[Device] | None = None,
    memory: Memory | None = None,
    optimizer: MakeOptimizer | None = torch.optim.Adam,
    recompute: bool = False,
    headroom: float = 0.1,
    method: str = "forward",
    replicas: int | Literal["auto"] = 1,
    microbatches: int | None = None,
    speeds: Mapping[str, float] | None = None,
) -> Plan:
    """Measure one step of `module`, without allocating it, and decide which device holds which layers.

    The step is a training step if any parameter requires a gradient. It is measured under the caller's autocast, and
    leaves no mark on the model or on random state. It budgets for gradients that are already there, as when they
    accumulate. Under `no_grad` or `inference_mode`, if training fits no plan, the plan is for inference alone.

    Args:
        module: The model. It and the arguments may be on `meta`.
        args: The tuple of positional arguments of the largest call to come. A lone tensor will do.
        kwargs: Its keyword arguments.
        devices: The devices, in order. By default those that `memory` names, or else all of the accelerator's.
            They need not be on this machine, if `memory` is given.
        memory: One size, or a mapping from device to size: bytes, or text such as "12GB" or "11.5 GiB".
            By default, what is free.
        optimizer: Any callable from parameters to an optimizer, to budget for its state and its step; or None.
        recompute: Whether modules may be computed again in backward, if the step does not fit otherwise.
        headroom: The share of each device to leave free, for kernels' workspace and for fragmentation.
        method: The method to measure, such as "training_step" or "encoder.forward".
        replicas: How many copies of the stages to run, each on part of the batch. With "auto" the planner chooses the
            replicas, the stages, the micro-batches and what to recompute, for the least predicted time of a step.
        microbatches: Into how many parts each replica splits its rows. By default 1, or the choice of "auto".
        speeds: The rates per second behind the predicted times: some of `{"flops": 10e12, "memory": 400e9,
            "link": 25e9, "kernels": 100e3}`. "memory" and "link" count bytes.

    Raises:
        torch.OutOfMemoryError: Nothing fits. The message says what would.
    """
    module = module.module if isinstance(module, MultiDeviceWrapper) else unwrap(module)
    if not isinstance(module, nn.Module):
        raise TypeError(f"abreast.plan measures an nn.Module, but got {module!r}. Pass an instance of your model.")
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs, (Mapping, type(None))):
        raise TypeError(
            f"Expected a tuple of arguments and a dict of keywords, but got {type(args).__name__} and "
            f"{type(kwargs).__name__}. Write plan(model, (x, y)), or plan(model, (), batch) for keywords only."
        )
    if not callable(operator.attrgetter(method)(module)):
        raise TypeError(f"{method!r} is not a method of {type(module).__name__}. Name the one that a step calls.")
    options = plan_options(
        devices,
        memory,
        present=False,
        optimizer=optimizer,
        recompute=recompute,
        headroom=headroom,
        replicas=replicas,
        microbatches=microbatches,
        speeds=speeds,
    )
    options = replace(options, microbatches_may_change=False)
    owner, dot, name = method.rpartition(".")
    method = f"{owner}{dot}__call__" if name == "forward" else method
    return plan_call(module, method, (tuple(args), dict(kwargs or {})), options).plan
