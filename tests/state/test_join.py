"""One value from N."""

import pytest
import torch
from torch import distributions, nn

import abreast
from abreast._state.join import Join

from helpers.twins import assert_same


class Node:
    def __init__(self, count):
        self.count, self.children = count, [self]


def test_leaves_are_joined_and_what_all_share_stays():
    shared = [1]
    joined = Join(sum, tuple)([{"n": n, "shared": shared, "ragged": [0] * n} for n in (1, 2)])
    assert joined == {"n": 3, "shared": [1], "ragged": ([0], [0, 0])} and joined["shared"] is shared


def test_a_cycle_leads_to_the_joined_object():
    nodes = [Node(1), Node(2)]
    joined = Join(sum, tuple)(nodes)
    assert joined.count == 3 and joined.children == [joined] and nodes[0].count == 1


class Shifted(nn.Linear):
    def forward(self, x):
        return distributions.AffineTransform(super().forward(x), 2.0)


def test_micro_batches_join_a_callable_object():
    layer, x = Shifted(4, 3), torch.randn(6, 4)
    model = abreast.ModelParallel(layer, {"": "cpu"}, microbatches=2, statistics="microbatch")
    assert_same(model(x).loc, layer(x).loc)


@pytest.mark.parametrize(
    ("code", "message"),
    [(lambda x: {"y": x, "rows": len(x)}, "a number that differs"), (lambda x: [*x], "a list with other items")],
)
def test_per_device_code_must_return_the_same_structure(code, message):
    with pytest.raises(RuntimeError, match=message):
        abreast.per_device(code)(abreast.split(torch.ones(5, 2), ["cpu", "cpu"]))
