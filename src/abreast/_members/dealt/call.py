"""One call of an ensemble that has `devices`: each block of members runs on its own, and their results are joined."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._autograd.originals import sent
from abreast._autograd.parts import original_of
from abreast._dispatch.gates import for_the_callers_checkpoint
from abreast._dispatch.shell import memory_id, version_of
from abreast._explain.report import warn_once
from abreast._members import trunks
from abreast._members.arguments import Arguments
from abreast._members.attempts import Finder
from abreast._members.changes import Changes
from abreast._members.dealt.arguments import BlockArguments, overlapping, plain_of
from abreast._members.dealt.dealing import Dealing
from abreast._members.dealt.transform import BlockTransform, changes_trunk
from abreast._members.groups import Joined, count_used_members
from abreast._members.members import Members
from abreast._members.objects import DeepMap, MemberMap, Merger, PerMember
from abreast._members.results import fused_result
from abreast._members.statistics import is_updating
from abreast._split.partition import even
from abreast._stacked.tensor import Diverged, Stacked, stack_or_plain, wrap
from abreast._state.contents import parts_of, refill
from abreast._state.objects import ResultMap
from abreast._state.tree import Found

#: Runs some members on their arguments, and gives the result with stacked tensors.
RunBlock = Callable[[Members, Finder, Any, Any], Any]


def unjoined(result: Any, count: int, existing: Container[int]) -> Any:
    """A `Finish` for a block's result. An argument or a weight that is returned as it is comes as a plain copy."""

    def copied(x: Any) -> Any:
        return wrap(x.stack.clone()) if type(x) is Stacked and memory_id(x) in existing else x

    return ResultMap(copied)(result) if existing else result


_WRITTEN = (
    "Members write to their own argument. Under torchrun, each rank sees only the writes of its own members. Return "
    "the new values instead."
)


class _Outcome(NamedTuple):
    """What a block leaves. `arguments` are those that it has changed, by their position."""

    places: list[int]
    result: Any
    arguments: dict[int, Any]


class DealtCall:
    """A call of `members`, by the method `name`. Among ranks, only `apply` may change the trunk."""

    def __init__(self, dealing: Dealing, members: Members, name: str) -> None:
        self._dealing, self._dealer, self._members, self._what = dealing, dealing.dealer, members, f"calls {name}"
        self._known, self._sets_up = members.known, name == "apply"
        self._trunk = {id(x): x for module in members.modules for x in trunks.own_shared(module)}
        self._changes = Changes(self._dealer, members.total, self._known)
        self._used: list[tuple[list[int], list[Tensor]]] = []
        self._rows = members.indices or range(members.total)

    def run(self, block: RunBlock, find: Finder, args: Any, kwargs: Any) -> Any:
        dealer, members = self._dealer, self._members
        self._dealing.check_has_values()
        self._check_trunk()
        arguments = Arguments(args, kwargs, members.count)
        values = [*arguments.args, *arguments.kwargs.values()]
        dealer.agree(self._what, (members.indices, arguments.args, sorted(arguments.kwargs.items())))
        tensors = _tensors_in(values, self._known)
        sources = {id(x): plain_of(x) for x in tensors}
        trunk = {} if self._sets_up and not dealer.is_one_process else self._trunk
        outcomes, versions = list[_Outcome](), _versions_of(tensors)
        with dealer.visit([*sources.values(), *trunk.values()], arguments.consumed) as visit:
            sources = {key: visit.entered.get(id(x), x) for key, x in sources.items()}
            outcomes = [
                self._run_block(block, find, slot, places, arguments, sources, visit.entered, trunk)
                for slot, places in self._blocks(in_runs=bool(overlapping(list(sources.values()))))
                if dealer.holds(slot)
            ]
        if not dealer.is_one_process and versions != _versions_of(tensors):
            warn_once(_WRITTEN, category=UserWarning)
        known = [value for value, _ in self._known] + tensors
        outcomes, changes = visit.exchanged(outcomes, self._changes.waiting, known, members.stacks.root)
        self._changes.keep(changes)
        if self._sets_up:
            self._dealing.align_trunk(members.stacks.root)
        for position in {position for outcome in outcomes for position in outcome.arguments}:
            self._refill(values[position], position, outcomes, sources)
        arguments.finish()
        result = self._joined([outcome.places for outcome in outcomes], [outcome.result for outcome in outcomes])
        count_used_members(result, self._used)
        return fused_result(self._mapped(visit.leaving, result), members.count, ())

    def _check_trunk(self) -> None:
        for module in () if self._dealer.is_one_process or self._sets_up else self._members.modules:
            if "running_mean" in trunks.shared_names(module) and is_updating(module):
                raise changes_trunk(f"its {type(module).__name__} is in training mode")

    def _blocks(self, *, in_runs: bool) -> list[tuple[int, list[int]]]:
        """Each slot that has any of the call's members, with their places among those.

        `in_runs` of places that follow each other, a block's rows of an argument are a view.
        """
        owners, blocks = even(self._members.total, self._dealer.size).owners, dict[Any, list[int]]()
        for run, (slot, places) in enumerate(groupby(range(len(self._rows)), lambda at: owners[self._rows[at]])):
            blocks.setdefault((slot, run if in_runs else 0), []).extend(places)
        return [(slot, places) for (slot, _), places in blocks.items()]

    def _run_block(
        self,
        block: RunBlock,
        find: Finder,
        slot: int,
        places: list[int],
        arguments: Arguments,
        sources: Any,
        entered: Any,
        trunk: Any,
    ) -> _Outcome:
        dealer = self._dealer
        own = BlockArguments(places, dealer.devices[slot], sources, self._known)
        stacks = self._members.stacks._replace(changes=self._changes)
        members = Members(stacks, [self._rows[place] for place in places])
        is_alone = set(dealer.devices) == {torch.device("cpu")} and (dealer.is_one_process or not trunk)
        transform = BlockTransform(self._dealing, slot, trunk, entered)
        args, kwargs = own.of(arguments.args, arguments.kwargs)
        with for_the_callers_checkpoint(), nullcontext() if is_alone else transform.running():
            result = block(members, find, args, kwargs)
        self._used.append((places, members.used))
        changed = {at: own.restored(own.values[at]) for at, has in enumerate(own.hand_back(transform.written)) if has}
        return _Outcome(places, result, changed)

    def _mapped(self, function: Callable[[Tensor], Tensor], value: Any) -> Any:
        def plain(x: Tensor) -> Tensor:
            new = function(stack_or_plain(x))
            return x if new is stack_or_plain(x) else wrap(new) if type(x) is Stacked else new

        return plain(value) if isinstance(value, Tensor) else DeepMap(plain, self._known)(value)

    def _joined(self, blocks: list[list[int]], values: Sequence[Any]) -> Any:
        """What one call of all members would have given, on the first device."""
        home, devices = self._dealer.home, self._dealer.devices
        values = [self._mapped(lambda x: sent(x, home) if x.device in devices else x, value) for value in values]
        try:
            joined = Joined(blocks, self._members).of(values)
            return joined if isinstance(joined, Tensor) else self._mapped(_for_the_members_own, joined)
        except Diverged:
            own = {}
            for places, value in zip(blocks, values, strict=True):
                for row, place in enumerate(places):
                    own[place] = MemberMap(row, lambda x, row=row: _row(x, row), self._known)(value)
            kept = (id(value) for value, _ in self._known)
            return Merger(kept, by_leaf=True)([own[place] for place in range(len(own))])

    def _refill(self, argument: Any, position: int, outcomes: list[_Outcome], sources: Any) -> None:
        """Give a list, a dict or a cache what the members have left in their copies of it."""
        column = [outcome.arguments.get(position, argument) for outcome in outcomes]
        joined = self._joined([outcome.places for outcome in outcomes], column)
        if isinstance(joined, PerMember):
            raise RuntimeError(
                f"Members left different things in their shared {type(argument).__name__} argument. Give each its "
                "own, with abreast.each([...])."
            )
        _refill(argument, joined)


def _refill(value: Any, new: Any) -> None:
    if isinstance(value, tuple):
        for item, other in zip(value, new, strict=True):
            if item is not other and parts_of(item) is not None:
                _refill(item, other)
    else:
        refill(value, parts_of(new) or {})


def _for_the_members_own(result: Tensor) -> Tensor:
    """Have a result show the gradient of what the members made, and not only of its copies on the way here."""
    if (original := original_of(result)) is not None:
        original.look_through_copies()  # From another device.
        original.look_through_copies()  # From a loop.
    return result


def _versions_of(tensors: list[Tensor]) -> list[int]:
    return [version_of(stack_or_plain(x)) for x in tensors]


def _row(x: Any, row: int) -> Any:
    return x.stack[row] if type(x) is Stacked else x


def _tensors_in(values: list[Any], known: Any) -> list[Tensor]:
    _Search(found := Found(), known)(values)
    return found


class _Search(ResultMap):
    def _map(self, value: Any) -> Any:
        if isinstance(value, PerMember):
            self(list(value))
        return value if isinstance(value, PerMember) else super()._map(value)
