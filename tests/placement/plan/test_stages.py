"""The cuts between stages, on plain numbers."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from abreast._placement.plan.stages import can_fit, partition


@settings(max_examples=150)
@given(
    units=st.lists(st.tuples(st.integers(1, 50), st.integers(1, 9), st.integers(0, 30)), min_size=1, max_size=7),
    devices=st.lists(st.tuples(st.integers(0, 25), st.sampled_from([1.0, 1.0, 0.3])), min_size=1, max_size=4),
)
def test_cuts_match_a_search_of_all_cuts(units, devices):
    (work, sizes, crossing), (budgets, speeds) = zip(*units, strict=True), zip(*devices, strict=True)

    def fits(device, first, stop):
        return sum(sizes[first:stop]) <= budgets[device]

    def slowest(cuts):
        return max(sum(work[a:b]) / speed for (a, b), speed in zip(itertools.pairwise(cuts), speeds, strict=True))

    inner = itertools.combinations_with_replacement(range(len(units) + 1), len(devices) - 1)
    every = [[0, *cuts, len(units)] for cuts in inner]
    feasible = [cuts for cuts in every if all(fits(i, *run) for i, run in enumerate(itertools.pairwise(cuts)))]
    cuts = partition(work, [0, *crossing[1:], 0], speeds, fits)
    assert can_fit(len(units), len(devices), fits) == bool(feasible) == (cuts is not None)
    if feasible:
        assert cuts in feasible
        assert slowest(cuts) <= 1.035 * min(map(slowest, feasible))


def test_among_even_cuts_the_narrowest_wins():
    assert partition([100, 1, 1, 1, 100], [0, 9, 9, 2, 9, 0], [1, 1], lambda *_: True) == [0, 3, 5]
