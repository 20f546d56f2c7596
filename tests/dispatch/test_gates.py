"""Importing abreast patches nothing, and using it changes nothing for plain tensors."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import Variable

import abreast

from helpers.twins import assert_same, sim

FRESH_PROCESS = """
import sys, torch, torch.utils.checkpoint
owners = [
    torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.utils.checkpoint, torch.autograd.Variable,
    *torch.autograd.Function.__mro__, torch.ScriptFunction, torch.ScriptMethod,
]
before = [dict(vars(owner)) for owner in owners]
import abreast
for owner, old in zip(owners, before):
    changed = [name for name, value in vars(owner).items() if old.get(name, None) is not value]
    assert all(isinstance(vars(owner)[name], type(sys)) for name in changed), (owner, changed)
assert "simdevices" not in sys.modules
model = abreast.DataParallel(torch.nn.Linear(2, 2))
assert model(torch.ones(3, 2)).shape == (3, 2)
"""


def test_importing_patches_nothing_and_needs_no_accelerator():
    subprocess.run([sys.executable, "-W", "error", "-c", FRESH_PROCESS], check=True)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # By torch.compile itself.
def test_plain_code_is_as_before_once_the_gates_are_installed():
    abreast.split(torch.ones(2), sim(2))
    x = Variable(torch.ones(2), requires_grad=True)
    y = Double.apply(x)
    y.sum().backward()
    assert type(x) is torch.Tensor and y.grad_fn.name() == "DoubleBackward" and x.grad.tolist() == [3, 3]
    assert Variable().numel() == 0 and not Variable(x).requires_grad
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(lambda x: Double.apply(x), backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    assert compiled(x).tolist() == [2, 2] and len(graphs) == 1


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("make", [Variable, torch.tensor])
def test_constructors_that_bypass_torch_function(make):
    source = torch.randn(5, 2, requires_grad=True)
    x = make(abreast.split(source, sim(3)), requires_grad=True)
    x.square().sum().backward()
    assert x.device == torch.device("sim:0") and source.grad is None
    assert_same(abreast.gather(x.grad), 2 * source.detach())


def test_the_last_net_gathers_only_where_no_gradient_is_lost():
    source = torch.randn(5, 2, requires_grad=True)
    x, target = abreast.split(source, sim(3)), torch.empty(0, device="sim:0")
    with pytest.raises(RuntimeError, match=r"gradient would be lost. Pass it abreast.gather\(x\)"):
        target.set_(x)
    assert_same(target.set_(x.detach()), source.detach())


def test_assigning_a_split_tensor_to_data_outside_a_call_raises():
    plain = torch.zeros(4, device="sim:0")
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = abreast.split(torch.ones(4), sim(2))
    assert plain.tolist() == [0] * 4
