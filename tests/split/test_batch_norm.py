"""BatchNorm on the kernels that GPUs have for it, and on those that every device has, against the stock layer."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import _torch

import simdevices
from helpers.parallel import check, same_steps
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True, params=[True, False], ids=["SyncBatchNorm's kernels", "stock kernels"])
def has_kernels(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(_torch, "has_kernels", lambda operators, device: False)
    return request.param


def network(**options):
    norm = nn.BatchNorm2d(4, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter).data[0] = 0
    return nn.Sequential(nn.Conv2d(3, 4, 1), norm, nn.Tanh())


def fused_kernels(trace):
    return [event.op.partition("batch_norm_")[2] for event in trace.events if event.op.startswith("simdevices::")]


def test_the_kernels_and_copies_of_a_layer_on_eight_devices(has_kernels):
    layer = nn.BatchNorm2d(4)
    model = abreast.DataParallel(layer, sim(8), gather=False)
    x, grad = (abreast.split(torch.randn(16, 4, 3, 3), sim(8)).requires_grad_() for _ in range(2))
    model(x)  # It tests the links.
    with simdevices.record() as trace:
        torch.autograd.grad(model(x), [x, *layer.parameters()], grad)
    assert trace.ops.total() <= (64 if has_kernels else 78) and trace.copies.total() == 28, trace
    assert len(fused_kernels(trace)) == (4 * 8 + 1) * has_kernels


def test_no_copy_queues_behind_the_home_devices_rows():
    model = abreast.DataParallel(nn.BatchNorm1d(4), sim(3), gather=False)
    x, grad = (abreast.split(torch.randn(60, 4), sim(3)).requires_grad_() for _ in range(2))
    y = model(x)
    with simdevices.record() as trace:
        torch.autograd.grad(y, x, grad)
    sent = [at for at, event in enumerate(trace.events) if event.op == "copy" and event.source == "sim:0"]
    assert sent == [sent[0], sent[0] + 1]


@pytest.mark.parametrize("device", sim(2))
def test_backward_runs_on_the_streams_that_forward_did(device):
    model, stream = abreast.DataParallel(network(), sim(2), gather=False), torch.Stream(device)
    with stream:
        y = model(torch.randn(6, 3, 2, 2)).sum()
    with simdevices.record() as trace:
        y.backward()
    kernels = [event for event in trace.events if event.device == device and event.op != "copy"]
    assert {event.stream for event in kernels if event.nbytes > 8 * 3 * 4 * 2 * 2} == {stream.stream_id}


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


def test_a_layer_that_gets_no_gradient_gives_none():
    same_steps(Around(lambda norm, x: Stop.apply(norm(x)) + x), torch.randn(7, 4, requires_grad=True))


@pytest.mark.parametrize("rows", [6, 7, 2])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}])
def test_it_is_the_stock_layer(options, rows, has_kernels):
    run = check(network(**options), torch.randn(rows, 3, 2, 5, requires_grad=True), devices=3, spread=None)
    assert ("backward_elemt" in fused_kernels(run.trace)) == has_kernels


class Around(nn.BatchNorm1d):
    def __init__(self, run):
        super().__init__(4)
        self.run = run

    def forward(self, x):
        return self.run(super().forward, x)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        lambda norm, x: norm(x.mT).relu_(),
        lambda norm, x: norm(x.flatten(0, 1))[:2],
        lambda norm, x: norm(x.permute(1, 2, 0)),
        lambda norm, x: checkpoint(lambda x: norm(x.mT).sin(), x, use_reentrant=False),
    ],
    ids=["transposed", "a few rows", "split along time", "checkpoint"],
)
def test_layouts_and_uses(run, needs_gradient):
    same_steps(Around(run), torch.randn(7, 3, 4, requires_grad=needs_gradient))


def test_channels_last_stays_so():
    x = torch.randn(6, 3, 2, 5).contiguous(memory_format=torch.channels_last)
    model = check(network(), x, devices=3).model
    assert model(x).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("affine", [False, True])
def test_second_and_batched_derivatives(affine):
    twin, x = network(affine=affine), torch.randn(7, 3, 2, 2, requires_grad=True)
    model, seeds, results = abreast.DataParallel(copy.deepcopy(twin), sim(3)), torch.randn(2, 7, 4, 2, 2), []
    for each in (model, twin):
        y = each(x).cpu()
        results.append(torch.autograd.grad(y, x, seeds, is_grads_batched=True, retain_graph=True))
        probe(
            [g.square() for g in torch.autograd.grad(probe(y), [x, *each.parameters()], create_graph=True)]
        ).backward()
    assert_same(*results)
    assert_same_state(model, twin)


@pytest.mark.parametrize("state", [torch.float32, torch.float16])
def test_halves_have_statistics_in_full_precision(state):
    """Each device has more values of a channel than a half can count."""
    twin, x = nn.BatchNorm1d(2), torch.randn(2, 2, 70_000).add(3).half()
    model = abreast.DataParallel(copy.deepcopy(twin).to(state), sim(2))
    given, exact = x.clone().requires_grad_(), x.double().requires_grad_()
    y, expected = model(given), twin(exact)
    y.backward(x.sin().to(y.device) / 64)
    expected.backward(x.sin().double() / 64)
    assert y.dtype == given.grad.dtype == torch.float16
    ours = y, given.grad * 64, model.weight.grad, model.running_mean, model.running_var
    theirs = expected, exact.grad * 64, twin.weight.grad, twin.running_mean, twin.running_var
    assert_same([each.double() for each in ours], list(theirs), torch.finfo(torch.float16).eps)
