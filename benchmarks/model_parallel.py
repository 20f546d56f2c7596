"""What ModelParallel costs to plan and to run, how well it predicts, and how far its pipeline overlaps."""

from __future__ import annotations

import copy
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import abreast

from benchmarks.harness import DEVICE, race, save

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests", "tests/simdevices")]


def _in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _planning(model: nn.Module, batch: torch.Tensor, devices: int, memory: str) -> dict[str, Any]:
    """The time includes all that torch imports on first use, and the memory is the whole process's."""
    start = time.perf_counter()
    plan = abreast.plan(model, batch, memory={f"cuda:{index}": memory for index in range(devices)})
    seconds = time.perf_counter() - start
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks = [round(size / 1e9, 2) for size in plan.peak_bytes.values()]
    return {"seconds": round(seconds, 2), "host GB": round(host / 1e9, 2), "predicted GB": peaks}


def plan_video(clips: int, frames: int) -> dict[str, Any]:
    """With real weights and a real batch on the host."""
    from video_model import VideoClassifier

    return _planning(VideoClassifier(), torch.randn(clips, frames, 3, 299, 299), 4, "12GB")


def plan_layers(count: int) -> dict[str, Any]:
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(count)))
        batch = torch.empty(1024, 1024)
    return _planning(model, batch, 8, "4GB")


def simulated() -> dict[str, Any]:
    from benchmarks import model_parallel_simulated

    return model_parallel_simulated.rows()


def _race(models: dict[str, nn.Module], batch: torch.Tensor, labels: torch.Tensor, rounds: int) -> dict[str, Any]:
    """The second model's time for forward and backward, over the first's."""

    def step(model: nn.Module) -> torch.Tensor:
        model.zero_grad()
        loss = F.cross_entropy(model(batch), labels)
        loss.backward()
        return loss

    torch.testing.assert_close(*map(step, models.values()), rtol=1e-3, atol=1e-3)
    timings = race({name: lambda model=model: step(model) for name, model in models.items()}, rounds)
    baseline, ours = timings.values()
    return {"timings": timings, "ratio": round(ours.median / baseline.median, 3)}


def interception(rows: int, pixels: int, rounds: int) -> dict[str, Any]:
    """ResNet-18 on one device, so that all that is added is the cost of watching each operation."""
    from vision import declare_missing_operators

    declare_missing_operators()
    from torchvision.models import resnet18

    plain = resnet18().to(DEVICE)
    models = {"plain": plain, "abreast": abreast.ModelParallel(plain, devices=[DEVICE])}
    images, labels = torch.randn(rows, 3, pixels, pixels, device=DEVICE), torch.randint(1000, (rows,), device=DEVICE)
    return _race(models, images, labels, rounds)


def pipeline(devices: list[torch.device], width: int = 4096, rows: int = 16384) -> dict[str, Any]:
    """Eight micro-batches against one stage at a time, with four wide layers on each device."""
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(4 * len(devices))))
    plan = {str(layer): devices[layer // 4] for layer in range(len(plain))}
    models = {
        "one stage at a time": abreast.ModelParallel(copy.deepcopy(plain), plan),
        "8 micro-batches": abreast.ModelParallel(plain, plan, microbatches=8),
    }
    batch, labels = torch.randn(rows, width, device=devices[0]), torch.randint(width, (rows,), device=devices[0])
    return _race(models, batch, labels, 9)


def main() -> None:
    def record(rows: dict[str, Any]) -> None:
        print(*(f"{name}: {row}" for name, row in rows.items()), sep="\n", flush=True)
        save("model_parallel", rows)

    torch.manual_seed(0)
    # These come first, as a new process starts with its parent's peak memory.
    record({"planning 10 clips of 16 frames": _in_a_new_process(plan_video, 10, 16)})
    record({"planning 1 clip of 160 frames": _in_a_new_process(plan_video, 1, 160)})
    record({"planning 1,000 layers": _in_a_new_process(plan_layers, 1000)})
    record(_in_a_new_process(simulated))
    for rows, pixels, rounds in ((8, 224, 15), (8, 64, 61), (2, 32, 61)):
        record({f"ResNet-18 on {rows} images of {pixels} pixels": interception(rows, pixels, rounds)})
    if DEVICE.type != "cpu" and (count := torch.accelerator.device_count()) > 1:
        record({f"pipeline on {count} devices": pipeline([torch.device(DEVICE.type, i) for i in range(count)])})


if __name__ == "__main__":
    main()
