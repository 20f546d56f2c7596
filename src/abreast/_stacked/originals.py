"""Catches the optimizer that was given the original members, which an ensemble no longer uses."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

# From each ensemble's module that no optimizer has stepped yet to the members that it was made from.
_untrained: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Parameter]]] = weakref.WeakKeyDictionary()


def watch(stacked: nn.Module, members: Sequence[nn.Module]) -> None:
    _install()
    _untrained[stacked] = [weakref.ref(parameter) for member in members for parameter in member.parameters()]


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not _untrained or torch.compiler.is_compiling():
        return
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for stacked, references in list(_untrained.items()):
        originals = [parameter for reference in references if (parameter := reference()) is not None]
        used = not originals or any(parameter.grad is not None for parameter in originals)
        if used or any(id(parameter) in held for parameter in stacked.parameters()):
            del _untrained[stacked]
        elif any(id(p) in held for p in originals) and any(p.grad is not None for p in stacked.parameters()):
            raise RuntimeError(
                "This optimizer holds the parameters of the original members, which have no gradients: an Ensemble "
                "copies its members, and trains the copies. Make the optimizer from ensemble.parameters()."
            )
