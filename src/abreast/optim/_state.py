"""Checks that an optimizer's groups and state fit its parameters.

A fused kernel would run past the end of a tensor that is too small, and a formula would broadcast it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._kernels.memory import fill_their_memory, lacks_memory
from abreast._split.parameters import Dealt

Group = dict[str, Any]
States = Mapping[Tensor, dict[str, Any]]
#: The keys of a group that are no hyperparameters.
BOOKKEEPING = ("params", "param_names", "member", "members", "frozen", "stacked", "shared", "split")
_grad, _form = operator.attrgetter("grad"), operator.attrgetter("shape", "dtype", "device")


def member_groups(param_groups: list[Group]) -> Iterator[list[Group]]:
    """For each of the user's groups, what it became: one group, or a group for each member if it has a list."""
    start = 0
    while start < len(param_groups):
        size = max(1, param_groups[start].get("members", 1))
        yield param_groups[start : start + size]
        start += size


def stacks_of(group: Group) -> list[Tensor]:
    """The group's parameters, without those that all members share. `"shared"` lists the places of those."""
    shared = set(group.get("shared", ()))
    return [x for place, x in enumerate(group["params"]) if place not in shared] if shared else group["params"]


def check_group_count(saved: list[Group], own: list[Group], cause: Exception) -> None:
    """Say why the number of groups may differ, which torch's own error cannot know."""
    if len(saved) != len(own):
        raise ValueError(
            f"The optimizer's state cannot be loaded: its number of parameter groups is {len(saved)}, but this "
            f"optimizer's is {len(own)}. A list of values makes a group for each member. Make the optimizer as the "
            "saved one was made, for the same number of members, or start with a new optimizer."
        ) from cause


def check_loaded(param_groups: list[Group], states: States, keys: Sequence[str], names: Sequence[str]) -> None:
    """Raise unless loaded groups have the hyperparameters `keys`, and they and the state's tensors `names` fit."""
    if fault := next(filter(None, _faults_on_load(param_groups, states, keys, names)), None):
        raise ValueError(
            f"The optimizer's state cannot be loaded: {fault}. Load it into an optimizer of the same kind, for the "
            "same model and number of members, or start with a new optimizer."
        )


def _faults_on_load(
    param_groups: list[Group], states: States, keys: Sequence[str], names: Sequence[str]
) -> Iterator[str | None]:
    for group in param_groups:
        yield from (f"a group has no {key!r}" for key in keys if key not in group)
    for groups in member_groups(param_groups):
        yield _group_fault(groups)
        for parameter in groups[0]["params"]:
            if state := states.get(parameter):
                yield _shape_fault(parameter, state, names)
                if any(name in state for name in names):  # AMSGrad's third moment may start later.
                    yield from (f"a parameter has no {name!r}" for name in names[:2] if name not in state)


def check_step(param_groups: list[Group], states: States, names: Sequence[str], one_dtype: bool) -> None:
    """Raise unless all that a step will touch still fits. Parameters and state can be edited at any time."""
    for groups in member_groups(param_groups):
        fault = _group_fault(groups)
        parameters = groups[0]["params"]
        if Dealt in map(type, parameters):  # The rest is checked for each piece.
            faults = (_shape_fault(x, states.get(x, {}), names) for x in parameters if type(x) is Dealt)
            fault, parameters = (
                fault or next(filter(None, faults), None),
                [x for x in parameters if type(x) is not Dealt],
            )
        stepped = [parameter for parameter in parameters if parameter.grad is not None]
        own = [states.get(parameter, {}) for parameter in stepped]
        for parameter, state in () if _plainly_fit(stepped, own, names) else zip(stepped, own, strict=True):
            fault = fault or _shape_fault(parameter, state, names) or _step_fault(parameter, state, names, one_dtype)
        if fault:
            raise RuntimeError(
                f"The optimizer cannot step: {fault}. After a change to the parameters' shape, dtype or device, make "
                "a new optimizer and new gradients."
            )


def _plainly_fit(parameters: list[Tensor], states: list[dict[str, Any]], names: Sequence[str]) -> bool:
    """A quick test for the usual case, with no fault. A small ensemble's step is mostly checks, so it loops in C."""
    if torch.compiler.is_compiling():
        return False
    held = set().union(*states)
    buffers = [state.get(name) for name in names if name in held for state in states]
    steps: list[Any] = [state.get("step") for state in states if "step" in held]
    others: list[Any] = [*map(_grad, parameters), *buffers]
    if not fill_their_memory(parameters + others + steps):
        return False
    forms = list(map(_form, parameters))
    if any(map(Tensor.dim, steps)) and [step.shape for step in steps] != [shape[:1] for shape, _, _ in forms]:
        return False
    return list(map(_form, others)) == forms * (1 + len(held.intersection(names)))


def _group_fault(groups: list[Group]) -> str | None:
    """Why the values for each member, or the list of frozen members, do not fit the parameters."""
    first = groups[0]
    each, frozen = "members" in first, first.get("frozen")
    if not each and not frozen:
        return None
    if any(map(operator.itemgetter("params"), groups[1:])):
        return f"a group says that it is the first of {len(groups)} members' groups, but the next hold parameters too"
    for parameter in (first["params"][place] for place in (first.get("shared", ()) if each else ())):
        if parameter.grad is not None:
            return f"a parameter of shape {list(parameter.shape)} is shared and trains, so it needs a group of its own"
    for parameter in stacks_of(first):
        count = parameter.shape[0] if parameter.ndim else 0
        if each and count != len(groups):
            return f"the groups are for {len(groups)} members, but a parameter has shape {list(parameter.shape)}"
        if frozen and not 0 <= min(frozen) <= max(frozen) < count:
            return f"members {frozen} are frozen, but a parameter has shape {list(parameter.shape)}"
    return None


def _shape_fault(parameter: Tensor, state: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """Why the count of steps, or one of the tensors `names`, does not fit the parameter."""
    shape = parameter.shape
    for name in names:
        value = state.get(name)
        if value is None or (isinstance(value, Tensor) and value.shape == shape):
            continue
        if not isinstance(value, Tensor):
            return f"{name!r} must be a tensor, but is a {type(value).__name__}"
        # A complex parameter's own state is kept as pairs of reals.
        if not (parameter.is_complex() and not value.is_complex() and value.shape == (*shape, 2)):
            return f"{name!r} has shape {list(value.shape)}, but its parameter has shape {list(shape)}"
    step = state.get("step", 0)
    if not isinstance(step, Tensor):
        return None if step is None or isinstance(step, (int, float)) else f"'step' is a {type(step).__name__}"
    if step.ndim and step.shape != shape[:1]:
        return f"'step' has shape {list(step.shape)}, but its parameter has shape {list(shape)}"
    return None


def _step_fault(parameter: Tensor, state: Mapping[str, Any], names: Sequence[str], one_dtype: bool) -> str | None:
    """Checks devices, dtypes and memory. Loading does not, since the user may still move or convert the model."""
    grad: Any = parameter.grad
    if grad.shape != parameter.shape:
        return f"a gradient has shape {list(grad.shape)}, but its parameter has shape {list(parameter.shape)}"
    device, eager = parameter.device, not torch.compiler.is_compiling()
    for name, value in (("data", parameter), ("grad", grad), *[(name, state.get(name)) for name in (*names, "step")]):
        if not isinstance(value, Tensor):
            continue
        if value.device != device and name != "step":
            return f"{name!r} is on {value.device}, but its parameter is on {device}"
        if one_dtype and name in names and value.dtype != grad.dtype and value.dtype != grad.dtype.to_real():
            return f"{name!r} is {value.dtype}, but its parameter's gradient is {grad.dtype}"
        if value.layout is not torch.strided:
            if name not in ("data", "grad"):
                return f"{name!r} must be dense, but is {value.layout}"
        elif eager and lacks_memory(value):
            return f"the memory of {name!r} was freed or shrunk, for a parameter of shape {list(parameter.shape)}"
    return None
