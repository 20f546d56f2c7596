"""`abreast::convolve` trusts no caller: an exported program calls it with whatever it holds."""

import itertools

import pytest
import torch

from helpers.convolutions import Case

METHODS = ["direct", "depthwise", "winograd", "grouped"]


def arguments(role, method):
    shapes = {"input": (2, 1, 4, 5, 5), "weight": (2, 6, 2, 3, 3), "output": (2, 1, 6, 3, 3)}
    tensors = {name: None if name == role else torch.ones(shape) for name, shape in shapes.items()}
    bias = None if role == "weight" else torch.ones(2, shapes[role][2])
    geometry = dict(stride=[1, 1], padding=[0, 0], dilation=[1, 1], groups=2)
    return dict(**tensors, bias=bias, shape=list(shapes[role]), layout="contiguous", **geometry, request=method)


def mistakes(value):
    """Values that differ from a right argument in one way each."""
    if isinstance(value, torch.Tensor):
        yield from (torch.ones(shape) for shape in mistakes(list(value.shape)) if min(shape, default=0) >= 0)
        yield from (value.double(), value.int(), value.to("meta"), value.to_sparse())
        for nbytes in (0, value.nbytes - 4):
            (short := value.clone()).untyped_storage().resize_(nbytes)
            yield short
    elif isinstance(value, list):
        yield from ([], value[:-1], [*value, 1])
        for place, change in itertools.product(range(len(value)), (1, -1, -(2**40))):
            yield [size + change * (index == place) for index, size in enumerate(value)]
    elif isinstance(value, int):
        yield from (0, -2, 1, 3, 2**62)
    elif isinstance(value, str):
        yield from ("", "triton")


@pytest.mark.parametrize("role", ["input", "weight", "output"])
@pytest.mark.parametrize("method", METHODS)
def test_every_argument_that_does_not_fit_is_refused(role, method):
    right = arguments(role, method)
    assert list(torch.ops.abreast.convolve(**right).shape) == right["shape"]
    for name, value in right.items():
        for wrong in mistakes(value):
            with pytest.raises((ValueError, RuntimeError), match=r"^conv\w+: "):
                torch.ops.abreast.convolve(**{**right, name: wrong})


@pytest.mark.parametrize("rank", [0, 4])
def test_only_one_to_three_spatial_axes(rank):
    ones, shape = [1] * rank, [2, 1, 1] + [1] * rank
    with pytest.raises(ValueError, match="do not fit"):
        tensors = torch.ones(shape), torch.ones(shape), None, None
        torch.ops.abreast.convolve(*tensors, shape, "contiguous", ones, [0] * rank, ones, 1, "direct")


def test_a_cpu_method_is_refused_on_another_device():
    device = torch.accelerator.current_accelerator()
    right = arguments("output", "direct")
    with pytest.raises(ValueError, match=r"method must be one of.*'direct'"):
        torch.ops.abreast.convolve(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in right.items()})


@pytest.mark.parametrize("layout", ["contiguous", "sliced", "expanded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", range(3), ids=["input", "weight", "bias"])
def test_memory_that_is_one_element_short_is_not_read(place, dtype, layout):
    case = Case((4, 4), (3, 3), dtype=dtype, layouts=(layout,) * 4)
    tensors = case.tensors()
    last = tensors[place][(-1,) * tensors[place].ndim].storage_offset()
    tensors[place].untyped_storage().resize_((last + 1) * dtype.itemsize)
    assert case.ours(*tensors, method="direct").isfinite().all()
    tensors[place].untyped_storage().resize_(last * dtype.itemsize)
    with pytest.raises(RuntimeError, match="was freed before a convolution"):
        case.ours(*tensors, method="direct")


def test_a_weight_that_is_replaced_before_backward_is_not_read():
    case = Case((4, 4), (3, 3))
    input, weight, _ = (tensor.requires_grad_() for tensor in case.tensors())
    loss = case.ours(input, weight, method="direct").sum()
    weight.data = weight.data[:1].clone()
    with pytest.raises(ValueError, match="do not fit"):
        loss.backward()
