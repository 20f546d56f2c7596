"""Cuts a sequence of layers into one stage for each device. It works on plain numbers."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Sequence

import torch

from abreast._devices import CPU

#: Whether a device, by position, can hold the layers from `first` up to `stop`. If so, it can hold any fewer.
Fits = Callable[[int, int, int], bool]

# How much slower than the best the slowest device may get, for the sake of less traffic.
_SLACK = 1.03


def _farthest(fits: Fits, device: int, first: int, limit: int) -> int:
    """The last `stop`, up to `limit`, at which a stage that starts at `first` fits."""
    if limit == first or fits(device, first, limit):
        return limit
    return first + bisect.bisect_left(range(first + 1, limit), True, key=lambda stop: not fits(device, first, stop))


def can_fit(count: int, devices: int, fits: Fits) -> bool:
    """Whether `count` layers fit at all."""
    first = 0
    for device in range(devices):
        first = _farthest(fits, device, first, count)
    return first == count


def partition(
    work: Sequence[float], cut_cost: Sequence[float], speeds: Sequence[float], fits: Fits
) -> list[int] | None:
    """The cuts, from 0 to the number of layers, or None if no cuts fit. A device may get nothing.

    The cuts minimize the time of the slowest device. Among those that come close to that, they even out the work and
    keep `cut_cost[cut]` low, which is the traffic over a cut in the unit of `work`.
    """
    count, done = len(work), [0.0, *itertools.accumulate(work)]

    def in_time(device: int, first: int, time: float) -> int:
        return bisect.bisect_right(done, done[first] + time * speeds[device]) - 1

    def greedy(time: float) -> list[int]:
        cuts = [0]
        for device in range(len(speeds)):
            cuts.append(_farthest(fits, device, cuts[-1], in_time(device, cuts[-1], time)))
        return cuts

    low, high = done[-1] / sum(speeds), 1.001 * done[-1] / min(speeds)
    if greedy(high)[-1] < count:
        return None
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if greedy(middle)[-1] == count else (middle, high)
    time = high * _SLACK

    # No cut can lie after the greedy one, or so early that the devices after it could not finish in time.
    latest, earliest = greedy(time), [count]
    for speed in reversed(speeds):
        earliest.insert(0, bisect.bisect_left(done, done[earliest[0]] - 1.001 * time * speed))

    # costs[cut] is the least cost of the layers before `cut` on the devices so far: traffic, plus squared work.
    totals, traffic = (torch.tensor(values, dtype=torch.float64, device=CPU) for values in (done, cut_cost))
    costs = torch.full_like(totals, math.inf)
    costs[0] = 0
    choices = []
    for device, speed in enumerate(speeds):
        after, choice = costs.clone(), torch.arange(count + 1, device=CPU)
        stop = _farthest(fits, device, earliest[device], in_time(device, earliest[device], time))
        for first in range(earliest[device], latest[device] + 1):
            if costs[first] == math.inf:
                continue
            limit, stop = in_time(device, first, time), max(stop, first)
            while stop < limit and fits(device, first, stop + 1):  # A later start never means an earlier stop.
                stop += 1
            span = slice(first + 1, stop + 1)
            cost = costs[first] + traffic[first] + (totals[span] - done[first]) ** 2 / (speed * time * max(speeds))
            choice[span][cost < after[span]] = first
            after[span] = torch.minimum(cost, after[span])
        costs = after
        choices.append(choice)
    cuts = [count]
    for choice in reversed(choices):
        cuts.insert(0, int(choice[cuts[0]]))
    return cuts
