"""What pieces of the batch, and cut weights, add to a profile."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from abreast._placement.plan.profile import EVERYWHERE, Allocation, Profile, Scope, Use, Work


def _replaced(profile: Profile, new: Mapping[Allocation, Allocation], added: list[Allocation]) -> Profile:
    def moved(use: Use) -> Use:
        if (allocation := new.get(use.allocation)) is None:
            return use
        if allocation.layer == EVERYWHERE:  # Its parts are used where they are.
            return replace(use, allocation=allocation, layer=EVERYWHERE, scope=Scope.CUT)
        return replace(use, allocation=allocation)

    allocations = [new.get(each, each) for each in profile.allocations] + added
    return replace(profile, allocations=allocations, uses=list(map(moved, profile.uses)))


def replicated_weights(profile: Profile) -> list[Allocation]:
    """The weights that each replica needs a copy of, because pieces of the batch use them."""
    used = (use.allocation for use in profile.uses if use.scope == Scope.REPLICA)
    return [each for each in dict.fromkeys(used) if each.kind == "weight" and each.layer != EVERYWHERE]


def with_pieces(profile: Profile, has_replicas: bool) -> Profile:
    """`profile`, which is `in_pieces`, with the replicas' weights, and the sums of the pieces' gradients.

    A sum lasts until the last micro-batch has added to it. With replicas, all are sent at the end of backward.
    """
    gradients: dict[str, list[Allocation]] = {}
    for each in profile.allocations:
        if each.weight and each.scope == Scope.PIECE and each.start in profile.backward:
            gradients.setdefault(each.weight, []).append(each)
    meetings = [*(each.time for each in profile.meetings), profile.backward.stop]
    new, sums = {each: replace(each, scope=Scope.REPLICA) for each in replicated_weights(profile) if has_replicas}, []
    for name, (first, *others) in gradients.items():
        last = max(others, key=lambda each: each.start, default=first)
        end = meetings[-1 if has_replicas else bisect.bisect(meetings, last.start)] + 1
        sums.append(
            Allocation(first.layer, last.nbytes, min(first.end, end - 1), end, scope=Scope.REPLICA, weight=name)
        )
        new |= {each: replace(each, nbytes=0) for each in (first, *others) if each.origin.startswith("add")}
    return _replaced(profile, new, sums)


def _while_running(call: Work) -> Iterator[Allocation]:
    """What one call of a cut layer needs besides the weight, in forward or in backward."""
    start, end = call.start, call.start + call.kernels
    own = Scope.ROWS if call.runs == "pieces" else Scope.REPLICA
    yield Allocation(EVERYWHERE, call.output_bytes, start, end, scope=Scope.REPLICA if call.is_lookup else Scope.CUT)
    if not call.is_backward:
        yield Allocation(EVERYWHERE, call.input_bytes, start, max(end, call.saved_until), scope=Scope.REPLICA)
        yield Allocation(call.layer, call.output_bytes, start, end, scope=own)
    elif not call.is_lookup:
        yield Allocation(EVERYWHERE, call.input_bytes, start, end, scope=Scope.REPLICA)


def with_cuts(profile: Profile, names: Collection[str]) -> Profile:
    """The profile if each device held a part of the weights `names`, with their gradients and optimizer state."""
    if not names:
        return profile
    cut = [each for each in profile.allocations if each.weight in names]
    new = {each: replace(each, layer=EVERYWHERE, scope=Scope.CUT) for each in cut}
    added = [each for call in profile.work if call.weight in names and call.kernels for each in _while_running(call)]
    return replace(_replaced(profile, new, added), cut=frozenset(names))


def largest_cuttable(profile: Profile, parts: int, least: float) -> list[str]:
    """Largest first, the weights that could be cut in `parts`, and need `least` bytes or more with their state."""
    sizes = Counter[str]()
    for each in profile.allocations:
        if each.is_fixed and profile.cuttable.get(each.weight, 0) >= parts:
            sizes[each.weight] += each.nbytes
    return [name for name, size in sizes.most_common() if size >= least]
