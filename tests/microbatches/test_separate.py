"""Micro-batches that each stand alone: how their results are joined, and when that warns."""

import pytest
import torch
import torch.nn.functional as F

import abreast
from abreast._explain import report

from helpers.placement import WAYS, Net, twins
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def _no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(report, "_warned", set())


MEANS = {
    "loss": lambda m, x, y: F.cross_entropy(m.c(m.a(x)), y.abs()),
    "terms": lambda m, x, y: 2 * m.c(x).mean() + F.mse_loss(m.a(x), x) / 3 + m.b.weight.square().sum(),
    "number": lambda m, x, y: (m.c(x), m.c(x).mean().item()),
    "mean row": lambda m, x, y: m.c(x).mean(0),
}


NO_MEANS = {
    "sum": lambda m, x, y: F.mse_loss(m.c(x), x, reduction="sum"),
    "ignored labels": lambda m, x, y: F.cross_entropy(m.c(x), y, ignore_index=-1),
    "root": lambda m, x, y: m.c(x).square().mean().sqrt(),
    "largest": lambda m, x, y: m.c(x).max().item(),
    "selection": lambda m, x, y: m.c(x)[y >= 0].mean(),
    "count": lambda m, x, y: (y == 2).sum(),
}


@pytest.mark.parametrize("name", [*MEANS, *NO_MEANS])
def test_a_result_without_rows_is_the_whole_batchs_or_warns(name):
    x, y = torch.randn(8, 4), torch.tensor([0, 1, 2, -1, 0, 1, 2, 3])
    model, twin = twins(Net({**MEANS, **NO_MEANS}[name]), **WAYS["separate"])
    if name in MEANS:
        assert_same(model(x, y), twin(x, y))
    else:
        with pytest.warns(RuntimeWarning, match="not a plain mean over the rows"):
            model(x, y)


def test_backward_hooks_on_separate_microbatches_warn():
    model = abreast.ModelParallel(Net(lambda m, x: m.c(m.a(x))), **WAYS["separate"])
    model.c.register_full_backward_hook(lambda *_: None)
    with pytest.warns(RuntimeWarning, match="backward hooks run once for each micro-batch"):
        model(torch.randn(4, 4))


def test_what_separate_microbatches_put_in_an_argument_is_joined():
    def outcome(model):
        batch = {"x": x}
        return model(batch), batch

    x, (model, twin) = (
        torch.randn(5, 4),
        twins(Net(lambda m, b: b.update(y=m.c(b["x"])) or b["x"] * 2), **WAYS["separate"]),
    )
    assert_same(outcome(model), outcome(twin))
