"""The model's own collectives, on tensors that stand for the whole batch already."""

import copy
import pickle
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
batches = pytest.mark.parametrize("batch", [pytest.param("whole", marks=pytest.mark.sweep), "local"])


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


def contrastive(h):
    parts = gathered(h)
    parts[dist.get_rank()] = h
    return (h @ torch.cat(parts).T).logsumexp(1).mean()


def rooted(x, use):
    dist.reduce(total := x.detach().clone(), 1)
    if dist.get_rank() == 1:
        use(total)
    return x


def gathered_at_root(x, use):
    dist.gather(x.detach(), parts := [torch.zeros(x.shape) for _ in ROWS] if dist.get_rank() == 0 else None)
    if parts:
        use(parts)
    return x.sum()


def ring(h):
    return dist.isend(h.detach(), (dist.get_rank() + 1) % 3)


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
    "rows that are summed, then halved": lambda h: reduced(h) / 3,
    "gathered rows that are compared": lambda h: (torch.cat(gathered(h)) > 0).sum(),
    "a mean of each gathered row": lambda h: torch.cat(gathered(h)).mean(1),
    "gathered rows among which the rank's own keep their gradient": contrastive,
    "a rooted sum": lambda h: rooted(h.sum(), lambda total: total.exp()),
    "a rooted sum that is kept": lambda h: rooted(h.sum(), lambda total: None),
    "a rooted gather": lambda h: gathered_at_root(h, lambda parts: torch.cat(parts).var()),
    "rows that go round a ring": ring,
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
    for function in (lambda h: reduced(h.sum()).item(), lambda h: objects({"loss": h.mean().item()})):
        with pytest.warns(UserWarning, match="Unless it is divided by the world size, all_"):
            abreast.DataParallel(Of(function), batch=batch)(x)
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
    "a mean of gathered rows": (lambda h: torch.cat(gathered(h)).mean(0), lambda h: h.mean(0)),
    "an accuracy": (
        lambda h: (torch.cat(gathered(h)).argmax(1) == torch.cat(gathered(h.argmax(1)))).double().mean(),
        lambda h: torch.tensor(1.0),
    ),
    "a loss for each token": (lambda h: h.sum() * 3 / reduced((h > 0).sum()), lambda h: h.sum() / (h > 0).sum()),
    "the same, scaled last": (lambda h: (h / reduced((h > 0).sum())).sum() * 3, lambda h: h.sum() / (h > 0).sum()),
    "a vote": (lambda h: h.sum() + bool(reduced(torch.tensor(1)) == 3), lambda h: h.sum() + 1),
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


@batches
def test_one_rank_alone_may_take_the_mean(batch):
    def function(h):
        total = reduced(h.mean())
        if dist.get_rank() == 2:
            log.append(total / 3)
        rooted(h.mean(), lambda total: log.append(total / 3))
        return gathered_at_root(h, lambda parts: log.append(torch.cat(parts).mean()))

    log, x = [], torch.randn(6, 4)
    if batch == "local" and torch.__version__ < "2.12":  # No mode sees its `dist.gather`, so it cannot be followed.
        with pytest.raises(RuntimeError, match=r"^gather, at .* once for each rank"):
            abreast.DataParallel(Of(function), batch=batch)(mine(x, batch))
        return
    total = abreast.DataParallel(Of(function), batch=batch)(mine(x, batch))
    assert_same(log, [total.detach() / 24])


class Metric(nn.Module):
    """The parts of a torchmetrics metric that sum its state over the ranks when it is asked for its value."""

    process_group, _update_count, total = None, 0, 0
    distributed_available_fn = staticmethod(dist.is_initialized)
    update_count = property(lambda self: self._update_count)
    metric_state = property(lambda self: {"total": self.total})

    def update(self, h):
        self._update_count += 1
        self.total = self.total + h.detach().sum()
        return h

    def sync(self, dist_sync_fn=None, process_group=None, should_sync=True, distributed_available=None):
        self.value = torch.stack(gathered(self.total)).sum() if should_sync else self.total

    def compute(self):
        self.sync()
        return self.value


@pytest.mark.parametrize("batch", ["whole", "local"])
def test_a_metric_counts_each_row_once(batch):
    def function(h):
        for update in (module.child.update, stranger.update, abreast.per_device(of_pieces.update)):
            update(h)
        return module.child.compute(), stranger.compute(), of_pieces.compute(), outside.compute()

    module, x, (stranger, of_pieces, outside) = Of(function), torch.randn(6, 4), (Metric() for _ in range(3))
    module.child = Metric()
    model, total = abreast.DataParallel(module, batch=batch), nn.Linear.forward(module, x).sum().detach()
    with mock.patch.dict(sys.modules, torchmetrics=SimpleNamespace(Metric=Metric, __version__="1.9.0")):
        for step in (1, 2):
            outside.update(own(x, ROWS))
            assert_same(model(mine(x, batch)), (*[step * total] * 3, step * x.sum()))
    saved = pickle.dumps(stranger)
    assert b"abreast." not in saved
    for metric in (module.child, stranger, of_pieces, copy.deepcopy(stranger), pickle.loads(saved)):
        assert_same(metric.compute(), 2 * total)
    stranger.update(own(x, ROWS))
    with pytest.warns(UserWarning, match="updated both inside a DataParallel call"):
        stranger.compute()
    if batch == "whole":
        (outside := Metric()).update(x)
        with pytest.warns(UserWarning, match="same state on every rank"):
            outside.compute()


def test_explain_lists_every_gather():
    def function(h):
        return h[h[:, 0].argsort().tolist()], h.T[h.T > 0], h[0]

    model = abreast.DataParallel(Of(function))
    with abreast.explain() as report:
        model(torch.randn(6, 4))
    assert {each.operator for each in report.fallbacks} == {"argsort", "tolist", "__getitem__", "taking one row"}
    result = __file__, sys._getframe().f_lineno - 2, (6, 4)
    assert report.gathers[result] == 1 and f"{__file__}:{result[1]}: (6, 4)" in repr(report)
