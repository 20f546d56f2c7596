"""`abreast.plan`: measure a step, then plan for it."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from abreast._core.call import suspended
from abreast._core.devices import Device, default_devices
from abreast._core.tree import leaves
from abreast._placement import batches
from abreast._placement.advice import does_not_fit
from abreast._placement.measure import Step, measure
from abreast._placement.optimizers import MakeOptimizer
from abreast._placement.plan import Plan
from abreast._placement.planner import Machine, make_plan
from abreast._placement.sizes import Memory, free_memory, given_budgets
from abreast._wrappers.base import unwrap
from abreast._wrappers.spread import Spread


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
            ours[tensor.device] += tensor.numel() * tensor.element_size()
        budgets = {d: free_memory(d) + ours[d] if size is None else size for d, size in self.budgets.items()}
        first = next(iter(budgets))
        # Arguments that only stand for the real ones say nothing of where those will be.
        is_sketch = not tensors or tensors[0].is_meta or (first.type != "cpu" and first not in default_devices())
        return Machine(budgets, self.headroom, first if is_sketch else tensors[0].device)

    def plan(self, model: nn.Module, method: str, arguments: batches.Arguments) -> tuple[Plan, bool]:
        """The plan for a call of `method`, a dotted name, and whether that call had a backward pass to measure."""
        if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
            raise ValueError(
                f"The lazy parameter {lazy[0]!r} has no shape yet, so its memory is unknown. "
                "Call the model once on a small batch, then plan."
            )
        trains = any(parameter.requires_grad for parameter in model.parameters())
        is_validation = trains and not model.training and not torch.is_grad_enabled()
        with suspended(), torch.inference_mode(False):
            machine = self._machine(model, arguments)
            device = next((device for device in machine.budgets if device.type != "cpu"), torch.device("cpu"))
            find = operator.attrgetter(method)
            step = Step(model, lambda *a, **k: find(model)(*a, **k), arguments, device, self.optimizer, is_validation)
            profile = measure(step)
            called = type(model).__name__ + f".{method}".removesuffix(".__call__")
            made_for = f"{'training' if profile.has_backward else 'running'} {called}({batches.describe(arguments)})"
            elements = batches.elements_of(arguments)
            found = make_plan(profile, machine, recompute=self.recompute, made_for=made_for, input_elements=elements)
            if found is None:
                raise does_not_fit(step, profile, machine, self.recompute, made_for)
        return found, profile.has_backward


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
    leaves no mark on the model or on random state.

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
    module = module.module if isinstance(module, Spread) else unwrap(module)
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
    return request.plan(module, method, (tuple(args), dict(kwargs or {})))[0]
