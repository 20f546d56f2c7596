"""The model's own collectives, on tensors that stand for the whole batch already."""

import copy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn

import abreast

from helpers.ranks import own
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.ranks(3)
ROWS = (2, 2, 2)
batches = pytest.mark.parametrize("batch", ["whole", "local"])


class Of(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def mine(x, batch):
    return x if batch == "whole" else own(x, ROWS)


def reduced(x, **options):
    dist.all_reduce(x := x.detach().clone(), **options)
    return x


def gathered(x):
    dist.all_gather(parts := [torch.zeros_like(x) for _ in ROWS], x.detach())
    return parts


def objects(value):
    dist.all_gather_object(values := [None] * 3, value)
    return values


def broadcast(x):
    dist.broadcast(x := x.detach().clone(), 0)
    dist.broadcast_object_list(values := [x], 0)
    return values[0]


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.cat(gathered(x))


class Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return reduced(x) / 3


def into_a_buffer(h):
    dist.all_reduce(h.detach().sum(0))
    return h


def scattered(h):
    dist.reduce_scatter(part := torch.empty(4), [h.detach().sum(0)] * 3)
    return part


REPEATING = {
    "all_gather of rows": lambda h: torch.cat(gathered(h)),
    "all_reduce of rows": reduced,
    "a differentiable all_gather": lambda h: torch.cat(differentiable.all_gather(h)),
    "a differentiable all_reduce": lambda h: differentiable.all_reduce(h.sum()),
    "a Function": Gather.apply,
    "a functional all_gather": lambda h: functional.all_gather_tensor(h, 0, dist.group.WORLD),
    "a functional all_reduce": lambda h: functional.all_reduce(h.sum(0), "sum", dist.group.WORLD) + 1,
    "a count": lambda h: h.sum() / reduced(torch.tensor(len(h))),
    "a sum over the batch's size": lambda h: reduced(h.sum(0)) / len(h),
    "a sum that is kept": into_a_buffer,
    "a sum of gathered sums": lambda h: torch.stack(gathered(h.sum())).sum(),
    "reduce_scatter": scattered,
    "rows in an object": lambda h: objects({"rank": dist.get_rank(), "rows": h.detach()}),
    "numbers in an object": lambda h: objects(h.tolist()),
}


@batches
def test_a_collective_that_would_repeat_the_batch_is_refused(batch):
    x = mine(torch.randn(6, 4), batch)
    for name, function in REPEATING.items():
        model = abreast.DataParallel(Of(function), batch=batch)
        with pytest.raises(RuntimeError, match=r"test_own_collectives.py:\d+, counts the batch once for each rank"):
            with warnings_of_torch():
                model(x)
            pytest.fail(name)
    with pytest.warns(UserWarning, match="Unless it is divided by the world size, all_reduce"):
        abreast.DataParallel(Of(lambda h: reduced(h.sum()).item()), batch=batch)(x)
    with pytest.raises(RuntimeError, match="counts the batch once"):
        Gather.apply(abreast.split(x))


def warnings_of_torch():
    """torch 2.13 deprecates some of these spellings."""
    return mock.patch("warnings.warn")


def ratio(h):
    total, count = reduced(torch.stack([h.sum(), torch.tensor(len(h))]))
    return total / count.clamp(min=1)


# Each with what it means on one device.
HARMLESS = {
    "a mean": (lambda h: reduced(h.mean(0)).div_(3) + 1, lambda h: h.mean(0) + 1),
    "divided first": (lambda h: reduced(h.mean(0) / 3), lambda h: h.mean(0)),
    "a centre": (lambda h: reduced(h.sum(0)) / (len(h) * 3), lambda h: h.mean(0)),
    "a ratio": (ratio, lambda h: h.sum() / len(h)),
    "a maximum": (lambda h: reduced(h.amax(0), op=dist.ReduceOp.MAX), lambda h: h.amax(0)),
    "a flag": (lambda h: h.sum() + bool(reduced(h.isnan().sum()) > 0), torch.sum),
    "a mean of gathered means": (lambda h: torch.stack(gathered(h.mean(0))).mean(0), lambda h: h.mean(0)),
    "a broadcast": (lambda h: broadcast(h.sum(0)), lambda h: h.sum(0)),
    "a Function": (lambda h: Mean.apply(h.detach().sum(0)), lambda h: h.sum(0)),
    "functional": (lambda h: functional.all_reduce(h.sum(0), "sum", dist.group.WORLD) / 3, lambda h: h.sum(0)),
    "the ranks' own values": (lambda h: reduced(torch.tensor(dist.get_rank())), lambda h: torch.tensor(3)),
    "the ranks' own objects": (lambda h: objects(dist.get_rank()), lambda h: [0, 1, 2]),
    "per_device": (abreast.per_device(lambda h: h / reduced(torch.tensor(len(h)))), lambda h: h / len(h)),
}


@batches
def test_a_collective_that_changes_nothing_is_left_alone(batch):
    x = torch.randn(6, 4)
    for function, meaning in HARMLESS.values():
        model = abreast.DataParallel(Of(function), batch=batch, gather=False)
        assert_same(abreast.gather(model(mine(x, batch))), meaning(nn.Linear.forward(model.module, x)))


def test_a_differentiable_mean_has_its_gradient():
    twin, x = Of(lambda h: h.square().mean()), torch.randn(6, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), batch="local")
    model.function = lambda h: differentiable.all_reduce(h.square().mean()) / 3
    with warnings_of_torch():
        model(own(x, ROWS)).backward()
    twin(x).backward()
    assert_same_state(model, twin)


class Metric(nn.Module):
    """As torchmetrics does, it sums its state over the ranks when it is asked for its value."""

    def __init__(self):
        super().__init__()
        self.distributed_available_fn, self.update_count, self.total = dist.is_initialized, 0, torch.zeros(())

    def update(self, h):
        self.update_count, self.total = self.update_count + 1, self.total + h.detach().sum()

    def compute(self):
        return torch.stack(gathered(self.total)).sum() if self.distributed_available_fn() else self.total


@batches
def test_a_metric_counts_each_row_once(batch):
    module, x = Of(lambda h: (module.inside.update(h), module.inside.compute())[1]), torch.randn(6, 4)
    module.inside, module.outside = Metric(), Metric()
    model, total = abreast.DataParallel(module, batch=batch), nn.Linear.forward(module, x).sum()
    with mock.patch.dict(sys.modules, torchmetrics=SimpleNamespace(Metric=Metric)):
        for step in (1, 2):
            assert_same(model(mine(x, batch)), step * total)
            module.outside.update(own(x, ROWS))
        assert_same((module.inside.compute(), module.outside.compute()), (2 * total, 2 * x.sum()))
    assert module.outside.distributed_available_fn is dist.is_initialized


def test_explain_lists_every_gather():
    def function(h):
        return h[h[:, 0].argsort().tolist()], h.T[h.T > 0], h[0]

    model = abreast.DataParallel(Of(function))
    with abreast.explain() as report:
        model(torch.randn(6, 4))
    assert {each.operator for each in report.fallbacks} == {"argsort", "tolist", "__getitem__", "taking one row"}
    result = __file__, sys._getframe().f_lineno - 2, (6, 4)
    assert report.gathers[result] == 1 and f"{__file__}:{result[1]}: (6, 4)" in repr(report)
