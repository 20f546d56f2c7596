"""Checks and times methods on made-up operands, so that neither the user's tensors nor random state are touched."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast._kernels import compositions, methods
from abreast._kernels.checks import convolved_size
from abreast._kernels.operands import extent, real_extent
from abreast._kernels.problem import ROLES, Problem, Shape, is_channels_last, precisions, strides_of

# The weight that is fed NaNs. Some library kernels pad groups with their neighbours' channels times zero.
_NAN_WEIGHT = 1
# The epsilon of each coarser format in which torch may be allowed to multiply float32.
_COARSE = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def _small_integers_like(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Small integers, laid out as `tensor` is. Their sums are exact in any order, and in TF32 too."""
    shared = tensor.stride(0) == 0
    layout = "contiguous"
    if tensor.ndim > 2 and is_channels_last(tensor):
        layout = "folded" if tensor.stride(0) < tensor.stride(-1) else "channels_last"
    own = (1 if shared else shape[0], *shape[1:])
    # Drawing is slower than the kernels, so a draw repeats. Its length is a prime, so that no two rows are alike.
    drawn = torch.randint(-2, 3, (min(65521, math.prod(own)),), generator=generator, device="cpu")
    values = drawn.to(tensor.device, tensor.dtype).repeat(math.ceil(math.prod(own) / len(drawn)))
    values = values.as_strided(own, strides_of(own, layout) if tensor.ndim > 2 else (own[1], 1))
    values[_NAN_WEIGHT : _NAN_WEIGHT + 1] = math.nan
    return values.expand(shape)


class Form(NamedTuple):
    """The sizes of a made-up problem: the shapes of input, weight and output, then the fields of a `Problem`."""

    shapes: tuple[Shape, Shape, Shape]
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int


def miniature(problem: Problem) -> Form:
    """A form that takes milliseconds to check, and that many layers share, whatever the size of their images.

    Its numbers of weights, channels and pixels fill the widest vector once, and leave a remainder.
    """
    input, weight, _ = problem.shapes
    count, samples, groups = 17, min(input[1], 2), min(problem.groups, 2)
    outputs, inputs = (min(channels, 19) for channels in problem.group_channels)
    taps, stride, padding, dilation = (
        tuple(min(each, most) for each in sizes)
        for sizes, most in zip((weight[3:], *problem[6:9]), (3, 2, 1, 2), strict=True)
    )
    size = [(37,), (7, 9), (5, 5, 7)][len(taps) - 1]
    shapes = (
        (count, samples, groups * inputs, *size),
        (count, groups * outputs, inputs, *taps),
        (count, samples, groups * outputs, *convolved_size(size, taps, stride, padding, dilation)),
    )
    return Form(shapes, stride, padding, dilation, groups)


def _full_size(problem: Problem) -> Form:
    """The problem's own form, with enough weights and samples to stand for any N, and few enough to try quickly."""
    like = problem.operands[0]
    most_bytes, most_weights = (24 << 20, 64) if like.device.type == "cpu" else (256 << 20, 256)
    input, weight, output = problem.shapes
    sample_bytes = (math.prod(input[2:]) + math.prod(output[2:])) * like.itemsize
    samples = min(input[1], max(2, most_bytes // 8 // sample_bytes))
    fitting = most_bytes // (samples * sample_bytes + math.prod(weight[1:]) * like.itemsize)
    count = max(min(input[0], 2), min(fitting, most_weights, max(input[0], 8)))
    return Form(((count, samples, *input[2:]), (count, *weight[1:]), (count, samples, *output[2:])), *problem[6:])


def _made_up(problem: Problem, form: Form) -> Problem:
    """A problem of the given form, with this one's role, dtype, device and layouts."""
    shape = form.shapes[ROLES.index(problem.role)]
    generator = torch.Generator().manual_seed(0)
    a, b, c, bias = (
        None if tensor is None else _small_integers_like(tensor, size, generator)
        for tensor, size in zip(problem[:4], [*form.shapes, (shape[0], shape[2])], strict=True)
    )
    return Problem(a, b, c, bias, shape, problem.layout, *form[1:])


def _without_nans(tensor: Tensor) -> Tensor:
    tensor[_NAN_WEIGHT : _NAN_WEIGHT + 1] = 0
    return tensor


def _reference(problem: Problem, least: torch.dtype) -> Tensor:
    """The loop's answer, computed in `least` or more. One weight at a time, so that the wider copies stay small."""
    like = problem.operands[0]
    exact = torch.promote_types(like.dtype, least)
    result = like.new_empty(problem.shape, dtype=compositions.summing_dtype(like.dtype))
    for rows, part in compositions.in_parts(problem, 1):
        result[rows] = compositions.loop(part.map(lambda tensor: tensor.to(exact)))
    return result


class Trial:
    """A made-up problem like the given one, and the answer that a loop of torch's own convolutions gives."""

    def __init__(self, problem: Problem, form: Form | None = None) -> None:
        self.problem = _made_up(problem, form or _full_size(problem))
        like = problem.operands[0]
        self.device, self.extent = like.device, extent(problem)
        coarse = _COARSE.get(precisions(like.device.type)[0], 0.0) if like.is_cpu or like.is_cuda else 0.0
        # In TF32, cuDNN may pick an inexact algorithm. Turning that off would reach every thread, so float64 serves.
        self.expected = _without_nans(_reference(self.problem, torch.float64 if coarse else torch.float32))
        # Allows for rounding the result, and for Winograd's and Fourier's algorithms, which are not exact.
        relative = 1e-10 if like.dtype == torch.float64 else max(1e-4, 2 * torch.finfo(like.dtype).eps)
        largest = max(1.0, torch.linalg.vector_norm(self.expected, math.inf).item())
        self.tolerance = relative * largest
        # torch's own convolutions may be as inexact as the user allows.
        self.stock_tolerance = max(relative, 2 * coarse * (like.dtype == torch.float32)) * largest

    def _run(self, name: str) -> Tensor:
        token = real_extent.set(self.extent)
        try:
            return methods.run(name, self.problem)
        finally:
            real_extent.reset(token)

    def fault(self, name: str) -> str | None:
        """Why a method must not be used, or None if it gives the answer."""
        try:
            result = self._run(name)
            error = _without_nans(result).to(self.expected.dtype).sub_(self.expected).abs_().max().item()
        except torch.OutOfMemoryError:
            raise  # No fault of the method's.
        except Exception as failure:  # Compilers and drivers raise all kinds.
            return f"{type(failure).__name__}: {failure}"
        if math.isnan(error):
            return "it gave NaN where the reference did not"
        tolerance = self.stock_tolerance if methods.METHODS[name].device is None else self.tolerance
        return None if error <= tolerance else f"it differed from the reference by {error:.3g}"

    def _seconds(self, name: str) -> float:
        calls = 1 if self.device.type == "cpu" else 3
        self._wait()
        start = time.perf_counter()
        for _ in range(calls):
            self._run(name)
        self._wait()
        return (time.perf_counter() - start) / calls

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def fastest(self, names: Sequence[str]) -> str:
        """The quickest of `names`, which `fault` has warmed up. Each round drops those that are clearly slower."""
        for tensor in self.problem[:4]:
            if tensor is not None:
                _without_nans(tensor)  # NaNs slow some methods down.
        best = dict.fromkeys(names, math.inf)
        for margin in (4, 2, 1.5, 1.3, 1.2, 1):
            if len(best) == 1:
                break
            best = {name: min(seconds, self._seconds(name)) for name, seconds in best.items()}
            best = {name: seconds for name, seconds in best.items() if seconds <= margin * min(best.values())}
        return next(iter(best))


def availability(device: torch.device) -> dict[str, str | None]:
    """Each convolution method for a device, with why it cannot be used there, or None if it gives the answer."""

    def fault(name: str) -> str | None:
        taps = 1 if name == "pointwise" else 3
        input, weight = torch.zeros(3, 1, 8, 6, 6, device=device), torch.zeros(3, 8, 8, taps, taps, device=device)
        geometry = (1, 1), (taps // 2,) * 2, (1, 1), 1
        return Trial(Problem(input, weight, None, None, input.shape, "contiguous", *geometry)).fault(name)

    return {name: fault(name) for name in methods.offered(device.type)}
