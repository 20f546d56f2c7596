"""One call of an ensemble that has `devices`: each block of members runs on its own, and their results are joined."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast._devices import CPU
from abreast._dispatch.gates import for_the_callers_checkpoint
from abreast._dispatch.shell import memory_id, version_of
from abreast._explain.report import warn_once
from abreast._members import trunks
from abreast._members.arguments import Arguments
from abreast._members.attempts import Finder
from abreast._members.changes import Changes, is_of_block
from abreast._members.dealt.arguments import BlockArguments, overlapping, plain_of
from abreast._members.dealt.dealing import Dealing
from abreast._members.dealt.results import joined, with_stacks
from abreast._members.dealt.transform import BlockTransform, changes_trunk
from abreast._members.groups import count_used_members
from abreast._members.member_hooks import hook_numbers
from abreast._members.members import Members
from abreast._members.objects import PerMember
from abreast._members.results import fused_result
from abreast._members.statistics import is_updating
from abreast._split.parameters import Dealt, Visit
from abreast._split.partition import even
from abreast._stacked.tensor import stack_or_plain
from abreast._state.contents import parts_of, refill
from abreast._state.modules import call_hooks
from abreast._state.objects import ResultMap, find_in
from abreast._state.tree import Found, Pair
from abreast._state.variables import functions_of, variables_of

#: Runs some members on their arguments, and gives the result with stacked tensors.
RunBlock = Callable[[Members, Finder, Any, Any], Any]

_WRITTEN = (
    "Members write to their own argument. Under torchrun, each rank sees only the writes of its own members. Return "
    "the new values instead."
)
_KEPT = (
    "A hook keeps a tensor outside the members. With devices it runs once for each block of members, so that tensor "
    "is only one block's. To get all members', keep it on the module, as in `module.kept = output`, and read it there."
)
# For each ensemble's module, the numbers of the hooks that have been searched for such a tensor.
_searched: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


class _Outcome(NamedTuple):
    """What a block leaves. `arguments` are those that it has changed, by their position."""

    places: list[int]
    result: Any
    arguments: dict[int, Any]


class DealtCall:
    """A call of `members` by the method `name`, for which `block` runs what `find` gives."""

    def __init__(self, dealing: Dealing, members: Members, name: str, block: RunBlock, find: Finder) -> None:
        self._dealing, self._dealer, self._members = dealing, dealing.dealer, members
        self._name, self._block, self._find, self._known = name, block, find, members.known
        # Among ranks, only `apply` may change the trunk.
        self._is_trunk_free = self._dealer.is_one_process or name == "apply"
        self._trunk = {id(x): x for module in members.modules for x in trunks.own_shared(module)}
        self._changes = Changes(self._dealer, members.total, self._known)
        self._used: list[tuple[list[int], list[Tensor]]] = []
        self._rows = members.indices or range(members.total)
        self._hooks, self._written = hook_numbers(members.modules), set[int]()

    def run(self, args: Any, kwargs: Any) -> Any:
        dealer, members, root = self._dealer, self._members, self._members.stacks.root
        self._dealing.check_has_values()
        self._check_trunk()
        arguments = Arguments(args, kwargs, members.count)
        values = [*arguments.args, *arguments.kwargs.values()]
        dealer.agree(f"calls {self._name}", (members.indices, arguments.args, sorted(arguments.kwargs.items())))
        tensors = _tensors_in(values, self._known)
        sources = {id(x): plain_of(x) for x in tensors if not self._is_in_place(x)}
        outcomes, versions = list[_Outcome](), {key: version_of(x) for key, x in sources.items()}
        with dealer.visit(root, self._name, [*sources.values(), *self._on_every_rank()], arguments.consumed) as visit:
            sources = {key: visit.entered.get(id(x), x) for key, x in sources.items()}
            outcomes = [
                self._run_block(slot, places, arguments, sources, visit)
                for slot, places in self._blocks(in_runs=bool(overlapping(list(sources.values()))))
                if dealer.holds(slot)
            ]
            if visit.leaves is not None:
                results = map(stack_or_plain, _tensors_in(outcomes, self._known))
                visit.check_weights(list(results), [stack for _, stacks in self._used for stack in stacks])
        if self._hooks:
            _searched[root] = self._hooks
        for x in (x for x in tensors if id(x) in sources):
            self._hand_back(stack_or_plain(x), sources[id(x)], versions[id(x)])
        known = [value for value, _ in self._known] + tensors
        outcomes, changes = visit.exchanged(outcomes, self._changes.waiting, known)
        self._changes.keep(changes)
        if self._name == "apply":
            self._dealing.align_trunk(root)
        blocks = [outcome.places for outcome in outcomes]
        for position in {position for outcome in outcomes for position in outcome.arguments}:
            column = [outcome.arguments.get(position, values[position]) for outcome in outcomes]
            _refill(values[position], joined(dealer, members, blocks, column))
        arguments.finish()
        result = joined(dealer, members, blocks, [outcome.result for outcome in outcomes])
        count_used_members(result, self._used)
        return fused_result(with_stacks(visit.leaving, result, self._known), members.count, ())

    def _is_in_place(self, x: Tensor) -> bool:
        """Whether an argument is dealt as the members are, as `each` of another ensemble's weight may be."""
        stack, dealer = stack_or_plain(x), self._dealer
        if stack is x or not isinstance(stack, Dealt) or stack.group is not dealer or self._members.indices is not None:
            return False
        is_local = dealer.is_one_process or not (stack.requires_grad and torch.is_grad_enabled())
        return is_local and stack.axis == 0 and stack.partition is even(len(stack), dealer.size)

    def _hand_back(self, argument: Tensor, source: Tensor, version: int) -> None:
        """`source` is `argument`, or a plain copy of it. Its `version` before the call misses writes by `.data`."""
        if version_of(source) == version and not (self._written and memory_id(source) in self._written):
            return
        if not self._dealer.is_one_process:
            warn_once(_WRITTEN, category=UserWarning)
        elif source is not argument:
            (argument.data if argument.is_leaf and argument.requires_grad else argument).copy_(source)

    def _check_trunk(self) -> None:
        for module in () if self._is_trunk_free else self._members.modules:
            if "running_mean" in trunks.shared_names(module) and is_updating(module):
                raise changes_trunk(f"its {type(module).__name__} is in training mode")

    def _on_every_rank(self) -> list[Tensor]:
        """The ensemble's tensors that are not dealt: the trunk, shared attributes, and `functional_call`'s weights."""
        weights = (x for module in self._members.modules for x in module._parameters.values())
        found = () if self._is_trunk_free else (*self._trunk.values(), *self._members.stacks.shared, *weights)
        return [x for x in found if isinstance(x, Tensor) and not isinstance(x, Dealt)]

    def _blocks(self, *, in_runs: bool) -> list[tuple[int, list[int]]]:
        """Each slot that has any of the call's members, with their places among those.

        `in_runs` of places that follow each other, a block's rows of an argument are a view.
        """
        owners, blocks = even(self._members.total, self._dealer.size).owners, dict[Any, list[int]]()
        for run, (slot, places) in enumerate(groupby(range(len(self._rows)), lambda at: owners[self._rows[at]])):
            blocks.setdefault((slot, run if in_runs else 0), []).extend(places)
        return [(slot, places) for (slot, _), places in blocks.items()]

    def _run_block(self, slot: int, places: list[int], arguments: Arguments, sources: Any, visit: Visit) -> _Outcome:
        dealer = self._dealer
        own = BlockArguments(places, dealer.devices[slot], sources, self._known)
        members = Members(self._members.stacks._replace(changes=self._changes), [self._rows[at] for at in places])
        trunk = self._trunk if dealer.is_one_process or not self._is_trunk_free else {}
        transform = BlockTransform(self._dealing, slot, trunk, visit.entered, visit.leaves)
        args, kwargs = own.of(arguments.args, arguments.kwargs)
        has_duties = not dealer.is_one_process and (trunk or visit.entered or visit.leaves is not None)
        is_needed = set(dealer.devices) != {CPU} or has_duties or own.has_copies
        with for_the_callers_checkpoint(), transform.running() if is_needed else nullcontext():
            result = self._block(members, self._find, args, kwargs)
        self._used.append((places, members.used))
        self._written |= transform.written
        if self._hooks and len(places) < len(self._rows) and _searched.get(members.stacks.root) != self._hooks:
            self._search_hooks()
        changed = {at: own.restored(own.values[at]) for at, has in enumerate(own.hand_back(transform.written)) if has}
        return _Outcome(places, result, changed)

    def _search_hooks(self) -> None:
        hooks = [x for module in self._members.modules for table in call_hooks(vars(module)) for x in table.values()]
        named = [variable.value for x in hooks for code in functions_of(x) for _, variable in variables_of(code)]
        modules = set(map(id, self._members.modules))
        if any(map(is_of_block, find_in((hooks, named), lambda x: is_of_block(x) or id(x) in modules))):
            warn_once(_KEPT, category=UserWarning)


def _refill(argument: Any, new: Any) -> None:
    """Give a list, a dict or a cache what the members have left in their copies of it."""
    if isinstance(new, PerMember):
        raise RuntimeError(
            f"Members left different things in their shared {type(argument).__name__} argument. Give each its own, "
            "with abreast.each([...])."
        )
    if not isinstance(argument, tuple):
        return refill(argument, parts_of(new) or {})
    for item, other in zip(argument, new, strict=True):
        if item is not other and not isinstance(item, PerMember) and parts_of(item) is not None:
            _refill(item, other)


def _tensors_in(values: list[Any], known: list[Pair]) -> list[Tensor]:
    _Search(found := Found(), known)(values)
    return found


class _Search(ResultMap):
    def _map(self, value: Any) -> Any:
        if isinstance(value, PerMember):
            self(list(value))
        return value if isinstance(value, PerMember) else super()._map(value)
