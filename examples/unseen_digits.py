"""A deep ensemble learns the digits 0 to 6. Where its members disagree, the digit is likely one that it never saw."""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from torch import nn
from tqdm import trange

import abreast

import digits

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
KNOWN = 7


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, KNOWN)),
    )


def fit(train: digits.Digits, count: int, steps: int) -> abreast.Ensemble:
    images, labels = (x[train.labels < KNOWN].to(DEVICE) for x in train)
    ensemble = abreast.Ensemble(network() for _ in range(count)).to(DEVICE)
    optimizer = abreast.optim.Adam(ensemble.parameters(), lr=1e-2)
    for _ in trange(steps, desc=f"{count} networks", ncols=80):
        rows = torch.randint(len(labels), (count, 32))  # Each member has its own batch.
        logits = ensemble(abreast.each(images[rows]))  # [N, B, KNOWN]
        optimizer.zero_grad()
        F.cross_entropy(logits.mT, labels[rows], reduction="none").mean(1).sum().backward()
        optimizer.step()
    return ensemble.eval()


def entropy(chances: torch.Tensor) -> torch.Tensor:
    return torch.special.entr(chances).sum(-1)


def plot(test: digits.Digits, disagreement: torch.Tensor, score: float, path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(3, 2))
    axes, unseen = left.subplots(), test.labels >= KNOWN
    for chosen, label, colour in [(~unseen, "trained on", "tab:blue"), (unseen, "never seen", "tab:red")]:
        places = test.labels[chosen] + 0.6 * (torch.rand(int(chosen.sum())) - 0.5)
        axes.scatter(places, disagreement[chosen], s=10, color=colour, alpha=0.6, label=label)
    axes.set(xlabel="held-out digit", ylabel="disagreement (mutual information, nats)", xticks=range(10))
    axes.set_title(f"Area under the ROC curve: {score:.2f}")
    axes.legend(loc="upper left")
    right.suptitle("The 20 most disputed images")
    for axes, index in zip(right.subplots(4, 5).flat, disagreement.topk(20).indices, strict=True):
        axes.imshow(test.images[index, 0].numpy(), cmap="Reds" if unseen[index] else "Blues")
        axes.set(xticks=[], yticks=[])
    figure.supxlabel(digits.CREDIT, fontsize="x-small")
    figure.savefig(path, dpi=120)


def main(count: int = 16, steps: int = 300, path: Path = Path("unseen_digits.png")) -> tuple[float, float]:
    """Returns the accuracy on known digits, and how well disagreement tells the others apart (1 is perfectly)."""
    train, test = digits.load()
    ensemble = fit(train, count, steps)
    with torch.no_grad():
        chances = ensemble(test.images.to(DEVICE)).softmax(-1).cpu()  # [N, B, KNOWN]
    # High only where members are sure of different answers.
    disagreement = entropy(chances.mean(0)) - entropy(chances).mean(0)
    unseen = test.labels >= KNOWN
    accuracy = (chances.mean(0).argmax(-1) == test.labels)[~unseen].float().mean().item()
    score = roc_auc_score(unseen, disagreement)
    plot(test, disagreement, score, path)
    print(f"Held-out accuracy on the digits 0 to {KNOWN - 1}: {accuracy:.1%}")
    print(f"Disagreement picks out the others with an area under the ROC curve of {score:.3f}")
    print(f"Saved {path}")
    return accuracy, score


if __name__ == "__main__":
    torch.manual_seed(0)
    print(digits.CREDIT)
    main()
