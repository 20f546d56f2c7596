"""Turning a group with one set of values into a group for each member, and rearranging such groups."""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence

from torch import Tensor

from abreast._members import registry
from abreast.optim._state import Group, member_groups, stacks_of
from abreast.optim._values import member_count

# What the first of the members' groups holds for all of them.
_OF_THE_FIRST = ("params", "param_names", "frozen", "shared")


def for_each_member(first: Group, sources: Sequence[Group]) -> list[Group]:
    """A group for each member, with the values of its source. The first has the parameters of `first`."""
    groups = []
    for member, source in enumerate(sources):
        own = {
            key: x if type(x) in (float, tuple) else x.clone() if isinstance(x, Tensor) else copy.copy(x)
            for key, x in source.items()
            if key not in _OF_THE_FIRST
        }
        keys = ("params", "param_names") if member else _OF_THE_FIRST
        held: Group = {key: [] if member else first[key] for key in keys if key in first}
        groups.append({**held, **own, "member": member, "members": len(sources)})
    return groups


def refuse_shared(first: Group, why: str) -> None:
    for place in first.get("shared", ()):
        if (parameter := first["params"][place]).requires_grad:
            raise ValueError(
                f"{why}, but a parameter of shape {list(parameter.shape)} is shared by all members, and trains. Give "
                "the shared parameters a group of their own, with single values."
            )


def places_of_members(param_groups: list[Group]) -> tuple[list[int], int]:
    """The places, in the user's list, of the groups that hold the members' stacks, and the number of members."""
    places, counts = [], set()
    for place, (first, *_) in enumerate(member_groups(param_groups)):
        stacks = stacks_of(first)
        plain = [] if "members" in first or first.get("stacked") else registry.outside_ensembles(stacks)
        if len(plain) < len(set(map(id, stacks))):
            places.append(place)
            counts.add(None if plain else member_count(stacks))
    if len(counts) != 1 or (count := counts.pop()) is None:
        raise ValueError(
            "Hyperparameters for each member need groups that hold only the parameters of an Ensemble, all for the "
            "same number of members. Give other parameters a group of their own. If they too have a row for each "
            'member, add "stacked": True to their group.'
        )
    return places, count


def split(param_groups: list[Group], places: Container[int], count: int) -> tuple[list[Group], list[int]]:
    """The groups with those at `places` made one for each member, and the position that each has come from."""
    groups: list[Group] = []
    sources: list[int] = []
    position = 0
    for place, own in enumerate(member_groups(param_groups)):
        if place in places and "members" not in own[0]:
            groups += for_each_member(own[0], [{**own[0], "split": True}] * count)
            sources += [position] * count
        else:
            groups += own
            sources += range(position, position + len(own))
        position += len(own)
    return groups, sources


def split_like(param_groups: list[Group], others: list[Group]) -> tuple[list[Group], list[int]]:
    """`split`, wherever `others` have been split since they were made."""
    counts = {place: len(own) for place, own in enumerate(member_groups(others)) if own[0].get("split")}
    return split(param_groups, counts, max(counts.values(), default=0))
