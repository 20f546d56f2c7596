"""A rule declines, or the user's arguments are wrong, or the rule has a bug. Each must be told from the others."""

import copy
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.ao import quantization
from torch.nn import functional as F

import abreast
from abreast import each
from abreast._explain import report as reports
from abreast._stacked.tensor import RULES, wrap

from helpers.members import Model, assert_members_match, check, loop
from helpers.twins import assert_same, probe

N = 3


def running(function, **parts):
    return [Model(lambda self, *args: function(*args), **parts) for _ in range(N)]


def broken(func, error, *, after_its_work=False):
    """Context manager: the rule for `func` raises."""
    entry = RULES[func]

    def fail(op):
        if after_its_work:
            entry.rule(op)
        raise error("a slip")

    reports._warned.clear()
    return mock.patch.dict(RULES, {func: replace(entry, rule=fail)})


@pytest.mark.parametrize("error", [RuntimeError, TypeError, IndexError, KeyError, AttributeError, AssertionError])
def test_a_rules_bug_is_loud_and_the_answer_is_right(error):
    members, x = running(lambda x: torch.tanh(x)), torch.randn(N, 4)
    with broken(torch.tanh, error), abreast.explain() as report, pytest.warns(RuntimeWarning) as caught:
        result = abreast.Ensemble(members)(each(x))
    assert_same(result, x.tanh())
    (warning,) = caught
    assert warning.filename == __file__
    assert "rule for tanh failed" in str(warning.message) and error.__name__ in str(warning.message)
    assert [fallback.operator for fallback in report.fallbacks if "a slip" in fallback.how] == ["tanh"]


def test_an_error_that_is_not_the_rules_passes_through():
    with broken(torch.tanh, TimeoutError), pytest.raises(TimeoutError):
        abreast.Ensemble(running(torch.tanh))(each(torch.randn(N, 4)))


def counts(self, x):
    self.total.add_(x.sum(0))
    return self.norm(x)


@pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")
@pytest.mark.parametrize("after_its_work", [True, False])
@pytest.mark.parametrize("func", [Tensor.add_, F.batch_norm])
def test_a_rule_that_fails_does_not_write_twice(func, after_its_work):
    members = [Model(counts, total=nn.Buffer(torch.randn(4)), norm=nn.BatchNorm1d(4)) for _ in range(N)]
    ensemble, x = abreast.Ensemble(members), each(torch.randn(N, 5, 4))
    with broken(func, TypeError, after_its_work=after_its_work), pytest.warns(RuntimeWarning, match="a slip"):
        result = ensemble(x)
    assert_same(result, loop(members, x), 1e-5)
    assert_members_match(ensemble, members, 1e-5)


def test_outside_a_call_such_a_rule_raises_since_nothing_can_be_undone():
    stack = torch.zeros(N, 2)
    raises = pytest.raises(RuntimeError, match="rule for add_ failed")
    with broken(Tensor.add_, TypeError, after_its_work=True), pytest.warns(RuntimeWarning), raises:
        wrap(stack).add_(1)
    assert (stack == 1).all()


def test_a_write_that_returns_nothing_happens_once():
    def forward(x):
        torch._foreach_add_([x], 1)
        return x

    check(running(forward), each(torch.randn(N, 4)), path=None)


def test_outside_a_call_a_plain_tensor_cannot_take_the_members_values():
    with pytest.raises(RuntimeError, match=r"add_ writes it to a plain tensor.*abreast\.gather"):
        torch.zeros(2).add_(wrap(torch.ones(N, 2)))


@pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")
@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x @ x[:3],
        lambda x: x.view(7, -1),
        lambda x: x.sum(2),
        lambda x: x.add_(x[:, :3]),
        lambda x: x.add_(x.t()),
        lambda x: x.detach().requires_grad_().mul_(2),
        lambda x: F.conv2d(x, torch.ones(1, N, 1, 1)),
    ],
)
def test_a_mistake_of_the_users_gets_torchs_error_in_one_members_shapes(mistake):
    x = torch.randn(N, 4, 4)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        mistake(x[0].clone())
    with pytest.raises(expected.type) as actual:
        abreast.Ensemble(running(mistake))(each(x.clone()))
    assert str(actual.value) == str(expected.value)
    assert actual.value.__context__ is None


GRAPH = torch.eye(4).to_sparse()
UNUSUAL = [
    lambda x, k: torch.matmul(x, other=x),
    lambda x, k: torch.mm(x, mat2=x),
    lambda x, k: torch.addmm(x, mat2=x.t(), mat1=x),
    lambda x, k: torch.pow(2, exponent=x),
    lambda x, k: torch.gru_cell(x, hx=x, w_ih=x.repeat(3, 1), w_hh=x.repeat(3, 1)),
    lambda x, k: torch.mm(GRAPH, x),
    lambda x, k: x.view(torch.int32),
    lambda x, k: x.view(dtype=torch.int32),
    lambda x, k: x.roll(1, ()),
    lambda x, k: x.add(x, alpha=k),
    lambda x, k: x.clamp(-k, 0.5),
    lambda x, k: F.softplus(x, k),
    lambda x, k: torch.full_like(x, k),
    lambda x, k: x[0].gather(0, k.long()),
    lambda x, k: torch.add(torch.ones(4, 4), 1, out=x),
    lambda x, k: torch.rand_like(x.view(2, 2, 2, 2), memory_format=torch.channels_last) * 0,
]


@pytest.mark.parametrize("function", UNUSUAL)
def test_a_rule_serves_or_declines_an_unusual_call_and_does_not_fail(function):
    check(running(function), each(torch.randn(N, 4, 4)), each(torch.rand(N) + 1), path=None, calls=1, tolerance=1e-5)


def test_a_members_scalar_on_the_cpu_goes_with_a_tensor_on_a_device():
    x, k = torch.randn(N, 4).to("sim:0"), torch.randn(N)
    with abreast.explain() as report:
        result = (wrap(x) * wrap(k)).add_(wrap(k))
    assert_same(result.stack, x.cpu() * k[:, None] + k[:, None])
    assert not report.fallbacks


def test_as_tensor_is_fused():
    check(running(lambda x: torch.as_tensor(x, dtype=torch.float64)), each(torch.randn(N, 4, requires_grad=True)))


def quantized(version):
    """Version 1 has one operator that observes, resizes and rounds. Version 0 does that in Python."""
    net = nn.Sequential(quantization.QuantStub(), nn.Conv1d(2, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    net.qconfig = quantization.get_default_qat_qconfig("qnnpack" if version == "per tensor" else "x86", version != 0)
    return quantization.prepare_qat(net)


@pytest.mark.parametrize("version", [0, 1, "per tensor"])
def test_quantization_aware_training(version):
    warnings.simplefilter("ignore", abreast.SlowPathWarning)
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    warnings.filterwarnings("ignore", "Please use quant_min")
    members = [quantized(version) for _ in range(N)]
    ensemble, untrained = abreast.Ensemble(members), abreast.Ensemble(copy.deepcopy(members))
    optimizer = torch.optim.SGD([p for model in (ensemble, *members) for p in model.parameters()], 0.01)
    for step in range(4):
        if step == 3:
            for model in (ensemble, *members):
                model.apply(quantization.disable_observer)
        x = each(torch.randn(N, 5, 2, 3) * (step + 1))
        optimizer.zero_grad()
        actual, expected = ensemble(x), loop(members, x)
        assert_same(actual, expected, 1e-5)
        (probe(actual) + probe(expected)).backward()
        assert_members_match(ensemble, members, 1e-5)
        optimizer.step()
    for index, member in enumerate(members):
        assert_same(ensemble.member(index).state_dict(), member.state_dict(), 1e-5)
    untrained.load_state_dict(ensemble.state_dict())
    assert_same(untrained.state_dict(), ensemble.state_dict(), 0)
    assert_same(untrained(x), loop(members, x), 1e-5)
