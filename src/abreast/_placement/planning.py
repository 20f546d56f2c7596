"""Makes the plan for a call: measures a step, and cuts the model to fit the devices' budgets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from abreast._devices import CPU, default_devices
from abreast._dispatch.interrupts import guarded
from abreast._dispatch.stack import suspended
from abreast._explain.report import warn_once
from abreast._placement.advice import does_not_fit
from abreast._placement.measure.allocations import nbytes_of
from abreast._placement.measure.measure import measure
from abreast._placement.measure.optimizers import MakeOptimizer
from abreast._placement.measure.step import Splitter, Step
from abreast._placement.plan.fitting import Fitter
from abreast._placement.plan.machine import Machine, Speeds
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.planner import Request, make_plan
from abreast._placement.plan.sizes import free_memory
from abreast._placement.run.batches import Arguments
from abreast._placement.run.moving import planning_lock
from abreast._state.tree import leaves


@dataclass(frozen=True)
class PlanOptions:
    """The options of `abreast.plan`. A budget of None stands for the memory that is free."""

    budgets: Mapping[torch.device, int | None]
    optimizer: MakeOptimizer | None
    recompute: bool
    headroom: float
    #: Here None leaves the number to the planner.
    replicas: int | None = 1
    microbatches: int | None = 1
    speeds: Speeds = Speeds()  # noqa: RUF009
    #: It comes from above, as this package does not know of split tensors.
    splitter: Splitter | None = None
    #: See `Request`.
    microbatches_may_change: bool = False

    def __post_init__(self) -> None:
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                f"optimizer is a callable from parameters to an optimizer, but got a {type(self.optimizer).__name__}. "
                "Pass a class, or something like functools.partial(torch.optim.SGD, momentum=0.9)."
            )
        if not isinstance(self.recompute, bool):
            raise TypeError(
                f"recompute is True or False, but got {self.recompute!r}. "
                "To choose the modules yourself, write Plan(placement, recompute=[...])."
            )
        if not isinstance(self.headroom, (int, float)) or not 0 <= self.headroom < 1:
            raise ValueError(f"headroom is the share of memory to leave free, such as 0.1, but got {self.headroom!r}.")


class Planned(NamedTuple):
    """The result of `plan_call`."""

    plan: Plan
    #: With every budget filled in. A later plan must reuse these, as the optimizer's state then uses the free memory.
    options: PlanOptions
    #: Whether the call had a backward pass to measure. `generate` has none.
    has_backward: bool
    #: Whether training did not fit, so that the plan is for inference alone.
    is_inference: bool


def _machine(model: nn.Module, arguments: Arguments, options: PlanOptions) -> Machine:
    tensors = leaves(arguments)
    ours = Counter[torch.device]()  # The plan counts these tensors, so their memory is part of the budget.
    gradients = (parameter.grad for parameter in model.parameters() if parameter.grad is not None)
    for tensor in (*model.parameters(), *model.buffers(), *gradients, *tensors):
        ours[tensor.device] += nbytes_of(tensor)
    budgets = {d: free_memory(d) + ours[d] if size is None else size for d, size in options.budgets.items()}
    first = next(iter(budgets))
    # Arguments on `meta`, or for another machine, do not show where the real arguments will be.
    is_example = not tensors or tensors[0].is_meta or (first != CPU and first not in default_devices())
    return Machine(budgets, options.headroom, first if is_example else tensors[0].device, options.speeds)


@guarded
def plan_call(model: nn.Module, method: str, arguments: Arguments, options: PlanOptions) -> Planned:
    """Plan for a call of `method`, a dotted name such as "encoder.__call__"."""
    if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
        raise ValueError(
            f"The lazy parameter {lazy[0]!r} has no shape yet, so its memory is unknown. "
            "Call the model once on a small batch, then plan."
        )
    trains, grad_enabled = any(p.requires_grad for p in model.parameters()), torch.is_grad_enabled()
    is_validation = trains and not model.training and not grad_enabled
    with planning_lock, suspended(), torch.inference_mode(False):
        machine = _machine(model, arguments, options)
        device = next((device for device in machine.budgets if device != CPU), CPU)
        request = Request(options.replicas, options.microbatches, options.recompute, options.microbatches_may_change)
        pieces = (options.replicas or len(machine.fastest())) * (options.microbatches or 1)
        step = Step(model, method, arguments, device, options.optimizer, is_validation)
        if pieces > 1:
            is_optional = options.microbatches_may_change or options.replicas is options.microbatches is None
            step = replace(step, splitter=options.splitter, may_stay_whole=is_optional)
        try:
            profile = measure(step)
        except RuntimeError:  # Without gradients, code may write in place where autograd would not let it.
            if grad_enabled:
                raise
            profile = None
        plan = None if profile is None else make_plan(fitter := Fitter(profile, machine), request)
        if profile is None or (plan is None and trains and not (grad_enabled and profile.has_backward)):
            step = replace(step, is_validation=False, is_inference=True)
            profile = measure(step)
            plan = make_plan(fitter := Fitter(profile, machine), request)
        if plan is None:
            raise does_not_fit(step, fitter, request)
    if profile.not_in_pieces and options.replicas is None:
        warn_once(
            f"The plan has no replicas and no micro-batches, as pieces of the batch failed: {profile.not_in_pieces}"
        )
    if step.not_restored:
        message = (
            f"abreast ran {type(model).__name__} to measure it, and could not undo what that may have done to "
            f"{', '.join(sorted(step.not_restored))}. Keep such state in an attribute of the model, or give "
            "ModelParallel a plan, which needs no measuring."
        )
        warn_once(message, category=RuntimeWarning)
    return Planned(plan, replace(options, budgets=machine.budgets), profile.has_backward, step.is_inference)
