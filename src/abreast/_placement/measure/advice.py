"""The error for a step that does not fit: what it needs, and what would fit."""

from __future__ import annotations

import bisect

import torch

from abreast._placement.measure.measure import measure
from abreast._placement.measure.step import Step
from abreast._placement.plan.peaks import Peaks
from abreast._placement.plan.planner import Machine, fits_as_it_is, least_scale, to_recompute
from abreast._placement.plan.profile import NEVER, Profile, rescaled
from abreast._placement.plan.sizes import format_size
from abreast._placement.run.batches import rows_of


def _largest_batch(step: Step, profile: Profile, machine: Machine, recompute: bool) -> int:
    """The most rows that fit, or 0. A guess from two measurements is checked by a third."""

    def fits(profile: Profile) -> bool:
        return fits_as_it_is(profile, machine) or (recompute and to_recompute(profile, machine) is not None)

    def measured(rows: int) -> Profile | None:
        try:
            return measure(step.with_rows(rows))
        except Exception:  # The model does not take this batch size, so there is no advice to give about it.
            return None

    rows = rows_of(step.arguments) or 0
    few = min(2, rows - 1)
    if few < 1 or (small := measured(few)) is None:
        return 0
    best = bisect.bisect_left(range(1, rows), True, key=lambda n: not fits(rescaled((few, small), (rows, profile), n)))
    while best and not ((check := measured(best)) and fits(check)):
        best = min(best - 1, best * 9 // 10)
    return best


def does_not_fit(step: Step, profile: Profile, machine: Machine, recompute: bool, made_for: str) -> Exception:
    """The error to raise when `make_plan` finds nothing."""
    peaks = Peaks(profile)
    fixed = sum(block.nbytes for block in profile.blocks if block.kind != "activation" and block.end == NEVER)
    budgets = ", ".join(f"{device} has {format_size(size)}" for device, size in machine.budgets.items())
    lines = [
        f"No plan fits {made_for}. It needs {format_size(peaks.of(0, peaks.count, True))} in all, of which weights, "
        f"gradients and optimizer state are {format_size(fixed)}. The budget: {budgets}, less {machine.headroom:.0%} "
        "of headroom."
    ]
    largest = max(range(peaks.count), key=lambda unit: peaks.of(unit, unit + 1, False))
    need, names = peaks.of(largest, largest + 1, False), profile.units[largest].names
    if names and need > max(map(machine.usable, machine.budgets)):
        lines.append(f"The layer with {names[0]!r} cannot be cut, and alone needs {format_size(need)}.")
    if max(machine.budgets.values()) < 1000:
        lines.append("A plain number for memory counts bytes. For gigabytes, write a string such as '12GB'.")
    lines.append("Each of these would fit:")
    if not recompute and to_recompute(profile, machine) is not None:
        lines.append("- recompute=True")
    if rows := _largest_batch(step, profile, machine, recompute):
        lines.append(f"- a batch size of {rows}")
    scale = least_scale(profile, machine) * 1.005  # So that rounding to three digits cannot go below it.
    sizes = {str(device): format_size(max(size, 1) * scale) for device, size in machine.budgets.items()}
    distinct = set(sizes.values())
    lines.append(f"- more memory: memory={distinct.pop() if len(distinct) == 1 else sizes!r}")
    return torch.OutOfMemoryError("\n".join(lines))
