"""A user's own CUDA graph around eager calls, on simulated ones. Nothing in it may wait for the device."""

import copy
import gc
from unittest import mock

import pytest
import simgraphs
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import _torch
from abreast._compile import capture
from abreast._kernels import choice, compositions, methods
from abreast._stacked import constants

from helpers.members import Model, mlp
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.usefixtures("float64")
DEVICE = torch.device("sim:0")


@pytest.fixture(autouse=True)
def _graphs():
    with simgraphs.installed():
        yield
    assert not simgraphs.stuck


def captured(run):
    """The graph of `run`, and its result."""
    with simgraphs.graph(graph := simgraphs.CUDAGraph()):
        return graph, run()


def normed():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))


def nested():
    return Model(lambda self, x: self.inner.subset([1])(x), inner=abreast.Ensemble([mlp(4, 2) for _ in range(2)]))


def rates(parameters):
    return abreast.optim.SGD(parameters, [0.1, 0.2, 0.3], momentum=0.5)


def stock(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.5)


@pytest.mark.filterwarnings("ignore:Some members of an Ensemble")
@pytest.mark.parametrize("make_optimizer", [rates, stock])
@pytest.mark.parametrize(("build", "subset"), [(normed, None), (normed, [2, 0]), (nested, None)])
def test_an_ensembles_step_replays_as_it_runs(build, subset, make_optimizer):
    def stepper(ensemble):
        optimizer, model = make_optimizer(ensemble.parameters()), ensemble.subset(subset) if subset else ensemble

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        step()
        return step

    ensemble, x = abreast.Ensemble([build() for _ in range(3)]).to(DEVICE), torch.randn(5, 4, device=DEVICE)
    twin = copy.deepcopy(ensemble)
    eager, (graph, _) = stepper(twin), captured(stepper(ensemble))
    for _ in range(2):
        x.normal_()
        graph.replay()
        eager()
    assert_same_state(ensemble, twin)


def test_a_constant_lives_as_long_as_a_graph_may_read_it():
    kept, dropped = (id(constants.constant((value,), DEVICE, torch.float64)) for value in (0.25, 0.75))
    captured(lambda: constants.constant((0.25,), DEVICE, torch.float64))
    constants._made.cache_clear()
    gc.collect()
    assert kept in constants._constants and dropped not in constants._constants


def test_a_gpus_method_is_checked_at_full_size_and_never_in_a_capture(monkeypatch):
    """The loop stands in for Triton's kernels, so that the simulated devices choose as a GPU does."""
    shapes = []

    def kernel(problem):
        shapes.append(problem.shape[2:])
        return problem.empty().copy_(compositions.loop(problem))

    monkeypatch.setitem(methods.METHODS, "triton", methods.Method(kernel, "sim"))
    monkeypatch.setattr(choice, "_records", {})
    x, weight = torch.randn(2, 3, 12, 11, device=DEVICE), torch.randn(2, 4, 3, 3, 3, device=DEVICE)
    captured(lambda: abreast.functional.conv2d(x, weight))
    assert shapes == []
    abreast.functional.conv2d(x, weight)
    graph, y = captured(lambda: abreast.functional.conv2d(x, weight))
    assert shapes == [(4, 10, 9)] * 3  # The check, the warm-up and the capture.
    x.normal_()
    graph.replay()
    assert_same(y, torch.stack([F.conv2d(*pair) for pair in zip(x, weight, strict=True)]))


@pytest.mark.parametrize("knew", [False, True])
def test_cudas_allocator_hears_of_a_capture_that_could_not_end(knew, monkeypatch):
    end, release = mock.Mock(side_effect=RuntimeError if knew else None), mock.Mock()
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", release, raising=False)
    abandon = _torch.abandon_capture
    monkeypatch.setattr(_torch, "abandon_capture", lambda device, pool: abandon(torch.device("cuda", 0), pool))
    monkeypatch.setattr(capture, "_unfinished", [])
    with pytest.raises(RuntimeError, match="previous error during capture"):
        capture.GraphPool(DEVICE).capture(torch.ones(1, device=DEVICE).item)
    assert len(capture._unfinished) == release.call_count == (not knew)
