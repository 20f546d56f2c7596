"""What people write in `forward`, against the loop."""

import functools
import random
import types

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import Ensemble, each

from helpers.members import assert_members_match, check, loop, path_of, watched
from helpers.patterns import (
    PATTERNS,
    N,
    adds_to_its_input,
    branches_on_its_own_data,
    members_of,
    returns_what_it_holds,
    writes_the_same_to_its_input,
)
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "loop"])
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "each"])
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(name, shared, fuse):
    forward, path = PATTERNS[name]
    x = torch.randn((5, 4) if shared else (N, 5, 4), requires_grad=True)
    members = members_of(forward)
    ensemble = check(members, x if shared else each(x), path=path, fuse=fuse)
    for index, member in enumerate(members):
        assert_same(ensemble.member(index).features, member.features)
        assert_same(ensemble.member(index).state, member.state)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("forward", [adds_to_its_input, writes_the_same_to_its_input, branches_on_its_own_data])
def test_a_write_spares_a_shared_input_and_reaches_each(forward, fuse):
    members, x = members_of(forward), torch.randn(5, 4)
    ensemble, kept, xs = Ensemble(members, fuse=fuse), x.clone(), x.repeat(N, 1, 1)
    with torch.no_grad():
        watched(ensemble, x)
        watched(ensemble, each(xs))
        assert torch.equal(x, kept)
        members[1](kept)
    assert_same(xs[1], kept)


def test_a_result_does_not_alias_a_parameter_or_an_argument():
    ensemble, xs = Ensemble(members_of(returns_what_it_holds)), torch.ones(N, 5, 4)
    with torch.no_grad():
        result = ensemble(each(xs))
        for key in ("weight", "input", "constant"):
            result[key][0].zero_()
    assert ensemble.f.weight.all() and xs.all() and result["constant"][1].any()


def test_the_warning_comes_once_and_names_the_line_and_the_repair():
    def forward(self, x):
        return x if self.scale.item() > 0 else -x

    ensemble, x = Ensemble(members_of(forward)), torch.ones(2)
    _, report, (warning,) = watched(lambda: [ensemble(x), ensemble(x)])
    assert (warning.filename, warning.lineno) == (__file__, forward.__code__.co_firstlineno + 1)
    assert "Python side effects before this line ran again" in str(warning.message)
    assert "fuse=False" in str(warning.message)
    assert [(fallback.line, fallback.count) for fallback in report.fallbacks] == [(warning.lineno, 2)]


@pytest.mark.parametrize("device", ["cpu", "sim:1"])
def test_random_state_of_an_abandoned_attempt_is_undone(device):
    def forward(self, x):
        return F.dropout(self.f(x)) * torch.rand(()) * self.scale.item()

    members, x = [member.to(device) for member in members_of(forward)], torch.randn(5, 4, device=device)
    ensemble = Ensemble(members)
    torch.manual_seed(1)
    actual = watched(ensemble, x)[0]
    torch.manual_seed(1)
    assert_same(actual, loop(members, x))


@pytest.mark.parametrize(("seed", "draw"), [(random.seed, random.random), (np.random.seed, np.random.rand)])
def test_members_draw_from_pythons_generators_in_turn(seed, draw):
    members, x = members_of(lambda self, x: self.f(x) * draw()), torch.randn(5, 4)
    ensemble = Ensemble(members)
    seed(1)
    actual = watched(ensemble, x)[0]
    seed(1)
    assert_same(actual, loop(members, x))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("fuse", [True, False])
def test_dropout_inside_a_checkpoint_is_recomputed_alike(reentrant, fuse):
    def forward(self, x, wrap):
        return wrap(lambda h: F.dropout(self.g(h)) * torch.randn(4), self.f(x))

    ensemble, x, grads = Ensemble(members_of(forward), fuse=fuse), torch.randn(5, 4), []
    for wrap in (lambda f, h: f(h), functools.partial(checkpoint, use_reentrant=reentrant)):
        torch.manual_seed(1)
        ensemble.zero_grad()
        ensemble.subset([2, 0])(x, wrap).square().sum().backward()
        grads.append([ensemble.f.weight.grad, ensemble.g.weight.grad])
    assert_same(*grads)


@pytest.mark.parametrize("own", [True, False])
def test_a_global_accumulator_gets_every_members_share(own):
    total = torch.zeros(4)
    members = members_of(lambda self, x: total.add_(self.f.bias.detach() if own else 1).clone())
    actual, report, _ = watched(Ensemble(members), None)
    total.zero_()
    assert_same(actual, loop(members, None))
    assert path_of(report) == "call loop"


def test_a_gradient_with_respect_to_a_shared_input_is_each_members_own():
    def forward(self, x):
        return torch.autograd.grad(self.f(x).tanh().sum(), x, create_graph=True)[0]

    check(members_of(forward), torch.randn(5, 4, requires_grad=True), path="call loop")
    check(members_of(forward), each(torch.randn(N, 5, 4, requires_grad=True)))


def test_a_gradient_penalty_taken_outside():
    members, xs = members_of(lambda self, x: self.g(self.f(x).tanh())), torch.randn(N, 5, 4, requires_grad=True)
    ensemble = Ensemble(members)
    for y in (ensemble(each(xs)), loop(members, each(xs))):
        torch.autograd.grad(y.sum(), xs, create_graph=True)[0].square().sum().backward()
    assert_members_match(ensemble, members)


def test_a_backward_hook_sees_one_members_gradients():
    members = members_of(lambda self, x: self.g(self.f(x)))
    for member in members:
        member.g.register_full_backward_hook(lambda module, grads, _: (grads[0] / grads[0].norm(),))
    check(members, torch.randn(5, 4), path="call loop")


def test_python_values_that_differ_come_back_as_a_list():
    members = members_of(lambda self, x: (self.scale.item(), "same"))
    assert watched(Ensemble(members), None)[0] == ([member.scale.item() for member in members], "same")
    ragged = watched(Ensemble(members_of(lambda self, size: torch.ones(size))), each([1, 2, 3]))[0]
    assert [y.tolist() for y in ragged] == [[1], [1, 1], [1, 1, 1]]


def test_each_takes_python_values_and_tensors_of_different_shapes():
    forward = lambda self, x, power: self.f(x).sum(0) ** power  # noqa: E731
    check(members_of(forward), each([torch.randn(5, 4) for _ in range(N)]), each([2, 2, 2]))
    check(members_of(forward), torch.randn(5, 4), each([1, 2, 3]))
    check(members_of(forward), each([torch.randn(size, 4) for size in (1, 2, 3)]), 2, path="call loop")


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("diverges", [True, False])
def test_a_cache_that_is_passed_in_lasts_from_call_to_call(fuse, diverges):
    def forward(self, x, cache):
        cache.past.append(self.f(x) + cache.past[-1])
        return sum(cache.past) * (self.scale.item() if diverges else 1)

    members, x = members_of(forward), torch.randn(5, 4)
    ensemble = Ensemble(members, fuse=fuse)
    cache, *caches = (types.SimpleNamespace(past=[torch.ones(4)]) for _ in range(1 + N))
    for _ in range(3):
        assert_same(watched(ensemble, x, cache)[0], loop(members, x, each(caches)))
    assert_same(abreast.gather(cache.past[-1])[2], caches[2].past[-1])


@pytest.mark.parametrize("fuse", [True, False])
def test_a_distribution_is_returned_with_stacked_tensors_inside(fuse):
    members, x = members_of(lambda self, x: torch.distributions.Normal(self.f(x), self.g(x).exp())), torch.randn(5, 4)
    distribution, report, _ = watched(Ensemble(members, fuse=fuse), x)
    assert path_of(report) == "rules"
    assert_same(abreast.gather(distribution.log_prob(x)), torch.stack([m(x).log_prob(x) for m in members]))
