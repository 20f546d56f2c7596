"""When no plan fits, the error says what would, and that advice works."""

import re

import pytest
import torch
from torch import nn

import abreast
from abreast._explain import report

from helpers.placement import mlp, peaks, train
from helpers.twins import sim


def test_each_piece_of_advice_works_when_nothing_fits():
    model, x = nn.Sequential(*(mlp(4) for _ in range(8))), torch.randn(1000, 16)
    options = {"devices": sim(2), "memory": "1 MB"}
    with pytest.raises(torch.OutOfMemoryError, match=r"It needs 2\.\d+ MB in all.*sim:0 has 1 MB") as caught:
        abreast.plan(model, x, **options)
    message = str(caught.value)
    assert "- recompute=True" in message
    assert abreast.plan(model, x, recompute=True, **options).recompute
    rows = int(re.search(r"a batch size of (\d+)", message)[1])
    abreast.plan(model, x[:rows], **options)
    abreast.plan(model, x, devices=sim(2), memory=re.search(r"memory='(.*)'", message)[1])
    with pytest.raises(torch.OutOfMemoryError):
        abreast.plan(model, x[: int(rows * 1.05)], **options)


def test_the_largest_batch_that_fits_also_accumulates_gradients():
    model, x, budget = mlp(8, 128), torch.randn(4000, 128), 2_000_000
    with pytest.raises(torch.OutOfMemoryError) as caught:
        abreast.plan(model, x, devices=sim(2), memory=budget, headroom=0)
    x = x[: int(re.search(r"a batch size of (\d+)", str(caught.value))[1])]
    with peaks(budget) as measured:
        train(abreast.ModelParallel(model, devices=sim(2), memory=budget, headroom=0), lambda m: m(x).sum(), passes=2)
    assert max(measured.values()) > 0.9 * budget


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_too_big_to_train_runs_inference_and_says_why_it_cannot_train(mode, monkeypatch):
    monkeypatch.setattr(report, "_warned", set())
    options, x = {"devices": sim(2), "memory": "400 kB"}, torch.randn(8, 128)
    model = abreast.ModelParallel(mlp(8, 128), **options)
    with peaks(400_000), mode():
        expected, plan = model(x), abreast.plan(model, x, **options)
    assert str(model.plan).startswith("Plan for running")
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)room only for inference.*No plan fits training"):
        model(x)
    with mode():
        assert torch.equal(model(x), expected)
    with pytest.warns(RuntimeWarning, match="records gradients, for which its plan has no room"):
        abreast.ModelParallel(mlp(8, 128), plan)(x)
    model.module[:7].requires_grad_(False)
    model.module[7][0].weight.requires_grad_(False)
    model(x).sum().backward()
    assert str(model.plan).startswith("Plan for training")


def test_a_layer_that_alone_is_too_big_is_named():
    with pytest.raises(torch.OutOfMemoryError, match=r"'1.weight' is too large even when it is cut") as caught:
        abreast.plan(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 10**5)), torch.ones(1, 4), memory="1 MB")
    assert "batch size" not in str(caught.value)
    with pytest.raises(torch.OutOfMemoryError, match="A plain number for memory counts bytes"):
        abreast.plan(mlp(), torch.ones(1, 16), memory=12)
