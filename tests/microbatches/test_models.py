"""The architectures of DataParallel's tests, and PyTorch's own module samples, in micro-batches and on replicas."""

import copy
import random

import pytest
import torch
from torch import nn
from wrappers import test_data_parallel_models as models
from wrappers.test_data_parallel_models import (  # noqa: F401  (they run here with another `check`)
    test_bert_with_gradient_checkpointing_and_sharding,
    test_lstm_sequence_to_sequence,
    test_nn_transformer,
    test_stylegan_pair_with_both_penalties,
    test_text_models,
    test_unet,
    test_vision_models,
    test_vit,
    test_whisper,
)

import abreast
from abreast._state.tree import leaves, map_tree

import simdevices
from helpers.parallel import step
from helpers.samples import MODULES
from helpers.twins import assert_same, assert_same_state, sim

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore")]


def products(trace):
    return sum(event.flops > 0 for event in trace.events)


def check(module, *args, spread=None, slow=None, options=None, tolerance=1e-9, **kwargs):
    """In 3 micro-batches if the batch has 8 rows, and else on 2 replicas with 2 each and every child recomputed."""
    twin, is_even = copy.deepcopy(module), 8 in args[0].shape[:2]
    plan = abreast.plan(module, copy.deepcopy(args), kwargs, devices=sim(4 if is_even else 2))
    if not is_even:
        plan = abreast.Plan(plan.placement, recompute=[name for name, _ in module.named_children()])
    model = abreast.ModelParallel(module, plan, replicas=1 if is_even else 2, microbatches=3 if is_even else 2)
    for _ in range(2):
        with simdevices.record() as cut:
            actual = step(model, args, kwargs)
        assert_same(actual, step(twin, args, kwargs), tolerance)
        assert_same_state(model, twin, tolerance)
    with simdevices.record() as whole:
        step(abreast.ModelParallel(twin, plan.placement), args, kwargs)
    # A time-major model is cut along time, so its attention gathers, and runs whole.
    assert products(cut) > (1 if options == {"dim": 1} else 2) * products(whole)


@pytest.fixture(autouse=True)
def _in_microbatches(monkeypatch):
    monkeypatch.setattr(models, "check", check)


class Staged(nn.Module):
    """A weight on one stage, and `layer` on the next."""

    def __init__(self, layer):
        super().__init__()
        self.gain, self.layer = nn.Parameter(torch.ones(())), layer

    def forward(self, *args, **kwargs):
        args, kwargs = map_tree(lambda x: x * self.gain if x.is_floating_point() else x, (args, kwargs))
        return self.layer(*args, **kwargs)


def outcome(model, sample):
    torch.manual_seed(0)  # Lazy modules draw their weights.
    args, kwargs = map_tree(lambda x: x.to("sim:0"), (sample.forward_input.args, sample.forward_input.kwargs))
    return step(model, args, kwargs), [p.grad for p in model.parameters()], list(model.buffers())


@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_every_module_sample(info):
    compared = 0
    for training in {True, not info.train_and_eval_differ}:
        samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=training)
        samples = [each for each in samples if each.forward_input is not None]
        for sample in random.Random(0).sample(samples, min(12, len(samples))):
            layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
            plain = Staged(layer.double()).train(training)
            for child in plain.modules():
                if isinstance(child, nn.Dropout):
                    child.p = 0
                elif isinstance(getattr(child, "dropout", None), float):
                    child.dropout = 0.0
            if any(map(nn.parameter.is_lazy, plain.parameters())):  # Each device draws other weights.
                plain(*sample.forward_input.args, **sample.forward_input.kwargs)
            try:
                expected = outcome(copy.deepcopy(plain).to("sim:0"), sample)
            except (RuntimeError, TypeError, IndexError, ValueError):  # These devices cannot run this sample.
                continue
            actual = outcome(abreast.ModelParallel(plain, {"": 0, "layer": 1}, microbatches=3), sample)
            assert_same(actual, expected, 1e-9 if all(x.dtype != torch.float32 for x in leaves(expected)) else 1e-4)
            compared += 1
    if not compared:
        pytest.skip("it has no sample that the simulated devices can run")
