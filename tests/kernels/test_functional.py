"""The public operators: arguments, dtypes, layouts and errors."""

import functools
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import randn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import abreast
from abreast import _kernels
from abreast import functional as each
from abreast._kernels import methods

import simdevices
from helpers.convolutions import DTYPES, LAYOUTS, Case, laid_out, loop, with_gradients


def assert_matches(name, tensors, **options):
    incoming = torch.randn_like(loop(name, *tensors, **options))
    ours = with_gradients(functools.partial(getattr(each, name), **options), tensors, incoming)
    torch.testing.assert_close(ours, with_gradients(functools.partial(loop, name, **options), tensors, incoming))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("samples", [(), (1,), (3,)])
@pytest.mark.parametrize("bias", [(4,), (2, 4)])
def test_positional_arguments_are_in_torch_s_order(rank, samples, bias, float64):
    input, weight, bias = randn(2, *samples, 4, *[5] * rank), randn(2, 4, 2, *[2] * rank), randn(bias)
    for name, arguments in [(f"conv{rank}d", (3, 1, 4, 2)), (f"conv_transpose{rank}d", (3, 0, 1, 2, 4))]:
        rows = zip(input, weight, bias.expand(2, 4), strict=True)
        expected = torch.stack([getattr(F, name)(*row, *arguments) for row in rows])
        torch.testing.assert_close(getattr(each, name)(input, weight, bias, *arguments), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("padding", ["same", "valid", [1], (0, 2)])
@pytest.mark.parametrize("dilation", [1, (3, 2)])
def test_padding(padding, dilation, float64):
    assert_matches("conv2d", [randn(3, 2, 11, 9), randn(3, 4, 2, 4, 2), randn(4)], padding=padding, dilation=dilation)


def test_sizes_may_be_numpy_s_ints(float64):
    sizes = {"stride": np.int64(2), "padding": (np.int32(1), 0), "groups": np.int64(2)}
    assert_matches("conv2d", [randn(3, 4, 5, 5), randn(3, 4, 2, 2, 2)], **sizes)


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 3), max_size=3),
    st.tuples(st.integers(1, 3), st.integers(0, 5), st.integers(0, 5)),
    st.sampled_from(["none", "shared", "own"]),
    st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
)
def test_linear(rows, sizes, bias, layouts):
    count, outputs, inputs = sizes
    tensors = [laid_out(randn(count, *rows, inputs), layouts[0]), laid_out(randn(count, outputs, inputs), layouts[1])]
    tensors += {"none": [], "shared": [randn(outputs)], "own": [randn(count, outputs)]}[bias]
    assert_matches("linear", tensors)


@pytest.mark.parametrize("shape", [(3, 4, 5), (5, 512, 512)])
def test_linear_gives_the_weight_s_gradient_as_it_is_stored(shape):
    input, weight = randn(shape[0], 2, shape[2]), randn(shape, requires_grad=True)
    (gradient,) = torch.autograd.grad(each.linear(input, weight).sum(), weight)
    assert gradient.is_contiguous()
    torch.testing.assert_close(gradient, input.sum(1, keepdim=True).expand(shape))


SHAPES = {
    "linear": [(3, 2, 4), (3, 5, 4), (3, 5)],
    "conv2d": [(3, 2, 2, 5, 5), (3, 4, 2, 3, 3), (3, 4)],
    "conv_transpose1d": [(3, 2, 2, 5), (3, 2, 4, 3), (3, 4)],
}
each_operator = pytest.mark.parametrize("name", SHAPES)


@each_operator
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtypes", [DTYPES[:1] * 3, DTYPES[1:2] * 3, [DTYPES[2], DTYPES[0], DTYPES[3]]], ids=str)
def test_autocast(name, low, dtypes):
    tensors = [randn(shape).to(dtype) for shape, dtype in zip(SHAPES[name], dtypes, strict=True)]
    incoming = torch.randn_like(loop(name, *(tensor.float() for tensor in tensors)))
    ours, twin = (
        with_gradients(torch.autocast("cpu", low)(function), tensors, incoming)
        for function in (getattr(each, name), functools.partial(loop, name))
    )
    torch.testing.assert_close(ours, twin, rtol=0.02, atol=0.1)


def test_backward_inside_autocast_keeps_the_forward_s_precision():
    case = Case((5, 5), (3, 3))
    tensors = [tensor.requires_grad_() for tensor in case.tensors()]
    loss = case.ours(*tensors, method="grouped").square().sum()
    expected = torch.autograd.grad(loss, tensors, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(loss, tensors), expected, rtol=0, atol=0)


@each_operator
def test_complex(name):
    assert_matches(name, [randn(shape, dtype=torch.complex128) for shape in SHAPES[name]])


@each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("empty", ["N", "n"])
def test_empty(name, empty, dtype):
    input, weight, bias = (randn(shape, dtype=dtype) for shape in SHAPES[name])
    full = loop(name, input, weight, bias)
    tensors = [input[:0], weight[:0], bias[0]] if empty == "N" else [input[:, :0], weight, bias]
    incoming = full[:0] if empty == "N" else full[:, :0]
    output, *gradients = with_gradients(getattr(each, name), tensors, incoming)
    assert output.shape == incoming.shape
    torch.testing.assert_close(gradients, [torch.zeros_like(tensor) for tensor in tensors])


@each_operator
def test_meta_and_inference(name):
    tensors = [randn(shape) for shape in SHAPES[name]]
    assert getattr(each, name)(*(tensor.to("meta") for tensor in tensors)).shape == loop(name, *tensors).shape
    with torch.inference_mode():
        torch.testing.assert_close(getattr(each, name)(*tensors), loop(name, *tensors))


@pytest.mark.parametrize("method", methods.offered("cpu"))
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_results_keep_the_input_s_layout_and_may_be_written_to(method, memory_format, float64):
    input = randn(3, 2, 5, 5).contiguous(memory_format=memory_format).requires_grad_()
    taps = 1 if method == "pointwise" else 3
    weight = randn(3, 4, 2, taps, taps, requires_grad=True)
    output = each.conv2d(input, weight, method=method).relu_()
    gradients = torch.autograd.grad(output.sum(), (input, weight))
    assert output.is_contiguous(memory_format=memory_format)
    assert gradients[0].is_contiguous(memory_format=memory_format)
    assert gradients[1].is_contiguous()
    expected = torch.autograd.grad(loop("conv2d", input, weight).relu().sum(), (input, weight))
    torch.testing.assert_close(gradients, expected)


@pytest.mark.parametrize("method", ["direct", "grouped"])
@pytest.mark.parametrize("layout", ["folded", "expanded"])
def test_ensembles_stay_folded_with_no_copies(method, layout, monkeypatch):
    monkeypatch.setenv("ABREAST_CONV_METHOD", method)
    input, weight = laid_out(randn(3, 4, 8, 6, 6), layout), randn(3, 8, 8, 3, 3)
    output = _kernels.convolution(input, weight, None, 1, 1)
    assert output.transpose(0, 1).view(4, 24, 6, 6).is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(output, loop("conv2d", input, weight, padding=1), rtol=1e-4, atol=1e-4)
    _kernels.convolution(output, weight, None, 1, 1)  # Its trial.
    with abreast.explain() as report, torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        _kernels.convolution(output, weight, None, 1, 1)
    assert report.kernels == {("conv2d", method): 1}
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert all(shape[-2:] == [3, 3] for shape in copied)  # torch reorders the weight.


def test_other_devices_run_torch_s_convolution_once_and_explain_counts_it():
    case = Case((5, 5), (3, 3))
    case.check(device="sim:1")
    tensors = [tensor.to("sim:2") for tensor in Case((7, 7), (3, 3)).tensors()]
    with simdevices.record() as log, abreast.explain() as report:
        output = case.ours(*tensors)
    assert report.kernels == {("conv2d", "grouped"): 1}
    assert report.flops["sim:2"] == sum(log.flops.values()) == 2 * output.numel() * 18


@each_operator
def test_modes_see_one_call(name):
    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    tensors, seen = [randn(shape) for shape in SHAPES[name]], []
    with Watcher():
        output = getattr(each, name)(*tensors)
    assert seen == [getattr(each, name)]
    torch.testing.assert_close(output, loop(name, *tensors))


X, W = torch.zeros(3, 2, 5, 5), torch.zeros(3, 4, 2, 3, 3)
GEOMETRY = ("contiguous", [1, 1], [0, 0], [1, 1], 1, "direct")
MISTAKES = [
    (lambda: each.conv2d(X[:2], W), "expected input [3, 2, H, W] or [3, n, 2, H, W], but got [2, 2, 5, 5]"),
    (lambda: each.conv2d(X, W, groups=2), "expected input [3, 4, H, W] or [3, n, 4, H, W], but got [3, 2, 5, 5]"),
    (lambda: each.conv2d(X[0], W), "but got [2, 5, 5]"),
    (lambda: each.conv_transpose2d(X, W), "expected input [3, 4, H, W]"),
    (lambda: each.conv2d(X, W[0]), "[N, Cout, Cin / groups, kH, kW], but got [4, 2, 3, 3]; to share one weight"),
    (lambda: each.conv2d(X, list(W)), "weight must be a tensor, but is a list; join a list of tensors"),
    (lambda: each.conv2d(X, W[:, :0]), "only axis 0 of weight may be empty, but got [3, 0, 2, 3, 3]"),
    (lambda: each.conv2d(X, W, torch.zeros(3)), "expected bias [3, 4], or [4] to share it, but got [3]"),
    (lambda: each.conv2d(X, W, torch.zeros(1, 4)), "but got [1, 4]"),
    (lambda: each.conv2d(X, W, groups=3), "groups must divide axis 1 of weight [3, 4, 2, 3, 3], but is 3"),
    (lambda: each.conv2d(X, W, groups=0), "groups must be one int, at least 1, but is 0"),
    (lambda: each.conv2d(X, W, stride=0), "stride must be one int or 2, each at least 1, but is 0"),
    (lambda: each.conv2d(X, W, padding=(1, 1, 1)), "padding must be one int or 2"),
    (lambda: each.conv2d(X, W, padding=-1), "each at least 0"),
    (lambda: each.conv2d(X, W, dilation=1.5), "dilation must be an int or a tuple of ints, but is 1.5"),
    (lambda: each.conv2d(X, W, padding="full"), "padding must be 'same', 'valid' or ints, but is 'full'"),
    (lambda: each.conv2d(X, W, stride=2, padding="same"), "padding='same' needs stride 1"),
    (lambda: each.conv2d(X, W, dilation=3), "input [3, 2, 5, 5] is too small for weight [3, 4, 2, 3, 3]"),
    (lambda: each.conv2d(X[:, :, :0], W, padding=2), "input [3, 2, 0, 5] is too small"),
    (lambda: each.conv_transpose2d(X, W[:, :2], padding=4), "the output's would be [-1, -1]"),
    (lambda: each.conv_transpose2d(X, W[:, :2], padding="same"), "padding must be an int or a tuple of ints"),
    (lambda: each.conv_transpose2d(X, W[:, :2], output_padding=1), "output_padding must be less than stride (1, 1)"),
    (lambda: each.conv2d(X.double(), W), "input is torch.float64 but weight is torch.float32"),
    (lambda: each.conv2d(X, W.to("sim:0")), "input is on cpu and weight on sim:0"),
    (
        lambda: each.conv2d(X, W, method="triton"),
        "on cpu, method must be one of direct, depthwise, winograd, pointwise, grouped",
    ),
    (lambda: each.linear(X, W[..., 0, 0]), "expected input [3, *, 2], but got [3, 2, 5, 5]"),
    (lambda: each.linear(X, X[0, 0]), "expected weight [N, out, in], but got [5, 5]; to share one weight"),
    (lambda: each.linear(X, X[:, 0], torch.zeros(3, 1)), "expected bias [3, 5], or [5] to share it, but got [3, 1]"),
    (
        lambda: torch.ops.abreast.convolve(X[:, None], W, None, None, [3, 1, 4, 9, 9], *GEOMETRY),
        "output [3, 1, 4, 9, 9] of torch.float32 do not fit",
    ),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES, ids=[message[:40] for _, message in MISTAKES])
def test_mistakes_raise_before_any_kernel(call, message):
    with abreast.explain() as report, pytest.raises((ValueError, TypeError, RuntimeError), match=re.escape(message)):
        call()
    assert not report.kernels
