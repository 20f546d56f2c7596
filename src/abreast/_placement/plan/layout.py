"""The part of a plan that decides how a model runs, and the checks of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from abreast._devices import Device, as_device


@dataclass(frozen=True)
class Layout:
    """The fields are `Plan`'s. `stages` has the devices of `placement`, in the order that the model reaches them."""

    placement: dict[str, torch.device]
    recompute: tuple[str, ...]
    stages: tuple[torch.device, ...]
    #: A row for each replica, with a device for each stage. The first row is `stages`.
    replica_devices: tuple[tuple[torch.device, ...], ...]
    microbatches: int
    cuts: dict[str, tuple[torch.device, ...]]

    @property
    def is_plain(self) -> bool:
        """Whether it is only stages, which is all that version 1 of the file can hold."""
        return len(self.replica_devices) == self.microbatches == 1 and not self.cuts

    def describe(self) -> str:
        """Such as "2 replicas of 2 stages, 8 micro-batches"."""
        parts = [f"{counted(len(self.replica_devices), 'replica')} of {counted(len(self.stages), 'stage')}"]
        parts += [f"{self.microbatches} micro-batches"] * (self.microbatches > 1)
        parts += [counted(len(self.cuts), "cut weight")] * bool(self.cuts)
        parts += [counted(len(self.recompute), "recomputed module")] * bool(self.recompute)
        return ", ".join(parts)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def is_count(value: Any) -> bool:
    """Whether `value` is a whole number from 1 up."""
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _device(device: Device, where: str) -> torch.device:
    try:
        found = as_device(device, present=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"The plan's {where} is wrong. {error}") from None
    if found.type == "meta":
        raise ValueError(f"The plan's {where} is 'meta', where nothing can run. Name a real device.")
    return found


def _listed(value: Any, what: str) -> list[Any]:
    if isinstance(value, (str, Mapping)) or not isinstance(value, Iterable):
        raise TypeError(f"A plan's {what}, but got {value!r}.")
    return list(value)


def _replica_devices(given: Any, stages: tuple[torch.device, ...]) -> tuple[tuple[torch.device, ...], ...]:
    what = "replica_devices has a list of devices for each replica, as in [[0, 1], [2, 3]]"
    rows = [[_device(x, "replica_devices") for x in _listed(row, what)] for row in _listed(given, what)]
    if not rows:
        return (stages,)
    shown, names = [list(map(str, row)) for row in rows], list(map(str, stages))
    if sorted(shown[0]) != sorted(names):
        raise ValueError(
            f"The plan's placement is that of the first replica, so replica_devices must begin with its devices, "
            f"{names}, but begins with {shown[0]}."
        )
    stage_of: dict[str, int] = {}
    for row in shown:
        if len(row) != len(stages):
            raise ValueError(f"Each replica needs a device for each of the stages {names}, but one has {row}.")
        for stage, device in enumerate(row):
            if stage_of.setdefault(device, stage) != stage:
                raise ValueError(f"The plan's replica_devices {shown} has '{device}' in two stages. Keep it in one.")
    return tuple(tuple(row[rows[0].index(device)] for device in stages) for row in rows)


def _cuts(given: Any) -> dict[str, tuple[torch.device, ...]]:
    what = "cuts maps the name of a weight to the devices of its parts, as in {'head.weight': [0, 1]}"
    if not isinstance(given, Mapping):
        raise TypeError(f"A plan's {what}, but got {given!r}.")
    cuts = {name: tuple(_device(x, f"cut of {name!r}") for x in _listed(row, what)) for name, row in given.items()}
    for name, devices in cuts.items():
        if len(devices) < 2:
            raise ValueError(
                f"The plan cuts {name!r} over {list(map(str, devices))}. Give two devices or more, or remove the cut."
            )
    return cuts


def checked_layout(
    placement: Mapping[str, Device],
    recompute: Iterable[str] = (),
    replica_devices: Iterable[Iterable[Device]] = (),
    microbatches: int = 1,
    cuts: Mapping[str, Iterable[Device]] | None = None,
    order: Iterable[torch.device] = (),
) -> Layout:
    """The layout for `Plan`'s arguments. The stages are in `order`, and those that it leaves out follow."""
    if not isinstance(placement, Mapping):
        raise TypeError(
            f"A plan maps names to devices, as in {{'encoder': 0, 'head': 'cpu'}}, but got {placement!r}. "
            "For a saved plan, use Plan.from_json(text)."
        )
    if not placement:
        raise ValueError("The plan is empty. Name at least one module, or {'': device} for the whole model.")
    if isinstance(recompute, str) or not isinstance(recompute, Iterable):
        raise TypeError(f"A plan's recompute is a list of module names, but got {recompute!r}.")
    recompute, cut = tuple(dict.fromkeys(recompute)), _cuts({} if cuts is None else cuts)
    if wrong := [name for name in (*placement, *recompute, *cut) if not isinstance(name, str)]:
        raise TypeError(f"A plan's names are strings, as named_modules() gives them, but got {wrong}.")
    if not is_count(microbatches):
        raise ValueError(f"A plan's microbatches is a whole number from 1 up, but got {microbatches!r}.")
    devices = {name: _device(device, f"entry for {name!r}") for name, device in placement.items()}
    stages = tuple(device for device in dict.fromkeys([*order, *devices.values()]) if device in devices.values())
    return Layout(devices, recompute, stages, _replica_devices(replica_devices, stages), microbatches, cut)
