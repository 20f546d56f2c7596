"""Planning: where a model is cut, within the budgets."""

import pytest
import torch
from torch import nn

import abreast

import simdevices
from helpers.placement import mlp, peaks, train
from helpers.twins import assert_spread, sim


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


def test_a_device_that_cannot_report_its_free_memory(monkeypatch):
    def unsupported(device):
        raise RuntimeError("not implemented for this allocator")

    monkeypatch.setattr(torch.accelerator, "memory_reserved", unsupported)
    with pytest.raises(ValueError, match="cannot say how much memory 'sim:0' has"):
        abreast.plan(mlp(), torch.ones(1, 16), devices=[0])
    monkeypatch.setattr(simdevices, "recommended_max_memory", lambda: 5_000_000, raising=False)
    monkeypatch.setattr(simdevices, "current_allocated_memory", lambda: 1_000_000, raising=False)
    assert "of 4 MB" in str(abreast.plan(mlp(), torch.ones(1, 16), devices=[0]))


def test_recomputation_is_used_only_as_far_as_needed_and_where_it_saves_most():
    model, x = nn.Sequential(mlp(2), mlp(10), mlp(2), mlp(3), mlp(3), mlp(3)), torch.randn(1000, 16)
    roomy = abreast.plan(model, x, devices=[0], recompute=True)
    assert roomy.recompute == ()
    assert abreast.plan(model, x, devices=[0], recompute=True, memory=0.8 * roomy.peak_bytes[0]).recompute == ("1",)


@pytest.mark.sweep
def test_a_thousand_layers_are_dealt_evenly_to_eight_devices():
    plan = abreast.plan(mlp(1000), torch.randn(8, 16), devices=sim(8))
    assert all(124 <= list(plan.placement.values()).count(torch.device(device)) <= 126 for device in sim(8))
