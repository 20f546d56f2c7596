"""One per-sample convolution, as the methods see it.

A convolution ties three tensors together: input [N, n, Cin, *space], weight [N, Cout, Cin / groups, *taps] and output
[N, n, Cout, *space']. Any two give the third, whose name is the problem's role. For the input or the weight, the
tensor in the output's place is its gradient; a transposed convolution is the role "input" with a bias.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

ROLES = ("input", "weight", "output")
LAYOUTS = ("contiguous", "channels_last", "folded")
KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
Shape = tuple[int, ...]
T = TypeVar("T")


class Problem(NamedTuple):
    """The operands, with None in the place of the result, which has `shape` and `layout`. A bias is [N, C]."""

    input: Tensor | None
    weight: Tensor | None
    output: Tensor | None
    bias: Tensor | None
    shape: Shape
    layout: str
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    @property
    def role(self) -> str:
        return "output" if self.output is None else "input" if self.input is None else "weight"

    @property
    def name(self) -> str:
        """The operator, as reports name it."""
        return f"conv{'_transpose' * (self.input is None)}{len(self.stride)}d{'_weight' * (self.weight is None)}"

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        """The two that are given, of input, weight and output."""
        input, weight, output = self[:3]
        pair: Any = (input, weight) if output is None else (weight, output) if input is None else (input, output)
        return pair

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of input, weight and output."""
        input, weight, output, _, shape = self[:5]
        return (
            shape if input is None else input.shape,
            shape if weight is None else weight.shape,
            shape if output is None else output.shape,
        )

    @property
    def group_channels(self) -> tuple[int, int]:
        """The output and input channels of one group."""
        weight = self.shapes[1]
        return weight[1] // self.groups, weight[2]

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of the output depends on the same pixel of the input, and on no other."""
        return math.prod(self.shapes[1][3:]) == 1 and max(self.stride) == 1 and max(self.padding) == 0

    @property
    def flops(self) -> int:
        _, weight, output = self.shapes
        return 2 * math.prod(output) * math.prod(weight[2:])

    def map(self, change: Callable[[Tensor], Tensor], count: int | None = None) -> Problem:
        """The problem with every tensor changed, and with `count` weights if that changes too."""
        input, weight, output, bias = (None if tensor is None else change(tensor) for tensor in self[:4])
        shape = self.shape if count is None else (count, *self.shape[1:])
        return Problem(input, weight, output, bias, shape, *self[5:])

    def empty(self) -> Tensor:
        """An uninitialized result."""
        strides = strides_of(self.shape, self.layout)
        like = self.operands[0]
        return torch.empty_strided(self.shape, strides, dtype=like.dtype, device=like.device)


def cached_by_metadata(function: Callable[[Problem], T]) -> Callable[[Problem], T]:
    """Cache a function that reads no tensor's values. Working it out can take longer than a small convolution."""
    known: dict[Hashable, T] = {}

    @functools.wraps(function)
    def remembered(problem: Problem) -> T:
        form = (*[t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in problem[:4]], *problem[4:])
        try:
            return known[form]
        except KeyError:
            if len(known) >= 4096:  # Sizes may change at every step.
                known.clear()
        known[form] = result = function(problem)
        return result

    return remembered


def strides_of(shape: Sequence[int], layout: str) -> list[int]:
    """The strides of [N, n, C, *space] in a layout: "contiguous", "channels_last", or "folded".

    Folded is a channels-last [n, N * C, *space], which torch's own convolutions, norms and pools take as it is.
    """
    space = list(range(3, len(shape)))
    order = {"contiguous": [0, 1, 2, *space], "channels_last": [0, 1, *space, 2], "folded": [1, *space, 0, 2]}[layout]
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        size = shape[axis]
        step = step * ((size or 1) if type(size) is int else torch.sym_max(size, 1))
    return strides


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the channels of [N, n, C, *space] lie closer together than its pixels."""
    return bool(tensor.stride(2) == 1 and tensor.shape[2] > 1 and tensor.stride(-1) > 1)


def precisions(device: str) -> tuple[str, str]:
    """How torch may multiply float32 in convolutions and in matrix products: "tf32", "bf16", or else exactly."""
    backends: Any = torch.backends
    conv, matmul = (backends.cudnn, backends.cuda) if device == "cuda" else (backends.mkldnn, backends.mkldnn)
    return conv.conv.fp32_precision, matmul.matmul.fp32_precision
