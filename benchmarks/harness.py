"""Times contenders side by side, and saves the results with the hardware and versions."""

from __future__ import annotations

import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).with_name("results")
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
#: Enough calls for a compiled step to be replayed twice.
WARM_UP = 7


@dataclass(frozen=True)
class Timing:
    """Milliseconds for one call: the median and the quartiles over the rounds."""

    median: float
    low: float
    high: float
    rounds: int

    def __str__(self) -> str:
        return f"{self.median:.3g} ms ({self.low:.3g} to {self.high:.3g})"


def _seconds(step: Callable[[], object], calls: int) -> float:
    def now() -> float:
        if DEVICE.type != "cpu":
            for index in range(torch.accelerator.device_count()):
                torch.accelerator.synchronize(index)
        return time.perf_counter()

    start = now()
    for _ in range(calls):
        step()
    return (now() - start) / calls


def race(contenders: Mapping[str, Callable[[], object]], rounds: int = 15, burst: float = 0.03) -> dict[str, Timing]:
    """Time each contender after a warm-up, taking turns so that the machine's drift falls on all alike.

    A turn lasts about `burst` seconds, or one call if that is longer. Check that they agree before you race them.
    """
    calls = {}
    for name, step in contenders.items():
        _seconds(step, 2)
        calls[name] = max(1, round(burst / _seconds(step, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(rounds):
        first = turn % len(names)  # Nobody always follows the same neighbour.
        for name in names[first:] + names[:first]:
            samples[name].append(1e3 * _seconds(contenders[name], calls[name]))
    quartiles = {name: [round(q, 4) for q in statistics.quantiles(times, n=4)] for name, times in samples.items()}
    return {name: Timing(median, low, high, rounds) for name, (low, median, high) in quartiles.items()}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def machine() -> dict[str, Any]:
    """The hardware and versions that a figure belongs to."""
    installed = {package.name: package.version for package in metadata.distributions()}
    name = getattr(torch.get_device_module(DEVICE), "get_device_name", None)
    return {
        "date": date.today().isoformat(),
        "device": DEVICE.type,
        "accelerator": name() if name else None,
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "versions": {key: installed[key] for key in ("torch", "triton", "jax", "transformers") if key in installed},
    }


def save(suite: str, rows: Mapping[str, Any]) -> None:
    """Write `results/<suite>-<device>.json`. Rows saved before on the same hardware and versions are kept."""
    path = RESULTS / f"{suite}-{DEVICE.type}.json"
    here = machine()
    before = json.loads(path.read_text()) if path.exists() else {"machine": {}}
    kept = before["rows"] if {**before["machine"], "date": here["date"]} == here else {}
    RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps({"machine": here, "rows": {**kept, **rows}}, indent=1, default=asdict) + "\n")
