"""Checks of the operators' arguments. They come before any kernel, which may then trust the shapes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._kernels.memory import lacks_memory
from abreast._kernels.problem import KERNEL_DTYPES, LAYOUTS, Problem

Sizes = int | Sequence[int]


def _shape(*sizes: object) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def check_tensors(name: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """The arguments are tensors on one device."""
    for role, tensor in (("input", input), ("weight", weight), ("bias", input if bias is None else bias)):
        if not isinstance(tensor, Tensor):
            repair = "; join a list of tensors with torch.stack" if isinstance(tensor, (list, tuple)) else ""
            raise TypeError(f"{name}: {role} must be a tensor, but is a {type(tensor).__name__}{repair}")
        if tensor.device != input.device:
            raise RuntimeError(
                f"{name}: expected all tensors to be on the same device, but input is on {input.device} and {role} "
                f"on {tensor.device}"
            )


def _check_bias(name: str, weight: Tensor, bias: Tensor | None, channels: int) -> None:
    if bias is not None and bias.shape != ((weight.shape[0], channels) if bias.ndim == 2 else (channels,)):
        raise ValueError(
            f"{name}: for weight {_shape(*weight.shape)}, expected bias {_shape(weight.shape[0], channels)}, or "
            f"{_shape(channels)} to share it, but got {_shape(*bias.shape)}"
        )


def _wrong_weight(name: str, weight: Tensor, *axes: str) -> ValueError:
    repair = "; to share one weight, use torch.nn.functional" if weight.ndim == len(axes) else ""
    return ValueError(f"{name}: expected weight {_shape('N', *axes)}, but got {_shape(*weight.shape)}{repair}")


def check_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """The shapes fit `linear`."""
    check_tensors("linear", input, weight, bias)
    if weight.ndim != 3:
        raise _wrong_weight("linear", weight, "out", "in")
    count, outputs, inputs = weight.shape
    if input.ndim < 2 or input.shape[0] != count or input.shape[-1] != inputs:
        raise ValueError(
            f"linear: for weight {_shape(*weight.shape)}, expected input {_shape(count, '*', inputs)}, but got "
            f"{_shape(*input.shape)}"
        )
    _check_bias("linear", weight, bias, outputs)


def check_convolution(
    name: str, rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, groups: int
) -> None:
    """The counts of weights and channels fit a convolution over `rank` axes. `input` may lack the axis n."""
    check_tensors(name, input, weight, bias)
    space = [("L",), ("H", "W"), ("D", "H", "W")][rank - 1]
    if weight.ndim != rank + 3:
        channels = ("Cin", "Cout / groups") if transposed else ("Cout", "Cin / groups")
        raise _wrong_weight(name, weight, *channels, *(f"k{axis}" for axis in space))
    count, whole, part = weight.shape[:3]
    if whole % groups:
        raise ValueError(f"{name}: groups must divide axis 1 of weight {_shape(*weight.shape)}, but is {groups}")
    if any(size == 0 for size in weight.shape[1:]):
        raise ValueError(f"{name}: only axis 0 of weight may be empty, but got {_shape(*weight.shape)}")
    inputs, outputs = (whole, part * groups) if transposed else (part * groups, whole)
    if input.ndim - rank not in (2, 3) or input.shape[0] != count or input.shape[-rank - 1] != inputs:
        raise ValueError(
            f"{name}: for weight {_shape(*weight.shape)} and groups={groups}, expected input "
            f"{_shape(count, inputs, *space)} or {_shape(count, 'n', inputs, *space)}, but got {_shape(*input.shape)}"
        )
    _check_bias(name, weight, bias, outputs)


def per_axis(name: str, role: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    """One int, at least `least`, for each of `rank` axes."""
    if type(given) is int and given >= least:
        return (given,) * rank
    try:
        sizes = tuple(operator.index(size) for size in (given if isinstance(given, (tuple, list)) else (given,)))
    except TypeError:
        raise TypeError(f"{name}: {role} must be an int or a tuple of ints, but is {given!r}") from None
    if len(sizes) not in (1, rank) or min(sizes) < least:
        wanted = "one int," if rank == 1 else f"one int or {rank}, each"
        raise ValueError(f"{name}: {role} must be {wanted} at least {least}, but is {given!r}")
    return sizes if len(sizes) == rank else sizes * rank


def autocast(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The arguments as autocast would pass them to a convolution or a matrix product."""
    device = input.device.type
    if not (_torch.has_autocast(device) and torch.is_autocast_enabled(device)):
        return input, weight, bias
    dtype = torch.get_autocast_dtype(device)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    return cast(input), cast(weight), None if bias is None else cast(bias)


def check_dtypes(name: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """The arguments have one dtype."""
    for role, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != input.dtype:
            raise RuntimeError(
                f"{name}: input is {input.dtype} but {role} is {tensor.dtype}; convert one, or use torch.autocast"
            )


def convolved_size(size: Sequence[int], taps: Sequence[int], *geometry: Sequence[int]) -> list[int]:
    """The output's spatial size, given stride, padding and dilation. It is below 1 where the filter does not fit."""
    return [(i + 2 * p - d * (k - 1) - 1) // s + 1 for i, k, s, p, d in zip(size, taps, *geometry, strict=True)]


def check_problem(problem: Problem) -> None:
    """The operands agree. A loaded program calls the operator directly, and the kernels work with bare addresses."""
    first, second = problem.operands
    input, weight, output = problem.shapes
    bias, groups = problem.bias, problem.groups
    check_tensors(problem.name, first, second, bias)
    check_dtypes(problem.name, first, second, bias)
    if problem.layout not in LAYOUTS:
        raise ValueError(f"{problem.name}: layout must be one of {', '.join(LAYOUTS)}, but is {problem.layout!r}")
    rank = len(problem.stride)
    if not (
        first.dtype in KERNEL_DTYPES
        and 1 <= rank == len(problem.padding) == len(problem.dilation) <= 3
        and len(input) == len(weight) == len(output) == rank + 3
        and min(*problem.stride, *problem.dilation, groups, *input[2:], *weight[1:], *output[2:]) > 0
        and min(problem.padding) >= 0
        and weight[1] % groups == 0
        and input[:3] == (weight[0], output[1], weight[2] * groups)
        and output == (*input[:2], weight[1], *convolved_size(input[3:], weight[3:], *problem[6:9]))
        and (bias is None or (problem.role != "weight" and bias.shape == (problem.shape[0], problem.shape[2])))
    ):
        raise ValueError(
            f"{problem.name}: input {_shape(*input)}, weight {_shape(*weight)} and output {_shape(*output)} of "
            f"{first.dtype} do not fit each other, the bias, or stride, padding, dilation and groups {problem[6:]}"
        )


def check_memory(problem: Problem) -> None:
    """The operands' elements are where their shapes and strides say. This cannot be cached by metadata."""
    for tensor in problem[:4]:
        if tensor is None:
            continue
        if tensor.layout is not torch.strided:
            raise ValueError(f"{problem.name}: expected dense tensors, but one is {tensor.layout}; call to_dense()")
        if lacks_memory(tensor):
            raise RuntimeError(
                f"{problem.name}: some or all of the memory of a tensor {_shape(*tensor.shape)} was freed before a "
                "convolution that needs it"
            )
