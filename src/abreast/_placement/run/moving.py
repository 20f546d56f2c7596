"""Puts a model's weights where its plan says. An optimizer's state follows."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._devices import move, send
from abreast._dispatch.shell import Shell
from abreast._ops.operands import map_operands
from abreast._placement.plan.plan import Plan
from abreast._placement.run.placement import Placement
from abreast._state import flat_weights

#: Held while weights move, and while a plan is made, because measuring uses the process's random generators.
planning_lock = threading.RLock()

# The parameters that have changed device, and the optimizers that have moved their state since the last such change.
_moved = WeakIdKeyDictionary()
_up_to_date: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def move_weights(model: nn.Module, plan: Plan) -> Placement:
    """Move each parameter and buffer that is not on its device. `cut_weights` sees to those that are or were cut."""
    placement = Placement(plan, model)

    def where(tensor: Tensor) -> torch.device:
        # A plain tensor in a parameter's place is the caller's own, which `functional_call` has put there.
        is_callers = id(tensor) in placement.parameters and not isinstance(tensor, nn.Parameter)
        is_cut = id(tensor) in placement.cuts or isinstance(tensor, Shell)
        return tensor.device if tensor.is_meta or is_callers or is_cut else placement.device_of(tensor)

    misplaced = [x for x in placement.tensors.values() if placement.device_of(x) != x.device != where(x)]
    if not misplaced:
        return placement
    if _torch.in_ddp_forward() and any(tensor.requires_grad for tensor in misplaced):
        raise RuntimeError(
            "The plan would move parameters that DistributedDataParallel already tracks, which would then stop "
            "averaging their gradients. Give ModelParallel a plan, or call it once, before you wrap it."
        )
    note_moved(x for x in misplaced if id(x) in placement.parameters)
    flat_weights.install()  # Moving an RNN flattens it.
    with planning_lock, _torch.no_transforms(), torch.inference_mode(False):
        move(model, where)
    return Placement(plan, model)  # Buffers are new objects now.


def require_data(tensors: Mapping[str, Tensor]) -> None:
    """Raise if any of a model's `tensors` is on `meta`."""
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise RuntimeError(
            f"{len(empty)} of the model's tensors, such as {empty[:3]}, are still on 'meta'. Load them with "
            "load_state_dict. A buffer that is not in the state dict must be assigned, or built on the CPU."
        )


@_torch.run_while_tracing
def _has_moved(*ids: int) -> bool:
    return not set(ids).isdisjoint(map(id, _moved))


def _move_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # This hook runs for every optimizer. Return early in a compiled step, because the code below breaks its graph.
    if torch.compiler.is_compiling() and not _has_moved(*[id(p) for g in optimizer.param_groups for p in g["params"]]):
        return
    if optimizer in _up_to_date:
        return
    _up_to_date.add(optimizer)
    for group in optimizer.param_groups:
        keeps_step_on_host = not (group.get("fused") or group.get("capturable"))
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {}) if parameter in _moved else {}
            for key, value in state.items():
                if key != "step" or not keeps_step_on_host:
                    state[key] = map_operands(lambda x, to=parameter.device: send(x, to), value)  # type: ignore[misc]


def note_moved(parameters: Iterable[Tensor]) -> None:
    """Have each optimizer move its state for these parameters to their new devices, at its next step.

    Adagrad has state before the model's first call, and so does an optimizer that was loaded from a checkpoint.
    """
    _torch.before_optimizer_step(_move_state)
    _moved.update((parameter, None) for parameter in parameters)
    _up_to_date.clear()
