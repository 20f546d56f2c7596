"""Planning: the cuts, the budgets, and the advice when nothing fits."""

import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import abreast
from abreast._explain import report
from abreast._placement.plan.stages import can_fit, partition

import simdevices
from helpers.placement import mlp, peaks, train
from helpers.twins import assert_spread, sim


@settings(max_examples=150)
@given(
    units=st.lists(st.tuples(st.integers(1, 50), st.integers(1, 9), st.integers(0, 30)), min_size=1, max_size=7),
    devices=st.lists(st.tuples(st.integers(0, 25), st.sampled_from([1.0, 1.0, 0.3])), min_size=1, max_size=4),
)
def test_cuts_match_a_search_of_all_cuts(units, devices):
    (work, sizes, crossing), (budgets, speeds) = zip(*units, strict=True), zip(*devices, strict=True)

    def fits(device, first, stop):
        return sum(sizes[first:stop]) <= budgets[device]

    def slowest(cuts):
        return max(sum(work[a:b]) / speed for (a, b), speed in zip(itertools.pairwise(cuts), speeds, strict=True))

    inner = itertools.combinations_with_replacement(range(len(units) + 1), len(devices) - 1)
    every = [[0, *cuts, len(units)] for cuts in inner]
    feasible = [cuts for cuts in every if all(fits(i, *run) for i, run in enumerate(itertools.pairwise(cuts)))]
    cuts = partition(work, [0, *crossing[1:], 0], speeds, fits)
    assert can_fit(len(units), len(devices), fits) == bool(feasible) == (cuts is not None)
    if feasible:
        assert cuts in feasible
        assert slowest(cuts) <= 1.035 * min(map(slowest, feasible))


def test_among_even_cuts_the_narrowest_wins():
    assert partition([100, 1, 1, 1, 100], [0, 9, 9, 2, 9, 0], [1, 1], lambda *_: True) == [0, 3, 5]


def test_cuts_go_inside_a_child_and_even_out_the_work():
    model = abreast.ModelParallel(nn.Sequential(nn.Sequential(mlp(11)), nn.Linear(16, 16)), devices=sim(4))
    x = torch.randn(64, 16, requires_grad=True)
    with simdevices.record() as trace:
        model(x).sum().backward()
    assert_spread(trace, sim(4), limit=1.01)
    assert list(model.plan.placement)[-2:] == ["0.0.10", "1"]


def test_layers_are_ordered_by_use_and_not_by_definition():
    class Reversed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(16, 16) for _ in range(4))

        def forward(self, x):
            x = x.to(self.weights[0].dtype)
            for weight in reversed(self.weights):
                x = x @ weight.T
            return x

    plan = abreast.plan(Reversed(), torch.randn(8, 16, requires_grad=True), devices=sim(4))
    assert {name: device.index for name, device in plan.placement.items()} == {f"weights.{3 - i}": i for i in range(4)}


def test_unequal_devices_each_stay_within_their_budget():
    memory, x = {"sim:0": "150 kB", 1: 900_000, torch.device("sim:2"): "0.25 MiB"}, torch.randn(256, 16)
    model = abreast.ModelParallel(mlp(32), memory=memory)
    with peaks() as measured:
        train(model, lambda m: m(x).sum())
    for device, budget in zip(sim(3), (150_000, 900_000, 2**18), strict=True):
        assert 0 < measured[device] <= 0.9 * budget


def test_the_cpu_takes_only_what_the_accelerators_cannot():
    model, x = mlp(16), torch.randn(256, 16, device="sim:0")
    assert abreast.plan(model, x, memory={0: "1 GB", "cpu": "1 GB"}).devices == [torch.device("sim:0")]
    plan = abreast.plan(model, x, memory={0: "400 kB", "cpu": "1 GB"})
    assert [str(device) for device in plan.devices] == ["sim:0", "cpu"]
    assert 330_000 < plan.peak_bytes[0] <= 360_000


def test_memory_defaults_to_what_is_free():
    x = torch.randn(256, 16)
    with simdevices.capacity(0, simdevices.memory_allocated(0) + 200_000):
        taken = torch.empty(100_000, dtype=torch.uint8, device="sim:0")
        assert 0 < abreast.plan(mlp(16), x, devices=sim(2)).peak_bytes[0] <= 0.9 * (200_000 - taken.nbytes)
    with pytest.raises(ValueError, match="'cuda:0' is not on this machine, so its memory is unknown"):
        abreast.plan(mlp(), x, devices=["cuda:0"])


def test_each_piece_of_advice_works_when_nothing_fits():
    model, x = nn.Sequential(*(mlp(4) for _ in range(8))), torch.randn(1000, 16)
    options = {"devices": sim(2), "memory": "1 MB"}
    with pytest.raises(torch.OutOfMemoryError, match=r"It needs 2\.\d+ MB in all.*sim:0 has 1 MB") as caught:
        abreast.plan(model, x, **options)
    message = str(caught.value)
    assert "- recompute=True" in message
    assert abreast.plan(model, x, recompute=True, **options).recompute
    rows = int(re.search(r"a batch size of (\d+)", message)[1])
    abreast.plan(model, x[:rows], **options)
    abreast.plan(model, x, devices=sim(2), memory=re.search(r"memory='(.*)'", message)[1])
    with pytest.raises(torch.OutOfMemoryError):
        abreast.plan(model, x[: int(rows * 1.05)], **options)


def test_the_largest_batch_that_fits_also_accumulates_gradients():
    model, x, budget = mlp(8, 128), torch.randn(4000, 128), 2_000_000
    with pytest.raises(torch.OutOfMemoryError) as caught:
        abreast.plan(model, x, devices=sim(2), memory=budget, headroom=0)
    x = x[: int(re.search(r"a batch size of (\d+)", str(caught.value))[1])]
    with peaks(budget) as measured:
        train(abreast.ModelParallel(model, devices=sim(2), memory=budget, headroom=0), lambda m: m(x).sum(), passes=2)
    assert max(measured.values()) > 0.9 * budget


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_too_big_to_train_runs_inference_and_says_why_it_cannot_train(mode, monkeypatch):
    monkeypatch.setattr(report, "_warned", set())
    options, x = {"devices": sim(2), "memory": "400 kB"}, torch.randn(8, 128)
    model = abreast.ModelParallel(mlp(8, 128), **options)
    with peaks(400_000), mode():
        expected, plan = model(x), abreast.plan(model, x, **options)
    assert str(model.plan).startswith("Plan for running")
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)room only for inference.*No plan fits training"):
        model(x)
    with mode():
        assert torch.equal(model(x), expected)
    with pytest.warns(RuntimeWarning, match="records gradients, for which its plan has no room"):
        abreast.ModelParallel(mlp(8, 128), plan)(x)
    model.module[:7].requires_grad_(False)
    model.module[7][0].weight.requires_grad_(False)
    model(x).sum().backward()
    assert str(model.plan).startswith("Plan for training")


def test_a_device_that_cannot_report_its_free_memory(monkeypatch):
    def unsupported(device):
        raise RuntimeError("not implemented for this allocator")

    monkeypatch.setattr(torch.accelerator, "memory_reserved", unsupported)
    with pytest.raises(ValueError, match="cannot say how much memory 'sim:0' has"):
        abreast.plan(mlp(), torch.ones(1, 16), devices=[0])
    monkeypatch.setattr(simdevices, "recommended_max_memory", lambda: 5_000_000, raising=False)
    monkeypatch.setattr(simdevices, "current_allocated_memory", lambda: 1_000_000, raising=False)
    assert "of 4 MB" in str(abreast.plan(mlp(), torch.ones(1, 16), devices=[0]))


def test_a_layer_that_alone_is_too_big_is_named():
    with pytest.raises(torch.OutOfMemoryError, match=r"'1.weight' cannot be cut") as caught:
        abreast.plan(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 10**5)), torch.ones(1, 4), memory="1 MB")
    assert "batch size" not in str(caught.value)
    with pytest.raises(torch.OutOfMemoryError, match="A plain number for memory counts bytes"):
        abreast.plan(mlp(), torch.ones(1, 16), memory=12)


def test_recomputation_is_used_only_as_far_as_needed_and_where_it_saves_most():
    model, x = nn.Sequential(mlp(2), mlp(10), mlp(2), mlp(3), mlp(3), mlp(3)), torch.randn(1000, 16)
    roomy = abreast.plan(model, x, devices=[0], recompute=True)
    assert roomy.recompute == ()
    assert abreast.plan(model, x, devices=[0], recompute=True, memory=0.8 * roomy.peak_bytes[0]).recompute == ("1",)


@pytest.mark.sweep
def test_a_thousand_layers_are_dealt_evenly_to_eight_devices():
    plan = abreast.plan(mlp(1000), torch.randn(8, 16), devices=sim(8))
    assert all(124 <= list(plan.placement.values()).count(torch.device(device)) <= 126 for device in sim(8))
