"""Cuts the weights that a plan names over their devices, and puts the others together again."""

from __future__ import annotations

from functools import cache
from itertools import groupby

import torch
from torch import nn

from abreast import _torch
from abreast._placement.run import moving
from abreast._placement.run.placement import Placement
from abreast._split.parameters import Dealer, Dealt, deal, turn_into, whole
from abreast._split.partition import Partition, even


class Cutter(Dealer):
    """The devices of a cut weight's parts."""

    cuts_layers = True


@cache
def _layout(devices: tuple[torch.device, ...], rows: int) -> tuple[Cutter, Partition]:
    """A device that is listed several times in a row has one part, with the rows of all."""
    sizes = iter(even(rows, len(devices)).rows.values())
    runs = [(device, sum(next(sizes, 0) for _ in same)) for device, same in groupby(devices)]
    return _cutter(tuple(device for device, _ in runs)), Partition.of(enumerate(size for _, size in runs))


_cutter = cache(Cutter)


def cut_weights(placement: Placement) -> None:
    """Each parameter stays the same object. One on `meta` is cut once it has values."""
    for weight in placement.tensors.values():
        if id(weight) in placement.cuts and not weight.is_meta:
            cutter, partition = _layout(placement.cuts[id(weight)], len(weight))
            if not isinstance(weight, Dealt) or weight.group is not cutter or weight.partition is not partition:
                with moving.planning_lock, _torch.no_transforms():
                    turn_into(weight, deal(weight, cutter, partition))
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
        with moving.planning_lock, _torch.no_transforms():
            turn_into(weight, whole(weight, device))
