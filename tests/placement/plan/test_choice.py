"""`replicas="auto"` and `replicas=n`: what the planner chooses, what it says of that, and whether it is so."""

import copy
import json
import re
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast._placement.plan.machine import Speeds

import simdevices
from benchmarks.placement_replay import replayed_seconds
from helpers.placement import Net, Product, mlp
from helpers.twins import assert_same, assert_same_state, assert_spread, sim

CARDS = {f"cuda:{index}": "12GB" for index in range(4)}
#: With these, the tests' small models have the proportions of large ones.
SLOW = {"flops": 1e9, "memory": 1e10, "link": 1e9, "kernels": 1e9}


def sketched(make, *shape, memory=CARDS, replicas="auto", **options):
    with torch.device("meta"):
        return abreast.plan(make(), torch.empty(shape), memory=memory, replicas=replicas, **options)


def shape_of(plan):
    return plan.replicas, len(plan.devices), plan.microbatches


def normed(layers=4, width=64):
    return nn.Sequential(*(x for _ in range(layers) for x in (nn.Conv2d(width, width, 3), nn.BatchNorm2d(width))))


class Recurrent(nn.Linear):
    def forward(self, steps):
        state = torch.zeros_like(steps[:, 0])
        for x in steps.unbind(1):
            state = F.linear(x + state, self.weight, self.bias).tanh()
        return state


def test_batch_norm_gets_replicas_and_the_plan_says_why():
    plan = sketched(lambda: normed().append(nn.AdaptiveAvgPool2d(1)), 64, 64, 128, 128)
    assert shape_of(plan) == (4, 1, 1)
    chosen, predicted, runner_up, meetings, assumed = str(plan).splitlines()[6:]
    assert chosen == "Chosen: 4 replicas of 1 stage"
    assert re.fullmatch(rf"Predicted: [\d.]+ ms a step, {plan.speed_up:.2f}x one device", predicted)
    assert runner_up.startswith("Runner-up: 3 replicas of 1 stage (")
    assert meetings.endswith("batch_norm from 1 to 7 (4 times)")
    assert assumed == "Assumed: 10 TFLOP/s, memory at 400 GB/s, links at 25 GB/s, 100,000 kernels/s"


def test_heavy_weights_get_a_pipeline_unless_the_links_are_fast():
    plan = sketched(lambda: mlp(8, 4096), 4096, 4096)
    assert shape_of(plan)[:2] == (1, 4)
    assert plan.microbatches > 4
    assert len(sketched(lambda: mlp(8, 4096), 4096, 4096, speeds={"link": 900e9}).devices) == 1
    assert sketched(lambda: mlp(8, 4096), 4096, 4096, microbatches=5).microbatches == 5


def test_a_small_model_stays_on_one_device_and_its_file_is_version_1():
    plan = sketched(mlp, 32, 16)
    assert (plan.all_devices, plan.microbatches, plan.speed_up) == ([torch.device("cuda:0")], 1, 1)
    assert json.loads(plan.to_json())["version"] == 1
    assert abreast.Plan.from_json(plan.to_json()) == plan


@pytest.mark.sweep
def test_recomputation_is_chosen_where_it_is_faster_than_the_stages_that_would_fit():
    def make():
        return nn.Sequential(
            *(nn.Sequential(normed(2), nn.GELU(), nn.GELU()) for _ in range(4)), nn.AdaptiveAvgPool2d(1)
        )

    roomy = sketched(make, 64, 64, 128, 128)
    plan = sketched(make, 64, 64, 128, 128, memory=dict.fromkeys(CARDS, 0.9 * max(roomy.peak_bytes.values())))
    assert (roomy.recompute, shape_of(roomy)[0], shape_of(plan)[0]) == ((), 4, 4)
    assert plan.recompute
    assert plan.speed_up < roomy.speed_up


def test_a_large_layer_that_gets_one_row_at_a_time_is_cut_for_speed():
    plan = sketched(lambda: Recurrent(16384, 16384), 1, 8, 16384)
    assert list(plan.cuts) == ["weight"]
    assert plan.speed_up > 3


def test_a_loss_at_the_end_is_no_meeting_point_but_a_function_between_layers_is():
    def meetings(forward):
        plan = abreast.plan(Net(forward), torch.randn(8, 4), devices=sim(2), microbatches=2)
        return re.findall("overlap: (.*)", str(plan))

    assert meetings(lambda m, x: m.b(m.a(x)).square().mean()) == []
    assert meetings(lambda m, x: m.b(Product.apply(m.a(x), x))) == ["Product in forward"]


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (lambda: mlp(8, 64), [256, 64], {"microbatches": 8}),
        (lambda: mlp(8, 64), [255, 64], {"replicas": 2, "microbatches": 2}),
        (lambda: normed(2, 16), [10, 16, 16, 16], {"replicas": 4}),
        (lambda: normed(4, 16), [8, 16, 16, 16], {"microbatches": 2}),
        (lambda: Recurrent(256, 256), [1, 8, 256], {"replicas": "auto"}),
    ],
    ids=["pipeline", "both", "uneven replicas", "meetings", "cut"],
)
def test_the_predicted_time_is_that_of_the_replayed_step(make, shape, options):
    plain, x = make(), torch.randn(shape, device="sim:0")
    plan = abreast.plan(plain, x, devices=sim(4), speeds=SLOW, optimizer=None, **options)
    model = abreast.ModelParallel(plain, plan)
    model(x)
    with simdevices.record() as trace:
        model(x).mean().backward()
    assert len(plan.all_devices) == 4
    assert plan._timing.step_ns / 1e9 == pytest.approx(
        replayed_seconds(trace.events, **asdict(Speeds(**SLOW))), rel=0.1
    )


def test_the_wrapper_runs_the_choice_with_one_devices_answer(float64):
    twin, x = normed(2, 16), torch.randn(8, 16, 16, 16)
    model = abreast.ModelParallel(copy.deepcopy(twin), devices=sim(4), replicas="auto", speeds=SLOW)
    with simdevices.record() as trace:
        (result := model(x)).sin().sum().backward()
    (expected := twin(x)).sin().sum().backward()
    assert_same(result, expected)
    assert_same_state(model, twin)
    assert_spread(trace, sim(4))


class ByAddress(torch.autograd.Function):
    """It may ask for a tensor's memory, so it is given the gathered batch."""

    forward = staticmethod(lambda ctx, x: x * 2 if len(x) else x.data_ptr())
    backward = staticmethod(lambda ctx, grad: grad * 2)


def test_measuring_in_pieces_leaves_the_slow_paths_to_the_real_call():
    model = abreast.ModelParallel(Net(lambda m, x: ByAddress.apply(m.a(x))), devices=sim(2), replicas=2)
    with pytest.warns(abreast.SlowPathWarning, match="ByAddress"), abreast.explain() as report:
        model(torch.randn(2**14, 4))
    assert [(each.operator, each.count) for each in report.fallbacks] == [("ByAddress", 1)]


def test_a_model_that_fails_on_pieces_of_its_batch_keeps_it_whole():
    def forward(m, x):
        assert "Split" not in type(x).__name__, "unknown tensor"
        return m.a(x)

    with pytest.warns(abreast.SlowPathWarning, match="no replicas and no micro-batches.*unknown tensor"):
        plan = abreast.plan(Net(forward), torch.randn(64, 4), devices=sim(2), replicas="auto", speeds=SLOW)
    assert (plan.replicas, plan.microbatches) == (1, 1)
    with pytest.raises(AssertionError, match="unknown tensor"):
        abreast.plan(Net(forward), torch.randn(64, 4), devices=sim(2), replicas=2)


@pytest.mark.parametrize(
    ("devices", "replicas", "grid"),
    [
        (["cpu"], 2, [["cpu"], ["cpu"]]),
        ([0, 0], 2, [["sim:0"], ["sim:0"]]),
        ([0, 1, 2, 3, 4, "cpu"], 2, [["sim:0", "sim:1"], ["sim:2", "sim:3"]]),
        (["cpu"], "auto", [["cpu"]]),
    ],
)
def test_devices_are_dealt_to_the_replicas(devices, replicas, grid):
    plan = abreast.plan(mlp(4, 256), torch.randn(2048, 256), devices=devices, replicas=replicas)
    assert [list(map(str, row)) for row in plan.replica_devices] == grid


def test_the_first_replica_gets_the_device_with_room_for_the_optimizer():
    plan = sketched(lambda: mlp(8, 4096), 64, 4096, memory={"cuda:0": "2GB", "cuda:1": "4GB"}, replicas=2)
    assert (plan.replica_devices, dict(plan.cuts)) == ([[torch.device("cuda:1")], [torch.device("cuda:0")]], {})


def test_the_cpu_is_the_last_resort():
    plan = sketched(
        lambda: nn.Sequential(*(nn.LayerNorm(2**24) for _ in range(4))), 2, 2**24, memory={0: "2GB", "cpu": "9GB"}
    )
    assert [str(device) for device in plan.devices] == ["sim:0", "cpu"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 0}, "replicas is a whole number from 1 up, or 'auto', but got 0"),
        ({"replicas": "Auto"}, "but got 'Auto'"),
        ({"replicas": 3}, r"replicas=3 needs 3 devices or more.*\['sim:0', 'sim:1'\]"),
        ({"microbatches": True}, "microbatches is a whole number"),
        ({"speeds": {"links": 1e9}}, r"speeds maps some of \['flops', 'memory', 'link', 'kernels'\]"),
        ({"speeds": {"link": "25GB"}}, r"speeds\['link'\].*such as 2e\+10, but got '25GB'"),
        ({"speeds": {"flops": float("nan")}}, "but got nan"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        abreast.plan(mlp(), torch.ones(2, 16), devices=sim(2), **options)


def advice(plan, **options):
    """Each option that the error suggests in place of `options`, once it has been shown to fit."""
    with pytest.raises(torch.OutOfMemoryError, match="Each of these would fit") as caught:
        plan(**options)
    patterns = {"replicas": r"- replicas=(\d+)", "rows": r"a batch size of (\d+)", "memory": r"memory='(.*)'"}
    found = {name: match[1] for name, pattern in patterns.items() if (match := re.search(pattern, str(caught.value)))}
    for name, value in found.items():
        plan(**{**options, name: int(value) if value.isdecimal() else value})
    return list(found)


def test_when_replicas_do_not_fit_the_error_says_how_many_would():
    def plan(rows=2, **options):
        return sketched(lambda: nn.Sequential(*(nn.LayerNorm(2**20) for _ in range(4))), rows, 2**20, **options)

    assert advice(plan, devices=list(CARDS), memory="160 MB", replicas=4) == ["replicas", "memory"]


@pytest.mark.sweep
def test_when_no_choice_fits_the_error_says_what_would():
    def plan(rows=8192, **options):
        return sketched(lambda: mlp(6, 1024), rows, 1024, **options)

    assert advice(plan, devices=list(CARDS), memory="60 MB") == ["rows", "memory"]
