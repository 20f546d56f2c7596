"""BatchNorm on a GPU's kernels under torchrun. Here the CPU is given them."""

import copy

import pytest
import simnorms
import torch
from torch import nn

import abreast

from helpers.ranks import own
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.ranks(3)
ROWS = (3, 5, 2)


def test_ranks_train_as_one_process():
    library = simnorms.install("CPU")
    try:
        layers = nn.BatchNorm1d(3), nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)
        for batch in ("local", "whole"):
            twin, x = copy.deepcopy(nn.Sequential(*layers)), torch.randn(10, 3)
            model = abreast.DataParallel(copy.deepcopy(twin), batch=batch, gather=False)
            with torch.profiler.profile(acc_events=True) as profile:
                y, expected = abreast.gather(model(own(x, ROWS) if batch == "local" else x)), twin(x)
                for each in (y, expected):
                    each.square().sum().backward()
            assert any(event.name == "aten::batch_norm_backward_elemt" for event in profile.events())
            assert_same(y, expected)
            assert_same_state(model, twin)
        for each in (model, twin):
            given = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(abreast.gather(each(given)).sin().sum(), given, create_graph=True)
            slope.square().sum().backward()
        assert_same_state(model, twin)
    finally:
        library._destroy()
