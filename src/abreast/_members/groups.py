"""Members that part ways run as a few fused calls, one for each group that stays together.

Groups do not run in the members' order, and each has copies of its rows. So none is kept until all have run, and what
would show either fact makes all of them give way to the loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.originals import stands_for
from abreast._dispatch.shell import flatten
from abreast._members.arguments import Each
from abreast._members.attempts import Attempt, Finder
from abreast._members.distributions import has_member_axis
from abreast._members.members import Members
from abreast._members.objects import Merger, PerMember, stacked_in
from abreast._members.results import refuse_gradient
from abreast._stacked import absence
from abreast._stacked.constants import constant
from abreast._stacked.tensor import Diverged, Stacked, stack_of, wrap
from abreast._state.batch_axis import is_listed
from abreast._state.contents import Parts, has_changed
from abreast._state.join import Column, Join
from abreast._state.objects import ResultMap
from abreast._state.tree import TreeMap, leaves

#: The places of some members among those of the call.
Group = list[int]


def _parted(group: Group, keys: Sequence[Hashable]) -> list[Group]:
    found: dict[Hashable, Group] = {}
    for place, key in zip(group, keys, strict=False):
        found.setdefault(key, []).append(place)
    return list(found.values()) if len(keys) == len(group) else [group]


def grouped(members: Members, find: Finder, args: Any, kwargs: Any, keys: Sequence[Hashable]) -> tuple[Any, int]:
    """The result, with stacked tensors, and the number of groups. Members with equal `keys` start in one group.

    If this raises `Diverged`, it has been undone.
    """
    waiting, done = _parted(list(range(members.count)), keys), list[tuple[Group, Attempt, Any]]()
    if len(waiting) < 2 or not _torch.is_eager() or not members.may_part():
        raise Diverged("there are no groups")
    try:
        while waiting:
            if 2 * (len(done) + len(waiting)) > members.count:
                raise Diverged("so many groups would be slower than the loop")
            group = waiting.pop(0)
            try:
                done.append((group, *_attempt(members, group, find, args, kwargs)))
            except Diverged as error:
                if len(parts := _parted(group, error.keys)) < 2:
                    raise
                waiting[:0] = parts
        result = Joined([group for group, _, _ in done], members).of([result for _, _, result in done])
        if members.has_hooks() and any(x.requires_grad for own in _lists_in(result) for x in own):
            raise Diverged("what a hook keeps may lead to members whose items of a list are left out of the loss")
    except BaseException as error:
        for _, attempt, _ in reversed(done):
            attempt.abandon(error)
        raise
    count_used_members(result, [(group, attempt.binding.stacks) for group, attempt, _ in done])
    with ExitStack() as keeping:
        for _, attempt, _ in done:
            keeping.callback(attempt.keep)
    return result, len(done)


def _attempt(members: Members, group: Group, find: Finder, args: Any, kwargs: Any) -> tuple[Attempt, Any]:
    some = members.part(group)
    attempt = Attempt(some, *_Picked(group)((args, kwargs)))
    try:
        try:
            result = attempt.run(find)
        finally:
            has_hooked = some.drop_new_hooks()
        is_written = any(map(attempt.call.journal.was_written, attempt.arguments.stacks))
        if is_written or any(has_changed(*pair) for pair in attempt.opened[0]):
            raise Diverged("it changes an argument")
        if any(x.requires_grad and attempt.call.journal.was_written(x) for x in attempt.binding.stacks):
            raise Diverged("it writes to a weight, and putting one group's rows back would overwrite another's")
        if has_hooked or attempt.call.ran_backward or not some.keeps_only_values(attempt.binding):
            raise Diverged("it leaves more than values behind")
    except BaseException as error:
        attempt.abandon(error)
        raise
    return attempt, result


def _lists_in(result: Any) -> list[PerMember]:
    return [x for x in stacked_in(result)[0] if isinstance(x, PerMember) and isinstance(x[0], Tensor)]


def count_used_members(result: Any, groups: list[tuple[Group, list[Tensor]]]) -> None:
    """A member whose item of a list is left out of the loss has no gradient, as in the loop. Tell its group's rows."""
    found, lists = stacked_in(result)[0], _lists_in(result)
    for group, stacks in groups if lists else ():
        nodes = list(filter(None, map(absence.counter_of, stacks)))
        uses = [(x.stack, range(len(group))) for x in found if type(x) is Stacked]
        uses += [(own[place], range(row, row + 1)) for own in lists for row, place in enumerate(group)]
        for tensor, rows in uses if nodes else ():
            for part in flatten([tensor])[0]:
                if part.grad_fn is not None:
                    part.grad_fn.register_prehook(partial(_reached, nodes, rows))


def _reached(nodes: list[Any], rows: range, _: Any) -> None:
    for node in nodes:
        node(rows)


def _rows(places: Sequence[int], stack: Tensor) -> Tensor:
    return stack.index_select(0, constant(tuple(places), stack.device, torch.int64))


def _own_rows(group: Group, stack: Tensor) -> Tensor:
    if type(stack) is Stacked or stack.layout != torch.strided:
        raise Diverged("an argument's rows cannot be taken")
    with recording() if stack.requires_grad else nullcontext():
        return _rows(group, stack)


class _Picked(TreeMap):
    """Maps a call's arguments to those of one group."""

    def __init__(self, group: Group) -> None:
        super().__init__(lambda tensor: tensor)
        self._group, self._own = group, TreeMap(partial(_own_rows, group))

    def _map(self, value: Any) -> Any:
        if isinstance(value, Each):
            return Each([[value[0][i] for i in self._group] if is_listed(value[0]) else self._own(value[0])])
        new = super()._map(value)
        if has_member_axis(value) or (new is value and stacked_in(value)[0]):
            raise Diverged("an argument is from an earlier call of all members")
        return new


class Joined(Merger):
    """Makes what one fused call would have returned from each group's result."""

    def __init__(self, groups: list[Group], members: Members) -> None:
        super().__init__(map(id, members.modules), by_leaf=True)
        leaf = partial(_joined_leaf, groups, self.kept)
        Join.__init__(self, leaf, leaf)
        self._count = members.count

    def _parts(self, value: Any) -> Parts | None:
        return None if isinstance(value, PerMember) else super()._parts(value)

    def of(self, results: Column) -> Any:
        result = self(results)
        if any(isinstance(x, PerMember) and len(x) != self._count for x in stacked_in(result)[0]):
            raise Diverged("the groups' results differ in their structure")
        return result


def _joined_leaf(groups: list[Group], kept: set[int], column: Column) -> Any:
    # For each member in order: its group, and its row there.
    seats = [seat for _, seat in sorted((place, (g, r)) for g, own in enumerate(groups) for r, place in enumerate(own))]
    if not all(isinstance(x, Tensor) for x in column):
        if any(isinstance(x, Tensor) for x in leaves(list(column), ResultMap)):
            raise Diverged("the groups' results differ in their structure")
        return Merger(kept, by_leaf=True)([x[r] if isinstance(x := column[g], PerMember) else x for g, r in seats])
    if any(x.layout != torch.strided for x in column):
        raise Diverged("a result is sparse")
    stacks = [stack_of(x, len(group)) for x, group in zip(column, groups, strict=True)]
    if all((x.shape, x.device) == (column[0].shape, column[0].device) for x in column):
        starts = [sum(map(len, groups[:g])) for g in range(len(groups))]
        order = [starts[g] + r for g, r in seats]
        joined = torch.cat(stacks) if order == sorted(order) else _rows(order, torch.cat(stacks))
        sizes = list(map(len, groups))
        return wrap(_link(joined, column, partial(_join_all, sizes, order), partial(_cut_all, groups)))
    rows = [stack.unbind() for stack in stacks]
    return PerMember(
        _link(rows[g][r].clone(), [column[g]], partial(_join_one, r), partial(_cut_one, r)) for g, r in seats
    )


def _link(copy: Tensor, sources: Column, join: Any, cut: Any) -> Tensor:
    """Another result may have been computed from `sources`, so their `copy` must show that gradient too."""
    if any(type(x) is not Stacked and x.grad_fn for x in sources):
        join = cut = refuse_gradient
    copies = flatten([copy])[0]
    parts = [flatten([x.stack if type(x) is Stacked else x])[0] for x in sources]
    if all(len(own) == len(copies) for own in parts):
        for part, *originals in zip(copies, *parts, strict=True):
            stands_for(part, originals, join, cut)
    return copy


def _join_all(sizes: list[int], order: list[int], grads: Sequence[Tensor | None]) -> Tensor:
    like = next(grad for grad in grads if grad is not None)
    own = [like.new_zeros(size, *like.shape[1:]) if x is None else x for x, size in zip(grads, sizes, strict=True)]
    return _rows(order, torch.cat(own))


def _cut_all(groups: list[Group], _: Any, grad: Tensor) -> list[Tensor]:
    return [_rows(group, grad) for group in groups]


def _join_one(row: int, grads: Sequence[Tensor]) -> Tensor:
    return grads[0][row]


def _cut_one(row: int, grads: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    return [grads[0].select_scatter(grad, 0, row)]
