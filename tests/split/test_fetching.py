"""`shard=True` in one process fetches each weight for its operation, and again in backward. `-s` shows the peaks."""

import copy
import gc
import operator
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import abreast

import simdevices
from helpers.parallel import Program
from helpers.twins import assert_same, assert_same_state, probe, sim
from helpers.users import small_llama

EIGHT, WIDTH = sim(8), 192
long = partial(pytest.param, marks=pytest.mark.sweep)


class Deep(nn.Module):
    """40 layers, each of which `run(layer, x)` applies."""

    def __init__(self, run=lambda layer, x: layer(x), build=lambda: nn.Linear(WIDTH, WIDTH)):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(build() for _ in range(40))

    def forward(self, x):
        for layer in self.layers:
            x = self.run(layer, x).tanh()
        return x


def fullest_peak(build, wrap, step):
    """The most bytes that any device held in `step(model)`, those of the model included."""
    module = build()
    gc.collect(0)
    before = [torch.accelerator.memory_allocated(device) for device in EIGHT]
    for device in EIGHT:
        torch.accelerator.reset_peak_memory_stats(device)
    step(wrap(module))
    return max(map(operator.sub, map(torch.accelerator.max_memory_allocated, EIGHT), before))


def share_of_one_device(build, step):
    gc.collect()
    gc.disable()
    try:
        alone = fullest_peak(build, lambda module: module.to("sim:0"), step)
        share = fullest_peak(build, lambda module: abreast.DataParallel(module, EIGHT, shard=True), step) / alone
        print(f"The fullest device held {share:.1%} of one device's peak.")
        return share
    finally:
        gc.enable()


def training(x, context=nullcontext):
    def step(model):
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)  # `foreach` would raise one device's peak.
        for _ in range(2):
            optimizer.zero_grad()
            with context():
                y = model(x.to("sim:0"))
            getattr(y, "logits", y).float().square().mean().backward()
            optimizer.step()

    return step


def inference(x, context=torch.no_grad):
    return context()(lambda model: model(x.to("sim:0")))


def half():
    return torch.autocast("sim", torch.bfloat16)


def test_the_fullest_device_holds_a_small_share():
    x = torch.randn(16, WIDTH)
    assert share_of_one_device(Deep, training(x)) < 0.22
    assert share_of_one_device(Deep, inference(x)) < 0.35
    assert share_of_one_device(Deep, inference(x, torch.inference_mode)) < 0.35


@pytest.mark.sweep
def test_so_does_a_transformer():
    def build():
        return small_llama(hidden_size=128, intermediate_size=344, num_hidden_layers=40, vocab_size=1000)

    tokens = torch.randint(1000, (8, 8))
    assert share_of_one_device(build, training(tokens)) < 0.22
    assert share_of_one_device(build, training(tokens, half)) < 0.22
    assert share_of_one_device(build, inference(tokens)) < 0.35


def frozen():
    model = Deep().requires_grad_(False)
    model.layers[0].requires_grad_()
    return model


KINDS = {
    "frozen": frozen,
    "view": lambda: Deep(lambda layer, x: x @ layer.weight.t()),
    "computed": lambda: Deep(lambda layer, x: F.linear(x, layer.weight.flip(0))),
    "convolution": lambda: Deep(lambda layer, x: layer(x[..., None])[..., 0], lambda: nn.Conv1d(WIDTH, WIDTH, 1)),
    "rnn": lambda: Deep(lambda layer, x: layer(x[None].expand(2, -1, -1))[0][1], lambda: nn.RNN(WIDTH, WIDTH)),
    "checkpoint": lambda: Deep(lambda layer, x: checkpoint(layer, x, use_reentrant=False)),
    "reentrant": lambda: Deep(lambda layer, x: checkpoint(layer, x, use_reentrant=True)),
    "per_device": lambda: Deep(build=lambda: abreast.per_device(nn.Linear(WIDTH, WIDTH))),
    "ensemble": lambda: abreast.Ensemble([Deep(), Deep()]),
}


@pytest.mark.parametrize(
    ("kind", "context"),
    [
        ("view", half),
        *(long(kind, nullcontext) for kind in KINDS),
        # Inside an RNN or marked code, each device saves a cast of its own.
        *(long(kind, half) for kind in KINDS if kind not in ("view", "rnn", "per_device")),
    ],
)
def test_no_way_of_using_a_weight_keeps_its_copies(kind, context):
    def step(model):
        with context():
            y = model(torch.randn(8, WIDTH, requires_grad=True).to("sim:0"))
        y.sum().backward()

    if kind == "per_device" and not abreast._torch.weights._SHOWS_SAVED:
        pytest.skip("This torch cannot tell what marked code has saved.")
    assert share_of_one_device(KINDS[kind], step) < 0.3


@pytest.mark.parametrize("name", ["tied", "checkpoint", "rebound"])
def test_a_torch_that_shows_saved_tensors_only_by_unpacking_them(name, monkeypatch, float64):
    monkeypatch.setattr(abreast._torch.weights, "_SHOWS_SAVED", False)
    test_first_and_second_derivatives(name, "none", None)
    model, x = abreast.DataParallel(nn.Linear(64, 64), sim(3), shard=True), torch.randn(3, 64, requires_grad=True)
    before, y = torch.accelerator.memory_allocated(0), model(x)
    assert y.requires_grad and torch.accelerator.memory_allocated(0) - before < model.weight.nbytes / 2


def test_backward_sums_in_a_fixed_order():
    model, x = abreast.DataParallel(nn.Linear(32, 32), EIGHT, shard=True), torch.randn(64, 32)
    first, *others = (torch.autograd.grad(probe(model(x)), model.weight) for _ in range(10))
    assert_same(others, [first] * 9, 0)


def test_a_loop_over_a_small_layer_fetches_it_once():
    module = Program(lambda net, x: [x := net.a(x) for _ in range(5)])
    module.rest = nn.Linear(32, 32)
    model, x = abreast.DataParallel(module, sim(2), shard=True, gather=False), torch.randn(2, 4)
    with simdevices.record() as trace:
        model(x)
    assert [event.nbytes for event in trace.events if event.op == "copy"].count(model.a.weight.nbytes) == 1


def tied(net, x):
    return F.linear(net.c(net.b(net.a(x).sin()).sin()), net.a.weight.t()) + net.a(x)


def written(write):
    def forward(net, x):
        y = net.b(net.a(x).sin()) + F.conv1d(x[..., None], net.c.weight[..., None])[..., 0]
        for layer in (net.a, net.b, net.c):
            write(layer.weight)
        return y + net.b(net.a(x))

    return forward


def differentiated_and_written(net, x):
    (slope,) = torch.autograd.grad(net.b(net.a(x).sin()).sin().sum(), x, create_graph=True)
    net.b.weight.data.mul_(0.5)
    return slope


def after_forward_mode(net, x):
    with forward_ad.dual_level():
        shift = forward_ad.unpack_dual(net.a(forward_ad.make_dual(x.detach(), x.detach().cos()))).tangent
    return net.c(net.b(net.a(x + shift.detach()).sin()).sin())


FORWARDS = {
    "forward mode": after_forward_mode,
    "tied": tied,
    "rows": lambda net, x: torch.stack([net.b(net.a(row).sin()) for row in x]),
    "plain": lambda net, x: x @ (net.a.weight @ net.b.weight * net.c.weight),
    "checkpoint": lambda net, x: net.c(checkpoint(tied, net, x, use_reentrant=False)),
    "scaled": written(lambda weight: weight.data.mul_(0.5)),
    "rebound": written(lambda weight: setattr(weight, "data", weight.data * 0.5)),
    "differentiated": differentiated_and_written,
}
HOOKS = {
    "none": nullcontext,
    "keeping": lambda: saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
    "offloading": lambda: saved_tensors_hooks(lambda x: (x.detach().cpu(), x.device), lambda x: x[0].to(x[1])),
}


@pytest.mark.parametrize(
    ("name", "hooks"),
    [(name, hooks) for name in FORWARDS for hooks in HOOKS if hooks == "none" or name in ("tied", "scaled")],
)
def test_first_and_second_derivatives(name, hooks, float64):
    def run(model):
        x = data.clone().requires_grad_()
        with HOOKS[hooks]():
            loss = probe(model(x))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + probe(slope)).backward(retain_graph=True)
        loss.backward()
        return loss, slope, x.grad

    twin, data = Program(FORWARDS[name]).to("sim:0"), torch.randn(7, 4).to("sim:0")
    model = abreast.DataParallel(copy.deepcopy(twin), sim(2), shard=True)  # So one device has two of the weights.
    assert_same(run(model), run(twin))
    assert_same_state(model, twin)


@pytest.mark.parametrize("rows", [1, 7], ids=["its device takes no part", "all take part"])
@pytest.mark.parametrize("width", [4, 512])
def test_a_write_between_forward_and_backward(width, rows, float64):
    twin, x = nn.Linear(width, width), torch.randn(rows, width, requires_grad=True)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), shard=True)
    assert model.weight.device == torch.device("sim:2")
    y = model(x)
    model.weight.data.mul_(2)
    if width == 4:
        assert_same(torch.autograd.grad(probe(y), x), torch.autograd.grad(probe(twin(x)), x))
    else:
        with pytest.raises(RuntimeError, match="was changed between forward and backward"):
            probe(y).backward()
    y = model(x)
    with torch.no_grad():
        model.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        probe(y).backward()


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_a_copy_is_made_again_for_a_node_on_another_stream():
    def copies(stream):
        with stream:
            y = model(torch.randn(6, 4, requires_grad=True))
        with simdevices.record() as trace:
            y.sum().backward()
        return trace.copies["sim:2", "sim:0"]

    model = abreast.DataParallel(nn.Linear(4, 4, bias=False), sim(3), shard=True)
    assert copies(torch.Stream("sim:0")) == copies(nullcontext()) + 1


def test_autocast_of_an_ensemble_is_the_same_as_without_shards():
    members = [nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Linear(3, 5)) for _ in range(3)]
    x, found = torch.randn(7, 2, 5, requires_grad=True), []
    for shard in (False, True):
        with half():
            y = abreast.DataParallel(abreast.Ensemble(members), sim(3), shard=shard)(x)
        found.append((y, torch.autograd.grad(y.float().square().sum(), x)))
    assert_same(*found, 0)


def test_autocast_keeps_the_weight_that_forward_has_cast():
    def run(model):
        x = data.clone().requires_grad_()
        with half():
            y = model(x)
        with torch.no_grad():
            model.a.weight.zero_()
        y.float().square().sum().backward()
        return y, x.grad, model.a.weight.grad

    twin, data = Program(lambda net, x: net.a(net.b(net.a(x)))).to("sim:0"), torch.randn(7, 4).to("sim:0")
    found, expected = run(abreast.DataParallel(copy.deepcopy(twin), sim(3), shard=True)), run(twin)
    assert_same(found[:2], expected[:2], 0)
    assert_same(found[2], expected[2], 2**-6)  # Each device rounds its part of the sum to bfloat16.
