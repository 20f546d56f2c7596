"""What to tell the user when a step does not fit: what it needs, and what would fit."""

from __future__ import annotations

import bisect
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from abreast._explain.report import user_line, warn_once
from abreast._placement.measure.measure import measure
from abreast._placement.measure.step import Step
from abreast._placement.plan.fitting import Fitter, Shape
from abreast._placement.plan.peaks import Share
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.planner import Request, can_plan, least_scale, roomiest_shapes
from abreast._placement.plan.profile import Profile, rescaled
from abreast._placement.plan.sizes import format_size
from abreast._placement.run.batches import Arguments, describe, elements_of, rows_of
from abreast._state.tree import leaves

_warned: dict[Any, Any] = {}


def _largest_batch(step: Step, fitter: Fitter, request: Request) -> int:
    """The largest batch size that fits, or 0. It is estimated from two measurements, and checked by measuring it."""

    def fits(profile: Profile) -> bool:
        return can_plan(Fitter(profile, fitter.machine), request)

    def measured(rows: int) -> Profile | None:
        try:
            return measure(step.with_rows(rows))
        except Exception:  # The model does not take this batch size, so there is no advice to give about it.
            return None

    rows, profile = rows_of(step.arguments), fitter.profile
    few = min(2, rows - 1)
    if few < 1 or (small := measured(few)) is None:
        return 0
    best = bisect.bisect_left(range(1, rows), True, key=lambda n: not fits(rescaled(small, few, profile, rows, n)))
    while best and not ((check := measured(best)) and fits(check)):
        best = min(best - 1, best * 9 // 10)
    return best


def _too_large_a_layer(fitter: Fitter, shape: Shape) -> list[str]:
    """A line on the layer that needs most, if that is more than any device has."""
    machine, layers = fitter.machine, fitter.variant(shape).profile.layers
    share = Share(pieces=len(rows := fitter.pieces(shape, 0)), rows=rows[0])
    needs = [fitter.variant(shape).peaks.of(layer, layer + 1, share) for layer in range(len(layers))]
    need, names = max(needs), layers[needs.index(max(needs))].names
    if not names or need <= max(map(machine.usable, machine.budgets)):
        return []
    is_cut = machine.parts and not fitter.profile.cuttable.keys().isdisjoint(names)
    problem = "is too large even when it is cut. Whole, it" if is_cut else "cannot be cut, and alone"
    return [f"The layer with {names[0]!r} {problem} needs {format_size(need)}."]


def does_not_fit(step: Step, fitter: Fitter, request: Request) -> Exception:
    """The error to raise when `make_plan` finds nothing."""
    profile, machine, peaks = fitter.profile, fitter.machine, fitter.variant(Shape()).peaks
    fixed = sum(each.nbytes for each in profile.allocations if each.is_fixed)
    total = peaks.of(0, peaks.count, Share(is_callers=True))
    budgets = ", ".join(f"{device} has {format_size(size)}" for device, size in machine.budgets.items())
    lines = [
        f"No plan fits {profile.made_for}. It needs {format_size(total)} in all, of which "
        f"weights, gradients and optimizer state are {format_size(fixed)}. The budget: {budgets}, less "
        f"{machine.headroom:.0%} of headroom."
    ]
    lines += _too_large_a_layer(fitter, roomiest_shapes(fitter, request)[0])
    if max(machine.budgets.values()) < 1000:
        lines.append("A plain number for memory counts bytes. For gigabytes, write a string such as '12GB'.")
    lines.append("Each of these would fit:")
    if not request.may_recompute and can_plan(fitter, replace(request, recompute=True)):
        lines.append("- recompute=True")
    fewer = range((request.replicas or 1) - 1, 0, -1)
    if count := next((count for count in fewer if can_plan(fitter, replace(request, replicas=count))), 0):
        lines.append(f"- replicas={count}")
    if rows := _largest_batch(step, fitter, request):
        lines.append(f"- a batch size of {rows}")
    scale = least_scale(fitter, request) * 1.005  # So that rounding to three digits cannot go below it.
    sizes = {str(device): format_size(max(size, 1) * scale) for device, size in machine.budgets.items()}
    distinct = set(sizes.values())
    lines.append(f"- more memory: memory={distinct.pop() if len(distinct) == 1 else sizes!r}")
    return torch.OutOfMemoryError("\n".join(lines))


def plan_again(plan: Plan, arguments: Arguments) -> str:
    """The advice for a call that needs more memory than its plan allows."""
    origin = f"made for {plan._estimate.made_for}" if plan._estimate else "written by hand"
    return (
        f"The plan was {origin}, and this call has ({describe(arguments)}). Set model.plan = None to plan again at "
        "the next call, or model.plan = abreast.plan(model, args, recompute=True) with your largest batch."
    )


def warn_if_backward_may_not_fit(plan: Plan, model: nn.Module, arguments: Arguments, result: Any) -> None:
    """Warn in forward, because abreast cannot add advice to an out-of-memory error that backward raises."""
    if (estimate := plan._estimate) is None or not any(tensor.requires_grad for tensor in leaves(result)):
        return
    is_inference = all(load.fixed_bytes == load.weight_bytes for load in estimate.loads.values())
    if is_inference and any(parameter.requires_grad for parameter in model.parameters()):
        message = f"This call records gradients, for which its plan has no room. {plan_again(plan, arguments)}"
        warn_once(message, category=RuntimeWarning)
    growth = elements_of(arguments) / max(estimate.input_elements, 1)
    for device, load in estimate.loads.items() if growth > 1 else ():
        peak = load.peak_bytes + max(load.peak_bytes - load.fixed_bytes, 0) * (growth - 1)
        if peak > load.budget_bytes:
            message = (
                f"This step may need about {format_size(peak)} on {device}, whose budget is "
                f"{format_size(load.budget_bytes)}. {plan_again(plan, arguments)}"
            )
            warnings.warn_explicit(message, RuntimeWarning, *user_line(), registry=_warned)
            return
