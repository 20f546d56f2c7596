"""Hooks that members register on themselves during a call. All members have one table of hooks between them."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NoReturn

from torch import nn

from abreast import _torch
from abreast._explain.report import warn_once
from abreast._members.objects import Merger, PerMember
from abreast._members.stacking import ignore
from abreast._members.trunks import shared_names
from abreast._state.modules import State, call_hooks, modules_of

#: Every table of a module's hooks, with those that say how each hook is to be called.
HOOK_TABLES = (*_torch.CALL_HOOKS, *_torch.CALL_HOOK_OPTIONS, *_torch.STATE_DICT_HOOKS)
# Torch calls no backward hook until this says which kind it is.
_FLAGS = set(_torch.CALL_HOOK_STATE).difference(HOOK_TABLES)


def hook_numbers(modules: Sequence[nn.Module]) -> set[int]:
    """The keys of the hooks that the modules have now."""
    return {number for module in modules for table in call_hooks(vars(module)) for number in table}


def _for_all(hooks: dict[int, Any], total: int, elsewhere: Sequence[int]) -> Any:
    """One entry of the table, from the `hooks` of some members. It is one hook, if all have one that does the same."""
    merge = Merger() if len(hooks) == total else Merger(stack=None)  # A stack needs a row for every member.
    if isinstance(common := merge([hooks[member] for member in sorted(hooks)]), PerMember):
        hooks = dict.fromkeys(elsewhere, _on_another_rank) | hooks
    elif len(hooks) + len(elsewhere) == total:
        return common
    else:
        hooks = dict.fromkeys([*hooks, *elsewhere], common)
    return PerMember(hooks.get(member, ignore) for member in range(total))


def _on_another_rank(*_: Any) -> NoReturn:
    raise RuntimeError("This member's own hook has stayed on another rank. Keep what differs in an attribute.")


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
    for key in _torch.CALL_HOOKS:
        if not any(map(itemgetter(key), states)):
            continue
        added = [[number for number in state[key] if number not in before] for state in states]
        if not any(added):
            continue
        # If all have registered as many, they are filed under the numbers of the first.
        adding = list(zip(states, added, members, strict=True))
        for together in [adding] if len(set(map(len, added))) == 1 else [[one] for one in adding]:
            first, numbers, _ = together[0]
            vars(module).update({name: first[name] for name in _FLAGS if numbers and first[name] is not None})
            for place, number in enumerate(numbers):
                hooks = {i: state[key][own[place]] for state, own, owners in together for i in owners}
                vars(module)[key][number] = _for_all(hooks, total, elsewhere if together is adding else ())
                for table in _torch.CALL_HOOK_OPTIONS:
                    if number in first[table]:
                        vars(module)[table][number] = first[table][number]


def warn_of_parameter_hooks(member: nn.Module) -> None:
    """After a member's turn in `apply`, where its parameters are not the ones that later calls use."""
    own = (x for m in modules_of(member) for name, x in m._parameters.items() if name not in shared_names(m))
    if any(x is not None and _torch.hooks_of(x) for x in own):
        warn_once(
            "apply has registered a hook on a member's parameter, which the Ensemble does not keep. Change the "
            "gradients of ensemble.parameters() after backward instead.",
            category=UserWarning,
        )
