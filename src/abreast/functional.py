"""`torch.nn.functional` operators with a weight for each sample.

Arguments mean what they do in `torch.nn.functional`, but `weight` and `bias` have a leading axis N, and row i of the
result is what the twin gives for `input[i]`, `weight[i]` and `bias[i]`. A bias without the leading axis is shared.
In the shapes, N counts weights, n the samples of each weight and C channels.

A convolution runs by the method that suits its shape and device, unless `method` names one. With
`torch.backends.cudnn.benchmark = True` the methods are timed, and the fastest runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from abreast import _kernels

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear"]

_Sizes = int | Sequence[int]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Map `input` [N, *, in] by `weight` [N, out, in] and `bias` [N, out] or [out], to [N, *, out]."""
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(linear, (input, weight, bias), input, weight, bias)
    return _kernels.linear(input, weight, bias)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
    *,
    method: str | None = None,
) -> Tensor:
    """Convolution of `input` [N, Cin, L] or [N, n, Cin, L].

    `weight` is [N, Cout, Cin / groups, kL], and `bias` [N, Cout] or [Cout].
    """
    if has_torch_function_variadic(input, weight, bias):
        tensors = (input, weight, bias)
        return handle_torch_function(conv1d, tensors, *tensors, stride, padding, dilation, groups, method=method)
    return _kernels.conv_nd(1, input, weight, bias, stride, padding, dilation, False, 0, groups, method)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
    *,
    method: str | None = None,
) -> Tensor:
    """Convolution of `input` [N, Cin, H, W] or [N, n, Cin, H, W].

    `weight` is [N, Cout, Cin / groups, kH, kW], and `bias` [N, Cout] or [Cout].
    """
    if has_torch_function_variadic(input, weight, bias):
        tensors = (input, weight, bias)
        return handle_torch_function(conv2d, tensors, *tensors, stride, padding, dilation, groups, method=method)
    return _kernels.conv_nd(2, input, weight, bias, stride, padding, dilation, False, 0, groups, method)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
    *,
    method: str | None = None,
) -> Tensor:
    """Convolution of `input` [N, Cin, D, H, W] or [N, n, Cin, D, H, W].

    `weight` is [N, Cout, Cin / groups, kD, kH, kW], and `bias` [N, Cout] or [Cout].
    """
    if has_torch_function_variadic(input, weight, bias):
        tensors = (input, weight, bias)
        return handle_torch_function(conv3d, tensors, *tensors, stride, padding, dilation, groups, method=method)
    return _kernels.conv_nd(3, input, weight, bias, stride, padding, dilation, False, 0, groups, method)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
    *,
    method: str | None = None,
) -> Tensor:
    """Transposed convolution of `input` [N, Cin, L] or [N, n, Cin, L].

    `weight` is [N, Cin, Cout / groups, kL], and `bias` [N, Cout] or [Cout].
    """
    if has_torch_function_variadic(input, weight, bias):
        tensors = (input, weight, bias)
        return handle_torch_function(
            conv_transpose1d, tensors, *tensors, stride, padding, output_padding, groups, dilation, method=method
        )
    return _kernels.conv_nd(1, input, weight, bias, stride, padding, dilation, True, output_padding, groups, method)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
    *,
    method: str | None = None,
) -> Tensor:
    """Transposed convolution of `input` [N, Cin, H, W] or [N, n, Cin, H, W].

    `weight` is [N, Cin, Cout / groups, kH, kW], and `bias` [N, Cout] or [Cout].
    """
    if has_torch_function_variadic(input, weight, bias):
        tensors = (input, weight, bias)
        return handle_torch_function(
            conv_transpose2d, tensors, *tensors, stride, padding, output_padding, groups, dilation, method=method
        )
    return _kernels.conv_nd(2, input, weight, bias, stride, padding, dilation, True, output_padding, groups, method)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
    *,
    method: str | None = None,
) -> Tensor:
    """Transposed convolution of `input` [N, Cin, D, H, W] or [N, n, Cin, D, H, W].

    `weight` is [N, Cin, Cout / groups, kD, kH, kW], and `bias` [N, Cout] or [Cout].
    """
    if has_torch_function_variadic(input, weight, bias):
        tensors = (input, weight, bias)
        return handle_torch_function(
            conv_transpose3d, tensors, *tensors, stride, padding, output_padding, groups, dilation, method=method
        )
    return _kernels.conv_nd(3, input, weight, bias, stride, padding, dilation, True, output_padding, groups, method)
