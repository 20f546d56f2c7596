"""What members hold besides their layers: Python values, closures, hooks and ties. Also subsets."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from abreast import Ensemble, each

from helpers.members import Model, assert_members_match, check, loop, path_of, watched
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
N = 3


class Settings:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0


class Captures(nn.Module):
    """Refers to itself and to its weights in every way but by attribute."""

    def __init__(self):
        super().__init__()
        self.linear, self.extra = nn.Linear(4, 4), nn.ParameterList([torch.randn(4)])
        linear, weight, layers = self.linear, self.linear.weight, [self.linear]
        self.steps = [
            lambda x: self.linear(x),
            lambda x, layer=linear: layer(x),
            lambda x: x @ weight,
            lambda x: layers[0](x),
            self.shift,
            functools.partial(nn.functional.linear, weight=weight),
            linear,
        ]
        self.plain = {"bias": linear.bias}
        self.linear.register_forward_hook(lambda module, args, y: y * self.extra[0] + weight[0])

    def shift(self, x):
        return x + self.extra[0]

    def forward(self, x):
        return sum(step(x) for step in self.steps) + self.plain["bias"]


@pytest.mark.parametrize("count", [1, N])
@pytest.mark.parametrize("fuse", [True, False])
def test_closures_and_bound_methods_use_the_stacked_weights(fuse, count):
    members, x = [Captures() for _ in range(count)], torch.randn(5, 4)
    ensemble = check(members, x, fuse=fuse)
    expected, twin, member = loop(members, x), copy.deepcopy(ensemble), ensemble.member(-1)
    assert_same(ensemble.subset([-1, 0][:count])(x), expected[[-1, 0][:count]])
    for model in (*members, ensemble):
        for parameter in model.parameters():
            parameter.data.zero_()
    assert_same(member(x), expected[-1])
    assert_same(twin(x), expected)


@pytest.mark.parametrize("fuse", [True, False])
def test_tied_weights_and_layers_stay_tied(fuse):
    def make():
        model = Model(lambda self, ids: self.head(self.again(self.mix(self.table(ids)))), table=nn.Embedding(6, 4))
        model.mix = model.again = nn.Linear(4, 4)
        model.head = nn.Linear(4, 6)
        model.head.weight = model.table.weight
        return model

    ensemble = check([make() for _ in range(N)], torch.tensor([1, 5]), fuse=fuse)
    member = ensemble.member(1)
    assert ensemble.head.weight is ensemble.table.weight and member.head.weight is member.table.weight
    assert member.mix is member.again
    untied = make()
    untied.head.weight = nn.Parameter(torch.randn(6, 4))
    with pytest.raises(ValueError, match=r"'head\.weight' is tied to 'table\.weight'"):
        Ensemble([make(), untied])


@pytest.mark.parametrize("fuse", [True, False])
def test_pruned_members(fuse):
    check([prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5) for _ in range(N)], torch.randn(5, 4), fuse=fuse)


@pytest.mark.parametrize(
    ("value", "use"),
    [
        (lambda i: i + 1.0, lambda value, y: y * float(value)),
        (lambda i: [torch.relu, torch.tanh, torch.sin][i], lambda value, y: value(y)),
        (lambda i: lambda y: y * i, lambda value, y: value(y)),
        (lambda i: {"deep": [0, i]}, lambda value, y: y + int(value["deep"][1])),
        (Settings, lambda value, y: y * float(value.factor)),
        (lambda i: np.arange(4.0) * i, lambda value, y: y + torch.from_numpy(value)),
        (lambda i: torch.ones(i + 1), lambda value, y: y + value.sum()),
        (lambda i: torch.Generator().manual_seed(i), lambda value, y: y + torch.rand((), generator=value)),
    ],
)
def test_members_that_differ_in_an_attribute_are_fused_until_it_is_read(value, use):
    def members(forward):
        return [Model(forward, linear=nn.Linear(4, 4), value=value(i)) for i in range(N)]

    check(members(lambda self, x: use(self.value, self.linear(x))), torch.randn(5, 4), path="call loop")
    ensemble = check(members(lambda self, x: self.linear(x)), torch.randn(5, 4))
    assert type(ensemble.member(0)) is type(ensemble._wrapped) is Model


def test_the_warning_names_the_attribute():
    ensemble = Ensemble(nn.GELU(way) for way in ("none", "tanh", "tanh"))
    _, _, (warning,) = watched(ensemble, torch.randn(4))
    assert "'approximate' of GELU" in str(warning.message)
    assert ensemble.approximate == ("none", "tanh", "tanh")
    assert path_of(watched(ensemble.subset([1, 2]), torch.randn(4))[1]) == "rules"
    ensemble.approximate = "none"
    assert path_of(watched(ensemble, torch.randn(4))[1]) == "rules"
    ensemble = Ensemble(nn.LeakyReLU() for _ in range(N))
    ensemble.negative_slope = each([0.0, 1.0, 2.0])
    assert watched(ensemble, -torch.ones(()))[0].tolist() == [0, -1, -2]


def test_an_attribute_that_one_member_lacks_or_takes_from_its_class():
    class Scaled(nn.Module):
        factor = 2

        def forward(self, x):
            return x * self.factor + getattr(self, "offset", 0)

    members = [Scaled() for _ in range(N)]
    members[1].factor, members[2].offset = 3, 1
    ensemble = check(members, torch.randn(4), path="call loop")
    assert not hasattr(ensemble.member(0), "offset")


def test_members_in_different_modes():
    members = [nn.BatchNorm1d(4).train(i != 1) for i in range(N)]
    ensemble = check(members, torch.randn(5, 4), path="call loop")
    assert path_of(watched(ensemble.train(), torch.randn(5, 4))[1]) == "rules"


def test_members_with_different_hooks():
    members, seen = [nn.Linear(4, 4) for _ in range(N)], [[], [], []]
    members[1].register_forward_pre_hook(lambda module, args: args[0] * 2)
    for member, log in zip(members, seen, strict=True):
        member.register_forward_hook(lambda module, args, y, log=log: log.append(y))
    check(members, torch.randn(5, 4), path="call loop", calls=1)
    for by_loop, by_ensemble in seen:
        assert_same(by_ensemble, by_loop)


@pytest.mark.parametrize("diverges", [True, False])
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("count", [1, N])
def test_python_state_changes_once_in_each_member(count, fuse, diverges):
    def forward(self, x):
        self.calls += 1
        self.settings.calls += 1
        self.history.append(y := self.linear(x).detach())
        self.last = y
        if diverges:
            self.sign = bool(self.linear.bias[0] > 0), y.sum().item()
        return y

    members = [Model(forward, linear=nn.Linear(4, 4), calls=0, settings=Settings(1), history=[]) for _ in range(count)]
    ensemble = check(members, x := torch.randn(5, 4), fuse=fuse, path=None)
    chosen = [-1, 0][:count]
    assert_same(watched(ensemble.subset(chosen), x * 2)[0], loop([members[i] for i in chosen], x * 2))
    assert_same(watched(ensemble, x)[0], loop(members, x))
    assert_same(ensemble.last, torch.stack([member.last for member in members]))
    for index, twin in enumerate(members):
        member = ensemble.member(index)
        assert (member.calls, member.settings.calls) == (twin.calls, twin.settings.calls)
        assert_same(member.history, twin.history)
        assert getattr(member, "sign", None) == pytest.approx(getattr(twin, "sign", None))


def test_an_object_that_all_members_share_stays_shared():
    settings, table = Settings(2), torch.ones(4)
    members = [
        Model(lambda self, x: x * self.settings.factor + self.table, settings=settings, table=table) for _ in "abc"
    ]
    for fuse in (True, False):
        ensemble = Ensemble(members, fuse=fuse)
        for _ in range(2):
            settings.factor += 1
            table.add_(1)
            assert_same(ensemble(x := torch.randn(4)), loop(members, x))
        assert ensemble.settings is ensemble.member(0).settings is settings


def stateful():
    def forward(self, x):
        self.total = self.total + 1
        self.linear.weight.data.mul_(0.9)
        self.linear.bias.data = self.linear.bias.data + 1
        return self.norm(self.linear(x)) + self.total + self.features.add_(1)

    model = Model(forward, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), features=torch.randn(4))
    model.register_buffer("total", torch.randn(()))
    return model


@pytest.mark.parametrize("fuse", [True, False])
def test_a_subset_computes_and_changes_only_its_members(fuse):
    members = [stateful() for _ in range(7)]
    ensemble = Ensemble(members, fuse=fuse)
    best = ensemble.subset(torch.tensor([6, 0, 3, 2, 4]))
    for view, chosen in [(best, [6, 0, 3, 2, 4]), (best.subset([1, -1]), [0, 4]), (ensemble.subset(slice(1, 2)), [1])]:
        xs = torch.randn(len(view), 5, 4)
        actual, report, _ = watched(view, each(xs))
        expected = loop([members[index] for index in chosen], each(xs))
        assert_same(actual, expected)
        assert report.flops["cpu"] == len(chosen) * 2 * 5 * 4 * 4
        (actual.sin().sum() + expected.sin().sum()).backward()
        assert_members_match(ensemble, members)
    assert_same(best.member(0).state_dict(), members[6].state_dict())
    assert_same(ensemble.features, torch.stack([member.features for member in members]))


def test_a_subset_is_live():
    ensemble = Ensemble(nn.Linear(4, 4) for _ in range(N))
    view, x = ensemble.subset([2, 0]), torch.randn(5, 4)
    ensemble.load_member(2, nn.Linear(4, 4))
    view.load_member(1, nn.Linear(4, 4))
    ensemble.float()
    assert_same(view(x.float()), ensemble(x.float())[[2, 0]], 1e-6)
    assert_same(ensemble.subset(torch.tensor([True, False, True]))(x.float()), view(x.float()).flip(0), 1e-6)


@pytest.mark.parametrize("fuse", [True, False])
def test_an_argument_requires_a_gradient_under_no_grad_too(fuse):
    members = [Model(lambda self, x: self.a.bias * 0 + x.requires_grad, a=nn.Linear(1, 1)) for _ in range(2)]
    with torch.no_grad():
        assert Ensemble(members, fuse=fuse)(torch.ones(1, requires_grad=True)).all()
