"""BERT-base's step on the tests' simulated devices, replayed with stated speeds. Importing this installs those."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, replace
from typing import Any
from unittest import mock

import torch
from simstreams import Streams

import abreast
from abreast._placement.plan.machine import Speeds
from abreast._split import nccl

import simdevices  # noqa: F401
from benchmarks.data_parallel import bert
from benchmarks.hollow import Hollow
from benchmarks.placement_replay import SENT, replayed_on_streams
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
    if count > 1:
        nccl.works(tuple(map(torch.device, sim(count))))
    tokens = torch.randint(1000, (32 * count, 128))
    with torch.autograd.set_multithreading_enabled(False), Hollow(), Streams(checks=False) as log:
        model(tokens, labels=tokens).loss.backward()
    return log.steps, sum(p.nbytes for p in model.parameters())


def _most_moved(steps: list[Any]) -> int:
    """Bytes in and out of the busiest device. In a collective, a device both receives and sends."""
    moved: Counter[str] = Counter()
    for each in (each for each in steps if each.op in SENT):
        moved.update({device: each.nbytes * (1 if each.op == "copy" else 2) for device, _ in each.holds})
    return max(moved.values())


def rows(count: int = 8) -> dict[str, Any]:
    (alone, _), (together, weights) = step(1), step(count)
    with mock.patch.object(nccl, "works", lambda devices: False):
        by_copies, _ = step(count)
    most = max(_most_moved(steps) for steps in (together, by_copies))
    found: dict[str, Any] = {"most moved by a device, in models": round(most / weights, 2)}
    for name, speeds in SPEEDS.items():
        one, ours, copied = (replayed_on_streams(steps, **asdict(speeds)) for steps in (alone, together, by_copies))
        # nn.DataParallel sends the weights, computes, and then sums the gradients. It is charged nothing for its
        # Python or for gathering the logits. With NCCL each way is one pass round a ring, and without, one to each.
        ring, star = (one + 2 * passes * weights / speeds.link for passes in (1, count - 1))
        times = {
            "abreast with NCCL": ours,
            "abreast without": copied,
            "nn.DataParallel with NCCL": ring,
            "nn.DataParallel without": star,
        }
        found[name] = {"one device, ms": round(1e3 * one), **{key: round(one / t, 3) for key, t in times.items()}}
    return {f"simulated: efficiency of BERT-base on {count} devices": found}
