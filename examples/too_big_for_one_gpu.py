"""Plans an 18 GB video model for four 12 GB cards, on any machine, then trains the largest version that fits this one.

Each clip shows a handwritten 0 or 1 that drifts across the frame, and the model learns, from scratch, which it is.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from tqdm import trange
from video_model import VideoClassifier

import abreast

import digits


class Scale(NamedTuple):
    shrink: int
    clips: int
    frames: int
    pixels: int

    def plan(self, **options) -> abreast.Plan:
        with torch.device("meta"):  # Neither the model nor the batch takes any memory.
            model, batch = VideoClassifier(self.shrink), torch.empty(self.clips, self.frames, 3, *[self.pixels] * 2)
        return abreast.plan(model, batch, **options)


FULL, SMALLEST = Scale(1, 10, 16, 299), Scale(16, 16, 2, 75)


def largest_that_fits() -> Scale:
    """The CPU gets the smallest, for the sake of time."""
    for scale in (FULL, Scale(2, 10, 8, 299), Scale(4, 10, 8, 171)) if torch.accelerator.is_available() else ():
        try:
            scale.plan()
        except torch.OutOfMemoryError:
            continue
        return scale
    return SMALLEST


def film(images: torch.Tensor, scale: Scale) -> torch.Tensor:
    """[clips, frames, 3, pixels, pixels], from [clips, 1, 8, 8]."""
    stills = F.interpolate(images, scale.pixels, mode="bilinear").expand(-1, 3, -1, -1)
    return torch.stack([stills.roll(frame, -1) for frame in range(scale.frames)], 1)


def main(steps: int = 200, scale: Scale | None = None, **options) -> tuple[abreast.ModelParallel, float]:
    """Returns the trained model and its held-out accuracy. `options` go to ModelParallel."""
    print(FULL.plan(memory={f"cuda:{index}": "12GB" for index in range(4)}, replicas="auto"))

    torch.manual_seed(0)
    scale = scale or largest_that_fits()
    train, test = (digits.Digits(x[labels < 2], labels[labels < 2]) for x, labels in digits.load())
    print(f"\nOn this machine: {scale}\n{digits.CREDIT}")
    model = VideoClassifier(scale.shrink, classes=2)
    model = abreast.ModelParallel(model, replicas="auto", **options)  # The one new line. The first call makes the plan.
    optimizer = torch.optim.Adam(model.parameters(), 1e-3 * scale.shrink**0.5)
    for _ in trange(steps, ncols=80):
        rows = torch.randint(len(train.labels), (scale.clips,))
        loss = F.cross_entropy(model(film(train.images[rows], scale)), train.labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with torch.no_grad():
        guesses = torch.cat([model.eval()(film(part, scale)).argmax(1) for part in test.images.split(scale.clips)])
    accuracy = (guesses == test.labels).float().mean().item()
    print(f"{model.plan}\nHeld-out accuracy after {steps} steps: {accuracy:.0%}, where chance is 50%")
    return model, accuracy


if __name__ == "__main__":
    main()
