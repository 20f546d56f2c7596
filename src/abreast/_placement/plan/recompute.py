"""What recomputing modules would do to a profile, and which are worth it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from abreast._placement.plan.profile import Block, Loan, Profile, Region


def _dropped(profile: Profile, region: Region) -> list[Loan]:
    """The saved tensors that a replay of `region` would bring back."""
    loans = profile.loans[region.loans.start : region.loans.stop]
    return [loan for loan in loans if loan.keeps and loan.replayable and loan.needed is not None]


def _is_remade(profile: Profile, region: Region, block: int) -> bool:
    return block in region.blocks and profile.blocks[block].replayable


def with_recomputation(profile: Profile, names: Collection[str]) -> Profile:
    """The profile if the modules `names`, of which none holds another, kept only their inputs for backward."""
    blocks, loans, units = list(profile.blocks), list(profile.loans), [replace(unit) for unit in profile.units]
    slowed: set[int] = set()
    for region in profile.regions:
        dropped = _dropped(profile, region) if region.name in names else []
        if not dropped:
            continue
        replay, release = min(loan.needed or 0 for loan in dropped), max(loan.end for loan in dropped)
        remade: dict[int, int] = {}
        for index in region.loans:
            loan = loans[index]
            if not loan.replayable:
                continue
            slowed.add(loan.unit)
            if not _is_remade(profile, region, loan.block):
                loans[index] = replace(loan, end=release, keeps=True)
            elif not loan.keeps:  # The tape holds a copy from another device, and not the original.
                loans[index] = replace(loan, end=release)
            elif loan.needed is None:
                loans[index] = replace(loan, keeps=False, end=loan.start + 1)
            else:
                if loan.block not in remade:
                    remade[loan.block] = len(blocks)
                    blocks.append(Block(blocks[loan.block].unit, blocks[loan.block].nbytes, replay, replay + 1))
                loans[index] = replace(loan, block=remade[loan.block], start=replay)
    for unit in slowed:  # Forward is about a third of a step.
        units[unit].flops += units[unit].flops // 3
    return replace(profile, units=units, blocks=blocks, loans=loans)


def shortlists(profile: Profile) -> Iterator[list[str]]:
    """Lists of modules to recompute, each with the greatest saving first. They go from large modules to small.

    A large module saves more in all, but needs it all back at once.
    """
    last_saver = {loan.block: index for index, loan in enumerate(profile.loans) if loan.keeps}
    savings, largest = Counter[str](), Counter[str]()
    for region in profile.regions:
        blocks = {loan.block for loan in _dropped(profile, region) if _is_remade(profile, region, loan.block)}
        savings[region.name] += sum(profile.blocks[b].nbytes for b in blocks if last_saver[b] in region.loans)
        largest[region.name] = max(largest[region.name], sum(profile.blocks[b].nbytes for b in blocks))
    candidates = [name for name, saving in savings.most_common() if name and saving > 0]
    limit, before = max((largest[name] for name in candidates), default=0), None
    while small := {name for name in candidates if largest[name] <= limit}:
        outermost = [
            name
            for name in candidates
            if name in small and not any(name[:end] in small for end, letter in enumerate(name) if letter == ".")
        ]
        if outermost != before:
            yield (before := outermost)
        if sum(savings[name] for name in outermost) < savings[candidates[0]] / 2:
            return
        limit //= 2
