"""Rows that indices pick stay on their ranks."""

import copy

import pytest
import torch
from torch import nn

import abreast

from helpers.experts import STYLES, Mixture, Sorting, added_back, by_counts, by_groups, copied_back
from helpers.ranks import own
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.ranks(3)
ROWS = (2, 3, 2)


def assert_same_step(twin, *inputs, rows=ROWS, width=6, tolerance=1e-9):
    model = abreast.DataParallel(copy.deepcopy(twin), batch="local", gather=False)
    with abreast.explain() as report:
        y = model(*(own(x, rows) for x in inputs))
    assert not [shape for *_, shape in report.gathers if shape[-1] == width]
    results = abreast.gather(y), twin(*inputs)
    for result in results:
        result.sin().sum().backward()
    assert_same(*results, tolerance)
    assert_same_state(model, twin, tolerance)


def test_experts_that_only_some_ranks_use():
    bias = torch.randn(7, 1, 4)
    bias[:2, :, 0], bias[2:, :, 3] = -50, -50
    for style in STYLES:
        assert_same_step(Mixture(style), torch.randn(7, 5, 6), bias)


def test_tokens_that_are_sorted_by_expert():
    x, bias = torch.randn(7, 3, 8).float(), torch.randn(7, 1, 4).float()
    bias[:2, :, 0], bias[2:, :, 3] = -50, -50
    for back in (copied_back, added_back):
        assert_same_step(Sorting(by_groups, back).float(), x, bias, width=8, tolerance=1e-5)
        assert_same_step(Sorting(by_counts, back).float(), x, bias, rows=(0, 5, 2), width=8, tolerance=1e-5)
    assert_same_step(Sorting(by_groups, back).float(), x, bias, rows=(0, 5, 2), width=None, tolerance=1e-5)


@pytest.mark.sweep
def test_mixtral():
    import transformers

    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    twin = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_key_value_heads=2)).float()
    model, ids = abreast.DataParallel(copy.deepcopy(twin), batch="local"), torch.randint(32, (7, 6))
    losses, options = [], dict(use_cache=False, output_router_logits=True)
    with abreast.explain() as report:
        for each, rows in ((model, own(ids, ROWS)), (twin, ids)):
            losses.append(each(rows, labels=rows, **options).loss)
            losses[-1].backward()
    assert not [shape for *_, shape in report.gathers if shape[-1] == 16 and shape[0] > 1]
    assert_same(*losses, 1e-5)
    assert_same_state(model, twin, 1e-5)


def test_instance_norm_with_running_statistics():
    norm = nn.InstanceNorm1d(3, affine=True, track_running_stats=True)
    assert_same_step(nn.Sequential(nn.Conv1d(2, 3, 1), norm), torch.randn(7, 2, 6))
