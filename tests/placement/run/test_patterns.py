"""Code that reads, writes and aliases across devices gives one device's answer, under every kind of plan."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast

from helpers.placement import APART, Net, Product, check
from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")


class AddTo(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x)
        return x.add_(y)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


class Count(torch.autograd.Function):
    @staticmethod
    def forward(ctx, total, y):
        total.data.add_(y.sum(0))
        return y * 2

    @staticmethod
    def backward(ctx, grad):
        return None, grad * 2


def in_place_residual(m, x):
    h = m.a(x)
    h += m.b(h * 1)
    h += m.c(h * 1)
    return h


def write_after_copy(m, x):
    h = m.a(x)
    first = h + m.b(x)
    h[:, 0] = 5
    second = h + m.b(x)
    h.data[:, 1] = 7
    return first, second, h + m.b(x)


def write_through_view_as(m, x):
    h = m.a(x)
    h.view_as(m.b(x)).mul_(2)
    h.reshape_as(m.c(x))[0] = 1
    torch.broadcast_tensors(h, m.c(x))[0][1] = 2
    return h


def write_through_a_scalar_index(m, x):
    h = m.a(x)
    h[m.b(x).sum(1).argmax()].zero_()
    return h


def write_through_to(m, x):
    h, other = m.a(x), m.c(x)
    h.to(other.device).add_(1)
    h.to(other).mul_(2)
    h.type_as(other).add_(other)
    torch.as_tensor(h, device=other.device).add_(3)
    h.to(other.device, copy=True).zero_()
    return h


def fill_slices(m, x):
    out = torch.zeros(3, *x.shape, device=x.device)
    for i, layer in enumerate((m.a, m.b, m.c)):
        out[i] = layer(x)
    return out


def write_to_several(m, x):
    first, second = m.a(x).detach(), m.b(x).detach()
    torch._foreach_add_([first, second], [second * 1, first * 1])
    torch.add(first, m.c(x).detach(), out=second)
    return first + m.c(second)


def copy_first_without_gradient(m, x):
    h = m.a(x)
    with torch.no_grad():
        scale = m.b(h).mean()
    return m.b(h) * scale


def dirty_function(m, x):
    h = m.a(x)
    AddTo.apply(h, m.c(x))
    return h


def hidden_write(m, x):
    before = m.c(x) + m.total
    return before + Count.apply(m.total, m.c(x)) + m.total


def moving_average(m, x):
    h = m.c(m.a(x) + m.total)
    m.total.data = 0.9 * m.total + 0.1 * h.detach().mean(0)
    return h + m.total


def momentum_encoder(m, x):
    for online, target in zip(m.c.parameters(), m.a.parameters(), strict=True):
        target.data = 0.9 * target.data + 0.1 * online.data
    return m.c(m.a(x))


def reassigned_buffer(m, x):
    m.total = m.total + m.c(x).detach().mean(0)
    return m.a(x) * m.total


def reentrant_result_used_inside(m, x):
    def region(h):
        h = m.a(h)
        return h, m.b(h)

    h, y = checkpoint(region, m.a(x), use_reentrant=True)
    return y + m.b(h)


def penalty(m, x):
    h = m.a(x)
    (grad,) = torch.autograd.grad(m.c(m.b(h).tanh()).sum(), h, create_graph=True)
    return grad.square()


def given_gradients(m, x):
    h = m.a(x)
    (grad,) = torch.autograd.grad(m.c(h.tanh()), h, h, create_graph=True)
    m.b(x).backward(m.c(x).detach())
    torch.autograd.backward([m.a(x), m.c(x).sum()], [m.b(x).detach(), None])
    return grad


def frozen_for_a_while(m, x):
    y = m.c.requires_grad_(False)(m.a(x))
    return y + m.c.requires_grad_(True)(x)


def changes_its_input(m, x):
    x[0] = 3
    return m.b(m.a(x.relu_()))


PATTERNS = {
    "residual": lambda m, x: x + m.c(m.b(m.a(x)) + m.a(x)),
    "long skip": lambda m, x: torch.cat([(h := m.a(x)), m.c(m.b(h))], 1),
    "weight read without its module": lambda m, x: F.linear(m.c(m.a(x)), m.a.weight) @ m.b.weight.T,
    "layers called many times": lambda m, x: m.a(m.c(m.b(m.a(m.c(m.b(m.a(x))))))),
    "backwards order": lambda m, x: m.a(m.b(m.c(x))),
    "branch on data": lambda m, x: m.b(x) if m.a(x).sum() > m.c(x).sum() else m.c(x),
    "index from another device": lambda m, x: m.a(x)[m.c(x).argmax(0)] + m.c(x)[m.b(x)[:, 0].argsort()].sum(),
    "keywords": lambda m, x: torch.addcmul(input=m.a(x), tensor1=m.b(x), tensor2=m.c(x)),
    "penalty on all weights": lambda m, x: sum(p.square().sum() for p in m.parameters()),
    "device of the first parameter": lambda m, x: m.c(x).to(next(m.parameters()).device) + m.b(x),
    "function": lambda m, x: Product.apply(m.a(x), m.c(x)) + Product.apply(m.c(x), m.b.bias.expand(5, 4)),
    "checkpoint": lambda m, x: checkpoint(lambda h: m.c(m.b(h).tanh() + h).tanh(), m.a(x), use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(lambda h: m.c(m.b(h) * h), m.a(x), use_reentrant=True),
    "device named in forward": lambda m, x: m.c(m.a(x)).to(torch.device(x.device.type)),
    "vmap": lambda m, x: torch.vmap(lambda row: m.c(m.a(row).tanh()))(x),
    "jvp": lambda m, x: torch.func.jvp(lambda h: m.c(m.a(h).tanh()), (x,), (torch.ones_like(x),)),
    "func.grad": lambda m, x: torch.func.grad(lambda h: m.a(h).tanh().sum())(x),
    "nested results": lambda m, x: {"a": [m.a(x), (m.b(x), 3)], "c": m.c(x)},
    **{
        function.__name__: function
        for function in (
            in_place_residual,
            write_after_copy,
            write_through_view_as,
            write_through_a_scalar_index,
            write_through_to,
            fill_slices,
            write_to_several,
            copy_first_without_gradient,
            dirty_function,
            hidden_write,
            moving_average,
            momentum_encoder,
            reassigned_buffer,
            reentrant_result_used_inside,
            penalty,
            frozen_for_a_while,
            given_gradients,
            changes_its_input,
        )
    },
}
PLANS = {
    "by hand": {"plan": APART},
    "cpu between": {"plan": {"": 0, "b": "cpu", "c": 1}},
    "recomputed": {"plan": abreast.Plan(APART, recompute=[""])},
    "measured": {"plan": None, "devices": sim(3)},
}


@pytest.mark.parametrize("options", PLANS.values(), ids=PLANS)
@pytest.mark.parametrize("function", PATTERNS.values(), ids=PATTERNS)
def test_matches_one_device(function, options):
    check(Net(function, total=nn.Buffer(torch.ones(4))), torch.randn(5, 4), steps=2, **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["write_after_copy", "changes_its_input", "hidden_write", "write_through_to"])
def test_writes_are_seen_without_autograd(name, mode):
    net = Net(PATTERNS[name], total=nn.Buffer(torch.ones(4)))
    twin, model, x = copy.deepcopy(net), abreast.ModelParallel(net, APART), torch.randn(5, 4)
    with mode():
        ours, theirs = x.clone(), x.clone()
        assert_same((model(ours), ours), (twin(theirs), theirs))


def test_backward_reads_what_was_written_through_data_as_on_one_device():
    def forward(m, x):
        h = m.c(x) * m.total
        m.total.data.mul_(2)
        return h

    check(Net(forward, total=nn.Buffer(torch.ones(4))), torch.randn(5, 4), steps=2)
