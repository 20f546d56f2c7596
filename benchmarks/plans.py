"""What `replicas="auto"` chooses for models at full size, against a search that runs each plan that it tries.

All of it is simulated: each step really runs on four simulated devices, without its arithmetic, and its log is replayed
at the planner's stated speeds. The search knows nothing of the planner's profile or of its predictions.
Name some workloads on the command line, by their first letters, to run only those.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import abreast

from benchmarks.harness import save
from benchmarks.hollow import Hollow
from benchmarks.plans_workloads import DEVICES, FOUNDING, OTHERS, Run, Workload

HEADROOM = 0.1


@dataclass(frozen=True)
class Trial:
    """Stage i has the workload's blocks from `bounds[i]` on, and recomputes the first `recomputed[i]` of those."""

    replicas: int
    bounds: tuple[int, ...]
    microbatches: int = 1
    recomputed: tuple[int, ...] = (0,) * len(DEVICES)
    #: How many of the largest weights are cut over all the devices.
    cut: int = 0

    def plan(self, blocks: list[str], weights: list[str]) -> abreast.Plan:
        stages = [blocks[first:stop] for first, stop in itertools.pairwise(self.bounds)]
        count = len(stages)
        return abreast.Plan(
            {name: device for stage, device in zip(stages, DEVICES, strict=False) for name in stage},
            recompute=[name for stage, first in zip(stages, self.recomputed, strict=False) for name in stage[:first]],
            replica_devices=[DEVICES[replica * count :][:count] for replica in range(self.replicas)],
            microbatches=self.microbatches,
            cuts=dict.fromkeys(weights[: self.cut], DEVICES),
        )

    def recomputing_more(self, too_full: list[str]) -> Trial:
        """One more block on each stage that has one of these devices, while it has any left."""
        sizes = [stop - first for first, stop in itertools.pairwise(self.bounds)]
        counts = list(self.recomputed)
        for stage in {DEVICES.index(device) % len(sizes) for device in too_full}:
            counts[stage] = min(counts[stage] + 1, sizes[stage])
        return replace(self, recomputed=tuple(counts))

    def neighbours(self, weights: int, rows: int) -> Iterator[Trial]:
        for index, step in itertools.product(range(1, len(self.bounds) - 1), (-1, 1)):
            bounds = (*self.bounds[:index], self.bounds[index] + step, *self.bounds[index + 1 :])
            if len(set(bounds)) == len(bounds):
                yield replace(self, bounds=bounds)
        for count in {self.microbatches * 2 // 3 or 1, self.microbatches * 3 // 2, self.microbatches + 1}:
            yield replace(self, microbatches=min(count, -(-rows // self.replicas)))
        yield from (replace(self, cut=count) for count in {min(1, weights), weights} if self.microbatches == 1)


def _even_bounds(workload: Workload) -> dict[int, tuple[int, ...]]:
    """For each number of stages, the bounds that even out the FLOPs of forward."""
    with Hollow(), FlopCounterMode(display=False) as counter, torch.no_grad():
        model, (args, kwargs) = workload.model().to_empty(device=DEVICES[0]), workload.arguments()
        model(*args, **kwargs)
    counts = counter.get_flop_counts()
    flops = [sum(counts.get(f"{type(model).__name__}.{name}", {}).values()) for name in workload.blocks]
    assert sum(flops) == counter.get_total_flops()

    def unevenness(bounds: tuple[int, ...]) -> list[int]:
        return sorted((sum(flops[first:stop]) for first, stop in itertools.pairwise(bounds)), reverse=True)

    inner = {count: itertools.combinations(range(1, len(flops)), count - 1) for count in range(1, len(DEVICES) + 1)}
    return {count: min(((0, *each, len(flops)) for each in cuts), key=unevenness) for count, cuts in inner.items()}


def search(workload: Workload) -> tuple[abreast.Plan, Run, int]:
    """The fastest plan found that leaves the planner's headroom, its step, and how many plans were run.

    It tries each grid with even stages, doubling the micro-batches while that helps, and recomputes more and more
    blocks of the stages that overflow, while that could win. Then it goes from the best to a better neighbour
    until none is left.
    """
    layers = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv2d)
    sizes = {name: x.weight.numel() for name, x in workload.model().named_modules() if type(x) in layers}
    weights = [f"{name}.weight" for name in sorted(sizes, key=sizes.get, reverse=True) if sizes[name] > 10**7]
    run = cache(lambda trial: workload.run(trial.plan(workload.blocks, weights)))

    def too_full(trial: Trial) -> list[str]:
        return [device for device, peak in run(trial).peaks.items() if peak > (1 - HEADROOM) * workload.memory]

    def seconds(trial: Trial) -> float:
        return float("inf") if too_full(trial) else run(trial).seconds

    trials = []
    for stages, bounds in _even_bounds(workload).items():
        for replicas in range(1, len(DEVICES) // stages + 1):
            trials.append(trial := Trial(replicas, bounds))
            while trial.microbatches * replicas < workload.shape[0] and trial.microbatches < 32:
                trials.append(more := replace(trial, microbatches=2 * trial.microbatches))
                if run(more).seconds >= run(trial).seconds:
                    break
                trial = more
    best = min(trials, key=seconds)
    for trial in sorted(trials, key=lambda trial: run(trial).seconds):
        while run(trial).seconds < seconds(best) and (more := trial.recomputing_more(too_full(trial))) != trial:
            best, trial = min(best, more, key=seconds), more
    while seconds(nearest := min(best.neighbours(len(weights), workload.shape[0]), key=seconds)) < seconds(best):
        best = nearest
    assert seconds(best) < float("inf")
    return best.plan(workload.blocks, weights), run(best), run.cache_info().currsize


def chosen(workload: Workload) -> tuple[dict[str, Any], Run]:
    plan, alone = workload.plan(replicas="auto"), workload.run({"": DEVICES[0]})
    run = workload.run(plan)
    assert max(run.peaks.values()) <= workload.memory
    errors = [abs(plan.peak_bytes[device] / peak - 1) for device, peak in run.peaks.items() if peak]
    row = {
        "chosen": plan._layout.describe(),
        "seconds": round(run.seconds, 4),
        "predicted speed-up": round(plan.speed_up, 2),
        "replayed speed-up": round(alone.seconds / run.seconds, 2),
        # It is against the same kernels on one device, which would count recomputation as a gain.
        "speed-up if only products took time": None if plan.recompute else round(run.by_flops, 2),
        "GB on one device": round(alone.peaks[DEVICES[0]] / 1e9, 2),
        "GB": [round(peak / 1e9, 2) for peak in run.peaks.values()],
        "largest error of the predicted peaks": round(max(errors), 3),
    }
    return row, run


def main(wanted: tuple[str, ...]) -> None:
    torch.manual_seed(0)
    for name, workload in {**FOUNDING, **OTHERS}.items():
        if not name.startswith(wanted or ""):
            continue
        row, run = chosen(workload)
        if workload.blocks:
            plan, best, count = search(workload)
            row |= {"searched": count, "best found": plan._layout.describe(), "its seconds": round(best.seconds, 4)}
            row["chosen over best"] = round(run.seconds / best.seconds, 3)
        print(f"{name}: {row}", flush=True)
        save("plans", {name: row})


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
