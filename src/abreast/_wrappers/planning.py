"""`abreast.plan`: measure a step, then plan for it."""

from __future__ import annotations

import operator
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from abreast._devices import Device, default_devices
from abreast._dispatch.interrupts import guarded
from abreast._dispatch.transform import suspended
from abreast._explain.report import warn_once
from abreast._placement.measure.advice import does_not_fit
from abreast._placement.measure.allocations import nbytes_of
from abreast._placement.measure.measure import measure
from abreast._placement.measure.optimizers import MakeOptimizer
from abreast._placement.measure.step import Step
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.planner import Machine, make_plan
from abreast._placement.plan.profile import Profile
from abreast._placement.plan.sizes import Memory, free_memory, given_budgets
from abreast._placement.run import batches
from abreast._state.tree import leaves
from abreast._wrappers.base import unwrap
from abreast._wrappers.multi_device import MultiDeviceWrapper

#: Held while a plan is made. Measuring borrows the process's random state and warning filters.
planning = threading.RLock()


class Outcome(NamedTuple):
    """A plan, whether the call had a backward pass to measure, and whether the plan leaves no room for training."""

    plan: Plan
    has_backward: bool
    is_inference: bool


@dataclass(frozen=True)
class Request:
    """All that planning needs to know, apart from the model and the call. A budget of None is whatever is free."""

    budgets: Mapping[torch.device, int | None]
    optimizer: MakeOptimizer | None
    recompute: bool
    headroom: float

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

    def _machine(self, model: nn.Module, arguments: batches.Arguments) -> Machine:
        tensors = leaves(arguments)
        ours = Counter[torch.device]()  # The plan counts these, so their memory is as good as free.
        gradients = (parameter.grad for parameter in model.parameters() if parameter.grad is not None)
        for tensor in (*model.parameters(), *model.buffers(), *gradients, *tensors):
            ours[tensor.device] += nbytes_of(tensor)
        budgets = {d: free_memory(d) + ours[d] if size is None else size for d, size in self.budgets.items()}
        first = next(iter(budgets))
        # Arguments that only stand for the real ones say nothing of where those will be.
        is_sketch = not tensors or tensors[0].is_meta or (first.type != "cpu" and first not in default_devices())
        return Machine(budgets, self.headroom, first if is_sketch else tensors[0].device)

    @guarded
    def plan(self, model: nn.Module, method: str, arguments: batches.Arguments) -> Outcome:
        """The plan for a call of `method`, a dotted name."""
        if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
            raise ValueError(
                f"The lazy parameter {lazy[0]!r} has no shape yet, so its memory is unknown. "
                "Call the model once on a small batch, then plan."
            )
        trains, is_recording = any(p.requires_grad for p in model.parameters()), torch.is_grad_enabled()
        is_validation = trains and not model.training and not is_recording
        with planning, suspended(), torch.inference_mode(False):
            machine = self._machine(model, arguments)
            device = next((device for device in machine.budgets if device.type != "cpu"), torch.device("cpu"))
            step = Step(model, method, arguments, device, self.optimizer, is_validation)
            try:
                profile = measure(step)
            except RuntimeError:  # Without gradients, code may write in place where autograd would not let it.
                if is_recording:
                    raise
                profile = None
            found = None if profile is None else self._fitted(step, profile, machine)
            if profile is None or (found is None and trains and not (is_recording and profile.has_backward)):
                step = replace(step, switch_to_training=False, is_inference=True)
                profile = measure(step)
                found = self._fitted(step, profile, machine)
            if found is None:
                raise does_not_fit(step, profile, machine, self.recompute, _made_for(step, profile))
        if step.marks:
            message = (
                f"abreast ran {type(model).__name__} to measure it, and could not undo what that may have done to "
                f"{', '.join(sorted(step.marks))}. Keep such state in an attribute of the model, or give "
                "ModelParallel a plan, which needs no measuring."
            )
            warn_once(message, category=RuntimeWarning)
        return Outcome(found, profile.has_backward, step.is_inference)

    def _fitted(self, step: Step, profile: Profile, machine: Machine) -> Plan | None:
        made_for, elements = _made_for(step, profile), batches.elements_of(step.arguments)
        return make_plan(profile, machine, recompute=self.recompute, made_for=made_for, input_elements=elements)


def _made_for(step: Step, profile: Profile) -> str:
    called = type(step.model).__name__ + f".{step.method}".removesuffix(".__call__")
    return f"{'training' if profile.has_backward else 'running'} {called}({batches.describe(step.arguments)})"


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
    request = Request(given_budgets(devices, memory, present=False), optimizer, recompute, headroom)
    owner, dot, name = method.rpartition(".")
    method = f"{owner}{dot}__call__" if name == "forward" else method
    return request.plan(module, method, (tuple(args), dict(kwargs or {}))).plan
