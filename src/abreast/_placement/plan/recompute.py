"""What recomputing modules would do to a profile, and which modules are worth it."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from abreast._placement.plan.profile import Allocation, ModuleCall, Profile, Use


def parents(name: str) -> list[str]:
    """The names of the modules above `name`: ["a", "a.b"] for "a.b.c"."""
    return [name[:end] for end, letter in enumerate(name) if letter == "."]


def _dropped(profile: Profile, call: ModuleCall) -> list[Use]:
    """The saved tensors that `call` would not keep, because backward computes them again."""
    uses = profile.uses[call.uses.start : call.uses.stop]
    return [use for use in uses if use.keeps_alive and use.replayable and use.unpacked is not None]


def _is_recomputed(use: Use, call: ModuleCall) -> bool:
    return use.allocation.replayable and use.allocation.start in call.times


def with_recomputation(profile: Profile, names: Collection[str]) -> Profile:
    """The profile if the modules `names`, of which none holds another, kept only their inputs for backward."""
    allocations, uses, layers = list(profile.allocations), list(profile.uses), list(profile.layers)
    slowed, work, starts = set[int](), list(profile.work), [each.start for each in profile.work]
    for call in profile.calls:
        if call.name not in names or not (dropped := _dropped(profile, call)):
            continue
        replay, release = min(use.unpacked or 0 for use in dropped), max(use.end for use in dropped)
        recomputed: dict[Allocation, Allocation] = {}
        for index in call.uses:
            if not (use := uses[index]).replayable:
                continue
            slowed.add(use.layer)
            if not _is_recomputed(use, call):  # The tape holds the module's inputs.
                uses[index] = replace(use, end=release, keeps_alive=True)
            elif not use.keeps_alive:  # The tape holds a copy from another device, and not the original.
                uses[index] = replace(use, end=release)
            elif use.unpacked is None:
                uses[index] = replace(use, keeps_alive=False, end=use.start + 1)
            else:
                old = use.allocation
                new = recomputed.setdefault(old, Allocation(old.layer, old.nbytes, replay, replay + 1, scope=old.scope))
                uses[index] = replace(use, allocation=new, start=replay)
        allocations += recomputed.values()
        again = profile.work[bisect.bisect_left(starts, call.times.start) : bisect.bisect_left(starts, call.times.stop)]
        work += [replace(each, start=replay, is_backward=True, sent=0) for each in again]
    for layer in slowed:  # Forward is about a third of a step.
        layers[layer] = replace(layers[layer], flops=layers[layer].flops * 4 // 3)
    return replace(
        profile, layers=layers, allocations=allocations, uses=uses, work=sorted(work, key=lambda each: each.start)
    )


def candidate_lists(profile: Profile) -> Iterator[list[str]]:
    """Lists of modules to recompute, each with the greatest saving first. They go from large modules to small.

    A large module saves more in all, but its replay needs all of that memory at once.
    """
    last_saver = {use.allocation: index for index, use in enumerate(profile.uses) if use.keeps_alive}
    savings, largest = Counter[str](), Counter[str]()
    for call in profile.calls:
        recomputed = {use.allocation for use in _dropped(profile, call) if _is_recomputed(use, call)}
        savings[call.name] += sum(each.nbytes for each in recomputed if last_saver[each] in call.uses)
        largest[call.name] = max(largest[call.name], sum(each.nbytes for each in recomputed))
    candidates = [name for name, saving in savings.most_common() if name and saving > 0]
    limit, before = max((largest[name] for name in candidates), default=0), None
    while small := {name for name in candidates if largest[name] <= limit}:
        outermost = [name for name in candidates if name in small and small.isdisjoint(parents(name))]
        if outermost != before:
            yield (before := outermost)
        if sum(savings[name] for name in outermost) < savings[candidates[0]] / 2:
            return
        limit //= 2
