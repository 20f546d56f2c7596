"""The plain loop that some examples are timed beside: ordinary modules, each with an AdamW of torch's own."""

import copy
import time
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from tqdm import trange


class Loop:
    """Stands in for both an Ensemble and its optimizer, so that one training function serves the two."""

    def __init__(self, members: Iterable[nn.Module], **hyperparameters: float) -> None:
        self.members = list(members)
        self.optimizers = [
            torch.optim.AdamW([x for x in member.parameters() if x.requires_grad], fused=True, **hyperparameters)
            for member in self.members
        ]

    def __len__(self) -> int:
        return len(self.members)

    def __call__(self, *args: Tensor) -> Tensor:
        return torch.stack([member(*args) for member in self.members])

    def on_each(self, inputs: Tensor) -> Tensor:
        return torch.stack([member(x) for member, x in zip(self.members, inputs, strict=True)])

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def get_hyperparameters(self, index: int) -> dict:
        return self.optimizers[index].param_groups[0]

    def set_hyperparameters(self, index: int, **values: float) -> None:
        self.optimizers[index].param_groups[0].update(values)

    def select_members(self, indices: list[int], _: "Loop") -> None:
        pairs = list(zip(self.members, self.optimizers, strict=True))
        chosen = [pairs[old] if old == new else copy.deepcopy(pairs[old]) for new, old in enumerate(indices)]
        self.members, self.optimizers = map(list, zip(*chosen, strict=True))


def timed(name: str, rounds: Iterator[Tensor], count: int) -> tuple[Tensor, float]:
    """What the first `count` rounds yield, stacked, and their seconds. Each copy to the CPU waits for the device."""
    start = time.perf_counter()
    history = [next(rounds).cpu() for _ in trange(count, desc=name, ncols=80)]
    return torch.stack(history), time.perf_counter() - start


def race(fused: Iterator[Tensor], looped: Iterator[Tensor], count: int, loop_count: int) -> tuple[Tensor, Tensor]:
    """Print the time of `count` rounds of each, and return both histories. The loop runs only `loop_count` of them."""
    ours, seconds = timed("abreast.Ensemble", fused, count)
    theirs, loop_seconds = timed("Python loop", looped, loop_count)
    loop_seconds *= count / loop_count
    scaled = f" (timed on {loop_count} of the {count} rounds, and scaled)" if loop_count < count else ""
    print(f"abreast took {seconds:.1f} s, and the loop {loop_seconds:.1f} s{scaled}")
    print(f"abreast is {loop_seconds / seconds:.1f}x as fast as the loop")
    return ours, theirs
