"""Forward-mode derivatives, Functions that run a closure again, and results that share memory."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import abreast

from helpers.ranks import own, uneven
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.ranks(3)


@pytest.mark.parametrize("batch", ["whole", "local"])
def test_forward_mode_derivatives(batch):
    twin = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    model, (x, tangent) = abreast.DataParallel(copy.deepcopy(twin), batch=batch), torch.randn(2, 7, 4)
    for empty in (False, True):
        mine = (lambda x: x) if batch == "whole" else (lambda x, empty=empty: own(x, uneven(empty=empty)))
        with forward_ad.dual_level():
            got = forward_ad.unpack_dual(model(forward_ad.make_dual(mine(x).requires_grad_(), mine(tangent))))
            want = forward_ad.unpack_dual(twin(forward_ad.make_dual(x, tangent)))
        assert_same(tuple(got), tuple(map(mine, want)))
        x = x.detach()
    with pytest.raises(RuntimeError, match=r"torch\.func cannot transform"):
        torch.func.jvp(abreast.DataParallel(nn.Linear(4, 4)), (x,), (tangent,))


class Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx, closure, *tensors):
        ctx.closure, ctx.tensors = closure, tensors
        return closure()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.closure(), ctx.tensors, grad, allow_unused=True)


class Closes(nn.Linear):
    def forward(self, x, prepare, reduce):
        h = prepare(super().forward(x))
        return Again.apply(lambda: reduce((h * self.bias).sin()), h).sum()


def test_a_function_whose_closure_holds_rows():
    twin, x = Closes(4, 4), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin))
    for reduce in (torch.clone, torch.sum):
        with pytest.raises(RuntimeError, match=r"through a closure .* abreast\.gather"):
            model(x, torch.clone, lambda h, reduce=reduce: reduce(h) * bool(type(h)))  # `type` makes it gather.
        for each, prepare in itertools.product((model, twin), (abreast.gather, torch.clone)):
            each(x, prepare, reduce).backward()
        assert_same_state(model, twin)


def test_results_that_share_memory_still_do():
    class Twice(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return h, h.detach(), h[:, 1]

    twin = Twice(4, 4)
    model = abreast.DataParallel(copy.deepcopy(twin))
    for x in (torch.randn(7, 4), torch.randn(2, 4)):
        got, want = model(x), twin(x)
        for results in (got, want):
            (results[0].neg_().square().sum() + results[2].sum()).backward()
        assert_same(got, want)
        assert_same_state(model, twin)


class WithOneRow(nn.Linear):
    def forward(self, x):
        return super().forward(x), x[4]


def test_a_returned_row_of_an_argument_is_a_view_of_it():
    twin, source, found = WithOneRow(4, 4), torch.randn(7, 4, requires_grad=True), []
    for model in (abreast.DataParallel(copy.deepcopy(twin)), twin):
        _, row = model(x := source * 1)
        row.mul_(2)
        found.append((x, row, torch.autograd.grad(x.sin().sum() + row.cos().sum(), source)))
    assert_same(*found)
