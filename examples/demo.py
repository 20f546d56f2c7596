"""Trains 32 networks as one in a compiled step, then one BatchNorm network over every device, on handwritten digits."""

import copy
import time

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import abreast

import digits

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICE = ACCELERATOR or torch.device("cpu")


def bootstrap_ensemble(
    train: digits.Digits, test: digits.Digits, steps: int, count: int = 32, backend: str = "inductor"
) -> tuple[float, float]:
    """Returns the held-out accuracy, and how many times faster a compiled step is than the loop's."""
    members = [nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)) for _ in range(count)]
    loop = nn.ModuleList(copy.deepcopy(members)).to(DEVICE)
    ensemble = abreast.Ensemble(members).to(DEVICE)
    images, labels = train.images.to(DEVICE), train.labels.to(DEVICE)
    resamples = torch.randint(len(labels), (count, len(labels)), device=DEVICE)  # Each member has its own data set.

    def stepper(model, predict):
        optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)

        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(predict(x).flatten(0, 1), y.flatten())
            (loss * count).backward()
            optimizer.step()
            return loss.item()  # Waits for the device, so that the time is true.

        return step

    def fit(name, step, steps):
        """Returns the median milliseconds of a step."""
        seconds = []
        for _ in trange(steps, desc=name, ncols=80):
            rows = resamples[:, torch.randint(len(labels), (32,))]
            batch, start = (images[rows], labels[rows]), time.perf_counter()
            step(*batch)
            seconds.append(time.perf_counter() - start)
        return 1e3 * torch.tensor(seconds).median().item()

    step = stepper(ensemble, lambda x: ensemble(abreast.each(x)))
    plain = stepper(loop, lambda x: torch.stack([member(each) for member, each in zip(loop, x, strict=True)]))
    looped, fused = fit("Python loop", plain, steps // 10), fit("abreast.Ensemble", step, steps // 5)
    compiled = fit("abreast.compile", abreast.compile(step, backend=backend), steps)
    with torch.no_grad(), abreast.explain() as report:
        chances = ensemble(test.images.to(DEVICE)).softmax(-1).cpu()
    accuracy = (chances.mean(0).argmax(-1) == test.labels).float().mean().item()
    alone = (chances.argmax(-1) == test.labels).float().mean().item()
    print(f"Held-out accuracy: {accuracy:.1%} together, {alone:.1%} for the average member")
    print(f"A step takes {looped:.2f} ms in the loop, {fused:.2f} ms as an Ensemble, and {compiled:.2f} ms compiled")
    print(f"The compiled step is {looped / compiled:.1f}x as fast as the loop")
    print(f"Slow paths: {len(report.fallbacks)}")
    return accuracy, looped / compiled


def over_every_device(train: digits.Digits, test: digits.Digits, steps: int) -> float:
    """Returns the largest difference from one device, in any parameter or buffer, after training."""
    count = torch.accelerator.device_count() if ACCELERATOR else 0
    devices = list(range(count)) if count > 1 else [DEVICE, DEVICE]
    dtype = torch.float32 if DEVICE.type == "mps" else torch.float64  # So that rounding cannot hide a difference.
    plain = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10)),
    ).to(DEVICE, dtype)
    model = abreast.DataParallel(copy.deepcopy(plain), devices)
    optimizers = {each: torch.optim.SGD(each.parameters(), 0.02, momentum=0.9) for each in (model, plain)}
    images, labels = train.images.to(DEVICE, dtype), train.labels.to(DEVICE)

    def step(each, rows):
        optimizers[each].zero_grad()
        F.cross_entropy(each(images[rows]), labels[rows]).backward()
        optimizers[each].step()

    batches = torch.randint(len(labels), (steps + 1, 51))  # Odd, so that the pieces are uneven.
    for index in trange(steps, desc="abreast.DataParallel", ncols=80):
        step(model, batches[index])
        step(plain, batches[index])
    with abreast.explain() as report:
        step(model, batches[-1])
    step(plain, batches[-1])
    pairs = zip(model.state_dict().values(), plain.state_dict().values(), strict=True)
    difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
    with torch.no_grad():
        accuracy = (model.eval()(test.images.to(dtype)).argmax(1).cpu() == test.labels).float().mean().item()
    print(f"Held-out accuracy: {accuracy:.1%}, on {', '.join(map(str, model.device_ids))}")
    print(f"Largest difference from one device, in any weight or BatchNorm statistic: {difference:.1e}")
    print(f"\nabreast.explain() for one step:\n{report}")
    return difference


if __name__ == "__main__":
    torch.manual_seed(0)
    print(digits.CREDIT)
    data = digits.load()
    print("\n1. A bootstrap ensemble of 32 networks, trained as one", flush=True)
    bootstrap_ensemble(*data, steps=1250)
    print("\n2. A BatchNorm network over every device, beside its twin on one", flush=True)
    over_every_device(*data, steps=300)
