"""One BatchNorm that all members use.

It does not read its statistics while it updates them. So each member may update a copy, and the updates can be put in
order afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._members.objects import PerMember
from abreast._members.trunks import shared_names
from abreast._stacked.tensor import stack_of
from abreast._state.modules import State

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def is_updating(module: nn.Module) -> bool:
    """Whether `module` is a stock BatchNorm that would update its statistics."""
    return (
        type(module).forward is _torch.BatchNorm.forward
        and bool(module.training)
        and not _torch.in_func_transform()
        and all(module._buffers.get(name) is not None for name in STATISTICS)
    )


def update_in_turn(norm: Any, momentum: Any, own: list[Tensor]) -> None:
    """Give BatchNorm the statistics that it would have after one member's updates had followed another's."""
    *stacks, tracked = own
    count, before = len(tracked), norm.num_batches_tracked
    calls = tracked[0] - before
    total = before + count * calls
    for name, stack in zip(STATISTICS, stacks, strict=False):
        start = _torch.data_of(getattr(norm, name))
        if momentum is None:
            mean = (before * start + (tracked[0] * stack - before * start).sum(0)) / total.clamp(min=1)
            start.copy_(torch.where(calls > 0, mean, start))
        else:
            decay = (1 - momentum) ** calls.to(stack.dtype)
            later = torch.arange(count - 1, -1, -1, device=stack.device)
            start.copy_(decay**count * start + ((decay**later).unsqueeze(1) * (stack - decay * start)).sum(0))
    before.copy_(total)


class SharedNorms:
    """Gives a fused call copies of the statistics of the BatchNorms in an ensemble's trunk.

    The copies are plain, so a layer whose input is the same for all runs once. Any other input makes them stacked.
    """

    def __init__(self, modules: Sequence[nn.Module], states: Sequence[State]) -> None:
        self._norms: list[tuple[nn.Module, list[Tensor]]] = []
        #: See `Binding`.
        self.copies: list[Tensor] = []
        self.momenta: dict[int, Any] = {}
        for module, state in zip(modules, states, strict=True):
            is_shared = is_updating(module) and set(STATISTICS) <= set(shared_names(module))
            if is_shared and not isinstance(state["momentum"], PerMember):
                own = [state["_buffers"][name] for name in STATISTICS]
                # If another layer has the same statistics, using this one diverges.
                if self.momenta.keys().isdisjoint(map(id, own)):
                    copies = [x.clone() for x in own]
                    state["_buffers"].update(zip(STATISTICS, copies, strict=True))
                    self._norms.append((module, copies))
                    self.copies += copies
                    self.momenta.update(dict.fromkeys(map(id, (*own, *copies)), state["momentum"]))

    def keep(self, count: int) -> None:
        for module, copies in self._norms:
            update_in_turn(module, self.momenta[id(copies[0])], [stack_of(x, count) for x in copies])
