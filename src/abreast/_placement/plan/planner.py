"""From a profile and the budgets to a plan. Nothing here touches a model or a device."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from abreast._placement.plan.peaks import Peaks, traffic
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.planfile import Contents, Estimate, Load
from abreast._placement.plan.profile import NEVER, Profile
from abreast._placement.plan.recompute import shortlists, with_recomputation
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
    """Lines of devices to try. The CPU comes in only if the accelerators cannot do without it."""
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


def fits_as_it_is(profile: Profile, machine: Machine) -> bool:
    """Whether some cuts keep every device within its budget."""
    return _fitting_order(Peaks(profile), machine) is not None


def to_recompute(profile: Profile, machine: Machine) -> list[str] | None:
    """The modules whose recomputation makes the step fit for the least extra work, if any do."""
    options = []
    for names in shortlists(profile):

        def enough(count: int, names: list[str] = names) -> bool:
            return fits_as_it_is(with_recomputation(profile, set(names[:count])), machine)

        if enough(len(names)):
            options.append(names[: bisect.bisect_left(range(len(names)), True, key=enough)])
    return min(options, key=lambda names: sum(u.flops for u in with_recomputation(profile, names).units), default=None)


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

    def prefixes(name: str) -> list[str]:
        return [*(name[:end] for end, letter in enumerate(name) if letter == "."), name]

    below = defaultdict(set)
    for name, device in devices.items():
        for prefix in prefixes(name):
            below[prefix].add(device)
    return {next(p for p in prefixes(name) if len(below[p]) == 1): device for name, device in devices.items()}


def make_plan(
    profile: Profile, machine: Machine, *, recompute: bool, made_for: str = "", input_elements: int = 0
) -> Plan | None:
    """The best plan, or None if none fits. Modules are recomputed only if `recompute` and nothing fits otherwise."""
    names: list[str] = []
    peaks = Peaks(profile)
    found = _fitting_order(peaks, machine)
    if found is None and recompute and (names := to_recompute(profile, machine) or []):
        names = [name for name in dict.fromkeys(region.name for region in profile.regions) if name in names]
        profile = with_recomputation(profile, set(names))
        peaks = Peaks(profile)
        found = _fitting_order(peaks, machine)
    if found is None:
        return None
    order, fits = found
    work = [unit.flops + unit.bytes_written + 1 for unit in profile.units]
    speeds = [_CPU_SPEED if device.type == "cpu" else 1.0 for device in order]
    cuts = partition(work, [_FLOPS_PER_BYTE_SENT * nbytes for nbytes in traffic(profile)], speeds, fits)
    assert cuts is not None

    placement: dict[str, torch.device] = {}
    loads = {}
    runs = {device: range(cuts[i], cuts[i + 1]) for i, device in enumerate(order)}
    for device in dict.fromkeys([*order, *machine.budgets]):
        run = runs.get(device, range(0))
        placement |= {name: device for unit in run for name in profile.units[unit].names}
        lasting = [b for b in profile.blocks if b.unit in run and b.kind != "activation" and b.end == NEVER]
        loads[str(device)] = Load(
            peak_bytes=peaks.of(run.start, run.stop, device == machine.caller),
            budget_bytes=machine.budgets[device],
            weight_bytes=sum(block.nbytes for block in lasting if block.kind == "weight"),
            fixed_bytes=sum(block.nbytes for block in lasting),
            flops=sum(profile.units[unit].flops for unit in run),
        )
    used = [device for device, run in runs.items() if run]
    placement = {"": used[0]} if len(used) == 1 else _shortest_names(placement)
    return Plan._of(Contents(placement, names, used, Estimate(made_for, input_elements, loads)))
