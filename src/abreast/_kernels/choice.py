"""Picks the method for a problem, and remembers the pick for every problem of the same kind."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from abreast._explain.report import note_fallback
from abreast._kernels import methods
from abreast._kernels.checks import check_problem
from abreast._kernels.operands import extent
from abreast._kernels.problem import Problem, cached_by_metadata, is_channels_last, precisions
from abreast._kernels.trial import Trial

#: What a caller may ask for, besides a method's name: the fastest by the clock, or the first by `methods.by_rule`.
TIMED, FIXED = "timed", "fixed"
#: Names a method for every convolution that is given none.
VARIABLE = "ABREAST_CONV_METHOD"


@dataclass
class _Record:
    """What is known of one kind of problem: the methods tried, with their faults, and the answer to each request."""

    faults: dict[str, str | None] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)


_records: dict[Hashable, _Record] = {}
# Autograd's threads would disturb each other's timings.
_lock = threading.Lock()


def check_method(name: str, role: str, method: str, device: str) -> None:
    """The method exists for the device."""
    if method not in (offered := methods.offered(device)):
        raise ValueError(f"{name}: on {device}, {role} must be one of {', '.join(offered)}, but is {method!r}")


@cached_by_metadata
def _kind(problem: Problem) -> tuple[str, Hashable]:
    """Checks a problem, and gives its type of device and what it shares with those that may take the same method.

    That leaves out N, and keeps n and the spatial sizes only to a factor of two: all may change at every step.
    """
    check_problem(problem)
    first, second = problem.operands
    input, weight, _ = problem.shapes
    return first.device.type, (
        (first.device, first.dtype, problem.role, problem.layout, problem.bias is None),
        (*weight[1:], *problem.stride, *problem.padding, *problem.dilation, problem.groups),
        tuple((size - 1).bit_length() for size in (input[1], *input[3:])),
        (first.stride(0) == 0, second.stride(0) == 0, is_channels_last(first), is_channels_last(second)),
        max(30, extent(problem).bit_length()),  # Beyond that, the GPU kernels change to 64-bit offsets.
    )


def _decide(problem: Problem, request: str, record: _Record) -> str:
    trial = Trial(problem)

    def passes(name: str) -> bool:
        if name not in record.faults:
            record.faults[name] = trial.fault(name)
        return record.faults[name] is None

    if request not in (TIMED, FIXED):
        if not passes(request):
            raise RuntimeError(
                f"{problem.name}: the method {request!r} cannot be used here, so leave the choice open: "
                f"{record.faults[request]}"
            )
        return request
    if request == FIXED:
        return next(filter(passes, methods.by_rule(problem)), "loop")
    names = methods.offered(trial.device.type)
    return trial.fastest([name for name in names if methods.METHODS[name].suits(problem) and passes(name)] or ["loop"])


def _during_capture(problem: Problem, request: str, record: _Record) -> str:
    """Nothing can be checked or timed while a CUDA graph records, so only what passed in its warm-up may run."""
    passed = [name for name, fault in record.faults.items() if fault is None]
    if request in (TIMED, FIXED):
        return next((name for name in methods.by_rule(problem) if name in passed), "grouped")
    if request not in passed:
        raise RuntimeError(f"{problem.name}: run the method {request!r} once before capturing it, to have it checked")
    return request


def choose(problem: Problem, request: str) -> str:
    """Check a problem, and name the method to run. `request` is such a name, `TIMED` or `FIXED`."""
    device, kind = _kind(problem)
    if request in (TIMED, FIXED) and (forced := os.environ.get(VARIABLE)):
        check_method(problem.name, VARIABLE, forced, device)
        request = forced
    elif request not in (TIMED, FIXED):  # An exported program may have been made for another device.
        check_method(problem.name, "method", request, device)
    if request == TIMED and torch.are_deterministic_algorithms_enabled():
        request = FIXED
    if device not in ("cpu", "cuda"):
        return "grouped" if request in (TIMED, FIXED) else request

    kind = (kind, precisions(device), torch.get_num_threads() if device == "cpu" else 0)
    record = _records.get(kind) or _records.setdefault(kind, _Record())
    if device == "cuda" and torch.cuda.is_current_stream_capturing():
        return _during_capture(problem, request, record)
    if request not in record.chosen:
        with _lock:
            try:
                record.chosen[request] = record.chosen.get(request) or _decide(problem, request, record)
            except torch.OutOfMemoryError:
                if request not in (TIMED, FIXED):
                    raise
                note_fallback(problem.name, "ran as 'grouped', for there was no memory to try other methods")
                return "grouped"
    if request in (TIMED, FIXED):
        for name, fault in list(record.faults.items()):
            if fault is not None:
                note_fallback(problem.name, f"did without the method {name!r}: {fault}")
    return record.chosen[request]
