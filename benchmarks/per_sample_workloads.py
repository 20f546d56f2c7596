"""The per-sample workloads, and the ways to run them without abreast."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.nn import functional as F

import abreast

from benchmarks.harness import DEVICE


@dataclass(frozen=True)
class Workload:
    count: int
    inputs: int
    outputs: int
    taps: int
    size: tuple[int, ...]
    padding: int = 0
    groups: int = 1
    bias: bool = False
    upsample: bool = False  # Transposed, with stride 2.

    @property
    def operator(self) -> str:
        return f"conv_transpose{len(self.size)}d" if self.upsample else f"conv{len(self.size)}d"

    @property
    def options(self) -> dict[str, int]:
        return {"padding": self.padding} | ({"stride": 2, "output_padding": 1} if self.upsample else {})

    def tensors(self) -> list[torch.Tensor]:
        """Input, weight and perhaps bias."""
        whole, part = (self.inputs, self.outputs) if self.upsample else (self.outputs, self.inputs)
        shapes = [(self.inputs, *self.size), (whole, part // self.groups, *[self.taps] * len(self.size))]
        shapes += [(self.outputs,)] * self.bias
        return [torch.randn(self.count, *shape, device=DEVICE, requires_grad=True) for shape in shapes]

    def abreast(self, input, weight, bias=None):
        return getattr(abreast.functional, self.operator)(input, weight, bias, groups=self.groups, **self.options)

    def loop(self, input, weight, bias=None):
        convolve = getattr(F, self.operator)
        # `unbind` has one backward for all rows. Indexing would make a whole gradient for each, and be far slower.
        rows = zip(input.split(1), weight.unbind(), [None] * len(input) if bias is None else bias.unbind(), strict=True)
        return torch.cat([convolve(*row, groups=self.groups, **self.options) for row in rows])

    def grouped(self, input, weight, bias=None):
        count, bias = len(input), None if bias is None else bias.flatten()
        folded = input.flatten(0, 1).unsqueeze(0)
        output = getattr(F, self.operator)(
            folded, weight.flatten(0, 1), bias, groups=count * self.groups, **self.options
        )
        return output.view(count, -1, *output.shape[2:])

    def unfold(self, input, weight, bias=None):
        count, batch = len(input), len(input) * self.groups
        if self.upsample:
            size = [2 * length for length in self.size]
            columns = torch.bmm(weight.flatten(2).mT, input.flatten(2))
            output = F.fold(columns, size, self.taps, padding=self.padding, stride=2)
        else:
            size = [length + 2 * self.padding - self.taps + 1 for length in self.size]
            if self.taps == 1:
                columns = input  # Nobody would unfold for a 1x1 filter.
            elif len(size) == 1:
                columns = F.unfold(input.unsqueeze(2), (1, self.taps), padding=(0, self.padding))
            else:
                columns = F.unfold(input, self.taps, padding=self.padding)
            matrices = weight.view(batch, self.outputs // self.groups, -1), columns.view(batch, -1, math.prod(size))
            output = torch.bmm(*matrices).view(count, self.outputs, *size)
        return output if bias is None else output + bias.view(count, -1, *[1] * len(size))


PEERS = ("loop", "grouped", "unfold")
WORKLOADS = {
    "small": Workload(32, 32, 32, 3, (14, 14), padding=1),
    "hyper": Workload(64, 16, 16, 3, (32, 32), padding=1),
    "rgb": Workload(64, 3, 16, 3, (32, 32), padding=1),
    "stylegan-low": Workload(8, 512, 512, 3, (8, 8), padding=1),
    "stylegan-high": Workload(8, 64, 64, 3, (64, 64), padding=1),
    "pointwise": Workload(32, 96, 576, 1, (14, 14)),
    "mask-head": Workload(128, 8, 8, 1, (100, 100)),
    "to-rgb": Workload(32, 128, 3, 1, (64, 64), bias=True),
    "groups-of-4": Workload(32, 128, 128, 3, (28, 28), padding=1, groups=32),
    "groups-of-16": Workload(32, 128, 128, 3, (14, 14), padding=1, groups=8),
    "depthwise": Workload(32, 240, 240, 5, (14, 14), padding=2, groups=240),
    "tracker": Workload(28, 256, 256, 5, (29, 29), groups=256),
    "upsample": Workload(32, 32, 16, 3, (16, 16), padding=1, bias=True, upsample=True),
    "vocoder": Workload(2048, 32, 64, 3, (66,), bias=True),
}
