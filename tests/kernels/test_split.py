"""The operators on split tensors: each device gets only its own samples' weights."""

import pytest
import torch
from torch import nn

import abreast

import simdevices
from helpers.convolutions import Case, loop
from helpers.parallel import check
from helpers.twins import assert_same, assert_spread, probe, sim

pytestmark = pytest.mark.usefixtures("float64")
SHAPES = {
    "linear": [(2, 4), (5, 4), (5,)],
    **{f"conv{rank}d": [(2, *[4] * rank), (3, 2, *[2] * rank), (3,)] for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": [(2, 2, *[3] * rank), (2, 3, *[2] * rank), (3,)] for rank in (1, 2, 3)},
}


def leaves(name, count):
    return [torch.randn(count, *shape, requires_grad=True) for shape in SHAPES[name]]


def results(output, tensors):
    return output, torch.autograd.grad(probe(output), tensors)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("spread", range(3), ids=["input", "weight", "bias"])
def test_a_device_receives_only_its_own_rows(name, spread):
    tensors = leaves(name, 9)
    with simdevices.record() as trace, abreast.explain() as report:
        arguments = [abreast.split(each, sim(4)) if place == spread else each for place, each in enumerate(tensors)]
        output = getattr(abreast.functional, name)(*arguments)
    row = sum(tensor[0].nbytes for tensor in tensors)
    assert report.bytes_copied == {
        ("cpu", device): rows * row for device, rows in zip(sim(4), (3, 2, 2, 2), strict=True)
    }
    assert report.fallbacks == []
    assert_spread(trace, sim(4), 1.34)
    assert_same(results(abreast.gather(output), tensors), results(loop(name, *tensors), tensors))


@pytest.mark.parametrize("name", ["linear", "conv2d", "conv_transpose1d"])
@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("devices", [sim(4), ["cpu"] * 2], ids=["sim", "cpu"])
def test_fewer_weights_than_devices_with_a_shared_bias(name, count, devices):
    input, weight, _ = leaves(name, count)
    tensors = [input, weight, torch.randn(SHAPES[name][2], requires_grad=True)]
    operator = getattr(abreast.functional, name)
    output = operator(abreast.split(input, devices), weight=weight, bias=tensors[2])
    assert_same(results(abreast.gather(output), tensors), results(operator(*tensors), tensors))


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_a_split_along_another_axis_gives_the_same_answer(axis):
    case = Case((6,), (3,), (4, 4), samples=4, dtype=torch.float64, options={"padding": 1})
    input, weight, bias = tensors = [tensor.requires_grad_() for tensor in case.tensors()]
    output = case.ours(abreast.split(input, sim(2), axis), abreast.split(weight, sim(2)), bias)
    assert_same(results(abreast.gather(output), tensors), results(case.twin(*tensors), tensors))


def test_a_wrong_shape_is_reported_with_the_whole_batch_s_sizes():
    input, weight, _ = leaves("conv2d", 8)
    with pytest.raises(ValueError, match=r"expected input \[7, 2, H, W\] .* but got \[8, 2, 4, 4\]"):
        abreast.functional.conv2d(abreast.split(input, sim(4)), weight[:7])


class Generated(nn.Module):
    """Makes a weight for each sample, and penalises the gradient by it."""

    def __init__(self):
        super().__init__()
        self.maker = nn.Linear(5, 4 * 3 * 9 + 3)

    def forward(self, input, code):
        weight, bias = self.maker(code).split([4 * 3 * 9, 3], 1)
        weight = weight.unflatten(1, (4, 3, 3, 3))
        output = abreast.functional.conv_transpose2d(input, weight, bias, stride=2, padding=1, output_padding=1)
        (gradient,) = torch.autograd.grad(output.sin().sum(), weight, create_graph=True)
        return output, gradient.square().flatten(1).sum(1)


def test_generated_weights_stay_on_the_device_that_made_them():
    run = check(Generated(), torch.randn(8, 4, 5, 5), torch.randn(8, 5))
    assert run.report.kernels["conv_transpose2d", "grouped"] >= 4
