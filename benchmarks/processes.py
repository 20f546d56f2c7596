"""DataParallel under torchrun against DistributedDataParallel: a rank for each GPU, or else two of one thread each."""

from __future__ import annotations

import copy
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import abreast
from examples.vision import declare_missing_operators

from benchmarks import harness
from benchmarks.data_parallel import bert

GPUS = torch.cuda.device_count() if torch.cuda.device_count() > 1 else 0
VOCABULARY = 1000


def encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(192, 4, 768, batch_first=True)
    return nn.Sequential(nn.Embedding(VOCABULARY, 192), nn.TransformerEncoder(layer, 4), nn.Linear(192, VOCABULARY))


def outside(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def inside(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens).loss


def compare(name: str, module: nn.Module, shape: tuple[int, int], loss: Callable[..., torch.Tensor]) -> dict[str, Any]:
    """A training step with fused Adam, on `shape` tokens for each rank."""
    ours = abreast.DataParallel(copy.deepcopy(module), None if GPUS else ["cpu"], batch="local")
    device = ours.device_ids[0]
    models = {"abreast": ours, "DDP": nn.parallel.DistributedDataParallel(module.to(device))}
    tokens = torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    for model in models.values():
        loss(model.eval(), tokens).backward()
    torch.testing.assert_close(
        *([p.grad for p in model.parameters()] for model in models.values()), rtol=1e-3, atol=1e-4
    )

    def stepper(model: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.Adam(model.train().parameters(), 1e-4, fused=True)

        def step() -> None:
            optimizer.zero_grad()
            loss(model, tokens).backward()
            optimizer.step()

        return step

    # One call a turn, so that the ranks make the same number.
    timings = harness.race({key: stepper(model) for key, model in models.items()}, 31, burst=0)
    ratio = timings["abreast"].median / timings["DDP"].median
    name = f"{name}, {dist.get_world_size()} ranks"
    if dist.get_rank() == 0:
        print(f"{name}: {ratio:.3f}x DDP; " + ", ".join(f"{key} {value}" for key, value in timings.items()))
    return {name: {"timings": timings, "baseline": "DDP", "ratio": round(ratio, 3)}}


def on_a_rank() -> None:
    declare_missing_operators()
    torch.manual_seed(0)
    if GPUS:
        rows = compare("BERT-base", bert(), (32, 128), inside)
    else:
        sizes = dict(hidden_size=192, num_hidden_layers=4, num_attention_heads=4, intermediate_size=768)
        rows = compare("nn.TransformerEncoder", encoder(), (12, 64), outside)
        rows |= compare("BERT", bert(vocab_size=VOCABULARY, **sizes), (16, 64), inside)
    if dist.get_rank() == 0:
        harness.save("processes", rows)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_a_rank()
    else:
        place = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        launch = sys.executable, "-m", "torch.distributed.run", *place, f"--nproc-per-node={GPUS or 2}"
        subprocess.run([*launch, "-m", "benchmarks.processes"], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
