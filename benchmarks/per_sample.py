"""Per-sample convolution, forward and backward, against a loop, the grouped form, and unfold + bmm.

`python -m benchmarks.per_sample small maml-4` runs only the rows named.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import abreast

from benchmarks.harness import DEVICE, race, save
from benchmarks.per_sample_workloads import PEERS, WORKLOADS, Workload

Step = Callable[[], tuple[torch.Tensor, ...]]
# Networks of `small` layers. Four is MAML's usual depth. With one, no input gradient is differentiated, and only that
# makes the grouped form loop over the samples.
MAML_LAYERS = {"maml-4": 4, "maml-2": 2, "maml-1": 1}


def training_steps(workload: Workload, names: tuple[str, ...]) -> dict[str, Step]:
    """For each contender, a step that returns the output and every gradient."""
    tensors = workload.tensors()
    incoming = torch.randn_like(workload.abreast(*tensors))

    def step(convolve):
        output = convolve(*tensors)
        return output.detach(), *torch.autograd.grad(output, tensors, incoming)

    return {name: functools.partial(step, getattr(workload, name)) for name in names}


def maml_steps(workload: Workload, layers: int, names: tuple[str, ...], dtype: torch.dtype) -> dict[str, Step]:
    """One inner step of a network on the support set, then the gradient of the query loss through that step."""
    support, query, target = (workload.tensors()[0].detach().to(dtype) for _ in range(3))
    drawn = [workload.tensors()[1].detach().to(dtype) for _ in range(layers)]
    weights = [(weight / math.sqrt(weight[0, 0].numel())).requires_grad_() for weight in drawn]

    def loss(convolve, input, weights):
        for index, weight in enumerate(weights):
            input = convolve(input.relu() if index else input, weight)
        return torch.nn.functional.mse_loss(input, target)

    def step(convolve):
        gradients = torch.autograd.grad(loss(convolve, support, weights), weights, create_graph=True)
        adapted = [weight - gradient for weight, gradient in zip(weights, gradients, strict=True)]
        return torch.autograd.grad(loss(convolve, query, adapted), weights)

    return {name: functools.partial(step, getattr(workload, name)) for name in names}


def check_agreement(steps: dict[str, Step]) -> None:
    expected = steps["grouped"]()
    # CUDA's convolutions use TF32 by default.
    tolerance = 1e-4 if DEVICE.type == "cpu" else 1e-2
    for step in steps.values():
        for got, wanted in zip(step(), expected, strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def peak_megabytes(step: Step) -> float | None:
    """What a step adds at its peak. On a CPU that is resident memory, so that it counts the kernels' own buffers."""
    if DEVICE.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        step()
        return (torch.accelerator.max_memory_allocated() - before) / 1e6
    if sys.platform != "linux":
        return None

    def peak_kilobytes():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    peaks = []
    for _ in range(3):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = peak_kilobytes()
        results = step()
        peaks.append((peak_kilobytes() - before) * 1024 / 1e6)
        del results
    return round(statistics.median(peaks), 1)


@functools.cache
def machine_rates() -> tuple[float, float]:
    """FLOPs a millisecond in a large matrix product, and bytes a millisecond in a copy too large for the cache."""
    size = 1536 if DEVICE.type == "cpu" else 8192
    matrix, product = torch.randn(2, size, size, device=DEVICE)
    source, copy = torch.ones(2, 32 << 20, device=DEVICE)
    times = race({"product": lambda: torch.mm(matrix, matrix, out=product), "copy": lambda: copy.copy_(source)}, 7)
    return 2 * size**3 / times["product"].low, 2 * source.nbytes / times["copy"].low


def floors(workload: Workload, results: tuple[torch.Tensor, ...]) -> dict[str, float]:
    """Milliseconds for three passes, each of which does the products once and touches each of three tensors once."""
    output, input, weight = results[:3]
    flops = 2 * (input if workload.upsample else output).numel() * weight[0, 0].numel()
    flop_rate, byte_rate = machine_rates()
    nbytes = output.nbytes + input.nbytes + weight.nbytes
    return {"flop": round(3 * flops / flop_rate, 3), "memory": round(3 * nbytes / byte_rate, 3)}


def measure(workload: Workload) -> dict:
    steps = training_steps(workload, ("abreast", *PEERS))
    check_agreement(steps)
    with abreast.explain() as report:
        floor = floors(workload, steps["abreast"]())
    times = race(steps, rounds=9)
    best = min(PEERS, key=lambda name: times[name].median)
    tenfold = training_steps(dataclasses.replace(workload, count=10 * workload.count), ("abreast",))
    growth = race({"N": steps["abreast"], "10 N": tenfold["abreast"]}, rounds=5)
    return {
        "times": times,
        "best_peer": best,
        "speedup": round(times[best].median / times["abreast"].median, 2),
        "floors": floor,
        "over_floor": round(times["abreast"].median / max(floor.values()), 2),
        "peak_megabytes": {name: peak_megabytes(steps[name]) for name in ("abreast", "grouped")},
        "time_at_ten_times_n": round(growth["10 N"].median / growth["N"].median, 1),
        "methods": dict(report.kernels.keys()),
    }


def measure_maml(layers: int) -> dict:
    steps = functools.partial(maml_steps, WORKLOADS["small"], layers, ("abreast", *PEERS))
    check_agreement(steps(torch.float64))  # In float32, rounding puts some value on the other side of a ReLU.
    times = race(steps(torch.float32))
    return {"times": times, "speedup_over_grouped": round(times["grouped"].median / times["abreast"].median, 2)}


def main(names: list[str]) -> None:
    known = [*WORKLOADS, *MAML_LAYERS]
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"no row is called {unknown[0]!r}; choose from {', '.join(known)}")
    torch.manual_seed(0)
    machine_rates()
    speedups = []
    for name in names or known:
        row = measure_maml(MAML_LAYERS[name]) if name in MAML_LAYERS else measure(WORKLOADS[name])
        save("per_sample", {name: row})
        print(f"{name}: " + ", ".join(f"{contender} {time}" for contender, time in row["times"].items()))
        print("    " + ", ".join(f"{key} {value}" for key, value in row.items() if key != "times"), flush=True)
        speedups += [row["speedup"]] if "speedup" in row else []
    if speedups:
        print(f"geometric mean of {len(speedups)} speedups: {statistics.geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
