"""Which axis of an argument or a result is the batch."""

import pytest
import torch
from torch import nn

import abreast
from abreast._placement.run.batches import first_rows
from abreast._state.batch_axis import Batch, row_axes

from helpers.twins import assert_same


def axes(arguments, dim=0):
    return [axis for _, axis in Batch(arguments, dim).with_rows()]


def test_the_first_tensor_with_the_axis_sets_the_size():
    arguments = torch.tensor(1.0), {"x": torch.ones(6, 2), "table": torch.ones(3, 6)}, [torch.ones(6)]
    assert Batch(arguments).size() == 6 and axes(arguments) == [0, 0]
    assert Batch(arguments, 1).size() == 2 and Batch((3, "text")).size() is None


def test_the_batch_comes_after_the_member_axis():
    xs, rates, x = torch.ones(3, 6, 2), torch.ones(3), torch.ones(6, 2)
    assert axes((abreast.each(rates), abreast.each(xs), x)) == [1, 0]
    assert axes((abreast.each({"x": xs}), abreast.each(xs))) == [1]
    assert axes(abreast.each(xs), dim=1) == axes(abreast.each(xs), dim=-1) == [2]
    assert axes(abreast.each(list(xs))) == [0, 0, 0]


class Inspecting(nn.Module):
    def forward(self, marked):
        self.seen = type(marked), marked[0].axis
        return marked[0] * 2


@pytest.mark.parametrize(("dims", "axis"), [(None, 1), ({"marked": 1}, 2)])
def test_data_parallel_splits_each_on_the_batch_and_passes_it_on(dims, axis):
    model, marked = Inspecting(), abreast.each(xs := torch.randn(4, 6, 2))
    assert_same(abreast.DataParallel(model, ["cpu", "cpu"], dims=dims)(marked), xs * 2)
    assert model.seen == (type(marked), axis) and marked[0] is xs


def test_a_smaller_batch_keeps_all_members():
    xs, y = torch.randn(3, 6, 2), torch.randn(6)
    (marked,), kwargs = first_rows(((abreast.each(xs),), {"y": y}), 2)
    assert_same((marked[0], kwargs["y"]), (xs[:, :2], y[:2]))


class Summing(nn.Linear):
    def forward(self, marked):
        return super().forward(marked[0].sum(0))


@pytest.mark.parametrize("statistics", ["batch", "microbatch"])
def test_micro_batches_keep_all_members(statistics):
    layer, marked = Summing(2, 5), abreast.each(torch.randn(4, 6, 2))
    model = abreast.ModelParallel(layer, {"": "cpu"}, microbatches=2, statistics=statistics)
    assert_same(model(marked), layer(marked))


@pytest.mark.parametrize("count", [2, 3, 4])
def test_micro_batches_of_an_ensemble_are_joined_after_the_member_axis(count):
    ensemble, x = abreast.Ensemble([nn.Linear(3, 5) for _ in range(count)]), torch.randn(4, 3)
    model = abreast.ModelParallel(ensemble, {"": "cpu"}, microbatches=2, statistics="microbatch")
    for argument in (x, abreast.each(torch.randn(count, 4, 3))):
        assert_same(model(argument), ensemble(argument))


def test_axes_of_results():
    assert row_axes([(5, 3), (5, 2)], [3, 2]) == [1]
    assert row_axes([(6, 4), (4, 4)], [3, 2]) == []
    assert row_axes([(6, 4), (4, 4)], [3, 2], flattened=True) == [0]
