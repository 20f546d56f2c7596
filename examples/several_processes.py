"""Trains a BatchNorm network on handwritten digits, with the same loss curve however it is started:

    python examples/several_processes.py
    torchrun --standalone --nproc-per-node 2 examples/several_processes.py

With `--checkpoints FOLDER` it goes on from the last complete checkpoint there, at any number of processes. Add
`--max-restarts 3` to torchrun's options, and a job that loses a process ends with the weights of an unbroken one.
"""

import argparse
import os
import shutil
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import abreast

import digits

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10)),
    ).double()  # So that rounding cannot hide a difference.


def complete(folder: Path) -> list[Path]:
    """The checkpoints, oldest first. `dcp.save` writes `.metadata` last, so one that was cut short has none."""
    return sorted(path.parent for path in folder.glob("step-*/.metadata"))


def save(folder: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / f"step-{step:08}", no_dist=RANKS == 1)
    if RANK == 0:
        for old in complete(folder)[:-2]:
            shutil.rmtree(old)


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of steps that have been taken."""
    if not (found := complete(folder)):
        return 0
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=found[-1], no_dist=RANKS == 1)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return int(found[-1].name.removeprefix("step-"))


def main(steps: int, every: int, shard: bool, checkpoints: Path | None) -> None:
    torch.manual_seed(0)
    train, test = digits.load()
    model = abreast.DataParallel(network(), batch="local", gather=False, shard=shard)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    say = print if RANK == 0 else lambda *_, **__: None
    say(digits.CREDIT)

    def own(data: digits.Digits, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = rows.tensor_split(RANKS)[RANK]
        return data.images[rows].double(), abreast.split(data.labels[rows])

    for step in range(1 + (resume(checkpoints, model, optimizer) if checkpoints else 0), steps + 1):
        # The batch depends on the step alone, so a restart needs no more state. It is odd, so the ranks' are uneven.
        images, labels = own(train, torch.randint(len(train.labels), (51,), generator=torch.manual_seed(step)))
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % every == 0:
            say(f"step {step}: loss {loss.item():.10f}", flush=True)
            if checkpoints:
                save(checkpoints, step, model, optimizer)

    images, labels = own(test, torch.arange(len(test.labels)))
    with torch.no_grad():
        accuracy = (model.eval()(images).argmax(1) == labels).double().mean()
    say(f"Held-out accuracy: {accuracy.item():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=20, help="steps between reports and checkpoints")
    parser.add_argument("--shard", action="store_true", help="spread the weights and the optimizer's state")
    parser.add_argument("--checkpoints", type=Path, help="a folder that every machine can reach")
    main(**vars(parser.parse_args()))
