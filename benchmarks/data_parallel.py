"""What DataParallel costs the host and, with several GPUs, how it compares with `nn.DataParallel`.

With the argument `simulated`, it only replays a step on simulated devices, and times nothing.
"""

from __future__ import annotations

import copy
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import abreast
from examples.vision import declare_missing_operators

from benchmarks.harness import DEVICE, WARM_UP, race, save


def bert(**sizes: int) -> nn.Module:
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return transformers.BertForMaskedLM(config)


def _resnet18() -> nn.Module:
    sizes = dict(depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000)
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def _row(name: str, contenders: dict[str, Any], baseline: str, rounds: int) -> dict[str, Any]:
    timings = race(contenders, rounds)
    ratio = timings["abreast"].median / timings[baseline].median
    print(f"{name}: {ratio:.3f}x {baseline}; " + ", ".join(f"{key} {value}" for key, value in timings.items()))
    return {name: {"timings": timings, "baseline": baseline, "ratio": round(ratio, 3)}}


def _step(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    loss = model(x, labels=labels).loss.mean()
    loss.backward()
    return loss


def host_cost(count: int, compiles: bool = False) -> dict[str, Any]:
    """A BERT so narrow that all its time is the host's, against the plain model run once on each chunk."""
    plain = bert(vocab_size=100, hidden_size=16, num_hidden_layers=12, num_attention_heads=2, intermediate_size=64)
    model, tokens = abreast.DataParallel(copy.deepcopy(plain), ["cpu"] * count), torch.randint(100, (8, 6))
    torch.testing.assert_close(_step(model, tokens, tokens), _step(plain, tokens, tokens))

    def chunks() -> None:
        plain.zero_grad()
        for chunk in tokens.chunk(count):
            plain(chunk, labels=chunk).loss.backward()

    def row(name: str, step: Any) -> dict[str, Any]:
        contenders = {"abreast": lambda: step(model, tokens, tokens), "once per chunk": chunks}
        return _row(f"host cost, {count} devices{name}", contenders, "once per chunk", 31)

    if not compiles:
        return row("", _step)
    compiled = abreast.compile(_step)
    for _ in range(WARM_UP):
        torch.testing.assert_close(compiled(model, tokens, tokens), _step(plain, tokens, tokens))
    return row(", compiled", compiled)


def one_device() -> dict[str, Any]:
    plain = _resnet18().to(DEVICE)
    model = abreast.DataParallel(plain, [DEVICE])
    images, labels = torch.randn(8, 3, 64, 64, device=DEVICE), torch.randint(1000, (8,), device=DEVICE)
    torch.testing.assert_close(_step(model, images, labels), _step(plain, images, labels))
    contenders = {"abreast": lambda: _step(model, images, labels), "plain": lambda: _step(plain, images, labels)}
    return _row("ResNet-18, 1 device", contenders, "plain", 41)


def several_gpus() -> dict[str, Any]:
    """BERT-base on 32 sequences of 128 tokens for each GPU."""
    count, plain = torch.cuda.device_count(), bert().cuda()
    tokens = torch.randint(1000, (32 * count, 128), device="cuda")
    models = {"abreast": abreast.DataParallel(plain, gather=False), "nn.DataParallel": nn.DataParallel(plain)}
    torch.testing.assert_close(*(_step(model, tokens, tokens) for model in models.values()), rtol=1e-3, atol=1e-3)
    contenders = {name: lambda model=model: _step(model, tokens, tokens) for name, model in models.items()}
    return _row(f"BERT-base, {count} GPUs", contenders, "nn.DataParallel", 15)


def simulated() -> dict[str, Any]:
    """It makes the simulated devices the process's accelerator."""
    sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/simdevices")]
    declare_missing_operators()
    from benchmarks import data_parallel_simulated

    print(found := data_parallel_simulated.rows())
    return found


if __name__ == "__main__":
    if DEVICE.type == "cpu":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            save("data_parallel", pool.submit(simulated).result())
    if sys.argv[1:] == ["simulated"]:
        sys.exit()
    declare_missing_operators()
    warnings.filterwarnings("error", "abreast.compile")  # A step that is not compiled must not be timed as one.
    torch.manual_seed(0)
    rows = host_cost(4) | host_cost(8) | host_cost(8, compiles=True) | one_device()
    save("data_parallel", rows | (several_gpus() if torch.cuda.device_count() > 1 else {}))
