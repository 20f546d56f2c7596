"""The predicted peaks of plans with replicas, micro-batches and cut weights, against those of real steps."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast

from helpers.placement import Product, UNet, gpt2, mlp, peaks
from helpers.twins import sim


def wide(layers=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(layers)))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = wide()

    def forward(self, x):
        features = F.normalize(self.body(x))
        return F.cross_entropy(features @ features.T, torch.arange(len(x), device=x.device))


class Frames(nn.Module):
    """One clip makes its own batch of frames, and then loops over them."""

    def __init__(self):
        super().__init__()
        layers = (layer for n in (3, 16, 16, 16) for layer in (nn.Conv2d(n, 16, 3), nn.BatchNorm2d(16), nn.ReLU()))
        self.trunk, self.cell = nn.Sequential(*layers), nn.GRUCell(16, 16)

    def forward(self, clips):
        state = None
        for x in self.trunk(clips.flatten(0, 1)).mean((2, 3)).unflatten(0, clips.shape[:2]).unbind(1):
            state = self.cell(x, state)
        return state


class Blocks(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.blocks, self.run = wide(), run

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x


def lora():
    blocks = (nn.Sequential(block.requires_grad_(False), nn.Linear(64, 2), nn.Linear(2, 64)) for block in wide())
    return nn.Sequential(*blocks)


def own_loss(result):
    return getattr(result, "loss", result)


def classify(y):
    return F.cross_entropy(y, torch.zeros_like(y[:, 0], dtype=torch.int64))


def rows(*shape):
    return lambda: torch.randn(shape)


WORKLOADS = {
    "activations": (wide, rows(1022, 64), classify),
    "weights": (lambda: mlp(8, 256), rows(8, 256), classify),
    "batch norm": (lambda: UNet(depth=2), rows(7, 3, 32, 32), classify),
    "tied": (lambda: gpt2(4, 64, 1024), lambda: torch.randint(1024, (8, 32)), own_loss),
    "all pairs": (Contrastive, rows(512, 64), own_loss),
    "own batch": (Frames, rows(1, 8, 3, 48, 48), classify),
    "data-dependent": (lambda: Blocks(lambda f, x: f(x) if x.abs().sum() > 0 else x), rows(1024, 64), classify),
    "function": (lambda: Blocks(lambda f, x: Product.apply(f(x), x)), rows(1024, 64), classify),
    "loop": (lambda: Blocks(lambda f, x: torch.stack([f(row) for row in x])), rows(8, 128, 64), classify),
    "dropout": (lambda: Blocks(lambda f, x: F.dropout(f(x))), rows(1024, 64), classify),
    "autocast": (wide, rows(1024, 64), classify),
    "lora": (lora, rows(1024, 64), classify),
    "ensemble": (lambda: abreast.Ensemble([wide(), wide()]), rows(512, 64), classify),
}
SHAPES = {"4 x 1": {"replicas": 4}, "2 x 2 x 2": {"replicas": 2, "microbatches": 2}, "1 x 4 x 4": {"microbatches": 4}}
QUICK = {("activations", "2 x 2 x 2"), ("weights", "2 x 2 x 2"), ("own batch", "4 x 1")}


def predicted_and_measured(make, batch, loss, autocast=False, by_wrapper=False, **options):
    plain, x, casting = make(), batch(), partial(torch.autocast, "sim", torch.bfloat16, autocast)
    with peaks() as measured:
        x = x.to("sim:0")
        with casting():
            kwargs = {"labels": x, "use_cache": False} if hasattr(plain, "lm_head") else {}
            plan = None if by_wrapper else abreast.plan(plain, x, kwargs, devices=sim(4), **options)
        model = abreast.ModelParallel(plain, plan, devices=sim(4), **options if by_wrapper else {})
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):  # The second adds to the gradients of the first, as the plan allows.
            with casting():
                result = model(x, **kwargs)
            loss(result).backward()
            del result
            optimizer.step()
    return model.plan, {device: measured[device] for device in model.plan.peak_bytes}


@pytest.mark.parametrize(
    ("name", "shape"),
    [pytest.param(x, y, marks=[] if (x, y) in QUICK else pytest.mark.sweep) for x in WORKLOADS for y in SHAPES],
)
@pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")
def test_pieces_of_the_batch(name, shape):
    plan, measured = predicted_and_measured(*WORKLOADS[name], autocast=name == "autocast", **SHAPES[shape])
    assert plan.replicas * plan.microbatches == 4
    assert plan.peak_bytes == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    "name", ["activations", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("tied", "batch norm"))]
)
def test_a_wrapper_with_microbatches_has_a_plan_of_version_1_with_their_peaks(name):
    plan, measured = predicted_and_measured(*WORKLOADS[name], by_wrapper=True, microbatches=4)
    assert (json.loads(plan.to_json())["version"], len(plan.devices)) == (1, 4)
    assert plan.peak_bytes == pytest.approx(measured, rel=0.1)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", SHAPES)
def test_a_checkpoint_has_room_for_its_first_call_in_which_all_pieces_are_recomputed_at_once(shape):
    make = partial(Blocks, partial(checkpoint, use_reentrant=False))
    plan, measured = predicted_and_measured(make, rows(1024, 64), classify, **SHAPES[shape])
    assert all(0.99 * peak <= plan.peak_bytes[device] <= 1.2 * peak for device, peak in measured.items())


def ids(count, *shape):
    return lambda: torch.randint(count, shape)


def wide_layer():
    return nn.Sequential(mlp(2, 64), nn.Linear(64, 8192), nn.Tanh(), nn.AdaptiveAvgPool1d(64), mlp(2, 64))


def table():
    return nn.Sequential(nn.Embedding(16384, 32), mlp(4, 32))


UNEQUAL = {0: "8 MB", 1: "4 MB", 2: "4 MB", 3: "2 MB"}
TIGHT = {
    "embedding": ((table, ids(16384, 512), classify), {"memory": "5 MB"}, ["0.weight"]),
    "unequal devices": ((table, ids(16384, 512), classify), {"memory": UNEQUAL}, ["0.weight"]),
    "embedding, replicas": ((table, ids(16384, 512), classify), {"memory": "5 MB", "replicas": 2}, ["0.weight"]),
    "embedding, pipeline": ((table, ids(16384, 512), classify), {"memory": "5 MB", "microbatches": 4}, ["0.weight"]),
    "linear": ((wide_layer, rows(16, 64), classify), {"memory": "6 MB"}, ["1.weight"]),
    "linear, replicas": ((wide_layer, rows(16, 64), classify), {"memory": "6 MB", "replicas": 4}, ["1.weight"]),
    "linear, pipeline": ((wide_layer, rows(16, 64), classify), {"memory": "6 MB", "microbatches": 4}, ["1.weight"]),
    "tied": ((lambda: gpt2(2, 64, 8192), ids(8192, 2, 8), own_loss), {"memory": "7 MB"}, ["transformer.wte.weight"]),
    "recomputed": ((lambda: wide(12), rows(2048, 64), classify), {"memory": "15 MB", "replicas": 4}, []),
    "recomputed norms": ((UNet, rows(8, 3, 64, 64), classify), {"memory": "9 MB", "replicas": 4}, []),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in ("unequal devices", "linear") else pytest.mark.sweep) for x in TIGHT]
)
def test_cut_weights_and_recomputation(name):
    workload, options, cut = TIGHT[name]
    plan, measured = predicted_and_measured(*workload, recompute=not cut, **options)
    assert (list(plan.cuts), bool(plan.recompute)) == (cut, not cut)
    assert plan.peak_bytes == pytest.approx(measured, rel=0.1)
