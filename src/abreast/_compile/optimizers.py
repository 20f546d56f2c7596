"""An optimizer's step in a recording, where its hyperparameters are tensors, so that a new rate needs no new graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import _torch, optim
from abreast._compile.obstacles import Obstacle
from abreast._devices import send
from abreast._split.parameters import Dealt, blocks_of
from abreast.optim._base import MemberOptimizer, Update
from abreast.optim._population import listeners
from abreast.optim._state import Group, member_groups
from abreast.optim._values import Operand, precise_dtype

# For each step of torch's that can be recorded, the optimizer of abreast's that has its formula.
_FORMULAS: dict[Any, type[MemberOptimizer]] = {
    inspect.unwrap(torch.optim.Adam.step): optim.Adam,
    inspect.unwrap(torch.optim.SGD.step): optim.SGD,
}
# Schedulers keep these in the groups. No step reads them, and they change when members are selected.
_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
#: The code of those steps. They read their count of steps, which the formulas do not.
STOCK_STEPS = frozenset(id(step.__code__) for step in _FORMULAS)


def _meet_call(method: str) -> None:
    """Tell the observer, if one is running. It does not look into abreast's own code."""
    for mode in _torch.mode_stacks()[1]:
        if isinstance(mode, _torch.WatchingMode) and hasattr(mode, "_meet"):
            mode._meet(Obstacle(f"it calls {method}", "call"))


listeners.append(_meet_call)


def numbers_of(optimizer: Optimizer) -> Collection[str] | None:
    """The names of the optimizer's numeric hyperparameters. None if its step cannot be recorded."""
    step = inspect.unwrap(type(optimizer).step)
    if any(p.dtype.itemsize < 4 for group in optimizer.param_groups for p in group["params"]):
        return None  # In half precision, a tensor cannot hold a beta of 0.999.
    if step is inspect.unwrap(MemberOptimizer.step):
        return (*optimizer._numbers, *_OF_SCHEDULERS)  # type: ignore[attr-defined]
    is_special = hasattr(optimizer, "found_inf") or any(g.get("differentiable") for g in optimizer.param_groups)
    return _FORMULAS[step]._numbers if step in _FORMULAS and not is_special else None


def keep_counts_on_devices(optimizer: Optimizer) -> None:
    """Torch's Adam counts steps on the CPU. A graph counts beside the parameter, as Adam does with `capturable`."""
    for parameter, state in optimizer.state.items():
        if isinstance(step := state.get("step"), Tensor) and step.device != parameter.device:
            state["step"] = step.to(parameter.device)


class Hyperparameters:
    """The `tensors` that a graph reads in place of the numbers in optimizers' groups."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        # For each tensor: the groups and the name that it is read from, and the values that it holds.
        self._sources: list[tuple[list[Group], str]] = []
        self._values: list[list[Any]] = []
        self._without_momentum: list[Group] = []

    def _operand(self, groups: list[Group], device: torch.device, name: str) -> Operand:
        values = [group[name] for group in groups]
        if any(isinstance(x, Tensor) for value in values for x in (value if name == "betas" else [value])):
            if len(values) > 1 or name == "betas":
                raise Obstacle(f"the optimizer's {name} is a tensor")
            return values[0].to(device).squeeze()
        if name == "momentum" and not any(values):  # Then there is no buffer.
            self._without_momentum += groups
            return 0.0
        with _torch.no_dispatch_modes():
            self.tensors.append(tensor := torch.tensor(values, dtype=precise_dtype(device), device=device))
        self._sources.append((groups, name))
        self._values.append(values)
        operand = tensor if len(groups) > 1 else tensor[0]
        return operand.unbind(-1) if name == "betas" else operand

    def refresh(self) -> bool:
        """Copy the groups' present values to the tensors. False if those need another graph."""
        for position, (groups, name) in enumerate(self._sources):
            values = [group[name] for group in groups]
            if values != self._values[position] or name == "betas":
                tensor = self.tensors[position]
                try:
                    new = torch.tensor(values, dtype=tensor.dtype, device="cpu")
                except (TypeError, ValueError, RuntimeError):  # The eager step says what is wrong with them.
                    return False
                if new.shape != tensor.shape or (name == "momentum" and not any(values)):
                    return False
                tensor.copy_(new, non_blocking=True)
                self._values[position] = values
        return not any(group["momentum"] for group in self._without_momentum)

    def step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A hook before a step that is being recorded. Returns the step's arguments, with a stand-in for `self`."""
        stand_in: Any = object.__new__(type(optimizer))
        vars(stand_in).update(vars(optimizer))
        if isinstance(optimizer, MemberOptimizer):
            stand_in._operand = self._operand
            return (stand_in, *args[1:]), kwargs
        formula = object.__new__(_FORMULAS[inspect.unwrap(type(optimizer).step)])
        closure, stand_in.param_groups = args[1] if len(args) > 1 else kwargs.get("closure"), []
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.no_grad():
            for (group,) in member_groups(optimizer.param_groups):
                batches: dict[Any, list[Update]] = {}
                for parameter in (each for each in group["params"] if each.grad is not None):
                    for update in _updates(parameter, optimizer.state.get(parameter, {})):
                        batches.setdefault(update.parameter.device, []).append(update)
                for device, work in batches.items():
                    counts = [item.state.get("step") for item in work]
                    formula._update(work, group, functools.partial(self._operand, [group], device))
                    for count, item in zip(counts, work, strict=True):
                        if count is not None and count is not item.state["step"]:  # The formula counts in float32.
                            count.copy_(item.state["step"])
        return (stand_in, lambda: loss), {}


def _updates(parameter: Any, state: dict[str, Any]) -> Iterator[Update]:
    """A step of torch's for each plain piece of `parameter`. The first piece's count of steps is the state's own."""
    for place, ((_, piece), (_, grad)) in enumerate(zip(blocks_of(parameter), blocks_of(parameter.grad), strict=True)):
        own = {name: x.pieces[place] if isinstance(x, Dealt) else x for name, x in state.items()}
        if place and isinstance(own.get("step"), Tensor):
            own["step"] = send(own["step"], piece.device, copy=True)
        # The formula of SGD adds a count of steps to the state, which torch's has no use for.
        if own.get("momentum_buffer") is not None:  # On the CPU, it would bar a CUDA graph.
            own.setdefault("step", torch.ones((), dtype=torch.float32, device=piece.device))
        real = [torch.view_as_real(x) if x.is_complex() else x for x in (piece, grad)]
        yield Update(real[0], real[1], own, None)
