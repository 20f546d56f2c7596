"""Warns when one of torch's tools that reparametrize a weight is given a whole stack, and so mixes the members."""

from __future__ import annotations

import inspect
import sys
import traceback
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from abreast._explain.report import warn_once
from abreast._members import registry
from abreast._state.modules import modules_of
from abreast._state.proxies import is_proxy, target_of

# The functions that register tensors on their argument `module`.
_NAMES: dict[Any, str] = {
    prune.BasePruningMethod.apply: "Pruning",
    prune.global_unstructured: "Pruning",
    WeightNorm.apply: "weight_norm",
    SpectralNorm.apply: "spectral_norm",
    parametrize.register_parametrization: "A parametrization",
}
_TOOLS = {inspect.unwrap(function).__code__: name for function, name in _NAMES.items()}


def _keeps_members_apart(frame: FrameType) -> bool:
    """A given mask does. So does a parametrization that only has a `forward`, which runs for each member."""
    if (parametrization := frame.f_locals.get("parametrization")) is not None:
        return not hasattr(parametrization, "right_inverse") and not parametrization.state_dict()
    return frame.f_locals.get("cls") in (prune.CustomFromMask, prune.Identity)


def on_registration(*_: Any) -> None:
    """A hook for each parameter and buffer that any module is given."""
    if torch.compiler.is_compiling() or not registry.any_ensemble():
        return
    for frame, _line in traceback.walk_stack(sys._getframe()):
        if frame.f_code in _TOOLS and not _keeps_members_apart(frame) and _holds_stacks(frame.f_locals["module"]):
            warn_once(
                f"{_TOOLS[frame.f_code]} is applied to a module of an Ensemble, whose tensors are [N, *shape], so a "
                "threshold or a norm mixes the members. Do it in a function that you pass to ensemble.apply, which "
                "sees each member's own modules, or do it before stacking.",
                category=UserWarning,
            )


def _holds_stacks(module: nn.Module) -> bool:
    own = modules_of(target_of(module) if is_proxy(module) else module)[0]
    return any(own is other for root in registry.roots() for other in modules_of(root))
