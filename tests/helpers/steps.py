"""Comparing a compiled function with its eager twin, over a run of steps."""

import copy
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast._compile.case import Case
from abreast._explain import report as reports

from helpers.members import mlp
from helpers.twins import assert_same

N = 3
#: By this call, a function whose state has settled is replayed, also if its trial had to measure rounding.
WARM_UP = 6


@contextmanager
def counting_replays():
    """Yields a function that gives how many calls have been replayed in the block."""
    calls, replay = [], Case.replay
    with mock.patch.object(Case, "replay", lambda *args: calls.append(None) or replay(*args)):
        yield calls.__len__


def each_once(cases, variants):
    """Parameters for every pair. Each case is quick with one variant, in turn, and the other pairs are in the sweep."""
    return [
        pytest.param(case, variant, marks=() if i % len(variants) == j else pytest.mark.sweep)
        for i, case in enumerate(cases)
        for j, variant in enumerate(variants)
    ]


def batch(rows=5):
    return torch.randn(rows, 4), torch.randn(rows, 2)


def cnn():
    layers = nn.Conv1d(1, 3, 3, padding=1), nn.BatchNorm1d(3), nn.ReLU()
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *layers, nn.Flatten(), nn.Linear(12, 2))


def ensemble(make=lambda: mlp(4, 8, 2)):
    return abreast.Ensemble([make() for _ in range(N)])


def tiny():
    """It has one weight, as the time of a recording grows with their number."""
    return ensemble(lambda: nn.Linear(4, 2, bias=False))


def member_adam(parameters):
    return abreast.optim.Adam(parameters, [0.01, 0.02, 0.03])


def loss_of(model, x, y):
    result = model(x)
    return F.mse_loss(result, y.to(result.device).expand_as(result))


def plain_step(run):
    def step(x, y):
        run.optimizer.zero_grad()
        loss = loss_of(run.model, x, y)
        loss.backward()
        run.optimizer.step()
        return loss

    return step


class Twins:
    """Two runs from one model. `make_step(run)` gives the step, of which the second run's is compiled."""

    def __init__(self, make_step=plain_step, model=None, optimizer=member_adam, backend="eager", tolerance=1e-9):
        model, self.tolerance, self.calls = ensemble() if model is None else model, tolerance, 0
        self.runs = [SimpleNamespace(model=copy.deepcopy(model), log=[]) for _ in range(2)]
        for run in self.runs:
            run.optimizer = optimizer(run.model.parameters())
        self.steps = [make_step(self.runs[0]), abreast.compile(make_step(self.runs[1]), backend=backend)]

    def step(self, *args, **kwargs):
        """One step of each, which must leave them equal. Says whether the compiled one was replayed."""
        self.calls += 1
        outcomes = []
        for run, step in zip(self.runs, self.steps, strict=True):
            given = copy.deepcopy((args, kwargs))
            with torch.random.fork_rng([]), counting_replays() as replays:
                torch.manual_seed(self.calls)
                result = step(*given[0], **given[1])
                drawn = torch.rand(())
            grads = {name: parameter.grad for name, parameter in run.model.named_parameters()}
            state = run.optimizer.state_dict()["state"]
            outcomes.append((abreast.gather(result), given, run.model.state_dict(), grads, state, run.log, drawn))
        assert_same(outcomes[1], outcomes[0], self.tolerance)
        self.result = outcomes[1][0]
        return replays() == 1

    def train(self, make_batch=batch, steps=WARM_UP):
        """Says whether the last step was replayed."""
        return [self.step(*make_batch()) for _ in range(steps)][-1]

    def edit(self, change):
        for run in self.runs:
            with torch.random.fork_rng([]):
                change(run)


@contextmanager
def slow_path_warnings():
    """Yields the list of the warnings that the block gives."""
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(reports, "_warned", set()):
        warnings.simplefilter("always", abreast.SlowPathWarning)
        yield caught
