"""Second-order MAML on the digits, with all tasks in one `call_each`.

A task is to tell five of the ten digits apart, under labels drawn for that task, given one image of each. The network
learns starting weights from which a few gradient steps on those five images solve it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import abreast

import digits

WAYS, QUERIES = 5, 3
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class Tasks(NamedTuple):
    support: torch.Tensor  # [N, WAYS, 1, 8, 8]
    queries: torch.Tensor  # [N, QUERIES * WAYS, 1, 8, 8]; in both, image i has label i % WAYS


def draw(data: digits.Digits, count: int) -> Tasks:
    classes = torch.rand(count, 10).argsort()[:, :WAYS]
    rows = torch.multinomial((classes.reshape(-1, 1) == data.labels).float(), 1 + QUERIES)
    images = data.images[rows.view(count, WAYS, -1).mT.flatten(1)].to(DEVICE)
    return Tasks(images[:, :WAYS], images[:, WAYS:])


def network(width: int = 16) -> nn.Module:
    def block(inputs: int) -> nn.Module:
        norm = nn.BatchNorm2d(width, track_running_stats=False)  # Over each task's own images.
        return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1, bias=False), norm, nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(1), block(width), nn.Flatten(), nn.Linear(4 * width, WAYS)).to(DEVICE)


def labels_of(logits: torch.Tensor) -> torch.Tensor:
    return (torch.arange(logits.shape[1], device=logits.device) % WAYS).expand(logits.shape[:2])


def losses(logits: torch.Tensor) -> torch.Tensor:
    """From logits [N, B, WAYS], the loss of each task."""
    return F.cross_entropy(logits.mT, labels_of(logits), reduction="none").mean(1)


def adapted_logits(model: nn.Module, tasks: Tasks, steps: int = 2, rate: float = 0.4) -> torch.Tensor:
    """Adapt a copy of the weights to each task, and classify its queries. Gradients flow through the adaptation."""
    weights = {name: weight.expand(len(tasks.support), *weight.shape) for name, weight in model.named_parameters()}
    for _ in range(steps):
        loss = losses(abreast.call_each(model, weights, abreast.each(tasks.support))).sum()
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = {name: weights[name] - rate * gradient for name, gradient in zip(weights, gradients, strict=True)}
    return abreast.call_each(model, weights, abreast.each(tasks.queries))


def accuracy(model: nn.Module, tasks: Tasks) -> float:
    logits = adapted_logits(model, tasks)
    return (logits.argmax(-1) == labels_of(logits)).float().mean().item()


def main(steps: int = 500, tasks_per_step: int = 16) -> tuple[float, float]:
    """Returns the accuracy after adaptation, on tasks of held-out images: from random weights, and from learnt ones."""
    torch.manual_seed(0)
    train, test = digits.load()
    model, held_out = network(), draw(test, 100)
    before = accuracy(model, held_out)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in trange(steps, ncols=80):
        optimizer.zero_grad()
        losses(adapted_logits(model, draw(train, tasks_per_step))).mean().backward()
        optimizer.step()
    with abreast.explain() as report:
        after = accuracy(model, held_out)
    print(f"{digits.CREDIT}\n5-way 1-shot accuracy: {before:.1%} from random weights, {after:.1%} from learnt ones")
    print(report)
    return before, after


if __name__ == "__main__":
    main()
