"""Custom Functions that are made of torch's operators run on split tensors. Any other gathers."""

import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import abreast

from helpers.parallel import MODES, Layer, Program, check, same_steps
from helpers.twins import assert_same, assert_same_state, sim

pytestmark = pytest.mark.usefixtures("float64")


class Product(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, scale):
        ctx.save_for_backward(x, weight, None)
        ctx.scale = scale
        return x.mm(weight.t()) * scale

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight, _ = ctx.saved_tensors
        return grad.mm(weight) * ctx.scale if ctx.needs_input_grad[0] else None, grad.t().mm(x) * ctx.scale, None


class Exp(Function):
    @staticmethod
    def forward(x):
        return x.exp(), x > 0, "a label"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, grad, mask, _):
        return grad * ctx.saved_tensors[0] if mask is None else None


class Mixing(Function):
    """Its rows interact only in backward, so no look at its forward could tell."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return (grad - grad.mean(0)) / grad.norm() * len(grad)


class Total(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum(0)

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(2, *ctx.shape) / 2


class ByGrad(Function):
    @staticmethod
    def forward(ctx, run, x, *weights):
        ctx.run, ctx.x, ctx.weights = run, x, weights
        return run(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.run(x.view_as(x))
        return None, *torch.autograd.grad(y, [x, *ctx.weights], grad, allow_unused=True)


class ByBackward(Function):
    @staticmethod
    def forward(ctx, run, x):
        ctx.run = run
        ctx.save_for_backward(x)
        return run(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.run(x), grad)
        return None, x.grad


class Block(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.how, self.first = apply, nn.Linear(4, 4)
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 4))

    def inner(self, x):
        return x + self.layers(x)

    def forward(self, x):
        return self.how(self, self.first(x))


PROGRAMS = {
    "weights": lambda m, x: Product.apply(Product.apply(x, m.a.weight, 2), m.b.weight, 3),
    "several results": lambda m, x: (lambda y, mask, label: m.b(y * mask) * len(label))(*Exp.apply(m.a(x))),
    "mixing": lambda m, x: m.b(Mixing.apply(m.a(x))),
    "a whole result": lambda m, x: m.b(x) * Total.apply(m.a(x)),
    "in a checkpoint": lambda m, x: checkpoint(lambda h: m.b(Exp.apply(m.a(h))[0]), x, use_reentrant=False),
}
CHECKPOINTS = {
    "grad": lambda m, x: ByGrad.apply(m.inner, x, *m.layers.parameters()),
    "backward": lambda m, x: ByBackward.apply(m.layers, x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_function_is_spread(name):
    check(Program(PROGRAMS[name]), torch.randn(8, 4))


@MODES
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_home_made_checkpoint_is_spread(name, options):
    check(Block(CHECKPOINTS[name]), torch.randn(8, 4), options=options)


@pytest.mark.parametrize("name", ["weights", "several results"])
def test_double_backward(name):
    twin = Program(PROGRAMS[name])
    model, x = abreast.DataParallel(copy.deepcopy(twin), sim(3)), torch.randn(7, 4, requires_grad=True)
    for each in (model, twin):
        torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)[0].square().sum().backward()
    assert_same_state(model, twin)


class Reverses(Function):
    @staticmethod
    def forward(ctx, x, alias):
        return alias(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


@MODES
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.view_as(x), lambda x: x.detach()])
def test_a_result_that_shares_memory_keeps_its_own_backward(alias, options):
    def run(m, x):
        hidden = m.a(x)
        return hidden, Reverses.apply(hidden, alias), Reverses.apply(x, alias)[:, None]

    same_steps(Program(run), torch.randn(7, 4, requires_grad=True), **options)


def test_a_write_to_such_a_result_reaches_the_argument():
    def run(m, x):
        Reverses.apply(x, torch.detach).data.mul_(2)
        return m.a(x)

    same_steps(Program(run), torch.randn(7, 4, requires_grad=True))


def test_sharded_weights_as_arguments():
    same_steps(Program(PROGRAMS["weights"]), torch.randn(7, 4, requires_grad=True), shard=True)


def test_an_input_that_is_not_saved_is_freed():
    pieces = []

    def run(m, x):
        hidden = m.a(x)
        pieces.extend(map(weakref.ref, hidden.pieces))
        return Exp.apply(hidden)[0]

    y = abreast.DataParallel(Program(run), sim(2))(torch.randn(4, 4))
    assert y.requires_grad and [piece() for piece in pieces] == [None, None]


def through_numpy(x):
    return torch.as_tensor(np.sin(x.detach().cpu().numpy()), device=x.device)


class Addressed(nn.Module):
    def forward(self, x):
        return x * self.factor(x)

    def factor(self, x):
        return 2 if x.data_ptr() else 3


class Applies(Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.run = backward
        return forward(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.run(grad), None, None


@pytest.mark.parametrize("code", [through_numpy, nn.Sequential(Addressed()), lambda x: x * (type(x) is not int)])
@pytest.mark.parametrize("in_backward", [False, True])
def test_code_that_needs_plain_tensors_gathers(code, in_backward):
    functions = (torch.sin, code) if in_backward else (code, torch.sin)
    check(Layer(lambda h: Applies.apply(h, *functions)), torch.randn(8, 6), slow=["Applies"])


class Redraws(Function):
    """It restores only its own device's generator."""

    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_device_module(x.device).get_rng_state(x.device)
        return torch.dropout(x, 0.5, True)

    @staticmethod
    def backward(ctx, grad):
        torch.get_device_module(grad.device).set_rng_state(ctx.state, grad.device)
        return torch.dropout(grad, 0.5, True)


def test_a_function_that_restores_a_generator_draws_the_same_again():
    x = torch.ones(6, 50, requires_grad=True)
    y = abreast.DataParallel(Program(lambda _, x: Redraws.apply(x)), sim(3))(x)
    y.backward(torch.ones_like(y))
    assert_same(x.grad, y)


class Unpacks(nn.Linear):
    def forward(self, x):
        return super().forward(x if type(x) is torch.Tensor else x[0])


def first_of(x):
    if type(x) != torch.Tensor:  # noqa: E721
        return x["first"]
    return x


class Careful(nn.Linear):
    def forward(self, x):
        x = x[0] if type(x) is tuple or not isinstance(x, torch.Tensor) else x
        return super().forward(x)


def test_an_exact_type_check_is_pointed_out():
    with pytest.warns(UserWarning, match="Write isinstance") as caught:
        abreast.DataParallel(Unpacks(4, 4), sim(2))(torch.randn(4, 4))
    assert (caught[0].filename, caught[0].lineno) == (__file__, Unpacks.forward.__code__.co_firstlineno + 1)
    check(Careful(4, 4), torch.randn(8, 4))


@pytest.mark.skipif(not hasattr(Exception, "add_note"), reason="Python 3.10 gets a warning")
def test_an_error_after_an_exact_type_check_names_it():
    with pytest.raises((TypeError, IndexError)) as caught:
        abreast.DataParallel(Layer(first_of), sim(2))(torch.randn(4, 6))
    (note,) = caught.value.__notes__
    assert f"{__file__}:{first_of.__code__.co_firstlineno + 1}" in note and "Write isinstance" in note
