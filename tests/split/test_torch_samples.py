"""PyTorch's own operator and module samples, with the input split unevenly on each axis.

The quick slice is a seeded draw of operators, and a sample of each module. `make sweep` takes everything.
Both hold the paths that were taken to `fallbacks.txt`.
"""

import random
from pathlib import Path

import pytest

from helpers.fallbacks import IS_PINNED, FallbackList, Paths
from helpers.samples import MODULES, OPERATORS, check_module, check_operator
from helpers.twins import sim

pytestmark = pytest.mark.filterwarnings("ignore")
LISTED = FallbackList(Path(__file__).with_name("fallbacks.txt"))
EVERYTHING = 1000


def name_of(info):
    return getattr(info, "full_name", info.name)


def check(info, limit):
    paths = Paths()
    count = (check_module if info in MODULES else check_operator)(info, limit, sim(3), paths)
    LISTED.hold(name_of(info), paths, whole=limit == EVERYTHING)
    return count


def test_some_operators():
    assert sum(bool(check(info, 3)) for info in random.Random(0).sample(OPERATORS, 150)) > 120


def test_modules_briefly():
    assert sum(bool(check(info, 1)) for info in MODULES) > 80


@pytest.mark.skipif(not IS_PINNED, reason="the list is of the pinned torch's samples")
def test_the_list_has_every_operator_and_no_other():
    assert LISTED.names() == set(map(name_of, OPERATORS + MODULES))


@pytest.mark.sweep
@pytest.mark.parametrize("info", OPERATORS + MODULES, ids=name_of)
def test_every_sample(info):
    if not check(info, EVERYTHING):
        pytest.skip("it has no sample with an axis that the simulated devices can run")
