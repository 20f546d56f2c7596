"""PyTorch's own operator and module samples, with the input split unevenly on each axis.

The quick slice is a seeded draw of operators, and a sample of each module. `make sweep` takes everything.
"""

import random

import pytest

from helpers.samples import MODULES, OPERATORS, check_module, check_operator
from helpers.twins import sim

pytestmark = pytest.mark.filterwarnings("ignore")


def test_some_operators():
    counts = [check_operator(info, 3, sim(3)) for info in random.Random(0).sample(OPERATORS, 150)]
    assert sum(map(bool, counts)) > 120


def test_modules_briefly():
    assert sum(bool(check_module(info, 1, sim(3))) for info in MODULES) > 80


@pytest.mark.sweep
@pytest.mark.parametrize("info", OPERATORS + MODULES, ids=lambda info: getattr(info, "full_name", info.name))
def test_every_sample(info):
    if not (check_module if info in MODULES else check_operator)(info, 1000, sim(3)):
        pytest.skip("it has no sample with an axis that the simulated devices can run")
