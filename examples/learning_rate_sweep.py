"""Trains one network at 64 learning rates at once, on handwritten digits, and plots how each rate did."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import abreast

import digits

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def losses_of(ensemble: abreast.Ensemble, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """[N]: each member's mean loss."""
    logits = ensemble(images)  # [N, B, 10]
    return F.cross_entropy(logits.mT, labels.expand(len(ensemble), -1), reduction="none").mean(1)


def sweep(rates: torch.Tensor, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the training losses [steps, N], and the held-out accuracies [N]."""
    train, test = (digits.Digits(*(x.to(DEVICE) for x in part)) for part in digits.load())
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    # The same start and the same batches for all, so that only the rate differs.
    ensemble = abreast.Ensemble(copy.deepcopy(model) for _ in rates).to(DEVICE)
    optimizer = abreast.optim.Adam(ensemble.parameters(), lr=rates)
    history = []
    for _ in trange(steps, desc=f"{len(rates)} learning rates", ncols=80):
        rows = torch.randint(len(train.labels), (64,))
        losses = losses_of(ensemble, train.images[rows], train.labels[rows])
        optimizer.zero_grad()
        losses.sum().backward()  # With the sum, each member has the gradient that it would have alone.
        optimizer.step()
        history.append(losses.detach())
    with torch.no_grad():
        accuracies = (ensemble(test.images).argmax(-1) == test.labels).float().mean(1)
    return torch.stack(history).cpu(), accuracies.cpu()


def plot(rates: torch.Tensor, history: torch.Tensor, accuracies: torch.Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, scores = figure.subplots(1, 2)
    shades = colormaps["viridis"](colors.LogNorm()(rates.numpy()))
    window = max(1, len(history) // 20)
    smoothed = history.unfold(0, window, 1).mean(-1)
    for column, shade in zip(smoothed.T, shades, strict=True):
        curves.plot(range(window, len(history) + 1), column, color=shade, linewidth=0.8)
    curves.set(xlabel="step", ylabel=f"training loss (mean of {window} steps)", yscale="log")
    curves.set_title("One curve for each rate, coloured as on the right")
    scores.scatter(rates, 100 * accuracies, c=shades)
    scores.set(xlabel="Adam's learning rate", ylabel="held-out accuracy (%)", xscale="log", ylim=(0, 102))
    scores.set_title(f"Best: {accuracies.max():.1%}, at a rate of {rates[accuracies.argmax()]:.2g}")
    figure.supxlabel(digits.CREDIT, fontsize="x-small")
    figure.savefig(path, dpi=120)


def main(steps: int = 400, path: Path = Path("learning_rate_sweep.png")) -> torch.Tensor:
    """Returns the held-out accuracies, from the lowest rate to the highest."""
    rates = torch.logspace(-5, 0.5, 64)
    history, accuracies = sweep(rates, steps)
    plot(rates, history, accuracies, path)
    print(f"Best held-out accuracy: {accuracies.max():.1%}, at a rate of {rates[accuracies.argmax()]:.2g}")
    print(f"Saved {path}")
    return accuracies


if __name__ == "__main__":
    torch.manual_seed(0)
    print(digits.CREDIT)
    main()
