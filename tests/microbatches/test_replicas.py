"""Replicas of the stages share the batch, with one device's answer."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import ModelParallel, Plan

import simdevices
from benchmarks.placement_replay import speed_up
from helpers.placement import APART, Net, UNet, check, mlp, peaks, train, twins
from helpers.steps import WARM_UP
from helpers.twins import assert_same, assert_same_state, assert_spread, most_moved, sim

pytestmark = pytest.mark.usefixtures("float64")
HALVES = {"": 0, "2": 1, "3": 1}


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize(("rows", "limit"), [(12, 1.01), (11, 1.1), (3, 1.01)])
def test_each_replica_takes_its_share(rows, limit, microbatches):
    x = torch.randn(rows, 16, requires_grad=True)
    trace = check(mlp(), x, plan=HALVES, replicas=3, microbatches=microbatches, steps=2)
    assert_spread(trace, sim(6), limit)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_that_cannot_be_shared_runs_on_the_first_replica(rows):
    trace = check(mlp(), torch.randn(rows, 16), plan=HALVES, replicas=2, microbatches=2, steps=2)
    assert not trace.flops["sim:2"] + trace.flops["sim:3"]


@pytest.mark.parametrize(("replicas", "microbatches", "best"), [(4, 1, 4), (2, 1, 2), (2, 4, 2 * 8 / 5)])
def test_the_replicas_overlap_from_the_first_step(replicas, microbatches, best):
    plan, x = {"": 0} if replicas == 4 else HALVES, torch.randn(16, 16, device="sim:0", requires_grad=True)
    model = ModelParallel(mlp(), plan, replicas=replicas, microbatches=microbatches)
    for _ in range(2):
        with simdevices.record() as trace:
            model(x).sum().backward()
        assert speed_up(trace.events) == pytest.approx(best)


def test_batch_norm_keeps_the_replicas_in_step():
    def block():
        return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))

    model, x = ModelParallel(nn.Sequential(block(), block()), {"": 0}, replicas=4), torch.randn(8, 16, device="sim:0")
    for _ in range(2):
        with simdevices.record() as trace:
            model(x).square().sum().backward()
    # Besides the products, count one kernel of BatchNorm's forward and one of its backward.
    events = [
        x._replace(flops=int(x.flops > 0 or x.op in ("aten::native_batch_norm", "aten::addcmul"))) for x in trace.events
    ]
    assert speed_up(events) == pytest.approx(4)


def test_a_batch_that_the_model_makes_is_shared_too():
    plain = Net(lambda m, clip: m.c(m.frames(clip.flatten(0, 1)).mean((2, 3))).sum(0), frames=nn.Conv2d(3, 4, 3))
    assert_spread(check(plain, torch.randn(1, 8, 3, 5, 5), plan={"": 0}, replicas=4), sim(4))


def test_training_with_batch_norm_and_recomputation():
    def loss(model):
        return F.cross_entropy(model(x), labels)

    x, labels, plain = torch.randn(5, 3, 16, 16), torch.randint(2, (5, 16, 16)), UNet(4, 2)
    twin, stages, found = copy.deepcopy(plain), {"": 0, "grow": 1, "up": 1, "head": 1}, []
    expected = train(twin, loss)
    for recompute in ((), ["down.0", "down.1", "up.0", "up.1"]):
        model = ModelParallel(copy.deepcopy(plain), Plan(stages, recompute=recompute), replicas=2)
        assert_same(train(model, loss), expected)
        assert_same_state(model, twin, 1e-6)  # Adam magnifies the rounding of a bias whose gradient is zero.
        before, result = simdevices.memory_allocated("sim:3"), model(x)
        found.append(simdevices.memory_allocated("sim:3") - before)
        del result
    assert 0 < found[1] < 2 / 3 * found[0]


def test_replicas_draw_their_own_masks():
    model = ModelParallel(Net(lambda m, x: F.dropout(m.c(m.a(x)) * 0 + 1)), APART, replicas=2, microbatches=2)
    torch.manual_seed(0)
    masks = model(torch.randn(64, 4))
    assert len({tuple(part.flatten().tolist()) for part in masks.chunk(4)}) == 4
    torch.manual_seed(0)
    assert model(torch.randn(64, 4)).equal(masks)


def test_a_state_that_the_model_keeps_stays_on_its_replicas():
    def forward(m, x):
        m.state = m.c(m.a(x) + getattr(m, "state", 0)).detach()
        return m.state + m.c.bias

    trace = check(Net(forward), torch.randn(8, 4), replicas=2, steps=2)
    assert not trace.copies["sim:5", "sim:0"]


def test_a_weight_that_changes_before_backward_changes_on_every_replica():
    model = ModelParallel(plain := mlp(), HALVES, replicas=2)
    twin, x = copy.deepcopy(plain).cpu(), torch.randn(6, 16)
    for each, layers in ((model, plain), (twin, twin)):
        loss = each(x).sum()
        layers[3][0].weight.data.mul_(2)
        loss.backward()
    assert_same_state(model, twin)


def test_autocast_casts_a_replicas_weight_once():
    torch.set_default_dtype(torch.float32)
    model = ModelParallel(nn.Linear(64, 64, bias=False), {"": 0}, replicas=2, microbatches=8)
    with peaks() as peak, torch.autocast("sim", torch.bfloat16):
        assert model(torch.randn(16, 64)).dtype == torch.bfloat16
    assert peak["sim:1"] < 3 * model.weight.nbytes


@pytest.mark.parametrize(
    "function",
    [lambda a, b: torch.einsum("bi,bj->bij", [a, b]), lambda a, b: torch.meshgrid([a[:, 0], b[0]], indexing="ij")[0]],
)
def test_operands_that_come_in_a_list(function):
    check(Net(lambda m, x: function(m.a(x), m.b(x))), torch.randn(6, 4), plan=APART, microbatches=2)


def test_no_replica_is_a_funnel():
    model, x = ModelParallel(mlp(width=64), devices=sim(8), replicas=8), torch.randn(8, 64)
    for _ in range(2):  # The second call sends what the first has needed.
        with simdevices.record() as trace:
            model(x).sum().backward()
        assert most_moved(trace) <= 4.1 * sum(p.nbytes for p in model.parameters())


def test_a_plans_replicas_and_microbatches_run_and_are_copied():
    plan, x = Plan(HALVES, replica_devices=[[0, 1], [3, 2]], microbatches=2), torch.randn(8, 16)
    expected = (plain := mlp())(x)
    model = ModelParallel(plain, plan)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with simdevices.record() as trace:
            assert_same(each(x), expected)
        assert trace.copies["sim:3", "sim:2"] == 2
        assert (each.microbatches, each.plan) == (2, plan)
    assert "replicas=2, microbatches=2" in repr(model)
    model.microbatches = 1
    assert model.microbatches == 1


@pytest.mark.parametrize("rows", [16, pytest.param(13, marks=pytest.mark.sweep)])
def test_a_compiled_step_is_right_and_still_overlaps(rows):
    def step(model):
        model.zero_grad()
        model(x).square().mean().backward()

    x, (model, twin) = (
        torch.randn(rows, 16, device="sim:0"),
        twins(mlp(2), {"0": 0, "1": 1}, replicas=2, microbatches=2),
    )
    compiled, speeds = abreast.compile(step, backend="eager"), []
    for run in (step, *[compiled] * WARM_UP, compiled):
        with simdevices.record() as trace:
            run(model)
        speeds.append(speed_up(trace.events))
    step(twin.to("sim:0"))
    assert_same_state(model, twin)
    assert speeds[-1] == speeds[0] > 2


def test_a_laptop_can_try_them():
    check(mlp(), torch.randn(5, 16), plan={"": "cpu"}, replicas=2, microbatches=2)


def test_a_model_with_an_attribute_of_that_name_keeps_it():
    assert abreast.ModelParallel(Net(None, replicas="own"), APART, replicas=2).replicas == "own"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 0}, "replicas is a whole number from 1 up, or 'auto', but got 0"),
        ({"plan": APART, "replicas": 3}, "replicas=3 needs 6 devices besides the plan's"),
        ({"replicas": 2, "statistics": "microbatch"}, "Leave out one of statistics and replicas=2"),
        ({"plan": Plan({"": 0}, replica_devices=[[0], [1]]), "statistics": "microbatch"}, "Leave out statistics"),
        ({"plan": Plan({"": 0}, replica_devices=[[0], [9]])}, "puts a replica where it cannot run"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ModelParallel(Net(None), **options)


def test_members_that_end_on_different_stages_give_one_tensor():
    members = [Net(lambda m, x: (m.a if m.b.bias[0] > 0 else m.c)(x)) for _ in range(2)]
    for member, value in zip(members, (1, -1), strict=True):
        torch.nn.init.constant_(member.b.bias, value)
    x = torch.randn(5, 4)
    expected = torch.stack([member(x) for member in members])
    assert_same(abreast.ModelParallel(abreast.Ensemble(members, fuse=False), APART)(x), expected)
