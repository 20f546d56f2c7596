"""Derivatives of any order, torch.func, compilation and export."""

import functools
import io
import itertools

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._kernels import methods, trial
from abreast._kernels.problem import LAYOUTS
from abreast._ops.operands import tensors_in

from helpers.convolutions import GENERAL_METHODS, Case, loop

pytestmark = pytest.mark.usefixtures("float64")
Double = functools.partial(Case, dtype=torch.float64, count=2)
STRIDED = Double((4, 3), (2, 2), (1, 2), options={"stride": (2, 1), "padding": 1, "groups": 2})
TRANSPOSED = Double((3,), (3,), (2, 2), transposed=True, options={"stride": 2, "padding": 1})
# Has no twin at the third order, where torch 2.13 raises.
UNEVEN = Double((3,), (3,), (2, 2), transposed=True, options={"stride": 2, "padding": 1, "output_padding": 1})


class Linear:
    def tensors(self):
        return [torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randn(2, 5)]

    ours = staticmethod(abreast.functional.linear)
    twin = staticmethod(functools.partial(loop, "linear"))


each_operator = pytest.mark.parametrize("case", [STRIDED, TRANSPOSED, Linear()], ids=["conv", "transposed", "linear"])


def leaves(case):
    return [tensor.requires_grad_() for tensor in case.tensors()]


@pytest.mark.parametrize("method", GENERAL_METHODS)
@pytest.mark.parametrize("case", [STRIDED, UNEVEN], ids=["conv", "transposed"])
def test_gradcheck_of_each_method(case, method):
    function = functools.partial(case.ours, method=method)
    assert gradcheck(function, leaves(case))
    assert gradgradcheck(function, leaves(case), fast_mode=True)


def test_gradcheck_of_winograd():
    case = Double((3, 4), (3, 3), (1, 2), options={"padding": 1})
    assert gradcheck(functools.partial(case.ours, method="winograd"), leaves(case))
    assert gradgradcheck(functools.partial(case.ours, method="winograd"), leaves(case), fast_mode=True)


@each_operator
def test_gradcheck_forward_and_batched(case):
    assert gradcheck(case.ours, leaves(case), check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(case.ours, leaves(case), check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


@each_operator
@pytest.mark.parametrize("only", range(3))
def test_one_argument_needs_a_gradient(case, only):
    tensors = case.tensors()
    tensors[only].requires_grad_()
    ours, twin = (torch.autograd.grad(f(*tensors).sin().sum(), tensors[only]) for f in (case.ours, case.twin))
    torch.testing.assert_close(ours, twin)


def derivative(function, tensors, order):
    value = function(*tensors).sin().sum()
    for _ in range(order):
        gradients = torch.autograd.grad(value, tensors, create_graph=True)
        value = sum(gradient.square().mean() for gradient in gradients)
    return gradients


@each_operator
def test_third_derivative(case):
    tensors = leaves(case)
    torch.testing.assert_close(derivative(case.ours, tensors, 3), derivative(case.twin, tensors, 3))


def test_third_derivative_with_output_padding():
    assert gradgradcheck(lambda *tensors: derivative(UNEVEN.ours, tensors, 1), leaves(UNEVEN), fast_mode=True)


def test_second_derivative_is_no_loop():
    def convolutions(count):
        case = Double((5, 5), (3, 3), count=count)
        run = functools.partial(derivative, functools.partial(case.ours, method="grouped"), leaves(case), 2)
        run()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
            run()
        return sum(event.name in ("aten::convolution", "aten::convolution_backward") for event in profile.events())

    assert 0 < convolutions(2) == convolutions(7)


def scalar(function):
    return lambda *tensors: function(*tensors).sin().sum()


def stacked(tensor, dim=0):
    return torch.stack([tensor, tensor.cos(), -tensor], dim)


TRANSFORMS = {
    "grad": lambda f, x, w, b: grad(scalar(f), (0, 1, 2))(x, w, b),
    "vmap of input": lambda f, x, w, b: vmap(f, (2, None, None))(stacked(x, 2), w, b),
    "vmap of bias": lambda f, x, w, b: vmap(f, (None, None, 0))(x, w, stacked(b)),
    "vmap of grad": lambda f, x, w, b: vmap(grad(scalar(f), 1), (0, None, None))(stacked(x), w, b),
    "grad of vmap": lambda f, x, w, b: grad(scalar(vmap(f, (None, 0, None))), (0, 1))(x, stacked(w), b),
    "grad of another grad": lambda f, x, w, b: grad(scalar(grad(scalar(f), 1)), 0)(x, w, b),
    "jacrev": lambda f, x, w, b: jacrev(f, (0, 1))(x, w, b),
    "jvp": lambda f, x, w, b: jvp(f, (x, w, b), (x.cos(), w.cos(), b.cos())),
    "hessian": lambda f, x, w, b: hessian(scalar(f), 1)(x, w, b),
    "jacfwd of jacfwd": lambda f, x, w, b: jacfwd(jacfwd(scalar(f), 0), 1)(x, w, b),
    "functionalize": lambda f, x, w, b: functionalize(f)(x, w, b),
    "checkpoint": lambda f, x, w, b: checkpoint(f, x, w, b, use_reentrant=False),
}


@each_operator
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_and_a_backward_around_it(case, name):
    tensors = leaves(case)

    def run(function):
        results = list(tensors_in(TRANSFORMS[name](function, *tensors)))
        total = sum(result.square().sum() for result in results)
        return results, torch.autograd.grad(total, tensors, materialize_grads=True)

    torch.testing.assert_close(run(case.ours), run(case.twin))


@each_operator
@pytest.mark.parametrize("place", range(3), ids=["input", "weight", "bias"])
def test_each_row_of_an_expanded_argument_has_its_own_derivatives_in_forward_mode(case, place):
    tensors = case.tensors()
    tensors[place] = tensors[place][:1].expand_as(tensors[place])

    def run(function):
        gradients = grad(scalar(lambda x, w, b, gain: gain * function(x, w, b)), (0, 1, 2))
        return jvp(functools.partial(gradients, *tensors), (torch.tensor(0.5),), (torch.tensor(1.0),))

    torch.testing.assert_close(run(case.ours), run(case.twin))


@each_operator
def test_gradients_with_no_memory_or_a_lazy_sign(case):
    tensors = leaves(case)
    assert not any(gradient.any() for gradient in torch.autograd.grad(case.ours(*tensors).sgn().sum(), tensors))
    negated = [torch.complex(tensor, tensor).conj().imag for tensor in tensors]
    assert negated[0].is_neg()
    torch.testing.assert_close(case.ours(*negated), case.twin(*(-tensor for tensor in tensors)))


class Network(torch.nn.Module):
    def __init__(self, conv2d=None, conv_transpose2d=None, linear=None):
        super().__init__()
        self.conv2d = conv2d or abreast.functional.conv2d
        self.conv_transpose2d = conv_transpose2d or abreast.functional.conv_transpose2d
        self.linear = linear or abreast.functional.linear

    def forward(self, input, weight, bias, matrix):
        hidden = self.conv2d(input, weight, bias, padding="same").relu_()
        return self.linear(self.conv_transpose2d(hidden, weight, stride=2), matrix)


TWIN = Network(*(functools.partial(loop, name) for name in ("conv2d", "conv_transpose2d", "linear")))


def network_tensors(count):
    return tuple(torch.randn(count, *shape, requires_grad=True) for shape in [(2, 5, 5), (4, 2, 3, 3), (4,), (3, 11)])


def assert_is_the_network(network, count):
    tensors = network_tensors(count)
    torch.testing.assert_close(network(*tensors), TWIN(*tensors))
    ours, twin = (torch.autograd.grad(scalar(each)(*tensors), tensors) for each in (network, TWIN))
    torch.testing.assert_close(ours, twin)


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.sweep)])
def test_compiles_whole_for_any_n_and_times_nothing(dynamic, forgetful, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(trial.Trial, "fastest", lambda *_: pytest.fail("timed"))
    torch.compiler.reset()
    compiled = torch.compile(Network(), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for count in (6, 8):  # By default, the second N makes it dynamic.
        assert_is_the_network(compiled, count)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_is_the_network(compiled, 7)


@each_operator
def test_compiles_around_torch_func(case):
    tensors, transform = case.tensors(), TRANSFORMS["vmap of grad"]
    torch.compiler.reset()
    compiled = torch.compile(functools.partial(transform, case.ours), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), transform(case.twin, *tensors))


@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_any_n(strict):
    shapes = [{0: torch.export.Dim("N")}] * 4
    program = torch.export.export(Network(), network_tensors(3), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, saved := io.BytesIO())
    saved.seek(0)
    loaded = torch.export.load(saved).module()
    for count in (1, 8):
        assert_is_the_network(loaded, count)


class Strided(torch.nn.Module):
    def forward(self, input, weight, bias):
        return STRIDED.ours(input, weight, bias)


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(Strided(), tuple(STRIDED.tensors())).module()


def with_tangents(function, *tensors):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*(forward_ad.make_dual(x, x.cos()) for x in tensors))).tangent


@pytest.mark.parametrize("name", ["jvp", "hessian", "grad", "vmap of grad", "grad of vmap", "dual"])
def test_an_exported_program_has_every_derivative(name, exported):
    transform, tensors = TRANSFORMS.get(name, with_tangents), STRIDED.tensors()
    torch.testing.assert_close(transform(exported, *tensors), transform(STRIDED.twin, *tensors))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "folded"])
@pytest.mark.parametrize("method", GENERAL_METHODS)
def test_results_have_the_strides_that_compilers_are_told(method, layout):
    input, weight, bias = STRIDED.tensors()
    output = STRIDED.twin(input, weight, bias)
    geometry = ([2, 1], [1, 1], [1, 1], 2, method)
    for arguments in [
        (input, weight, None, bias, output.shape, layout, *geometry),
        (None, weight, output, None, input.shape, layout, *geometry),
        (input, None, output, None, weight.shape, "contiguous", *geometry),
    ]:
        meta = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in arguments]
        assert torch.ops.abreast.convolve(*arguments).stride() == torch.ops.abreast.convolve(*meta).stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", methods.offered("cpu"))
def test_axes_of_length_0_or_1_have_those_strides_too(method, dtype, unchecked):
    taps = 1 if method == "pointwise" else 3
    for count, samples, channels, height, layout in itertools.product((0, 1, 2), (1, 2), (1, 3), (1, 4), LAYOUTS):
        shapes = [(count, samples, channels, height, 17), (count, channels, channels, taps, taps)]
        for role in range(3):
            tensors = [torch.ones(shapes[place % 2], dtype=dtype) if place != role else None for place in range(3)]
            rest = (None, shapes[role % 2], layout, [1, 1], [taps // 2] * 2, [1, 1], 1, method)
            real = torch.ops.abreast.convolve(*tensors, *rest)
            fake = torch.ops.abreast.convolve(*(each if each is None else each.to("meta") for each in tensors), *rest)
            assert (real.stride(), real.storage_offset(), real.dtype) == (fake.stride(), 0, fake.dtype)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_traces_torch_s_own_operators():
    traced = torch.jit.trace(Network(), network_tensors(3))
    assert "abreast::" not in str(traced.inlined_graph)
    assert_is_the_network(traced, 3)
    with pytest.raises(RuntimeError):
        traced(*network_tensors(6))  # N is part of the trace.


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_transposed_convolution_refuses_another_n():
    tensors = torch.ones(2, 4, 4), torch.ones(2, 4, 4, 3)
    traced = torch.jit.trace(lambda x, w: abreast.functional.conv_transpose1d(x, w), tensors)
    with pytest.raises(RuntimeError, match="unflatten"):
        traced(torch.ones(4, 4, 4), torch.ones(4, 4, 4, 3))


@pytest.mark.sweep
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_inductor(memory_format):
    torch.compiler.reset()
    network = Network()
    compiled = torch.compile(lambda x, *rest: network(x.contiguous(memory_format=memory_format), *rest), fullgraph=True)
    assert_is_the_network(compiled, 3)
