"""Population-based training of 64 networks on handwritten digits, timed beside the plain loop.

After each generation, the worst quarter become copies of the best quarter, with their optimizer state, and then change
their learning rate and weight decay a little. The rates start far too low, and the plot shows them climb.
"""

import random
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import abreast

import digits
from plain_loop import Loop, race

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
#: The powers of ten between which each member's first values are drawn.
RANGES = {"lr": (-5, -3), "weight_decay": (-3, 0)}


def losses_of(logits: Tensor, labels: Tensor) -> Tensor:
    """[N]: each member's mean loss, from logits [N, B, 10]."""
    return F.cross_entropy(logits.mT, labels.expand(len(logits), -1), reduction="none").mean(1)


def evolve(population, optimizer, steps: int) -> Iterator[Tensor]:
    """Yields [3, N] after each generation: the validation losses, the test accuracies and the learning rates."""
    chance, batches, count = random.Random(0), torch.Generator().manual_seed(0), len(population)
    (images, labels), (unseen, answers) = ((x.to(DEVICE) for x in part) for part in digits.load(held_out=600))
    for i in range(count):
        optimizer.set_hyperparameters(i, **{name: 10 ** chance.uniform(*ends) for name, ends in RANGES.items()})
    while True:
        for rows in torch.randint(len(labels), (steps, 32), generator=batches):
            optimizer.zero_grad()
            losses_of(population(images[rows]), labels[rows]).sum().backward()
            optimizer.step()
        with torch.no_grad():  # One half of the held-out digits chooses the members, and the other tests them.
            losses = losses_of(population(unseen[:300]), answers[:300])
            accuracies = (population(unseen[300:]).argmax(-1) == answers[300:]).to(losses.dtype).mean(1)
        rates = losses.new_tensor([optimizer.get_hyperparameters(i)["lr"] for i in range(count)])
        yield torch.stack([losses, accuracies, rates])

        order = losses.argsort(stable=True).tolist()
        parents = dict(zip(reversed(order), order[: count // 4], strict=False))
        population.select_members([parents.get(i, i) for i in range(count)], optimizer)
        for i in parents:
            old = optimizer.get_hyperparameters(i)
            optimizer.set_hyperparameters(i, **{name: old[name] * chance.choice([0.5, 2]) for name in RANGES})


def plot(history: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    generations = torch.arange(1, len(history) + 1)
    losses, _, rates = history.unbind(1)
    for axes, values, label in zip(
        figure.subplots(1, 2), (losses, rates), ("validation loss", "learning rate"), strict=True
    ):
        axes.plot(generations, values, ".", color="tab:blue", alpha=0.2)
        axes.plot(generations, values.gather(1, losses.argmin(1, keepdim=True)), color="tab:red", label="best member")
        axes.set(xlabel="generation", ylabel=label, yscale="log", title=f"Each member's {label}")
        axes.legend()
    figure.supxlabel(digits.CREDIT, fontsize="x-small")
    figure.savefig(path, dpi=120)


def main(
    count: int = 64, generations: int = 24, steps: int = 40, path: Path = Path("population_based_training.png")
) -> tuple[Tensor, Tensor]:
    """Returns all that `evolve` has yielded for the Ensemble, and for the loop."""
    members = [
        nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(DEVICE) for _ in range(count)
    ]
    ensemble, loop = abreast.Ensemble(members), Loop(members)  # The Ensemble has copied the weights.
    optimizer = abreast.optim.AdamW(ensemble.parameters())
    ours, theirs = race(evolve(ensemble, optimizer, steps), evolve(loop, loop, steps), generations, generations)
    for name, history in ("abreast", ours), ("the loop", theirs):
        _, accuracy, rate = history[-1, :, history[-1, 0].argmin()]
        print(f"The best member of {name} has a test accuracy of {accuracy:.1%}, and a learning rate of {rate:.2g}")
    plot(ours, path)
    print(f"Saved {path}")
    return ours, theirs


if __name__ == "__main__":
    torch.manual_seed(0)
    print(digits.CREDIT)
    main()
