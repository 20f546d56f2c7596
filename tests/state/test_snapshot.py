"""Undoing what a run of the user's code has changed."""

import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from abreast._state.generators import PythonStates
from abreast._state.snapshot import Snapshot

CALLS = 0
LAST = None


class Counter:
    __slots__ = ("count",)


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.counter, self.recent, self.names = Counter(), OrderedDict(a=1, b=2), {"x"}
        self.steps, self.noise = iter([1, 2]), np.random.default_rng(0)

    def forward(self, log):
        global CALLS, LAST
        CALLS, LAST = CALLS + 1, torch.ones(1)
        self.counter.count = self.extra = next(self.steps)
        self.recent.move_to_end("a")
        self.names.add("y")
        log.append(self.noise.random() + random.random() + np.random.rand())


def test_a_snapshot_restores_the_model_and_its_arguments_and_names_the_globals_that_it_leaves():
    model, log = Busy(), []
    snapshot = Snapshot([model, log], "forward", lambda tensor: True)
    model(log)
    first = log.copy()
    snapshot.restore()
    assert (log, list(model.recent), model.names, LAST) == ([], ["a", "b"], {"x"}, None)
    assert not hasattr(model, "extra") and not hasattr(model.counter, "count")
    assert snapshot.missed(logs=True) == ["CALLS"]
    model(log)
    assert log == first and model.extra == 1


@pytest.mark.parametrize("draw", [lambda: random.gauss(0, 1), np.random.randn])
def test_the_spare_of_a_pair_of_normal_draws_is_restored_each_time(draw):
    random.seed(0)
    np.random.seed(0)
    draw()
    spares = set()
    for _ in range(3):
        states = PythonStates()
        assert not states.moved()
        spares.add(draw())
        assert len(states.moved()) == 1
        states.restore()
    assert len(spares) == 1
