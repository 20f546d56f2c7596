"""Running a model under DataParallel beside its plain twin."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

import abreast
from abreast._state.tree import leaves

import simdevices
from helpers.twins import assert_same, assert_same_state, assert_spread, fresh, probe, sim


def step(model, args, kwargs, method="__call__"):
    """One forward and backward. Returns the results, the inputs as they are afterwards, and their gradients."""
    args, kwargs = fresh((args, kwargs))
    result = getattr(model, method)(*args, **kwargs)
    loss = probe(abreast.gather(result))
    if torch.is_tensor(loss):
        loss.backward()
    inputs = leaves((args, kwargs))
    result = result.data if isinstance(result, PackedSequence) else result
    return leaves(abreast.gather(result)), inputs, [x.grad for x in inputs if x.is_leaf]


def check(module, *args, devices=4, spread=1.1, slow=(), method="__call__", options=None, tolerance=1e-9, **kwargs):
    """Assert that a step on simulated devices equals the plain one, is spread, and takes only the `slow` paths."""
    twin = copy.deepcopy(module)
    model = abreast.DataParallel(module, sim(devices), **options or {})
    expected = step(twin, args, kwargs, method)
    with simdevices.record() as trace, abreast.explain() as report:
        actual = step(model, args, kwargs, method)
    assert_same(actual, expected, tolerance)
    assert_same_state(model, twin, tolerance)
    if slow is not None:
        assert {fallback.operator for fallback in report.fallbacks} == set(slow), report
    if spread:
        assert_spread(trace, sim(devices), spread)
    return SimpleNamespace(model=model, twin=twin, trace=trace, report=report)


class Layer(torch.nn.Module):
    """A linear layer, `function`, and perhaps another, so that work is counted on both sides of the function."""

    def __init__(self, function, width=6, then=True):
        super().__init__()
        self.function = function
        self.first, self.last = torch.nn.Linear(width, width), torch.nn.Linear(width, 2) if then else None

    def forward(self, x, *args, **kwargs):
        y = self.function(self.first(x), *args, **kwargs)
        return y if self.last is None else self.last(y)


class Program(torch.nn.Module):
    """Runs `run(self, *args)`, with three linear layers and a buffer at hand."""

    def __init__(self, run):
        super().__init__()
        self.run = run
        self.a, self.b, self.c = (torch.nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("kept", torch.zeros(4))

    def forward(self, *args):
        return self.run(self, *args)


MODES = pytest.mark.parametrize("options", [{}, {"shard": True}, {"gather": False}], ids=["plain", "shard", "split"])


def same_steps(module, *args, devices=None, **options):
    """Assert that two steps equal the plain ones, in results, arguments, gradients and state."""
    twin = copy.deepcopy(module)
    model = abreast.DataParallel(module, devices or sim(3), **options)
    for _ in range(2):
        assert_same(step(model, args, {}), step(twin, args, {}))
        assert_same_state(model, twin)
