"""What pieces of the batch, and cut weights, add to a profile."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from abreast._placement.plan.profile import CALLER, EVERYWHERE, NEVER, Allocation, Profile, Scope, Use, Work


def replicated_weights(profile: Profile) -> list[Allocation]:
    """The weights that each replica needs a copy of, because pieces of the batch use them."""
    used = (use.allocation for use in profile.uses if use.scope == Scope.REPLICA)
    return [each for each in dict.fromkeys(used) if each.kind == "weight" and each.layer != EVERYWHERE]


def _weights_gradients(profile: Profile) -> dict[str, list[Allocation]]:
    """For each weight, the gradients that a piece of the batch makes for it, and their sums, in order."""
    gradients: dict[str, list[Allocation]] = {}
    for each in profile.allocations:
        if each.weight and each.scope in (Scope.PIECE, Scope.CUT) and each.start in profile.backward:
            gradients.setdefault(each.weight, []).append(each)
    return gradients


def with_pieces(profile: Profile, has_replicas: bool, turns: int) -> Profile:
    """`profile`, which is `in_pieces`, with several replicas, or `turns` micro-batches, or both. 3 means more too.

    Weights are sent ahead as the call starts. The pieces' gradients for a weight are added up as they are made, and
    the replicas' sums pass along to the first replica at the very end of backward, one weight after the other.
    """
    meetings, gradients = profile.spans(), _weights_gradients(profile)

    def after_all_turns(end: int) -> int:
        is_early = turns > 1 and end <= meetings[-1]
        return meetings[bisect.bisect_left(meetings, end)] + 1 if is_early else end

    new, added, sums = dict[Allocation, Allocation](), list[Allocation](), list[Use]()
    for sent, (name, made) in enumerate(gradients.items(), profile.backward.stop):
        size, is_cut = max(each.nbytes for each in made), made[0].scope == Scope.CUT
        end = sent + 1 if has_replicas and not is_cut else after_all_turns(max(each.start for each in made) + 1)
        scope = Scope.CUT if is_cut else Scope.REPLICA
        added.append(
            total := Allocation(made[0].layer, size, min(made[0].start + 1, end - 1), end, scope=scope, weight=name)
        )
        # On another stage, a tied weight has a sum of its own.
        others = {each.layer: each.start for each in reversed(made) if each.layer != total.layer}
        sums += [Use(total, layer, size, min(start + 1, end - 1), end, scope=scope) for layer, start in others.items()]
        if has_replicas and not is_cut:  # The sum that has arrived, and what that adds up to.
            added.append(Allocation(made[-1].layer, 2 * size, sent, sent + 1, scope=Scope.SUMMING, weight=name))
        # To add a gradient takes room for it and for the result. A replica's last turn has freed the weight by then.
        adding = 2 if is_cut or turns > 1 + has_replicas else turns - 1
        for each in made:
            copies = {"add_": 0, "add.Tensor": adding}.get(each.origin, 1)
            new[each] = replace(each, nbytes=copies * each.nbytes, end=each.start + 1)

    def changed(use: Use) -> Use:
        if use.allocation in new:
            return replace(use, allocation=new[use.allocation], nbytes=0, keeps_alive=False)
        if use.scope != Scope.REPLICA:
            return use
        if use.allocation.kind != "weight":
            return replace(use, end=after_all_turns(use.end))
        if use.start not in profile.backward:
            return replace(use, start=0, end=after_all_turns(use.end))
        # A checkpoint's second run makes a new copy, which lasts until the layer's backward.
        later = (each.start for each in gradients.get(use.allocation.weight, ()) if each.start > use.start)
        return replace(use, end=next(later, use.start) + 1, tensor=-1 - use.tensor)

    allocations = [new.get(each, each) for each in profile.allocations] + added
    return replace(profile, allocations=allocations, uses=[*map(changed, profile.uses), *sums])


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
    kept = [each for each in profile.allocations if each.origin != "optimizer"] + profile.step_if_cut
    new = {each: replace(each, layer=EVERYWHERE, scope=Scope.CUT) for each in kept if each.weight in names}
    added = [each for call in profile.work if call.weight in names and call.kernels for each in _while_running(call)]
    if not profile.rows:  # `with_pieces` sees to the sums of gradients, and the results are gathered.
        added += [replace(each, end=each.start + 1) for each in new.values() if each.origin == "add.Tensor"]
        results = (
            use.allocation for use in profile.uses if use.layer == CALLER != use.allocation.layer and use.end == NEVER
        )
        new = {each: replace(each, end=profile.backward.start) for each in results if each.kind == "activation"} | new

    def moved(use: Use) -> Use:
        if (allocation := new.get(use.allocation)) is None:
            return use
        is_part = allocation.layer == EVERYWHERE
        return replace(use, allocation=allocation, layer=EVERYWHERE if is_part else use.layer)

    allocations = [new.get(each, each) for each in kept] + added
    return replace(profile, allocations=allocations, uses=list(map(moved, profile.uses)), cut=frozenset(names))


def largest_cuttable(profile: Profile, parts: int, least: float) -> list[str]:
    """Largest first, the weights that could be cut in `parts`, and need `least` bytes or more with their state."""
    sizes = Counter[str]()
    for each in profile.allocations:
        if each.is_fixed and profile.cuttable.get(each.weight, 0) >= parts:
            sizes[each.weight] += each.nbytes
    return [name for name, size in sizes.most_common() if size >= least]
