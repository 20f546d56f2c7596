"""BERT-base's step on the tests' simulated devices, replayed with stated speeds. Importing this installs those."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import torch
from simstreams import Streams

import abreast
from abreast._placement.plan.machine import Speeds

import simdevices  # noqa: F401
from benchmarks.data_parallel import bert
from benchmarks.hollow import Hollow
from benchmarks.placement_replay import replayed_on_streams
from helpers.twins import sim

SPEEDS = {
    "float32, PCIe 4": Speeds(),
    "float32, PCIe 3": replace(Speeds(), link=12e9),
    "tensor cores, PCIe 4": replace(Speeds(), flops=80e12, memory=1500e9),
}


def step(count: int) -> tuple[list[Any], int]:
    """The log of forward and backward on 32 rows of 128 tokens for each device, and the model's bytes."""
    with torch.device("meta"):
        plain = bert()
    plain.to_empty(device="sim:0").tie_weights()
    for buffer in plain.buffers():
        buffer.zero_()
    model = abreast.DataParallel(plain, sim(count), gather=False)
    abreast.gather(abreast.split(torch.zeros(count, device="sim:0"), sim(count)))  # Links are tested on real values.
    tokens = torch.randint(1000, (32 * count, 128))
    with torch.autograd.set_multithreading_enabled(False), Hollow(), Streams(checks=False) as log:
        model(tokens, labels=tokens).loss.backward()
    return log.steps, sum(p.nbytes for p in model.parameters())


def rows(count: int = 8) -> dict[str, Any]:
    (alone, _), (together, weights) = step(1), step(count)
    moved: Counter[str] = Counter()
    for each in (each for each in together if each.op == "copy"):
        moved.update({device: each.nbytes for device, _ in each.holds})
    found: dict[str, Any] = {"most moved by a device, in models": round(max(moved.values()) / weights, 2)}
    for name, speeds in SPEEDS.items():
        one, ours = (replayed_on_streams(steps, **asdict(speeds)) for steps in (alone, together))
        # nn.DataParallel sends the weights, computes, and then sums the gradients. It is charged nothing for its
        # Python or for gathering the logits. With NCCL each way is one pass round a ring, and without, one to each.
        ring, star = (one + 2 * passes * weights / speeds.link for passes in (1, count - 1))
        times = {"abreast": ours, "nn.DataParallel with NCCL": ring, "nn.DataParallel without": star}
        found[name] = {"one device, ms": round(1e3 * one), **{key: round(one / t, 3) for key, t in times.items()}}
    return {f"simulated: efficiency of BERT-base on {count} devices": found}
