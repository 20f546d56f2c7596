"""Rows that indices pick stay on their ranks."""

import copy

import pytest
import torch
from torch import nn

import abreast

from helpers.experts import STYLES, Mixture
from helpers.ranks import own
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.ranks(3)
ROWS = (2, 3, 2)


def assert_same_step(twin, *inputs):
    model = abreast.DataParallel(copy.deepcopy(twin), batch="local", gather=False)
    with abreast.explain() as report:
        y = model(*(own(x, ROWS) for x in inputs))
    assert not [shape for *_, shape in report.gathers if shape[-1] == 6]
    results = abreast.gather(y), twin(*inputs)
    for result in results:
        result.sin().sum().backward()
    assert_same(*results)
    assert_same_state(model, twin)


def test_experts_that_only_some_ranks_use():
    bias = torch.randn(7, 1, 4)
    bias[:2, :, 0], bias[2:, :, 3] = -50, -50
    for style in STYLES:
        assert_same_step(Mixture(style), torch.randn(7, 5, 6), bias)


def test_instance_norm_with_running_statistics():
    norm = nn.InstanceNorm1d(3, affine=True, track_running_stats=True)
    assert_same_step(nn.Sequential(nn.Conv1d(2, 3, 1), norm), torch.randn(7, 2, 6))
