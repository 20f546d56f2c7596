"""Models and steps for the tests of ModelParallel."""

import copy
import gc
from contextlib import ExitStack, contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from video_model import VideoClassifier

import abreast

import simdevices
from helpers.twins import assert_same, assert_same_state, probe, sim


def mlp(layers=4, width=16):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))


class Net(nn.Module):
    """Layers `a`, `b` and `c`, any other attributes, and `function(self, ...)` as forward."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y, grad * x


#: Each of a Net's layers on a device of its own.
APART = {"": 0, "b": 1, "c": 2}

#: Options for each way of running a Net.
WAYS = {
    "by hand": {"plan": APART},
    "recomputed": {"plan": abreast.Plan(APART, recompute=[""])},
    "measured": {"plan": None, "devices": sim(3)},
    "exact": {"plan": APART, "microbatches": 2},
    "separate": {"plan": APART, "microbatches": 2, "statistics": "microbatch"},
}


def twins(model, plan=APART, **options):
    """`model` wrapped, and a plain copy of it."""
    twin = copy.deepcopy(model)
    return abreast.ModelParallel(model, plan, **options), twin


def check(model, *args, plan=APART, steps=1, **options):
    """Run `model` by `plan` against its plain twin, and return the log of the last step."""
    wrapped, twin = twins(model, plan, **options)
    for _ in range(steps):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with simdevices.record() as trace:
            result = wrapped(*ours)
            probe(result).backward()
        expected = twin(*theirs)
        probe(expected).backward()
        assert_same(result, expected)
        assert_same(ours, theirs)
        assert_same_state(wrapped, twin)
    return trace


class UNet(nn.Module):
    def __init__(self, width=8, depth=3):
        def block(before, after):
            layers = [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
            return nn.Sequential(*layers, nn.Conv2d(after, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())

        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(block, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


def gpt2(layers=4, width=32, vocabulary=64, dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": width, "n_head": 4, "vocab_size": vocabulary, "n_positions": 64}
    dropouts = {"attn_pdrop": dropout, "embd_pdrop": dropout, "resid_pdrop": dropout}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=1))
    model.loss_type = "ForCausalLM"
    return model


def train(model, loss_of, steps=2, optimizer=torch.optim.Adam, passes=1):
    """The usual loop, which accumulates the gradients of so many `passes`. Returns the losses."""
    optimizer, losses = optimizer(model.parameters()), []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(passes):
            loss = loss_of(model)
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@contextmanager
def peaks(capacity=None):
    """Yields a dict that afterwards has each simulated device's peak bytes, less what was there before."""
    gc.collect()
    before, found = {device: simdevices.memory_allocated(device) for device in sim(8)}, {}
    with ExitStack() as stack:
        for device in before:
            simdevices.reset_peak_memory_stats(device)
            if capacity is not None:
                stack.enter_context(simdevices.capacity(device, before[device] + int(capacity)))
        yield found
    found.update({device: simdevices.max_memory_allocated(device) - before[device] for device in before})


def classify(model, x):
    y = model(x)
    return F.cross_entropy(y, torch.zeros_like(y[:, 0], dtype=torch.int64))


TARGETS = {
    "video": (lambda: VideoClassifier(shrink=16), lambda: torch.randn(2, 6, 3, 107, 107), classify),
    "unet": (UNet, lambda: torch.randn(8, 3, 32, 32), classify),
    "gpt2": (lambda: gpt2(8), lambda: torch.randint(64, (8, 32)), lambda model, x: model(x, labels=x).loss),
}


def on_four_small_devices(make, batch, loss):
    """Train on one device, fail to on one with 40% of that peak, then train on four such.

    Returns the model, its twin, the losses of each, and the peaks: the twin's, and the model's by device.
    """
    plain, x = make(), batch()

    def steps(model):
        on_device = x.to("sim:0")
        return train(model, lambda model: loss(model, on_device), passes=2)

    with peaks() as alone:
        twin = copy.deepcopy(plain).to("sim:0")
        expected = steps(twin)
    twin.cpu()
    with peaks(0.4 * alone["sim:0"]), pytest.raises(torch.OutOfMemoryError):
        steps(copy.deepcopy(plain).to("sim:0"))
    with peaks(0.4 * alone["sim:0"]) as spread:
        model = abreast.ModelParallel(plain, devices=sim(4))
        losses = steps(model)
    return model, twin, losses, expected, alone["sim:0"], spread


def assert_any_damage_is_caught(text):
    """A plan's `text`, with a few characters changed, gives a ValueError or a plan that can be printed and saved."""

    @given(st.integers(0, len(text) - 1), st.integers(0, 12), st.text('"{}[],:-.0123456789enul ', max_size=4))
    def damaged(start, length, inserted):
        try:
            plan = abreast.Plan.from_json(text[:start] + inserted + text[start + length :])
        except ValueError:
            return
        assert str(plan) == str(abreast.Plan.from_json(plan.to_json()))

    damaged()
