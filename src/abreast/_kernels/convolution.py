"""Turns the arguments of torch's convolutions into a checked `Problem`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function_variadic

from abreast import _torch
from abreast._kernels import choice, portable
from abreast._kernels.autograd import convolve
from abreast._kernels.checks import Sizes, autocast, check_convolution, check_dtypes, convolved_size, per_axis
from abreast._kernels.problem import Problem, is_channels_last


def _extended(input: Tensor, by: list[int]) -> Tensor:
    """With zeros after the end of each spatial axis."""
    return F.pad(input, [side for size in by[::-1] for side in (0, size)]) if any(by) else input


def _named_padding(name: str, padding: str, stride: tuple[int, ...], reach: list[int]) -> list[int]:
    """The padding of each axis, both sides together."""
    if padding not in ("same", "valid"):
        raise ValueError(f"{name}: padding must be 'same', 'valid' or ints, but is {padding!r}")
    if padding == "same" and max(stride) > 1:
        raise ValueError(f"{name}: padding='same' needs stride 1, but stride is {stride}; give the padding as ints")
    return [size if padding == "same" else 0 for size in reach]


def conv_nd(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    method: str | None = None,
    fold: bool = False,
    stock_export: bool = False,
) -> Tensor:
    """A convolution over `rank` axes. With `fold`, the result is laid out as "folded" and not as torch's would be.

    With `stock_export`, an exported program gets torch's own operators and not abreast's. ONNX always does.
    """
    name = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    (groups,) = per_axis(name, "groups", groups, 1, 1)
    check_convolution(name, rank, input, weight, bias, transposed, groups)
    if method is not None:
        choice.check_method(name, "method", method, input.device.type)
    stride = per_axis(name, "stride", stride, rank, 1)
    dilation = per_axis(name, "dilation", dilation, rank, 1)
    input, weight, bias = autocast(input, weight, bias)
    check_dtypes(name, input, weight, bias)

    given, single = input.shape, input.ndim == rank + 2
    input = input.unsqueeze(1) if single else input
    last = rank > 1 and (is_channels_last(input) or is_channels_last(weight))
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[3:], strict=True)]
    if isinstance(padding, str) and not transposed:
        totals = _named_padding(name, padding, stride, reach)
        padding, after = tuple(total // 2 for total in totals), [total % 2 for total in totals]
    else:
        padding, after = per_axis(name, "padding", padding, rank, 0), [0] * rank

    if transposed:
        extra = per_axis(name, "output_padding", output_padding, rank, 0)
        if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
            raise ValueError(
                f"{name}: output_padding must be less than stride {stride} or dilation {dilation}, but is {extra}"
            )
        axes = zip(given[-rank:], stride, padding, reach, extra, strict=True)
        size = [(i - 1) * s - 2 * p + r + e + 1 for i, s, p, r, e in axes]
        # With a whole stride of output padding, the result is the input gradient only for a longer input.
        after = [e // s for e, s in zip(extra, stride, strict=True)]
    else:
        padded = [i + a for i, a in zip(given[-rank:], after, strict=True)]
        size = convolved_size(padded, weight.shape[3:], stride, padding, dilation)
    if any(length < 1 for length in (*size, *given[-rank:])):
        raise ValueError(
            f"{name}: input {list(given)} is too small for weight {list(weight.shape)} with stride {stride}, padding "
            f"{padding} and dilation {dilation}: expected spatial sizes of at least 1, but the output's would be {size}"
        )

    input = _extended(input, after)
    shape = (*input.shape[:2], weight.shape[2] * groups if transposed else weight.shape[1], *size)
    first, third = (None, input) if transposed else (input, None)
    bias = bias if bias is None or bias.ndim == 2 else bias.expand(shape[0], -1)
    layout = "folded" if fold else "channels_last" if last else "contiguous"
    timed = not torch.compiler.is_compiling() and torch.backends.cudnn.benchmark
    request = method or (choice.TIMED if timed else choice.FIXED)
    problem = Problem(first, weight, third, bias, shape, layout, stride, padding, dilation, groups)
    if _torch.is_exporting() and (stock_export or torch.onnx.is_in_onnx_export()):
        result = portable.convolve(problem)
    else:
        result = convolve(problem, request)
    return result.squeeze(1) if single else result


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> Tensor:
    """Convolve `input` [N, n, C, *space]. For n > 1 the result is folded, which the next layers run fastest on."""
    geometry = (stride, padding, dilation, transposed, output_padding, groups)
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(convolution, (input, weight, bias), input, weight, bias, *geometry)
    return conv_nd(input.ndim - 3, input, weight, bias, *geometry, fold=input.shape[1] > 1, stock_export=True)
