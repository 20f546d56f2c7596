"""Makes a plan from a profile and the devices' budgets. Nothing here touches a model or a device."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from abreast._placement.plan.estimate import Estimate, Load
from abreast._placement.plan.layout import checked_layout
from abreast._placement.plan.peaks import Peaks, traffic
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.profile import Profile
from abreast._placement.plan.recompute import candidate_lists, parents, with_recomputation
from abreast._placement.plan.stages import Fits, can_fit, partition

# Orders of magnitude, which only break ties: a GPU does 10 TFLOP/s, a link 10 GB/s, and a CPU is far slower.
_FLOPS_PER_BYTE_SENT = 1000
_CPU_SPEED = 0.02


@dataclass(frozen=True)
class Machine:
    """Each device's memory in bytes, in order, and the share of it to leave free. Results go to `caller`."""

    budgets: Mapping[torch.device, int]
    headroom: float
    caller: torch.device | None

    def usable(self, device: torch.device) -> float:
        return self.budgets[device] * (1 - self.headroom)


def _orders(machine: Machine) -> Iterator[tuple[torch.device, ...]]:
    """Orders of the devices to try. Those with the CPU come last, so it is used only if nothing else fits."""
    given = tuple(machine.budgets)
    for devices in dict.fromkeys([tuple(device for device in given if device.type != "cpu") or given, given]):
        by_size = (tuple(sorted(devices, key=machine.budgets.__getitem__, reverse=down)) for down in (True, False))
        yield from dict.fromkeys([devices, *by_size])


def _fitting_order(peaks: Peaks, machine: Machine) -> tuple[tuple[torch.device, ...], Fits] | None:
    for order in _orders(machine):

        def fits(position: int, first: int, stop: int, order: Sequence[torch.device] = order) -> bool:
            return peaks.of(first, stop, order[position] == machine.caller) <= machine.usable(order[position])

        if can_fit(peaks.count, len(order), fits):
            return order, fits
    return None


def has_fitting_cuts(profile: Profile, machine: Machine) -> bool:
    """Whether some cuts keep every device within its budget."""
    return _fitting_order(Peaks(profile), machine) is not None


def to_recompute(profile: Profile, machine: Machine) -> list[str] | None:
    """The modules whose recomputation makes the step fit for the least extra work, if any do."""
    options = []
    for names in candidate_lists(profile):

        def enough(count: int, names: list[str] = names) -> bool:
            return has_fitting_cuts(with_recomputation(profile, set(names[:count])), machine)

        if enough(len(names)):
            options.append(names[: bisect.bisect_left(range(len(names)), True, key=enough)])
    return min(options, key=lambda names: sum(x.flops for x in with_recomputation(profile, names).layers), default=None)


def least_scale(profile: Profile, machine: Machine) -> float:
    """By how much every budget would have to be multiplied for the step to fit, to within 1%."""
    peaks = Peaks(profile)
    budgets = {device: max(size, 1) for device, size in machine.budgets.items()}
    low, high = 1.0, 1.01 * peaks.of(0, peaks.count, True) / (1 - machine.headroom) / max(budgets.values())
    while high > 1.01 * low:
        middle = (low * high) ** 0.5
        scaled = replace(machine, budgets={device: int(size * middle) for device, size in budgets.items()})
        low, high = (low, middle) if _fitting_order(peaks, scaled) else (middle, high)
    return high


def _shortest_names(devices: Mapping[str, torch.device]) -> dict[str, torch.device]:
    """Name each largest subtree whose weights are all on one device."""
    below = defaultdict(set)
    for name, device in devices.items():
        for prefix in parents(name):
            below[prefix].add(device)
    return {next((p for p in parents(x) if len(below[p]) == 1), x): device for x, device in devices.items()}


def make_plan(profile: Profile, machine: Machine, recompute: bool) -> Plan | None:
    """The best plan, or None if none fits. Modules are recomputed only if `recompute` and nothing fits otherwise."""
    names: list[str] = []
    peaks = Peaks(profile)
    found = _fitting_order(peaks, machine)
    if found is None and recompute and (names := to_recompute(profile, machine) or []):
        names = [name for name in dict.fromkeys(call.name for call in profile.calls) if name in names]
        profile = with_recomputation(profile, set(names))
        peaks = Peaks(profile)
        found = _fitting_order(peaks, machine)
    if found is None:
        return None
    order, fits = found
    work = [layer.flops + layer.bytes_written + 1 for layer in profile.layers]
    speeds = [_CPU_SPEED if device.type == "cpu" else 1.0 for device in order]
    cuts = partition(work, [_FLOPS_PER_BYTE_SENT * nbytes for nbytes in traffic(profile)], speeds, fits)
    assert cuts is not None

    placement: dict[str, torch.device] = {}
    loads = {}
    stages = {device: range(cuts[i], cuts[i + 1]) for i, device in enumerate(order)}
    for device in dict.fromkeys([*order, *machine.budgets]):
        stage = stages.get(device, range(0))
        placement |= {name: device for layer in stage for name in profile.layers[layer].names}
        fixed = [each for each in profile.allocations if each.layer in stage and each.is_fixed]
        loads[str(device)] = Load(
            peak_bytes=peaks.of(stage.start, stage.stop, device == machine.caller),
            budget_bytes=machine.budgets[device],
            weight_bytes=sum(each.nbytes for each in fixed if each.kind == "weight"),
            fixed_bytes=sum(each.nbytes for each in fixed),
            flops=sum(profile.layers[layer].flops for layer in stage),
        )
    used = [device for device, stage in stages.items() if stage]
    placement = {"": used[0]} if len(used) == 1 else _shortest_names(placement)
    return Plan._of(
        checked_layout(placement, names, order=used), Estimate(profile.made_for, profile.input_elements, loads)
    )
