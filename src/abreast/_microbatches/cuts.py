"""Cuts the weights that a plan names over their devices, and puts the others together again."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.passes import call_hooks
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._placement.run import moving, routing
from abreast._placement.run.placement import Placement
from abreast._split.backward import PassiveTransform
from abreast._split.parameters import Dealer, Dealt, deal, turn_into, whole
from abreast._split.partition import Partition, even

_NO_MOMENT = (
    "The plan cuts {!r} over several devices, so there is no moment at which all of its gradient arrives. Remove its "
    "hook from register_post_accumulate_grad_hook, and do that work after backward."
)
_HOOK_LOST = (
    "A weight of shape {} got a gradient hook while it was cut over several devices. Its parts have been replaced, so "
    "that hook is gone. Register it again, or before the weight is cut."
)


class Cutter(Dealer):
    """The devices of a cut weight's parts."""

    cuts_layers = True


class CutSplit(PassiveTransform):
    """Runs the rules of cut weights in a call that splits no batch. `devices` are the plan's."""

    def __init__(self, devices: Collection[torch.device]) -> None:
        super().__init__()
        self._devices = devices

    def _staying(self, op: Op) -> Op:
        return routing.without_move(op, self._devices) if op.name in routing.CONVERSIONS else op

    def plain(self, op: Op) -> Any:
        return super().plain(self._staying(op))

    def shelled(self, op: Op) -> Any:
        return super().shelled(self._staying(op))

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        devices = self._devices
        return lambda: CutSplit(devices).active()


@cache
def _layout(devices: tuple[torch.device, ...], rows: int) -> tuple[Cutter, Partition]:
    """A device that is listed several times in a row has one part, with the rows of all."""
    sizes = iter(even(rows, len(devices)).rows.values())
    runs = [(device, sum(next(sizes, 0) for _ in same)) for device, same in groupby(devices)]
    return _cutter(tuple(device for device, _ in runs)), Partition.of(enumerate(size for _, size in runs))


_cutter = cache(Cutter)


def cut_weights(placement: Placement) -> None:
    """Each parameter stays the same object. One on `meta` is cut once it has values."""
    for name, weight in placement.tensors.items():
        if id(weight) in placement.cuts and not weight.is_meta:
            cutter, partition = _layout(placement.cuts[id(weight)], len(weight))
            if not isinstance(weight, Dealt) or weight.group is not cutter or weight.partition is not partition:
                with _torch.no_interception():
                    if len(_torch.hooks_of(weight)) > len(_torch.hook_table(weight) or ()):
                        raise RuntimeError(_NO_MOMENT.format(name))
                _replace(weight, partial(deal, weight, cutter, partition))
        elif isinstance(weight, Dealt):
            _join(weight, placement.device_of(weight))


def join_weights(model: nn.Module, device: torch.device) -> None:
    """Put each cut weight together on `device`."""
    for weight in model.parameters():
        if isinstance(weight, Dealt):
            _join(weight, device)


def _join(weight: Dealt, device: torch.device) -> None:
    if weight.group.cuts_layers:
        moving.note_moved([weight])
        _replace(weight, partial(whole, weight, device))


def _replace(weight: Tensor, make: Callable[[], Tensor]) -> None:
    """Have `weight` be `make()`. The gradient hooks that it got while it was whole stay in force."""
    with moving.planning_lock, _torch.no_transforms():
        with _torch.no_interception():
            hooks = _torch.hook_table(weight)
        if isinstance(weight, Dealt) and len(_torch.hooks_of(weight.pieces[0])) > (hooks is not None):
            warn_once(_HOOK_LOST.format(tuple(weight.shape)), category=UserWarning)
        turn_into(weight, make())
        if not isinstance(weight, Dealt):
            _torch.attach_leaf_hooks(weight)
        elif hooks is not None:
            is_trained = weight.requires_grad  # A frozen weight takes no hook, but may be trained later.
            weight.requires_grad_().register_hook(partial(_call_hooks, hooks))
            weight.requires_grad_(is_trained)


def _call_hooks(hooks: dict[int, Any], grad: Tensor) -> Tensor | None:
    new, is_changed = call_hooks(list(hooks.values()), grad)
    return new if is_changed else None
