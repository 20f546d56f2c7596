"""A plan as a table, in text and in HTML."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterable, Iterator

import torch

from abreast._placement.plan.estimate import Estimate, Timing
from abreast._placement.plan.layout import Layout
from abreast._placement.plan.sizes import format_size

_BAR = 20


def _title(estimate: Estimate | None) -> str:
    return "Plan, written by hand" if estimate is None else f"Plan for {estimate.made_for}"


def _held_by(layout: Layout, device: str) -> list[str]:
    first, *others = layout.replica_devices
    if names := [name or "(all)" for name, its in layout.placement.items() if str(its) == device]:
        return names
    copied = {str(copy): original for row in others for original, copy in zip(first, row, strict=True)}
    if device in copied:
        return [f"(a replica of {copied[device]})"]
    return ["(parts of cut weights)"] if any(torch.device(device) in row for row in layout.cuts.values()) else []


def _rows(estimate: Estimate) -> Iterator[tuple[str, float, str, str, str]]:
    """For each device: its name, how full it gets, its peak, its weights and its share of FLOPs."""
    flops = sum(load.flops for load in estimate.loads.values()) or 1
    for device, load in estimate.loads.items():
        peak = f"{format_size(load.peak_bytes)} of {format_size(load.budget_bytes)}"
        full = min(load.peak_bytes / max(load.budget_bytes, 1), 1)
        yield device, full, peak, format_size(load.weight_bytes), f"{load.flops / flops:.0%}"


def _duration(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:.3g} ms" if nanoseconds < 999.5e6 else f"{nanoseconds / 1e9:.3g} s"


def _notes(layout: Layout, timing: Timing | None) -> Iterator[str]:
    """The lines under the table."""
    if layout.recompute:
        yield f"Recomputed: {', '.join(layout.recompute)}"
    for devices in dict.fromkeys(layout.cuts.values()):
        names = [name for name, its in layout.cuts.items() if its == devices]
        yield f"Cut over {', '.join(map(str, dict.fromkeys(devices)))}: {', '.join(names)}"
    if timing is None:
        yield from () if layout.is_plain else [f"Runs as {layout.describe()}"]
        return

    def speed(nanoseconds: int) -> str:
        return f"{_duration(nanoseconds)} a step, {timing.one_device_ns / max(nanoseconds, 1):.2f}x one device"

    yield f"Chosen: {layout.describe()}"
    yield f"Predicted: {speed(timing.step_ns)}"
    if timing.runner_up:
        yield f"Runner-up: {timing.runner_up} ({speed(timing.runner_up_ns)})"
    if timing.meetings:
        yield f"Meeting points, across which micro-batches cannot overlap: {'; '.join(timing.meetings)}"
    yield f"Assumed: {timing.speeds}"


def as_text(layout: Layout, devices: list[torch.device], estimate: Estimate | None, timing: Timing | None) -> str:
    lines = [_title(estimate)]
    if estimate is None:
        lines += [f"{device!s:<8}{', '.join(_held_by(layout, str(device)))}" for device in devices]
    else:
        lines.append(f"{'device':<8}{'memory':<{_BAR + 2}}{'peak':>20}{'weights':>10}{'FLOPs':>7}  holds")
        for device, full, peak, weights, share in _rows(estimate):
            names = _held_by(layout, device) or ["(nothing)"]
            holds = ", ".join(names) if len(names) < 3 else f"{names[0]} ... {names[-1]}"
            lines.append(f"{device:<8}[{'#' * round(full * _BAR):.<{_BAR}}]{peak:>20}{weights:>10}{share:>7}  {holds}")
    for note in _notes(layout, timing):
        lines += textwrap.wrap(note, 110, subsequent_indent="  ")
    return "\n".join(lines)


def as_html(layout: Layout, devices: list[torch.device], estimate: Estimate | None, timing: Timing | None) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells) + "</tr>"

    def holds(device: str) -> str:
        return html.escape(", ".join(_held_by(layout, device)))

    if estimate is None:
        rows = [row("th", ["device", "holds"]), *(row("td", [str(d), holds(str(d))]) for d in devices)]
    else:
        rows = [row("th", ["device", "memory", "peak", "weights", "FLOPs", "holds"])]
        for device, full, *figures in _rows(estimate):
            bar = f'<progress value="{full:.3f}" max="1"></progress>'
            rows.append(row("td", [device, bar, *figures, holds(device)]))
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in _notes(layout, timing))
    return f"<table><caption>{html.escape(_title(estimate))}</caption>{''.join(rows)}</table>{notes}"
