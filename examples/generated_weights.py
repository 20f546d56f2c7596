"""A network that makes a convolution weight for each sample, trained over every device.

It restores a digit from a blurred 4 x 4 version. A meta-learner looks at a reference image of the same digit, written
by someone else, and makes the weight and bias of the transposed convolution that enlarges the sample.
"""

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import abreast

import digits


class Restorer(nn.Module):
    def __init__(self, channels: int = 8) -> None:
        super().__init__()
        self.channels = channels
        self.learner = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU())
        self.to_weight, self.to_bias = nn.Linear(64, channels * channels * 9), nn.Linear(64, channels)
        self.stem = nn.Sequential(nn.Conv2d(1, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU())
        self.head = nn.Sequential(nn.ReLU(), nn.Conv2d(channels, 1, 3, padding=1), nn.Sigmoid())

    def forward(self, small: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        code = self.learner(reference)
        weight, bias = self.to_weight(code).view(-1, self.channels, self.channels, 3, 3), self.to_bias(code)
        # One call in place of a loop over the samples. Each device gets only its own samples' weights.
        x = abreast.functional.conv_transpose2d(self.stem(small), weight, bias, stride=2, padding=1, output_padding=1)
        return self.head(x)


def references(labels: torch.Tensor, train: digits.Digits) -> torch.Tensor:
    """For each label, a random training image of that digit."""
    return train.images[torch.multinomial((labels[:, None] == train.labels).float(), 1)[:, 0]]


def main(steps: int = 600) -> tuple[float, float]:
    """Returns the held-out error of the network, and that of bilinear enlargement."""
    torch.manual_seed(0)
    train, test = digits.load()
    several = torch.accelerator.is_available() and torch.accelerator.device_count() > 1
    model = abreast.DataParallel(Restorer(), None if several else ["cpu", "cpu"], output_device="cpu")
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in trange(steps, ncols=80):
        rows = torch.randint(len(train.labels), (64,))
        images = train.images[rows]
        loss = F.mse_loss(model(F.avg_pool2d(images, 2), references(train.labels[rows], train)), images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    small = F.avg_pool2d(test.images, 2)
    with torch.no_grad(), abreast.explain() as report:
        error = F.mse_loss(model.eval()(small, references(test.labels, train)), test.images).item()
    baseline = F.mse_loss(F.interpolate(small, scale_factor=2, mode="bilinear"), test.images).item()
    print(f"{digits.CREDIT}\nHeld-out squared error: {error:.4f}, against {baseline:.4f} for bilinear\n{report}")
    return error, baseline


if __name__ == "__main__":
    main()
