"""The loaders of the integrations, without their libraries."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast.integrations._loaders import RankLoader, joined_loader
from abreast.integrations._rows import Rows, world_of

from helpers.twins import assert_same

pytestmark = pytest.mark.ranks(2)


class Shifted(list):
    """Each read draws a shift, as an augmentation does."""

    def __getitem__(self, index):
        return torch.rand(()), super().__getitem__(index)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, counts):
        self.counts = counts

    def __iter__(self):
        return ((torch.rand(()), count) for count in self.counts)


def with_points(rows):
    """An image has any number of points, which move with it."""
    points = [[float(i), shift] for i, (shift, count) in enumerate(rows) for _ in range(count)]
    return dict(x=torch.stack([shift for shift, _ in rows]), points=torch.tensor(points))


class Joins(nn.Module):
    def forward(self, x, points):
        return tuple(x.tolist()), tuple(points.tolist())


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("batch", "axis"), [("local", 0), ("local", None), ("whole", 0)])
def test_a_batch_that_every_rank_loads_is_of_one_ranks_draws(is_stream, batch, axis):
    kind = Stream if is_stream else Shifted
    model = abreast.DataParallel(Joins(), batch=batch, dims={"x": 0, "points": axis})
    rows, data = Rows(model, world_of(model)), DataLoader(kind([5, 1, 1, 1, 1, 1, 1, 5]), 2, collate_fn=with_points)
    torch.manual_seed(dist.get_rank())
    with pytest.warns(UserWarning, match="all take that of rank 0") if is_stream else nullcontext():
        seen = [model(**each) for each in RankLoader(data, *joined_loader(data, 2, rows), rows)]
    assert [len(points) for _, points in seen] == [8, 8]
    for shifts, points in seen:
        assert_same([shifts[int(i)] for i, _ in points], [shift for _, shift in points])
