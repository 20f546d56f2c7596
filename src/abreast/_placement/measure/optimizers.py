"""What an optimizer keeps for each parameter, and what it needs during its step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast._devices import CPU
from abreast._placement.measure.allocations import Recorder
from abreast._placement.measure.dry_tensor import DryRun, NeedsData
from abreast._placement.plan.profile import CALLER, NEVER, Allocation, Work

MakeOptimizer = Callable[[list[Any]], torch.optim.Optimizer]


class _Memory(NamedTuple):
    state: list[int]
    temporary: int
    all_at_once: bool  # Whether every parameter's temporaries are alive together.
    traffic: int  # The bytes that the step reads and writes.


def _peak(allocations: Iterable[Allocation]) -> int:
    changes = sorted(change for x in allocations for change in ((x.start, x.nbytes), (x.end, -x.nbytes)))
    return max(itertools.accumulate((nbytes for _, nbytes in changes), initial=0))


def _measure(make: MakeOptimizer, like: Tensor, device: torch.device, prefers_foreach: bool, dry: bool) -> _Memory:
    recorder = Recorder(device, DryRun() if dry else None)
    with CPU, recorder:  # Torch 2.11 counts steps on the default device, which may be `meta`.
        with recorder.unrecorded():
            parameter = nn.Parameter(torch.ones(like.shape, dtype=like.dtype, device=device))
            parameter.grad = torch.ones_like(parameter)
        for tensor in (parameter, parameter.grad):
            recorder.add(tensor, CALLER, "weight")
        optimizer = make([parameter])
        if not isinstance(optimizer, torch.optim.Optimizer) or any(
            each is not parameter for group in optimizer.param_groups for each in group["params"]
        ):
            raise TypeError(
                f"optimizer must build an optimizer from the parameters that it is given, but {make!r} did not. "
                "Pass a class, or something like functools.partial(torch.optim.SGD, momentum=0.9)."
            )
        for group in optimizer.param_groups:
            # Torch defaults to `foreach` on accelerators, but would not choose it for a stand-in.
            if prefers_foreach and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
        optimizer.step(lambda: torch.zeros((), device=CPU).item())
    made = [x for x in recorder.finish().allocations if x.kind != "weight"]
    # Step counts, of up to 8 bytes, stay on the CPU.
    state = [x.nbytes for x in made if x.end == NEVER and (x.nbytes > 8 or like.numel() < 3)]
    traffic = sum(work.row_bytes for work in recorder.profile.work) - 2 * sum(state)  # Only one step makes the state.
    return _Memory(state, _peak(x for x in made if x.end != NEVER and x.nbytes > 8), recorder.ran_foreach, traffic)


def add_optimizer(
    recorder: Recorder, parameters: Mapping[Allocation, Tensor], make: MakeOptimizer, on_accelerator: bool
) -> None:
    """Add the state and the step of an optimizer over `parameters` to the step that `recorder` has finished."""
    profile = recorder.profile

    @cache
    def measured(shape: torch.Size, dtype: torch.dtype, prefers_foreach: bool) -> _Memory:
        like = torch.empty(shape, dtype=dtype, device="meta")
        try:
            return _measure(make, like, recorder.device, prefers_foreach, dry=True)
        except NeedsData:
            return _measure(make, like, CPU, prefers_foreach, dry=False)

    # Before the step, each parameter has a moment in which replicas may send its gradient.
    start = recorder.now + 2 + len(parameters)

    def temporary(weight: Allocation, turn: int, memory: _Memory) -> Allocation:
        when = start + (0 if memory.all_at_once else turn)
        return Allocation(weight.layer, memory.temporary, when, when + 1, "state", "optimizer", weight=weight.weight)

    for turn, (weight, parameter) in enumerate(parameters.items(), 1):
        memory, name = measured(parameter.shape, parameter.dtype, on_accelerator), weight.weight
        profile.allocations += [Allocation(weight.layer, size, 0, kind="state", weight=name) for size in memory.state]
        profile.allocations.append(temporary(weight, turn, memory))
        profile.work.append(Work(start, weight.layer, fixed_bytes=memory.traffic, weight=name))
        if profile.cuttable:
            profile.step_if_cut.append(temporary(weight, turn, measured(parameter.shape, parameter.dtype, False)))
