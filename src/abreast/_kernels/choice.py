"""Picks the method for a problem, and sees that it has passed a check on this machine before it runs."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from abreast._devices import is_capturing
from abreast._explain.report import note_fallback
from abreast._kernels import methods, ranking
from abreast._kernels.checks import check_problem
from abreast._kernels.operands import extent
from abreast._kernels.problem import Problem, cached_by_metadata, is_channels_last, precisions
from abreast._kernels.trial import Form, Trial, miniature

#: What a caller may ask for, besides a method's name: the fastest by the clock, or the first by `ranking`.
TIMED, FIXED = "timed", "fixed"
#: Names a method for every convolution that is given none.
VARIABLE = "ABREAST_CONV_METHOD"


@dataclass
class _Record:
    """What is known of one kind or family of problems: the methods checked, with their faults, and the fastest."""

    faults: dict[str, str | None] = field(default_factory=dict)
    fastest: str | None = None


class _Traits(NamedTuple):
    """What the choice needs to know of a problem.

    Problems of one `kind` share a trial at full size. A kind leaves out N, and keeps n and the spatial sizes only to a
    factor of two: all may change at every step. Those of one `family` share a check on the same `miniature`.
    """

    device: str
    kind: Hashable
    family: Hashable
    miniature: Form
    preferred: str


_records: dict[Hashable, _Record] = {}
# Autograd's threads would disturb each other's timings.
_lock = threading.Lock()


def check_method(name: str, role: str, method: str, device: str) -> None:
    """The method exists for the device."""
    if method not in (offered := methods.offered(device)):
        raise ValueError(f"{name}: on {device}, {role} must be one of {', '.join(offered)}, but is {method!r}")


@cached_by_metadata
def _traits(problem: Problem) -> _Traits:
    check_problem(problem)
    first, second = problem.operands
    input, weight, _ = problem.shapes
    common = (
        *(first.device, first.dtype, problem.role, problem.layout, problem.bias is None),
        *(first.stride(0) == 0, second.stride(0) == 0, is_channels_last(first), is_channels_last(second)),
    )
    kind = (
        common,
        (*weight[1:], *problem.stride, *problem.padding, *problem.dilation, problem.groups),
        tuple((size - 1).bit_length() for size in (input[1], *input[3:])),
        max(30, extent(problem).bit_length()),  # Beyond that, the GPU kernels change to 64-bit offsets.
    )
    form = miniature(problem)
    return _Traits(first.device.type, kind, (common, form), form, ranking.preferred(problem))


def _record(device: str, problems: Hashable) -> _Record:
    key = (problems, precisions(device), torch.get_num_threads() if device == "cpu" else 0)
    return _records.get(key) or _records.setdefault(key, _Record())


def _fault(problem: Problem, name: str, record: _Record, form: Form | None = None) -> str | None:
    if name not in record.faults:
        with _lock:
            if name not in record.faults:
                record.faults[name] = Trial(problem, form).fault(name)
    return record.faults[name]


def _note_fault(problem: Problem, name: str, fault: str) -> None:
    note_fallback(problem.name, f"did without the method {name!r}: {fault}")


def _first_to_pass(problem: Problem, traits: _Traits) -> str:
    for name in ranking.in_order(problem, traits.preferred):
        # Triton compiles, and torch's libraries pick, another kernel for another size. A miniature would not check it.
        if traits.device != "cpu" or name == "grouped":
            fault = _fault(problem, name, _record(traits.device, traits.kind))
        else:
            fault = _fault(problem, name, _record(traits.device, traits.family), traits.miniature)
        if fault is None:
            return name
        _note_fault(problem, name, fault)
    return "loop"


def _fastest(problem: Problem, traits: _Traits) -> str:
    record = _record(traits.device, traits.kind)
    if record.fastest is None:
        with _lock:
            if record.fastest is None:
                trial = Trial(problem)
                names = [name for name in methods.offered(traits.device) if methods.METHODS[name].suits(problem)]
                record.faults.update({name: trial.fault(name) for name in names})
                record.fastest = trial.fastest([name for name in names if record.faults[name] is None] or ["loop"])
    for name, fault in list(record.faults.items()):
        if fault is not None:
            _note_fault(problem, name, fault)
    return record.fastest


def _during_capture(problem: Problem, request: str, record: _Record) -> str:
    """Nothing can be checked or timed while a CUDA graph records, so only what passed in its warm-up may run."""
    passed = [name for name, fault in record.faults.items() if fault is None]
    if request == TIMED and record.fastest is not None:
        return record.fastest
    if request in (TIMED, FIXED):
        return next(
            (name for name in ranking.in_order(problem, _traits(problem).preferred) if name in passed), "grouped"
        )
    if request not in passed:
        raise RuntimeError(f"{problem.name}: run the method {request!r} once before capturing it, to have it checked")
    return request


def choose(problem: Problem, request: str) -> str:
    """Check a problem, and name the method to run. `request` is such a name, `TIMED` or `FIXED`."""
    traits = _traits(problem)
    device = traits.device
    if request in (TIMED, FIXED) and (forced := os.environ.get(VARIABLE)):
        check_method(problem.name, VARIABLE, forced, device)
        request = forced
    elif request not in (TIMED, FIXED):  # An exported program may have been made for another device.
        check_method(problem.name, "method", request, device)
    if request == TIMED and torch.are_deterministic_algorithms_enabled():
        request = FIXED
    if device != "cpu" and not methods.has_own(device):
        return "grouped" if request in (TIMED, FIXED) else request
    if is_capturing(problem.operands[0].device):
        return _during_capture(problem, request, _record(device, traits.kind))

    if request not in (TIMED, FIXED):
        if (fault := _fault(problem, request, _record(device, traits.kind))) is not None:
            raise RuntimeError(
                f"{problem.name}: the method {request!r} cannot be used here, so leave the choice open: {fault}"
            )
        return request
    try:
        return _fastest(problem, traits) if request == TIMED else _first_to_pass(problem, traits)
    except torch.OutOfMemoryError:
        note_fallback(problem.name, "ran as 'grouped', for there was no memory to try other methods")
        return "grouped"
