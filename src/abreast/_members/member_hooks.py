"""Hooks that members register on themselves during a call. All members have one table of hooks between them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from torch import nn

from abreast import _torch
from abreast._members.objects import PerMember
from abreast._members.stacking import ignore
from abreast._state.modules import State, call_hooks

#: Every table of a module's hooks, with those that say how each hook is to be called.
HOOK_TABLES = (*_torch.CALL_HOOKS, *_torch.CALL_HOOK_OPTIONS, *_torch.STATE_DICT_HOOKS)


def hook_numbers(modules: Sequence[nn.Module]) -> set[int]:
    """The keys of the hooks that the modules have now."""
    return {number for module in modules for table in call_hooks(vars(module)) for number in table}


def _for_some(hook: Any, owners: Sequence[int], total: int) -> list[Any]:
    return [hook if member in owners else ignore for member in range(total)]


def keep_hooks(
    module: nn.Module,
    states: Sequence[State],
    members: Sequence[Sequence[int]],
    total: int,
    before: set[int],
    elsewhere: Sequence[int] = (),
) -> None:
    """Give `module` the hooks that are new in `states`. `members` says whose state each is.

    The members that run `elsewhere`, on other ranks, are taken to do what all of these do.
    """
    own = vars(module)
    for key in _torch.CALL_HOOKS:
        if not any(map(itemgetter(key), states)):
            continue
        added = [[number for number in state[key] if number not in before] for state in states]
        if not any(added):
            continue
        # If all have registered as many, those of the first serve for all.
        adding = list(zip(states, added, members, strict=True))
        if len(set(map(len, added))) == 1:
            adding = [(states[0], added[0], [*chain(*members), *elsewhere])]
        for state, numbers, owners in adding:
            for number in numbers:
                hook: Any = state[key][number]
                own[key][number] = hook if len(owners) == total else PerMember(_for_some(hook, owners, total))
                for table in _torch.CALL_HOOK_OPTIONS:
                    if number in state[table]:
                        own[table][number] = state[table][number]
