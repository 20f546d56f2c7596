"""Members that differ in numbers, share a trunk or part ways, each against what it should cost.

Name rows on the command line to run only those.
"""

from __future__ import annotations

import argparse
import copy
import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import abreast
from examples.vision import declare_missing_operators

from benchmarks.harness import DEVICE, race, save

#: Makes a contender's model, and gives its step. A step returns the sum of the members' losses.
Maker = Callable[[], Callable[[], Tensor]]


def training(parameters: Iterable[nn.Parameter], *losses: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Each of `losses` has a backward pass of its own, so only one's activations are kept at a time."""
    optimizer = torch.optim.Adam([x for x in parameters if x.requires_grad], 1e-4, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        values = []
        for loss in losses:
            (value := loss()).backward()
            values.append(value.detach())
        optimizer.step()
        return sum(values[1:], values[0])

    return step


def contender(make: Callable[[], list[nn.Module]], loss: Callable[[Any], Tensor], *args: Any, **options: Any) -> Maker:
    """An Ensemble with these `options`. `loss` takes its result."""

    def maker() -> Callable[[], Tensor]:
        ensemble = abreast.Ensemble(make(), **options).to(DEVICE)
        return training(ensemble.parameters(), lambda: loss(ensemble(*args)))

    return maker


def loop(make: Callable[[], list[nn.Module]], loss: Callable[[Any], Tensor], inputs: Iterable[Tensor]) -> Maker:
    """The plain loop, with one optimizer for all members."""

    def maker() -> Callable[[], Tensor]:
        members = nn.ModuleList(make()).to(DEVICE)
        return training(members.parameters(), lambda: loss([m(x) for m, x in zip(members, inputs, strict=True)]))

    return maker


def squares(results: Tensor | list[Tensor]) -> Tensor:
    if isinstance(results, list) and len({y.shape for y in results}) > 1:
        return torch.cat(results).square().sum()
    return (torch.stack(results) if isinstance(results, list) else results).square().sum()


def mlps(rates: list[float | None], width: int = 64) -> Callable[[], list[nn.Module]]:
    def make(rate: float | None) -> nn.Module:
        def hidden(features: int) -> list[nn.Module]:
            return [nn.Linear(features, width), nn.ReLU(), *([] if rate is None else [nn.Dropout(rate)])]

        return nn.Sequential(*hidden(16), *hidden(width), nn.Linear(width, 1))

    return lambda: list(map(make, rates))


def dropout32() -> dict[str, Maker]:
    xs, rates = torch.randn(32, 32, 16, device=DEVICE), [index / 64 for index in range(32)]
    return {
        "one_rate": contender(mlps([0.25] * 32), squares, abreast.each(xs)),
        "abreast": contender(mlps([*rates]), squares, abreast.each(xs)),
        "loop": loop(mlps([*rates]), squares, xs.unbind()),
    }


def folds10() -> dict[str, Maker]:
    xs, make = [torch.randn(size, 16, device=DEVICE) for size in [65] * 3 + [64] * 7], mlps([None] * 10)
    return {"loop": loop(make, squares, xs), "abreast": contender(make, squares, abreast.each(xs))}


def unfused(count: int, rows: int, width: int) -> dict[str, Maker]:
    xs, make = torch.randn(count, rows, 16, device=DEVICE), mlps([None] * count, width)
    return {"loop": loop(make, squares, xs.unbind()), "abreast": contender(make, squares, abreast.each(xs), fuse=False)}


def minilm() -> nn.Module:
    """A frozen BERT of MiniLM-L6's size, with random weights."""
    declare_missing_operators()
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return BertModel(config).requires_grad_(False).eval()


class Headed(nn.Module):
    def __init__(self, trunk: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.trunk, self.head = trunk, head

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.trunk(ids).pooler_output)


def heads4(rows: int, tokens: int) -> dict[str, Maker]:
    ids = torch.randint(30000, (rows, tokens), device=DEVICE)

    def make() -> list[nn.Module]:
        trunk = minilm()
        return [Headed(trunk, nn.Linear(384, 3)) for _ in range(4)]

    def by_hand() -> Callable[[], Tensor]:
        members = nn.ModuleList(make()).to(DEVICE)

        def loss() -> Tensor:
            features = members[0].trunk(ids).pooler_output
            return squares([member.head(features) for member in members])

        return training(members.parameters(), loss)

    return {"by_hand": by_hand, "abreast": contender(make, squares, ids, shared=["trunk"])}


def lora16() -> dict[str, Maker]:
    ids = torch.randint(30000, (1, 16), device=DEVICE)

    def make(count: int = 16) -> list[nn.Module]:
        base = minilm()
        from peft import LoraConfig, get_peft_model

        def adapter(alpha: int) -> nn.Module:
            config = LoraConfig(r=4, lora_alpha=alpha, target_modules=["query", "value"], init_lora_weights=False)
            on_the_same_weights = copy.deepcopy(base, {id(x): x for x in base.parameters()})
            return Headed(get_peft_model(on_the_same_weights, config).eval(), nn.Identity())

        return list(map(adapter, range(1, count + 1)))

    def in_parts(whole: nn.Module, parts: Iterable[nn.Module]) -> Callable[[], Tensor]:
        return training(whole.parameters(), *(lambda part=part: squares(part(ids)) for part in parts))

    def loop_by_ones() -> Callable[[], Tensor]:
        members = nn.ModuleList(make()).to(DEVICE)
        return in_parts(members, members)

    def abreast_by_fours() -> Callable[[], Tensor]:
        ensemble = abreast.Ensemble(make(), shared="frozen").to(DEVICE)
        return in_parts(ensemble, [ensemble.subset(range(first, first + 4)) for first in range(0, 16, 4)])

    return {
        "loop": loop(make, squares, [ids] * 16),
        "loop_by_ones": loop_by_ones,
        "abreast": contender(make, squares, ids, shared="frozen"),
        "abreast_by_fours": abreast_by_fours,
        "one_adapter": loop(lambda: make(1), squares, [ids]),
    }


#: The first contender of each row is its baseline. The flag says whether abreast must have that one's losses.
ROWS: dict[str, tuple[Callable[[], dict[str, Maker]], bool]] = {
    "dropout32": (dropout32, False),
    "heads4": (lambda: heads4(8, 32), True),
    "heads4_large": (lambda: heads4(16, 64), True),
    "lora16": (lora16, True),
    "folds10": (folds10, True),
    "unfused32": (lambda: unfused(32, 32, 64), True),
    "unfused10": (lambda: unfused(10, 256, 256), True),
}


def built(maker: Maker) -> tuple[Callable[[], Tensor], list[float], dict[str, float]]:
    """A contender's step, its first losses, and the megabytes of its tensors between steps and at their peak."""
    torch.manual_seed(0)
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        step = maker()
        losses = [float(step())]
        gc.collect()
        with torch.profiler.record_function("measured"):
            losses.append(float(step()))
    held, resting, peak = 0, None, 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        resting = held if event.name() == "measured" else resting
        if event.name() == "[memory]" and event.device_type().name.lower() == DEVICE.type:
            held += event.nbytes()
            peak = held if resting is None else max(peak, held)
    return step, losses, {"resting": round((resting or 0) / 1e6, 2), "peak": round(peak / 1e6, 2)}


def compare(name: str) -> dict[str, Any]:
    contenders, must_agree = ROWS[name]
    steps, losses, megabytes = {}, {}, {}
    for key, maker in contenders().items():
        steps[key], losses[key], megabytes[key] = built(maker)
    baseline = next(iter(steps))
    for key in losses:
        if must_agree and key.startswith("abreast"):
            torch.testing.assert_close(losses[key], losses[baseline], rtol=1e-3, atol=0)
    times = race(steps, rounds=7 if name == "lora16" else 11)
    print(name)
    for key, time in times.items():
        print(f"  {key:18}{time!s:32}{time.median / times[baseline].median:6.2f}x {baseline:10}{megabytes[key]} MB")
    return {"milliseconds": times, "megabytes": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharing", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(ROWS)}")
    chosen = parser.parse_args().rows or list(ROWS)
    if unknown := [name for name in chosen if name not in ROWS]:
        parser.error(f"no row is called {unknown[0]!r}; choose from {', '.join(ROWS)}")
    save("sharing", {name: compare(name) for name in chosen})


if __name__ == "__main__":
    main()
