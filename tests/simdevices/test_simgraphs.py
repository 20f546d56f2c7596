"""Checks that the simulated graphs have the traps of CUDA's."""

import pytest
import simgraphs
import torch

import simdevices


def captured(function, pool=None):
    graph = simgraphs.CUDAGraph()
    with simgraphs.graph(graph, pool, torch.Stream("sim:0")):
        return graph, function()


def test_a_capture_runs_nothing_and_a_replay_uses_its_addresses():
    x = torch.ones(2, device="sim")
    old, (graph, y) = x.data, captured(lambda: x.add_(1) * 2)
    assert x.tolist() == [1, 1] and y.isnan().all()
    x.data = torch.zeros(2, device="sim")
    graph.replay()
    assert (x.tolist(), old.tolist(), y.tolist()) == ([0, 0], [2, 2], [4, 4])


def test_the_cpu_and_other_devices_are_left_out():
    count, other, x = torch.zeros(()), torch.zeros((), device="sim:1"), torch.ones((), device="sim")
    graph, (y, _) = captured(lambda: (x * count.add_(3), other.add_(1)))
    count.fill_(5)
    graph.replay()
    assert (count.item(), other.item(), y.item()) == (5, 1, 3)


def test_each_replay_draws_what_eager_code_would():
    graph, y = captured(lambda: torch.rand(3, device="sim"))
    drawn = [graph.replay() or y.tolist() for _ in range(2)]
    torch.manual_seed(0)
    assert drawn == [torch.rand(3, device="sim").tolist() for _ in range(2)]


def test_a_replay_overwrites_its_pool():
    first, y = captured(lambda: torch.ones(2, device="sim"))
    second, _ = captured(lambda: torch.ones(2, device="sim"), first.pool())
    first.replay()
    second.replay()
    assert y.isnan().all()


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0]])
def test_waiting_spoils_the_capture(wait):
    x = torch.ones(1, device="sim")
    before = simdevices.current_stream()
    try:
        with pytest.raises(RuntimeError, match="previous error during capture"):
            captured(lambda: wait(x))
        assert simgraphs.stuck and simdevices.current_stream().stream_id != 0
        captured(x.zero_)
    finally:
        simdevices.set_stream(before)  # A failed capture leaves its stream current.
    assert not simgraphs.stuck
