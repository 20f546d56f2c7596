"""PyTorch's operator samples on real ranks, some of which have one row or none."""

import random
import warnings

import pytest

from helpers.samples import OPERATORS, check_operator

pytestmark = pytest.mark.ranks(3)
GROUPS = len(OPERATORS) // 4


def check(indices, limit):
    warnings.simplefilter("ignore")
    assert sum(check_operator(OPERATORS[index], limit, ["cpu"]) for index in indices) > 0


@pytest.mark.sweep
def test_some_operators():
    awkward = [index for index, info in enumerate(OPERATORS) if info.name in ("fft.rfft", "nn.functional.avg_pool1d")]
    check(random.Random(1).sample(range(len(OPERATORS)), 10) + awkward, 2)


@pytest.mark.sweep
@pytest.mark.parametrize("start", range(GROUPS), ids=lambda start: OPERATORS[start].full_name)
def test_every_operator(start):
    """Neighbours in the list may all take no tensor, so a group has operators from all over it."""
    check(range(start, len(OPERATORS), GROUPS), 4)
