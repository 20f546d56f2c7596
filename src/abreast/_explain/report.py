"""`explain`: what ran where, and which lines of the user's code took a slow path."""

from __future__ import annotations

import html
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from abreast._explain.meter import Meter

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))

# Shared by all threads, because autograd runs backward on threads of its own.
_reports: list[Report] = []
_warned: set[tuple[str, str, int]] = set()


class SlowPathWarning(UserWarning):
    """The answer is right, but part of the work did not run in parallel."""


@dataclass(frozen=True)
class Fallback:
    """A slow path: `operator`, at `file` and `line` of the user's code, ran as `how` says, `count` times."""

    operator: str
    how: str
    file: str
    line: int
    count: int = 1

    def __str__(self) -> str:
        times = f" ({self.count} times)" if self.count > 1 else ""
        return f"{self.file}:{self.line}: {self.operator}: {self.how}{times}"


class Report:
    """What happened inside an `explain` block.

    Attributes:
        flops: FLOPs of matrix products, convolutions and attention, by device.
        bytes_written: Bytes of new tensors, by device.
        bytes_copied: Bytes sent between devices, by (source, target).
        kernels: How often each method served a per-sample operator, by (operator, method).
        gathers: How often rows were gathered from all devices or ranks, by (file, line, shape).
    """

    def __init__(self, meter: Meter) -> None:
        self.flops = meter.flops
        self.bytes_written = meter.bytes_written
        self.bytes_copied = meter.bytes_copied
        self.kernels: Counter[tuple[str, str]] = Counter()
        self.gathers: Counter[tuple[str, int, tuple[int, ...]]] = Counter()
        self._fallbacks: Counter[Fallback] = Counter()

    @property
    def fallbacks(self) -> list[Fallback]:
        """Each slow path that was taken, in order of first use."""
        return [replace(fallback, count=count) for fallback, count in self._fallbacks.items()]

    def __repr__(self) -> str:
        lines = [f"{'device':<10}{'MFLOPs':>12}{'MB written':>12}{'MB sent':>10}{'MB received':>13}"]
        for device in sorted({*self.bytes_written, *(end for link in self.bytes_copied for end in link)}):
            sent, received = (sum(n for link, n in self.bytes_copied.items() if link[end] == device) for end in (0, 1))
            lines.append(
                f"{device:<10}{self.flops[device] / 1e6:>12.2f}{self.bytes_written[device] / 1e6:>12.2f}"
                f"{sent / 1e6:>10.2f}{received / 1e6:>13.2f}"
            )
        if self.kernels:
            lines += ["Kernels:", *(f"  {op}: {method} (x{count})" for (op, method), count in self.kernels.items())]
        if self.gathers:
            lines.append("Gathers:")
            lines += [f"  {file}:{line}: {shape} (x{count})" for (file, line, shape), count in self.gathers.items()]
        lines.append("Slow paths:" if self._fallbacks else "No slow paths.")
        lines += [f"  {fallback}" for fallback in self.fallbacks]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


@contextmanager
def explain() -> Iterator[Report]:
    """Record the work and bytes of each device, and each slow path with the user's file and line.

    Recording slows the block down, so do not time it.
    """
    meter = Meter()
    report = Report(meter)
    _reports.append(report)
    try:
        with meter:
            yield report
    finally:
        _reports.remove(report)


def is_library(file: str) -> bool:
    """Whether a source file belongs to abreast or torch."""
    return file.startswith(_LIBRARIES)


def user_depth() -> int:
    """The `stacklevel` of the innermost frame that belongs to neither abreast nor torch."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None and is_library(frame.f_code.co_filename):
        frame, depth = frame.f_back, depth + 1
    return depth


def user_line() -> tuple[str, int]:
    """The file and line of that frame."""
    frame = sys._getframe(user_depth() - 1)
    return frame.f_code.co_filename, frame.f_lineno


def note_fallback(operator: str, how: str, where: tuple[str, int] | None = None) -> None:
    """List a slow path in the open reports."""
    for report in _reports:
        report._fallbacks[Fallback(operator, how, *(where or user_line()))] += 1


def note_gather(shape: tuple[int, ...]) -> None:
    """Count, in the open reports, one gather of a tensor from all devices or ranks."""
    for report in _reports:
        report.gathers[(*user_line(), shape)] += 1


def noted() -> tuple[int, int] | None:
    """How many gathers and slow paths the innermost open report has; None if there is none."""
    return (_reports[-1].gathers.total(), _reports[-1]._fallbacks.total()) if _reports else None


def note_kernel(operator: str, method: str) -> None:
    """Count, in the open reports, one run of a per-sample operator."""
    for report in _reports:
        report.kernels[operator, method] += 1


def warn_once(message: str, where: tuple[str, int] | None = None, category: type[Warning] = SlowPathWarning) -> None:
    """Issue a warning at the user's line, once for each message and line."""
    file, line = where or user_line()
    if (message, file, line) not in _warned:
        _warned.add((message, file, line))
        warnings.warn_explicit(message, category, file, line)


def forgetting() -> Callable[[], None]:
    """A function that forgets the slow paths and warnings from now on, so that a later call gives them, and once."""
    tables: list[Any] = [_warned, *(table for each in _reports for table in (each._fallbacks, each.gathers))]
    saved = [table.copy() for table in tables]

    def forget() -> None:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)

    return forget
