"""ModelParallel's figures on the tests' simulated devices. Importing this makes them the process's accelerator."""

from __future__ import annotations

from typing import Any

import torch

import abreast

import simdevices
from benchmarks.placement_replay import speed_up
from helpers.placement import TARGETS, gpt2, mlp, on_four_small_devices
from helpers.twins import assert_same, assert_same_state, sim


def capacity(name: str) -> dict[str, Any]:
    """Train on four devices that each have 40% of the one-device peak, and compare the predicted peaks."""
    model, twin, losses, expected, alone, peaks = on_four_small_devices(*TARGETS[name])
    assert_same(losses, expected)
    assert_same_state(model, twin)
    measured = {str(device): peaks[str(device)] for device in model.plan.devices}
    return {
        "one device's peak": alone,
        "measured": measured,
        "predicted": dict(model.plan.peak_bytes),
        "largest share": round(max(measured.values()) / alone, 3),
        "largest error": round(max(abs(model.plan.peak_bytes[d] / size - 1) for d, size in measured.items()), 3),
    }


def overlap(model: torch.nn.Module, step: Any) -> dict[str, Any]:
    """The speed-up over one device when a step's log is replayed, by the number of micro-batches."""
    model, speeds = abreast.ModelParallel(model, devices=sim(4)), {}
    for model.microbatches in (1, 2, 4, 8, 16):
        step(model)
        with simdevices.record() as trace:
            step(model)
        speeds[model.microbatches] = round(speed_up(trace.events), 2)
    return {"speed-up by micro-batches": speeds}


def rows() -> dict[str, Any]:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    x, ids = torch.randn(64, 16, device="sim:0", requires_grad=True), torch.randint(64, (16, 16), device="sim:0")
    return {
        **{f"simulated: {name} on 40%": capacity(name) for name in TARGETS},
        "simulated: four equal stages": overlap(mlp(8), lambda model: model(x).sum().backward()),
        "simulated: gpt2 on four stages": overlap(gpt2(8), lambda model: model(ids).logits.square().mean().backward()),
    }
