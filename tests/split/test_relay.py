"""Parameters and gradients pass from device to device on side streams, and the host's uploads overlap."""

import copy
from collections import Counter

import pytest
import torch
from simstreams import Streams
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from abreast._split import buckets, relay

import simdevices
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(relay, "PART", 1024)
    monkeypatch.setattr(relay, "LEAST", 1)
    monkeypatch.setattr(buckets, "_SMALLEST", 1)


class Deep(nn.Sequential):
    def __init__(self, between=lambda model, x: x):
        super().__init__(*(nn.Linear(16, 16) for _ in range(8)))
        self.between = between

    def forward(self, x):
        for index, layer in enumerate(self):
            x = layer(self.between(self, x) if index == 4 else x).tanh()
        return x


def logged_step(module, devices=4, differentiate=lambda model, y: probe(y).backward(), **options):
    twin, x = copy.deepcopy(module), torch.randn(8, 16)
    model = abreast.DataParallel(module, sim(devices), **options)
    with Streams() as streams:
        ours = differentiate(model, model(x))
    assert_same(ours, differentiate(twin, twin(x)))
    assert_same_state(model, twin)
    return streams


def writes_weights(model, x):
    model[6].weight.data.mul_(2)
    with torch.no_grad():
        model[7].bias.add_(1)
    model[0].bias.data.add_(1)
    return x


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(
    "between", [lambda model, x: x, writes_weights, lambda model, x: x[4:], lambda _, x: x.detach()]
)
def test_no_stream_races(between, shard):
    streams = logged_step(Deep(between), shard=shard)
    assert any(step.op == "copy" and step.holds[0][1] for step in streams.steps)
    assert streams.faults() == []


def second_order(model, y):
    probe([grad.square() for grad in torch.autograd.grad(probe(y), model.parameters(), create_graph=True)]).backward()


def in_anomaly_mode(model, y):
    with torch.autograd.set_detect_anomaly(True):
        probe(y).backward()


@pytest.mark.parametrize(
    "differentiate",
    [second_order, in_anomaly_mode, lambda model, y: torch.autograd.grad(probe(y), [*model.parameters()][5:11:5])],
)
def test_other_kinds_of_backward(differentiate):
    assert logged_step(Deep(), 3, differentiate).faults() == []


def test_batched_gradients():
    twin, x, seeds = Deep(), torch.randn(8, 16), torch.randn(2, 8, 16)
    grads = [
        torch.autograd.grad(each(x).cpu(), list(each.parameters()), seeds, is_grads_batched=True)
        for each in (abreast.DataParallel(copy.deepcopy(twin), sim(3)), twin)
    ]
    assert_same(*grads)


@pytest.mark.parametrize("fault", ["races", "another stream may reuse"])
def test_the_check_finds_what_is_left_out(fault, monkeypatch):
    if fault == "races":
        monkeypatch.setattr(relay, "wait_for_sums", lambda device: None)
    else:
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    assert any(fault in each for each in logged_step(Deep()).faults())


@pytest.mark.parametrize("least", [1, 2**20])
def test_no_device_moves_more_than_four_times_the_model(least, monkeypatch):
    monkeypatch.setattr(relay, "LEAST", least)
    model, x = abreast.DataParallel(Deep(), sim(8), gather=False), torch.randn(8, 16)
    model(x).sum().backward()  # It tests the links.
    with simdevices.record() as trace:
        model(x).sum().backward()
    moved = Counter()
    for link, nbytes in trace.copied_bytes.items():
        moved.update(dict.fromkeys(link, nbytes))
    assert max(moved.values()) <= 4.1 * sum(p.nbytes for p in model.parameters())


def test_gradients_leave_while_backward_goes_on():
    with torch.autograd.set_multithreading_enabled(False):
        steps = logged_step(Deep()).steps
    products = [at for at, step in enumerate(steps) if step.op == "mm"]
    during = steps[products[0] : products[-1]]
    copies = [step for step in during if step.op == "copy"]
    assert sum(step.nbytes for step in copies) == 3 * 7 * 17 * 16 * 8  # Three links, and all layers but the first.
    assert all(number for step in copies for _, number in step.holds)
    assert not any(step.op == "wait" and step.holds[0][1] == 0 for step in during)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.blocking = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default:
            self.blocking.append(not kwargs.get("non_blocking"))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("pinned", [False, True])
def test_all_uploads_begin_before_the_host_waits(pinned):
    x = torch.randn(8, 3).pin_memory() if pinned else torch.randn(8, 3)
    with simdevices.record() as trace, Calls() as calls:
        split = abreast.split(x, sim(4))
    assert calls.blocking == [False] * 4
    assert [event.op for event in trace.events] == ["copy"] * 4 + ["synchronize"] * 4 * pinned
    assert_same(abreast.gather(split), x)
