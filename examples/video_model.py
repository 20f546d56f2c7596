"""A video classifier that needs about 18 GB to train. It knows nothing of devices."""

from collections import OrderedDict
from functools import partial
from itertools import takewhile

import torch
from torch import nn

from vision import declare_missing_operators


def inception_v3(shrink: int = 1) -> nn.Module:
    """torchvision's inception_v3, untrained and without its classifier, with 1 / `shrink` of its channels."""
    declare_missing_operators()
    from torchvision.models import inception

    def convolution(before: int, after: int, **options) -> nn.Module:
        return inception.BasicConv2d(before if before == 3 else before // shrink, after // shrink, **options)

    blocks = [partial(getattr(inception, f"Inception{kind}"), conv_block=convolution) for kind in "ABCDE"]
    network = inception.Inception3(aux_logits=False, init_weights=False, inception_blocks=[convolution, *blocks, None])
    return nn.Sequential(OrderedDict(takewhile(lambda item: item[0] != "avgpool", network.named_children())))


class ConvLSTMCell(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.gates = nn.Conv2d(channels + hidden, 4 * hidden, 3, padding=1)

    def forward(self, x, state):
        if state is None:
            state = [torch.zeros(len(x), self.hidden, *x.shape[2:], device=x.device, dtype=x.dtype)] * 2
        h, c = state
        keep, forget, show, new = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        c = forget.sigmoid() * c + keep.sigmoid() * new.tanh()
        return show.sigmoid() * c.tanh(), c


class VideoClassifier(nn.Module):
    """inception_v3 on every frame, a stacked ConvLSTM over time, and a linear head. `shrink` is 1, 2, 4, 8 or 16."""

    def __init__(self, shrink: int = 1, layers: int = 3, classes: int = 10) -> None:
        super().__init__()
        features, hidden = 2048 // shrink, 512 // shrink
        self.trunk = inception_v3(shrink)
        self.cells = nn.ModuleList(ConvLSTMCell(hidden if i else features, hidden) for i in range(layers))
        self.head = nn.Linear(hidden, classes)

    def forward(self, clips):  # [clips, frames, 3, height, width]
        features = self.trunk(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
        states = [None] * len(self.cells)
        for x in features.unbind(1):
            for i, cell in enumerate(self.cells):
                states[i] = cell(x, states[i])
                x = states[i][0]
        return self.head(x.mean((2, 3)))
