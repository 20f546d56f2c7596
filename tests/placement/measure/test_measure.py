"""Predicted peaks against those of the simulated devices, and what measuring leaves behind."""

import copy
import gc
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from video_model import VideoClassifier

import abreast

import simdevices
from helpers.placement import TARGETS, Net, classify, mlp, on_four_small_devices, peaks, train
from helpers.twins import assert_same, assert_same_state, sim


def assert_predicted(plan, measured):
    assert {device: plan.peak_bytes[device] for device in plan.devices} == pytest.approx(
        {device: measured[str(device)] for device in plan.devices}, rel=0.1
    )


@pytest.mark.parametrize(("make", "batch", "loss"), TARGETS.values(), ids=TARGETS)
def test_too_big_for_one_device_trains_on_four(make, batch, loss, float64):
    model, twin, losses, expected, _, spread = on_four_small_devices(make, batch, loss)
    assert_same(losses, expected)
    assert_same_state(model, twin)
    assert_predicted(model.plan, spread)


class Stack(nn.Module):
    def __init__(self, make, run=lambda layer, x: layer(x), layers=4):
        super().__init__()
        self.layers, self.run = nn.ModuleList(make() for _ in range(layers)), run

    def forward(self, x):
        for layer in self.layers:
            x = self.run(layer, x)
        return x.flatten(1)[:, :4].float()


def wide():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 64))


def lora():
    model = Stack(wide).requires_grad_(False)
    for layer in model.layers:
        layer.append(nn.Sequential(nn.Linear(64, 2), nn.Linear(2, 64)))
    return model.bfloat16()


def with_a_branch(layer, x):
    return layer(x) if x.abs().sum() > 0 else x


def row_by_row(layer, x):
    return torch.stack([with_a_branch(layer, row) for row in x])


WORKLOADS = {
    "weights": (lambda: mlp(4, 256), [2, 256], {}),
    "momentum": (lambda: mlp(4, 256), [2, 256], {"optimizer": partial(torch.optim.SGD, lr=0.1, momentum=0.9)}),
    "fused": (lambda: mlp(4, 256), [2, 256], {"optimizer": partial(torch.optim.AdamW, fused=True, amsgrad=True)}),
    "one at a time": (lambda: mlp(8, 256), [2, 256], {"optimizer": partial(torch.optim.Adam, foreach=False)}),
    "adafactor": (lambda: mlp(4, 256), [2, 256], {"optimizer": partial(torch.optim.Adafactor, foreach=False)}),
    "dropout": (lambda: Stack(wide), [512, 64], {}),
    "autocast": (lambda: Stack(wide), [512, 64], {"autocast": True}),
    "lora": (lora, [512, 64], {"dtype": torch.bfloat16}),
    "attention": (lambda: Stack(lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)), [8, 64, 32], {}),
    "lstm": (lambda: Stack(lambda: nn.LSTM(32, 32, batch_first=True), lambda f, x: f(x)[0]), [64, 12, 32], {}),
    "checkpoint": (lambda: Stack(wide, partial(checkpoint, use_reentrant=False), 8), [512, 64], {}),
    "data-dependent": (lambda: Stack(wide, with_a_branch), [512, 64], {}),
    "data-dependent loop": (lambda: Stack(wide, row_by_row, 2), [12, 128, 64], {}),
    "recomputed": (lambda: Stack(wide, layers=12), [512, 64], {"recompute": True, "memory": "7 MB"}),
}


@pytest.mark.parametrize(("make", "shape", "options"), WORKLOADS.values(), ids=WORKLOADS)
def test_predicted_peaks_are_within_a_tenth(make, shape, options):
    plain, options = make(), dict(options)
    autocast = partial(torch.autocast, "sim", torch.bfloat16, options.pop("autocast", False))
    x = torch.randn(shape, dtype=options.pop("dtype", None))
    with autocast():
        plan = abreast.plan(plain, x, devices=sim(2), **options)

    def loss(model):
        with autocast():
            return classify(model, x)

    with peaks() as measured:
        train(abreast.ModelParallel(plain, plan), loss, optimizer=options.get("optimizer", torch.optim.Adam), passes=2)
    assert len(plan.devices) == 2
    assert bool(plan.recompute) == ("recompute" in options)
    assert_predicted(plan, measured)


class Dropping(Stack):
    """Skips each layer by chance, as LayerDrop does."""

    def __init__(self, skips):
        super().__init__(wide, lambda layer, x: x if skips() else layer(x), layers=6)


SKIPS = {
    "torch": lambda: torch.rand([]) < 0.5,
    "python": lambda: random.random() > 0.5,
    "numpy": lambda: np.random.uniform(0, 1) < 0.5,
}


@pytest.mark.parametrize("skips", SKIPS.values(), ids=SKIPS)
def test_layers_that_chance_may_skip_are_all_budgeted_for(skips):
    random.seed(0)
    np.random.seed(0)
    x, options = torch.randn(512, 64), {"devices": sim(2)}
    plan, expected = (abreast.plan(Dropping(each), x, **options) for each in (skips, lambda: False))
    assert plan.placement == expected.placement
    assert plan.peak_bytes == pytest.approx(expected.peak_bytes, rel=0.02)


def test_a_model_that_no_device_can_measure_is_measured_with_the_devices_kernels():
    def layer():
        return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, dropout=0)

    plain, x = Stack(layer, with_a_branch), torch.randn(8, 64, 32)
    gc.disable()
    try:
        with peaks(500_000) as measuring:
            before = simdevices.memory_allocated(0)
            plan = abreast.plan(plain, x, devices=sim(2), memory="1 GB")
            assert simdevices.memory_allocated(0) == before
    finally:
        gc.enable()
    assert measuring["sim:0"] > 300_000  # It tried there first.
    with peaks() as measured:
        train(abreast.ModelParallel(plain, plan), lambda model: classify(model, x), passes=2)
    assert_predicted(plan, measured)


def test_what_grows_with_the_square_of_the_batch_is_scaled_so():
    def pairs(is_branching):
        return Net(lambda m, x: (with_a_branch(m.a, x) if is_branching else m.a(x)) @ m.b(x).T)

    scaled, exact = (abreast.plan(pairs(each), torch.randn(400, 4), devices=[0]) for each in (True, False))
    assert scaled.peak_bytes == pytest.approx(exact.peak_bytes, rel=0.1)


def test_a_dry_run_knows_the_shapes_of_kernels_that_only_cuda_has():
    def forward(m, x):
        gates = m.a(x).repeat(1, 3)
        state, workspace = torch.ops.aten._thnn_fused_gru_cell(gates, gates, x)
        image = torch.cudnn_grid_sampler(state.view(8, 4, 1, 1), m.b(x).view(8, 1, 2, 2))
        assert (state.shape, workspace.shape, image.shape) == ((8, 4), (8, 20), (8, 4, 1, 2))
        return image

    plan = abreast.plan(Net(forward).to("meta"), torch.empty(8, 4, device="meta"), memory={"cuda:0": "1GB"})
    assert str(plan).startswith("Plan for training")


def test_a_dry_run_allocates_nothing_and_a_frozen_model_is_planned_for_inference():
    model, x = mlp(8, 512).to("meta"), torch.empty(10**7, 512, device="meta")
    with simdevices.record() as trace:
        training = abreast.plan(model, x, devices=[0], memory="1 TB")
    assert not [event for event in trace.events if event.nbytes > 2**16]
    inference = abreast.plan(model.requires_grad_(False), x, devices=[0], memory="1 TB")
    assert inference.peak_bytes[0] == pytest.approx(4 * x.nbytes, rel=0.01)
    assert training.peak_bytes[0] > 2 * inference.peak_bytes[0]
    assert str(inference).startswith("Plan for running")


def test_a_dry_run_follows_masks_and_lengths():
    def forward(m, x, lengths):
        keep = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        return m.a(x[keep]).sum() if not keep.all() and max(lengths.tolist()) > 1 else m.b(x)

    model, x = Net(forward).to("meta"), torch.empty(2, 1000, 4, device="meta")
    short, long = (abreast.plan(model, (x, torch.tensor([n, 2])), devices=[0]).peak_bytes[0] for n in (10, 900))
    assert long > short + 890 * 16


def test_a_named_method_is_measured():
    model = Net(lambda m, x: m.a(x))
    model.repeated = lambda x: m.b(x.repeat(100, 1)) if (m := model) else None
    forward, repeated, child = (
        abreast.plan(model, torch.ones(50, 4), devices=[0], method=method)
        for method in ("forward", "repeated", "b.forward")
    )
    assert repeated.peak_bytes[0] > 5 * forward.peak_bytes[0]
    assert "Net.b([50, 4])" in str(child)


def meddle(m, x, cache, branch):
    m.calls += 1
    m.history.append(x)
    m.table = m.a(x)
    m.total += 1
    m.count = m.count + 1
    m.plain.add_(1)
    m.b.weight.data.mul_(2)
    cache.keys = [*cache.keys, x.add_(1)]
    noise = random.random() + np.random.rand() + torch.rand(1, generator=m.generator) + torch.rand(1) + m.numpy.random()
    y = F.dropout(m.norm(m.b(x))) * noise.to(x.device)
    if branch and y.sum().item() > 0:
        y = -y
    y.sum().backward(retain_graph=True)
    m.optimizer.step()
    return y


class Cache:
    keys = ()


@pytest.mark.parametrize("branch", [False, True], ids=["dry", "real"])
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_measuring_leaves_no_mark(device, branch):
    buffers = {"total": nn.Buffer(torch.zeros(1)), "count": nn.Buffer(torch.zeros(1))}
    model = Net(meddle, calls=0, history=[], plain=torch.zeros(1), norm=nn.BatchNorm1d(4), **buffers)
    model.generator, model.optimizer = torch.Generator(), torch.optim.Adam(model.parameters())
    model.numpy, model.b.bias.grad = np.random.default_rng(0), torch.ones(4)
    twin, x, cache, fired = copy.deepcopy(model), torch.zeros(8, 4), Cache(), []
    twin.b.bias.grad = torch.ones(4)
    model.b.register_forward_hook(lambda *_: fired.append("module"))
    model.b.weight.register_hook(lambda _: fired.append("tensor"))

    def random_state():
        generators = torch.get_rng_state(), simdevices.get_rng_state(0), model.generator.get_state()
        return [state.tolist() for state in generators], random.getstate(), np.random.get_state()[1].tolist()

    before, attributes = random_state(), [dict(vars(module)) for module in model.modules()]
    abreast.plan(model, (x, cache, branch), devices=[device])
    assert random_state() == before
    assert [vars(module).keys() for module in model.modules()] == [each.keys() for each in attributes]
    assert_same_state(model, twin, 0)
    assert (model.calls, model.history, vars(cache), fired, model.optimizer.state) == (0, [], {}, [], {})
    assert model.numpy.random() == twin.numpy.random()
    assert not x.any()
    assert not model.plain.any()
    assert len(model.b._forward_hooks) == 1


def test_a_model_that_needs_its_hooks_or_its_batch_size_is_measured():
    hooked = Net(lambda m, x: m.b(x) + m.seen.pop(), seen=[])
    hooked.b.register_forward_hook(lambda _, args, y: hooked.seen.append(y))
    rigid = Net(lambda m, rows, x: m.a(x.view(rows, 4)) if x.sum() > 0 else x)
    assert abreast.plan(hooked, torch.ones(9, 4), devices=[0]).peak_bytes[0] > 0
    assert abreast.plan(rigid, (9, torch.ones(9, 4)), devices=[0]).peak_bytes[0] > 0


def test_what_cannot_be_measured_says_why():
    x = torch.ones(9, 4)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        abreast.plan(Net(lambda m, x: m.a(x[:, :3])), x)
    with pytest.raises(ValueError, match=r"on 'meta'.*Load its weights"):
        abreast.plan(Net(lambda m, x: m.a(x).sum().item()).to("meta"), x)
    with pytest.raises(ValueError, match="lazy parameter 'weight'"):
        abreast.plan(nn.LazyLinear(3), x)
    model = Net(lambda m, x: m.a(x))
    with pytest.raises(TypeError, match="from the parameters that it is given"):
        abreast.plan(model, x, optimizer=lambda _: torch.optim.Adam(model.parameters()))


@pytest.mark.parametrize("shape", [(10, 16), (1, 160)], ids=["ten clips", "one clip that alone is too big"])
def test_the_18_gb_model_fits_four_12_gb_devices_that_this_machine_lacks(shape):
    with torch.device("meta"):
        model, clips = VideoClassifier(), torch.empty(*shape, 3, 299, 299)
    plan = abreast.plan(model, clips, memory={f"cuda:{i}": "12GB" for i in range(4)})
    assert len(plan.devices) == 4
    assert max(plan.peak_bytes.values()) <= 10.8e9
    assert 17e9 < sum(plan.peak_bytes.values()) < 20e9
    assert plan.placement["trunk.Conv2d_1a_3x3"] != plan.placement["trunk.Mixed_7a"]
