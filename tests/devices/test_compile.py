"""Compiled steps against eager ones, on whatever the accelerator is.

On a real GPU they meet Inductor's Triton kernels and CUDA's graphs. The simulated devices replay operators one by one
in a simulated graph, which shows only that the tests themselves work.
"""

import gc
import importlib
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import abreast
from abreast._devices import default_devices

from helpers.members import Model, mlp
from helpers.steps import WARM_UP, Twins, batch, cnn, ensemble, member_adam, slow_path_warnings
from helpers.twins import assert_same

GPU = default_devices()[-1]  # If there are several, it is not the current one.
pytestmark = [
    pytest.mark.skipif(GPU.type not in ("cuda", "sim"), reason="needs CUDA"),
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:::torch._inductor"),
]


@pytest.fixture
def launches():
    """A function that makes one step of each twin, and says whether the compiled one was a launch of a CUDA graph."""
    simulated = importlib.import_module("simgraphs").installed() if GPU.type == "sim" else nullcontext()
    with simulated:
        kind = torch.get_device_module(GPU).CUDAGraph
        with mock.patch.object(kind, "replay", autospec=True, side_effect=kind.replay) as replay:

            def step(twins):
                replay.reset_mock()
                return twins.step(*abreast.gather(batch(), GPU)) and replay.call_count == 1

            yield step


CASES = {
    "dropout": (lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2)), member_adam),
    "cnn": (cnn, partial(torch.optim.Adam, lr=0.01, eps=1e-3)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_step_is_captured_and_equals_the_eager_one(name, launches):
    make, optimizer = CASES[name]
    twins = Twins(model=ensemble(make).to(GPU), optimizer=optimizer, backend="inductor", tolerance=1e-7)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9) for run in twins.runs]
    launched, results = [], []
    for _ in range(WARM_UP + 3):
        launched.append(launches(twins))
        results.append((twins.result, twins.result.clone()))
        for scheduler in schedulers:
            scheduler.step()
    assert all(launched[WARM_UP:])
    assert_same(*zip(*results, strict=True), 0)


def test_a_graph_outlives_another_in_its_pool(launches):
    first, second = (Twins(model=ensemble(partial(mlp, 4, width, 2)).to(GPU)) for width in (8, 512))
    for twins in (first, second):
        assert [launches(twins) for _ in range(WARM_UP)][-1]
    assert launches(first) and launches(second)
    first.steps.clear()
    gc.collect()
    torch.accelerator.empty_cache()
    assert launches(second)


def test_a_capture_that_fails_leaves_torch_in_order(launches):
    def forward(self, x):
        return torch.dropout(self.f(x), 0.5, True) + torch.linalg.inv(x[:2, :2])[0]  # `inv` waits for the device.

    twins = Twins(model=Model(forward, f=nn.Linear(4, 2)).to(GPU), optimizer=partial(torch.optim.SGD, lr=0.1))
    stream = torch.accelerator.current_stream(GPU)
    with slow_path_warnings() as caught:
        assert not any(launches(twins) for _ in range(WARM_UP))
    assert any("CUDA graph" in str(warning.message) for warning in caught)
    assert torch.accelerator.current_stream(GPU) == stream
    torch.accelerator.empty_cache()
    other = Twins(model=ensemble().to(GPU))
    assert [launches(other) for _ in range(WARM_UP)][-1]
