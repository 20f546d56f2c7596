"""The members' own code that runs outside `forward`, and transforms that are applied to an Ensemble."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from abreast import Ensemble, each

from helpers.members import Model, assert_members_match, loop, mlp, watched
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
both_ways = pytest.mark.parametrize("fuse", [True, False])


class Rich(nn.Module):
    def __init__(self):
        super().__init__()
        self.f, self.g = nn.Linear(4, 4), parametrizations.weight_norm(nn.Linear(4, 4))

    def forward(self, x):
        return self.g(self.f(x)) + (0 if self.training else self.shift)

    def train(self, mode=True):
        self.shift = None if mode else self.f.weight.detach().sum(0)
        return super().train(mode)

    size = property(lambda self: self.f.weight.norm())
    weight = property(lambda self: self.f.weight)
    first = property(lambda self: self.f)
    device = property(lambda self: self.f.weight.device)

    @functools.cached_property
    def total(self):
        return self.f.weight.detach().sum()

    def set_trainable(self, flag, x=None):
        for parameter in self.f.parameters():
            parameter.requires_grad = flag
        return x if x is None else self(x)

    def stream(self, x):
        yield self.f(x)

    def policy(self):
        return lambda x: self.f(x)

    def optimizer(self):
        return torch.optim.SGD(self.parameters())

    @contextlib.contextmanager
    def normalised(self):
        self.f.weight.data /= self.size.data
        yield


def rich(fuse):
    members = [Rich() for _ in range(3)]
    return members, Ensemble(members, fuse=fuse), torch.randn(5, 4)


@both_ways
def test_properties_are_computed_in_each_member(fuse):
    members, ensemble, x = rich(fuse)
    for read in (lambda m: m.size, lambda m: m.g.weight, lambda m: m.total, lambda m: m.total, lambda m: m.first(x)):
        assert_same(read(ensemble), torch.stack([read(member) for member in members]))
    assert ensemble.weight is ensemble.f.weight and ensemble.device == x.device
    ensemble.g.weight = each(weights := torch.randn(3, 4, 4))
    assert_same(ensemble.g.weight, weights)


@both_ways
def test_a_train_method_of_their_own_sees_each_members_shapes(fuse):
    members, ensemble, x = rich(fuse)
    assert ensemble.eval() is ensemble
    assert_same(ensemble(x), loop([member.eval() for member in members], x))
    nn.Sequential(ensemble).train()
    assert ensemble.training and ensemble.shift is None


@both_ways
def test_a_method_freezes_and_thaws_a_layer(fuse):
    members, ensemble, x = rich(fuse)
    for model in (ensemble, *members):
        model.set_trainable(False, x).sum().backward()
    assert_members_match(ensemble, members)
    assert not ensemble.f.weight.requires_grad
    ensemble.set_trainable(True)
    assert ensemble.f.weight.requires_grad


def test_a_gradient_that_a_loop_cannot_deliver_raises():
    _, ensemble, x = rich(fuse=False)
    ensemble.set_trainable(False)
    with pytest.raises(RuntimeError, match="in a call of its own"):
        ensemble.set_trainable(True, x).sum().backward()


def test_a_subsets_method_cannot_read_gradients():
    ensemble = Ensemble(Model(lambda self: self.f.weight.grad, f=nn.Linear(2, 2)) for _ in range(3))
    with pytest.raises(RuntimeError, match=r"torch\.autograd\.grad"):
        ensemble.subset([0, 1])()


@both_ways
@pytest.mark.parametrize(
    "use", [lambda e: e.stream(1), lambda e: e.policy(), lambda e: e.optimizer(), lambda e: e.normalised()]
)
def test_a_result_that_would_run_the_members_later_is_refused(use, fuse):
    with pytest.raises(TypeError, match=r"after the call has ended.*ensemble\.member\(i\)"):
        use(rich(fuse)[1])


def test_a_memory_format_leaves_the_stacks_contiguous():
    ensemble = Ensemble(nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv1d(2, 2, 3)) for _ in range(3))
    nn.Sequential(ensemble).to(torch.float32, memory_format=torch.channels_last)
    assert all(p.is_contiguous() and p.dtype == torch.float32 for p in ensemble.parameters())


def test_extra_state_of_a_module_list_is_each_members_own():
    class Scaled(nn.Module):
        gain = 0

        def get_extra_state(self):
            return {"gain": self.gain}

        def set_extra_state(self, state):
            self.gain = state["gain"]

        def forward(self):
            return torch.tensor(self.gain)

    ensemble = Ensemble([Scaled(), Scaled()])
    ensemble.load_state_dict({"0._extra_state": {"gain": 3}, "1._extra_state": {"gain": 4}})
    assert watched(ensemble)[0].tolist() == [3, 4]


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent


TRANSFORMS = {
    "vmap": lambda function, x: torch.vmap(function)(x),
    "jacrev": lambda function, x: torch.func.jacrev(function)(x),
    "jacfwd": lambda function, x: torch.func.jacfwd(function)(x),
    "dual": tangent,
    "checkpoint": lambda function, x: checkpoint(function, x, use_reentrant=False),
}


@both_ways
@pytest.mark.parametrize("chosen", [slice(None), slice(1, 3)])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_an_ensemble(name, chosen, fuse):
    members, x = [mlp(4, 4, 2) for _ in range(3)], torch.randn(5, 4)
    ensemble = Ensemble(members, fuse=fuse)
    actual = TRANSFORMS[name](ensemble.subset(chosen) if chosen.start else ensemble, x)
    expected = TRANSFORMS[name](functools.partial(loop, members[chosen]), x)
    assert_same(actual, expected)


def test_functional_call_and_export():
    members, x = [mlp(4, 4, 2) for _ in range(3)], torch.randn(5, 4)
    ensemble = Ensemble(members)
    weights = dict(ensemble.named_parameters())
    grads = torch.func.grad(lambda weights: torch.func.functional_call(ensemble, weights, x).sum())(weights)
    assert_same(list(grads.values()), torch.autograd.grad(ensemble(x).sum(), list(weights.values())))
    assert_same(torch.export.export(ensemble, (x,)).module()(x * 2), loop(members, x * 2))
