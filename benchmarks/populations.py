"""What a training step costs when only 4 of 128 members are live, beside a fresh ensemble of 4.

The step is zero_grad, forward, MSE, backward, clipping and AdamW, with a learning rate for each member.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

import abreast

from benchmarks.harness import DEVICE, race, save

TOTAL, LIVE = 128, [5, 40, 77, 126]
#: The widths of each member, and its batch.
WORKLOADS = {"small": ((16, 64, 64, 1), 32), "critics": ((23, 256, 256, 1), 256)}


def mlp(widths: tuple[int, ...]) -> nn.Module:
    layers = [layer for size in pairwise(widths) for layer in (nn.Linear(*size), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).to(DEVICE)


def contenders(widths: tuple[int, ...], batch: int) -> dict[str, Callable[[], Tensor]]:
    torch.manual_seed(0)
    members, rates = [mlp(widths) for _ in range(TOTAL)], torch.logspace(-4, -3, TOTAL)
    xs, ys = (torch.randn(len(LIVE), batch, width, device=DEVICE) for width in (widths[0], 1))

    def step_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], Tensor]:
        def step() -> Tensor:
            optimizer.zero_grad()
            loss = (model(abreast.each(xs)) - ys).square().mean((1, 2)).sum()
            loss.backward()
            abreast.optim.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.detach()

        return step

    fresh, whole = abreast.Ensemble([members[i] for i in LIVE]), abreast.Ensemble(members)
    selected = copy.deepcopy(whole)
    optimizer = abreast.optim.AdamW(selected.parameters(), rates)
    selected.select_members(LIVE, optimizer)
    return {
        "fresh": step_of(fresh, abreast.optim.AdamW(fresh.parameters(), rates[LIVE])),
        "subset": step_of(whole.subset(LIVE), abreast.optim.AdamW(whole.parameters(), rates)),
        "selected": step_of(selected, optimizer),
    }


def main() -> None:
    for row, workload in WORKLOADS.items():
        steps = contenders(*workload)
        losses = {name: [float(step()) for _ in range(3)] for name, step in steps.items()}
        for name, own in losses.items():
            if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(own, losses["fresh"], strict=True)):
                raise AssertionError(f"{name} has the losses {own}, and the fresh ensemble {losses['fresh']}")
        times = race(steps, rounds=21)
        print(row)
        for name, time in times.items():
            print(f"  {name:12}{time!s:32}{time.median / times['fresh'].median:6.2f}x fresh", flush=True)
        save("populations", {row: {"ms": times}})


if __name__ == "__main__":
    main()
