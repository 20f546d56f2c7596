"""Ensembles and `call_each` on split tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import DataParallel, Ensemble, each

import simdevices
from helpers import parallel
from helpers.composition import (
    MEMBERS,
    TARGETS,
    B,
    Committee,
    Hypernetwork,
    N,
    check,
    members_of,
    rows,
    with_layers,
)
from helpers.members import Model, loop, nets
from helpers.twins import assert_same, assert_spread, sim

pytestmark = pytest.mark.usefixtures("float64")
FOUR = sim(4)


@pytest.mark.parametrize("name", MEMBERS)
def test_an_ensemble_shares_its_batch_among_the_devices(name):
    members, args = members_of(name)
    check(DataParallel(Ensemble(members), FOUR), members, *args, spread=FOUR)


@pytest.mark.parametrize("name", ["cnn", "lstm", "writes", "checkpoint", "narrow", "gradient"])
@pytest.mark.parametrize("way", ["shard", "split", "loop"])
def test_with_options(name, way):
    members, args = members_of(name)
    model = DataParallel(Ensemble(members, fuse=way != "loop"), FOUR, shard=way == "shard", gather=way != "split")
    check(model, members, *args, spread=FOUR)
    assert (len({p.device for p in model.parameters()}) > 1) == (way == "shard")


def test_results_are_contiguous_as_on_one_device():
    model = DataParallel(Ensemble(nn.Conv2d(3, 4, 1) for _ in range(N)), FOUR)
    assert model(rows(3, 2, 2)).is_contiguous()


def test_members_that_part_ways_loop_on_split_tensors_and_write_once():
    def forward(self, x):
        x.mul_(2)
        hidden = self.norm(self.a(x))
        return self.a(hidden if hidden[0, 0] > 0 else -hidden)

    members = [Model(forward, a=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)) for _ in range(8)]
    xs = torch.randn(8, B, 4)
    model, given = DataParallel(Ensemble(members), FOUR), xs.clone()
    with pytest.warns(abreast.SlowPathWarning, match="member by member"), simdevices.record() as trace:
        assert_same(model(each(given)), loop(members, each(xs)))
    assert_same(given, 2 * xs)
    assert_spread(trace, FOUR, 1.15)
    check(model, members, each(xs), slow=None)


def test_an_operator_with_no_rule_runs_for_each_member_on_split_rows():
    make = with_layers(lambda self, x: self.b(torch.cdist(self.a(x), torch.linalg.inv(self.c.weight))))
    members = [make() for _ in range(N)]
    check(DataParallel(Ensemble(members), FOUR), members, rows(4), slow=["cdist", "linalg_inv"])


def test_members_and_devices_draw_apart_and_repeat_under_a_seed():
    member = with_layers(lambda self, x: (F.dropout(x), self.a(torch.randn(len(x), 4, device=x.device))))()
    model = DataParallel(Ensemble(copy.deepcopy(member) for _ in range(N)), FOUR)
    torch.manual_seed(1)
    with simdevices.record() as trace:
        dropped, made = model(torch.ones(32, 64))
    assert_spread(trace, FOUR, 1.15)
    assert len(dropped.cpu().flatten(0, 1).unique(dim=0)) == len(made.cpu().flatten(0, 1).unique(dim=0)) == N * 32
    torch.manual_seed(1)
    assert_same(model(torch.ones(32, 64)), (dropped, made))


def test_subsets_children_and_methods_stay_on_the_devices():
    members, x = nets(), rows(4)
    model = DataParallel(Ensemble(members), FOUR)
    for call, twins in [
        (model.subset([2, 0]), [members[2], members[0]]),
        (model.encoder, [member.encoder for member in members]),
        (model.encoder[0], [member.encoder[0] for member in members]),
        (model.subset([1, 0]).forward, [members[1], members[0]]),
    ]:
        with simdevices.record() as trace:
            assert_same(call(x), loop(twins, x))
        assert_spread(trace, FOUR, 1.15)
    assert_same(model.member(2).state_dict(), members[2].state_dict())


def test_training_with_a_rate_for_each_member():
    members, x, rates = nets(), rows(4), [0.1, 0.02, 0.003]
    model = DataParallel(Ensemble(members), FOUR, shard=True)
    optimizers = [torch.optim.SGD(m.parameters(), lr, momentum=0.9) for m, lr in zip(members, rates, strict=True)]
    optimizers.append(abreast.optim.SGD(model.parameters(), rates, momentum=0.9))
    for _ in range(2):
        check(model, members, x)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_write_to_one_of_two_split_views_in_a_loop_warns():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Ensemble([Model(lambda self, x, y: x.relu_() + y, a=nn.Linear(1, 1))], fuse=False)

        def forward(self, x):
            return self.inner(x[:, :3], x[:, 1:])

    with pytest.warns(UserWarning, match="Pass a clone"):
        DataParallel(Outer(), FOUR)(torch.randn(8, 4))


@parallel.MODES
def test_an_ensemble_as_a_layer(options):
    parallel.check(Committee(), rows(3, 6, 6), spread=1.15, options=options)


@pytest.mark.parametrize(("target", "inputs", "slow"), TARGETS.values(), ids=TARGETS)
def test_call_each_on_split_weights(target, inputs, slow):
    parallel.check(Hypernetwork(target()), rows(4), inputs(), spread=1.15, slow=slow)


def test_call_each_on_split_weights_without_a_wrapper():
    module, weight, x = nn.Conv1d(2, 3, 1, bias=False), rows(3, 2, 1), rows(5, 2, 4)
    expected = abreast.call_each(module, {"weight": weight}, each(x))
    with simdevices.record() as trace, abreast.explain() as report:
        actual = abreast.call_each(module, {"weight": abreast.split(weight, FOUR)}, each(abreast.split(x, FOUR)))
    assert_same(abreast.gather(actual), expected)
    assert_same(*(torch.autograd.grad(y.square().sum(), [weight, x]) for y in (actual, expected)))
    assert_spread(trace, FOUR, 1.15)
    assert not report.fallbacks


@pytest.mark.parametrize(("axis", "weights_too"), [(0, True), (0, False), (1, False)])
@pytest.mark.parametrize(
    ("name", "input", "weight"), [("linear", (5,), (3, 5)), ("conv_transpose1d", (2, 4), (2, 3, 2))]
)
def test_functional_on_split_weights_or_split_samples(name, input, weight, axis, weights_too):
    function, x, weight = getattr(abreast.functional, name), rows(B, *input), rows(*weight)
    with simdevices.record() as trace, abreast.explain() as report:
        given = abreast.split(weight, FOUR) if weights_too else weight.to(FOUR[0])
        actual = function(abreast.split(x, FOUR, axis), given)
    assert_same(abreast.gather(actual), expected := function(x, weight))
    assert_same(*(torch.autograd.grad(y.square().sum(), [weight, x]) for y in (actual, expected)))
    assert_spread(trace, FOUR, 1.15)
    assert not report.fallbacks
