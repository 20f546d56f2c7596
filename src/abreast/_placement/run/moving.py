"""What follows a weight to its device: memory for one that was built on `meta`, and an optimizer's state."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._devices import send
from abreast._ops.operands import map_operands

_moved = WeakIdKeyDictionary()
_settled: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def materialize(tensor: Tensor, device: torch.device) -> None:
    """Give a tensor on `meta` uninitialized memory. It stays the same object, so ties and optimizers hold."""
    with torch.inference_mode(False):
        real = torch.empty_like(tensor, device=device)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    real.__class__ = type(tensor)
    torch.utils.swap_tensors(tensor, real)
    bring_optimizer_state([tensor])


@_torch.run_while_tracing
def _has_moved(*ids: int) -> bool:
    return not set(ids).isdisjoint(map(id, _moved))


def _settle(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # Every optimizer of the process comes here, and what follows would break a compiled step's graph.
    if torch.compiler.is_compiling() and not _has_moved(*[id(p) for g in optimizer.param_groups for p in g["params"]]):
        return
    if optimizer in _settled:
        return
    _settled.add(optimizer)
    for group in optimizer.param_groups:
        keeps_step_on_host = not (group.get("fused") or group.get("capturable"))
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {}) if parameter in _moved else {}
            for key, value in state.items():
                if key != "step" or not keeps_step_on_host:
                    state[key] = map_operands(lambda x, to=parameter.device: send(x, to), value)  # type: ignore[misc]


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_settle)


def bring_optimizer_state(parameters: Iterable[Tensor]) -> None:
    """These have changed device. Have any optimizer that already has state for them move it, at its next step.

    That is Adagrad from the start, and any optimizer that was resumed before the model's first call.
    """
    _install()
    _moved.update((parameter, None) for parameter in parameters)
    _settled.clear()
