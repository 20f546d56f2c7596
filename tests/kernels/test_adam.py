"""The CPU's Adam kernel against torch's Adam on each member."""

import contextlib
import copy
from itertools import chain

import pytest
import torch

import abreast
from abreast._kernels import adam, native

from helpers.twins import assert_same

RATES = [0.1, 0.0, 0.003]
SHAPES = [(), (1,), (37,), (130, 171)]


def trained(dtype, amsgrad, threads):
    torch.manual_seed(0)
    stacks = [torch.randn(3, *shape, dtype=dtype, requires_grad=True) for shape in SHAPES]
    members = [[copy.deepcopy(stack[i].detach()) for stack in stacks] for i in range(3)]
    ours = abreast.optim.Adam(stacks, RATES, amsgrad=amsgrad)
    theirs = [torch.optim.Adam(member, rate, amsgrad=amsgrad) for member, rate in zip(members, RATES, strict=True)]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for scale in (1.0, 0.01, 3.0):
            for index, stack in enumerate(stacks):
                stack.grad = scale * torch.randn_like(stack)
                for member, grad in zip(members, stack.grad, strict=True):
                    member[index].grad = grad.clone()
            for optimizer in (ours, *theirs):
                optimizer.step()
    finally:
        torch.set_num_threads(before)
    return stacks, [torch.stack(column) for column in zip(*members, strict=True)]


@pytest.mark.parametrize("vector_bytes", [16, 32, 64, None])
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
def test_each_instruction_set_and_none(dtype, tolerance, amsgrad, vector_bytes, monkeypatch):
    if vector_bytes is None:
        monkeypatch.setattr(native, "library_if_any", lambda: None)
    elif vector_bytes > native.library().vector_bytes:
        pytest.skip("this processor lacks these vectors")
    else:
        monkeypatch.setattr(native.library(), "vector_bytes", vector_bytes)
    ran, stock = [], adam.step
    monkeypatch.setattr(adam, "step", lambda *args: (ran.append(stock(*args)), ran[-1])[1])
    ours, theirs = trained(dtype, amsgrad, threads=2)
    assert ran == [vector_bytes is not None] * 3
    assert_same(ours, theirs, tolerance)


def test_the_number_of_threads_changes_no_bit():
    assert_same(trained(torch.float32, False, 1)[0], trained(torch.float32, False, 5)[0], tolerance=0)


def test_autograd_sees_the_write():
    stack = torch.ones(3, 2, requires_grad=True)
    loss = stack.square().sum()
    loss.backward(retain_graph=True)
    abreast.optim.Adam([stack], RATES).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - tensor.itemsize)
    return tensor


UNFIT = {
    "shorter": lambda x: x.new_ones((0,) if x.ndim == 0 else (2, *x.shape[1:])),
    "dtype": lambda x: x.half(),
    "device": lambda x: x.to("meta"),
    "expanded": lambda x: x.new_ones(1).expand(x.shape or (2,)),
    "sparse": lambda x: x.to_sparse(),
    "shrunk": shrunk,
}


@pytest.mark.parametrize("how", UNFIT)
@pytest.mark.parametrize("place", ["parameter", "grad", "step", "exp_avg", "exp_avg_sq"])
def test_a_tensor_that_does_not_fit_never_reaches_the_kernel(place, how, monkeypatch):
    given, stock = [], adam.step
    monkeypatch.setattr(adam, "step", lambda columns, *rest: given.extend(chain(*columns)) or stock(columns, *rest))
    stack = torch.ones(3, 4)
    stack.grad = torch.ones(3, 4)
    optimizer = abreast.optim.Adam([stack], RATES)
    optimizer.step()
    assert len(given) == 5
    given.clear()
    state = optimizer.state[stack]
    if place == "parameter":
        unfit = UNFIT[how](stack.detach())
        optimizer.param_groups[0]["params"], optimizer.state[unfit] = [unfit], state
        unfit.grad = unfit.clone() if unfit.is_sparse else torch.ones_like(unfit)
    elif place == "grad":  # Assigning such a gradient raises.
        unfit = UNFIT[how](stack.grad)
        monkeypatch.setattr(torch.Tensor, "grad", unfit, raising=False)
    else:
        unfit = state[place] = UNFIT[how](state[place])
    with contextlib.suppress(RuntimeError):  # The step is refused, or runs without the kernel, or converts the tensor.
        optimizer.step()
    assert not any(tensor is unfit for tensor in given)


def test_rates_for_fewer_members_never_reach_the_kernel():
    stack = torch.ones(3, 4)
    stack.grad = torch.ones(3, 4)
    optimizer = abreast.optim.Adam([stack], RATES)
    optimizer.param_groups.pop()
    with pytest.raises(RuntimeError, match="groups are for 2 members"):
        optimizer.step()
