"""Members that differ in numbers."""

import copy
import json
import math
import numbers
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import DataParallel, Ensemble, ModelParallel, each

from helpers import composition
from helpers.members import Model, check, loop, path_of, watched
from helpers.steps import Twins
from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")
VALUES = (0.25, 0.5, 0.75)


def members_of(use, values=VALUES):
    return [Model(lambda self, x: use(self.linear(x), self.n), linear=nn.Linear(4, 4), n=value) for value in values]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


FUSED = {
    "operators": lambda y, n: (y * n, n * y, y / n, n / y, y + n, n + y, y - n, n - y, y.abs() ** n, torch.mul(n, y)),
    "in place": lambda y, n: y.mul_(n).add_(n).div_(n + 1).clamp_(max=n),
    "a shared tensor": lambda y, n: y + torch.ones(4) * n + torch.ones(4).mul_(n),
    "no axis": lambda y, n: y.sum() * n,
    "python's arithmetic": lambda y, n: y * (2 * n**0.5 / (1 - n / 9) + abs(-n) % 0.3 + round(n / 3, 2) + n // 0.1),
    "numpy's": lambda y, n: y * (np.sqrt(2) * n + np.exp(n)),
    "a branch that agrees": lambda y, n: y * max(n, 1e-6) if n and 0 < n < 9 and n != "auto" else -y,
    "comparisons": lambda y, n: y * (y > n) + (n >= y) * 2 + (y < 0) * (n / 1),
    "bounds": lambda y, n: y.clamp(-n, n) + torch.clamp(y, min=n) + y.clip(0.1, n) + y.clamp_max(n),
    "bounds that are met": lambda y, n: (y - y.detach() + 0.5).clamp(n, 2) + (y - y.detach() + 0.5).clamp(max=n),
    "slopes": lambda y, n: F.leaky_relu(y, n) + F.leaky_relu(y - y.detach(), -n) + F.leaky_relu(y + 1, n, True),
    "a distribution": lambda y, n: torch.distributions.Normal(y, n).log_prob(y * 2),
    "a checkpoint": lambda y, n: checkpoint(lambda z, m: (z * m * n).tanh(), y, n, use_reentrant=False),
    "a reentrant one": lambda y, n: checkpoint(lambda z, m: (z * m * n).tanh(), y, n, use_reentrant=True),
}
ONE_OPERATION = {
    "no rule": lambda y, n: F.elu(y, n) + F.layer_norm(y, (4,), eps=n) + torch.add(y, y, alpha=n) + n**y,
    "factories": lambda y, n: y * torch.full((4,), n) + torch.tensor([n, 1.0, n, 2.0]),
    "a Function": lambda y, n: Reverse.apply(y, n),
    "an assignment": lambda y, n: (y.__setitem__(0, n), y)[1],
}


def hooked(y, n):
    y.register_hook(lambda grad: grad * n)
    return y * 2


def guarded(y, n):
    try:
        return y * (1 / (n - 0.5))
    except ZeroDivisionError:
        return y


def matched(y, n):
    match n:
        case int():
            return y
    return -y


STEERING = {
    "a branch": lambda y, n: y if n > 0.6 else -y,
    "math": lambda y, n: y * math.sqrt(n),
    "a shape": lambda y, n: y[: int(n * 4)].sum(),
    "a count": lambda y, n: sum(y * k for k in range(round(n * 4))),
    "text": lambda y, n: y * len(f"{n}{n:.3f}" + str(n) + json.dumps(n)),
    "a key": lambda y, n: y * {0.5: 2}.get(n, 3),
    "a method": lambda y, n: y * (n * 2).is_integer(),
    "an array": lambda y, n: y * torch.from_numpy(np.array([n])),
    "its very type": lambda y, n: y if type(n) is float else -y,
    "a hook": hooked,
    "an error in one member": guarded,
}


@pytest.mark.parametrize("values", [VALUES, (1, 0.5, 2), np.linspace(0.25, 0.75, 3)], ids=["float", "mixed", "numpy"])
@pytest.mark.parametrize("name", FUSED)
def test_numbers_stay_fused(name, values):
    check(members_of(FUSED[name], values), torch.randn(5, 4), calls=1)


@pytest.mark.parametrize("name", ONE_OPERATION)
def test_an_operation_with_no_rule_alone_runs_for_each_member(name):
    check(members_of(ONE_OPERATION[name]), torch.randn(5, 4), path="operator loop")


@pytest.mark.parametrize("name", STEERING)
def test_a_number_that_steers_python_parts_the_members(name):
    use = STEERING[name]
    members = [Model(lambda self, x: self.use(self.a(x), self.n), a=nn.Linear(4, 4), n=n, use=use) for n in VALUES]
    check(members, torch.randn(5, 4), path="call loop")


def test_a_number_has_its_own_class():
    def use(y, n):
        assert not any(hasattr(n, name) for name in ("values", "items", "name", "apply", "shape", "__len__"))
        return y * n if isinstance(n, float) and isinstance(n, numbers.Real) and not torch.is_tensor(n) else -y

    check(members_of(use), torch.randn(5, 4))
    for asking in (use, matched):
        check(members_of(asking, (1, 0.5, 2)), torch.randn(5, 4), path="call loop")


@pytest.mark.parametrize("values", [(0.1, 0.7, 3.3), (1, 2, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.bool])
def test_dtypes_are_promoted_as_by_a_python_number(dtype, values):
    members = [Model(lambda self, x: (x * self.n, x[0] * self.n, x / self.n, x > self.n), n=n) for n in values]
    x = (torch.rand(64) * 4).to(dtype)
    assert_same(Ensemble(members)(x), loop(members, x), 0 if dtype.itemsize == 2 else 1e-6)


def test_an_operation_that_gives_one_member_its_operand_back():
    members = members_of(lambda y, n: F.alpha_dropout(y, n, True), (0.0, 1.0, 0.0))
    check(members, torch.randn(5, 4), path="operator loop")


@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout2d, lambda p: nn.Dropout(p, inplace=True)])
def test_each_member_drops_at_its_own_rate(kind):
    rates = [0, 0.2, 0.2, 0.7, 1.0]
    ensemble, x = Ensemble(map(kind, rates)), torch.ones(100, 100, 2, 1, requires_grad=True)
    y, report, _ = watched(ensemble, x + 0)
    assert path_of(report) == "rules"
    for own, rate in zip(y, rates, strict=True):
        assert (own == 0).double().mean().item() == pytest.approx(rate, abs=0.02 if 0 < rate < 1 else 0)
        assert_same(own[own != 0] * (1 - rate), torch.ones_like(own[own != 0]))
    assert not torch.equal(y[1], y[2])
    assert torch.equal(y[:, :, :, 0], y[:, :, :, 1]) == (kind is nn.Dropout2d)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.sum(0))
    y, report, _ = watched(ensemble.eval(), x)
    assert path_of(report) == "rules"
    assert_same(y, x.expand(5, *x.shape))


def test_a_rate_of_zero_gives_the_very_tensor():
    def use(y, n):
        F.dropout(y, n).zero_()
        return y

    check(members_of(use, (0.0, 1.0, 1.0)), torch.randn(5, 4), path="call loop")


@pytest.mark.parametrize(
    "make",
    [
        lambda p: nn.TransformerEncoderLayer(4, 2, 8, dropout=p),
        lambda p: Model(lambda self, x: self.inner(x, x, x), inner=nn.MultiheadAttention(4, 2, dropout=p)),
        lambda p: nn.LSTM(4, 4, 2, dropout=p),
    ],
)
def test_rates_inside_layers(make):
    members, x = [make(p) for p in (0.0, 1.0, 0.0)], torch.randn(5, 2, 4)
    assert path_of(watched(check(members, x, path=None), x)[1]) != "call loop"
    check([make(p).eval() for p in VALUES], x)


def test_numbers_inside_containers_and_objects():
    def forward(self, x):
        return self.linear(x) * self.scaling["default"] + self.config.pair[1] * len(self.config.names)

    def make(n):
        config = SimpleNamespace(pair=(1, n), names={"q"})
        return Model(forward, linear=nn.Linear(4, 4), scaling={"default": n}, config=config)

    ensemble = check(list(map(make, VALUES)), torch.randn(5, 4))
    assert (ensemble.member(1).scaling, ensemble.member(2).config.pair) == ({"default": 0.5}, (1, 0.75))


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda self: setattr(self, "n", self.n * 0.9), "rules"),
        (lambda self: setattr(self, "kept", self.table), "rules"),
        (lambda self: setattr(self, "kept", [self.n]), "call loop"),
        (lambda self: setattr(self, "kept", self.table["seen"]), "call loop"),
        (lambda self: self.log.append(self.n), "call loop"),
        (lambda self: self.table.update(n=self.table["n"] + 1), "call loop"),
        (lambda self: self.table["seen"].add(len(self.table["seen"])), "call loop"),
    ],
)
def test_what_a_call_does_to_its_numbers_is_kept(change, path):
    def forward(self, x):
        change(self)
        return x * self.n * self.table["n"]

    members = [Model(forward, n=n, table={"n": n, "seen": set()}, log=[], kept=None) for n in VALUES]
    ensemble = check(members, torch.randn(4), path=path)
    for index, member in enumerate(members):
        own = ensemble.member(index)
        assert (own.n, own.table, own.log, own.kept) == (member.n, member.table, member.log, member.kept)


def test_numbers_come_back_as_a_list_and_are_of_no_use_outside():
    escaped = []
    ensemble = Ensemble(members_of(lambda y, n: (escaped.append(n), {"own": n * 2, "same": n * 0})[1]))
    assert ensemble(torch.randn(4)) == {"own": [0.5, 1.0, 1.5], "same": 0}
    with pytest.raises(RuntimeError, match=r"\[0.25, 0.5, 0.75\].*'n' of Model.*Return it"):
        float(escaped[0])


def test_numbers_in_an_each():
    members = [Model(lambda self, x, n: self.linear(x) / n, linear=nn.Linear(4, 4)) for _ in VALUES]
    x = torch.randn(5, 4)
    check(members, x, each(VALUES))
    weights = {"linear.weight": torch.randn(3, 4, 4)}
    bias = members[0].linear.bias
    expected = [F.linear(x, w, bias) / n for w, n in zip(weights["linear.weight"], VALUES, strict=True)]
    assert_same(abreast.call_each(members[0], weights, x, each(VALUES)), torch.stack(expected))


def swept(rates=(0.0, 1.0, 0.0)):
    def make(rate, n):
        return nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(n), Model(residual, p=rate, n=n), nn.Linear(8, 2))

    return list(map(make, rates, VALUES))


def residual(self, x):
    return x / self.n + F.dropout(x, self.p, self.training)


def test_copies_subsets_and_export():
    members, x = swept(), torch.randn(5, 4)
    ensemble, expected = Ensemble(members), loop(members, x)
    for twin in (copy.deepcopy(ensemble), pickle.loads(pickle.dumps(ensemble))):
        assert_same(twin(x), expected)
    assert_same(ensemble.subset([2, 1])(x), expected[[2, 1]])
    assert_same(ensemble.member(1)(x), expected[1])
    assert_same(torch.export.export(ensemble, (x,)).module()(x), expected)
    assert_same(ensemble(x), expected)


def test_over_devices():
    members, x = swept(), torch.randn(8, 4)
    composition.check(DataParallel(Ensemble(members), sim(2)), members, x, spread=sim(2))
    members = swept()
    composition.check(ModelParallel(Ensemble(members), {"": 0, "3": 1}), members, x)


def test_in_an_ensemble_of_ensembles():
    def make(n):
        return Model(lambda self, x: self.inner(x) * self.n, inner=Ensemble(swept()), n=n)

    members, x = list(map(make, VALUES)), torch.randn(5, 4)
    assert_same(Ensemble(members)(x), loop(members, x))


def test_a_compiled_step_follows_the_numbers():
    twins = Twins(model=Ensemble(swept((0.0, 0.3, 0.6))))
    assert twins.train()
    twins.edit(lambda run: setattr(getattr(run.model, "1"), "negative_slope", each([0.1, 0.2, 0.9])))
    assert twins.train()
