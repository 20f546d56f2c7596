"""A stacked call's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.gather import gather
from abreast._dispatch.shell import Shell, version_of
from abreast._explain.report import warn_once
from abreast._members.differences import Blend, added_to, kinds_of, stack_alike
from abreast._members.distributions import (
    has_member_axis,
    without_member_axis,
)
from abreast._members.objects import Merger, PerMember, is_consumed, stacked_in
from abreast._members.slices import Slices
from abreast._stacked.journal import Journal
from abreast._stacked.numbers import Numbers
from abreast._stacked.overlaps import cloned_together, is_copied_apart, overlap, same_values
from abreast._stacked.shared import is_ordinary, own_copies
from abreast._stacked.tensor import Diverged, Stacked, wrap
from abreast._state.batch_axis import MemberAxis, is_listed
from abreast._state.contents import changes, has_changed, is_mutable, parts_of, refill, with_parts
from abreast._state.objects import find_in
from abreast._state.tree import TreeMap, leaves

UNLINKED = (
    "A member writes to a split, moved or exported argument that lies in the same memory as another argument. If the "
    "two overlap, the other does not show the write, as it would in a plain call. Pass a clone() of the written one."
)


class Each(MemberAxis):
    """What `abreast.each` returns. As a list of its one value, it is a container that `TreeMap` looks into.

    A tuple would not do: `torch.func.functional_call` takes that for all the arguments, and unpacks it.
    """

    def __repr__(self) -> str:
        return f"each({self[0]!r})"

    def __reduce__(self) -> Any:
        """A saved program holds its example arguments, and a `weights_only` load appends only to plain lists."""
        return Each, (list(self),)


_torch.register_list_class(Each, "abreast.each")
torch.serialization.add_safe_globals([Each])


def each(values: Any) -> Any:
    """Mark an argument of an `Ensemble` or of `call_each`, so that member i sees `values[i]`.

    Args:
        values: A tensor [N, *shape]; a list or tuple of N values of any kind; or a dict or dataclass whose tensors
            are all [N, *shape]. The result may stand at any depth of lists, dicts and dataclasses.
    """
    if isinstance(values, (Tensor, Each)):
        return values if isinstance(values, Each) else Each([values])
    if isinstance(values, (str, bytes)) or not (isinstance(values, Sized) or leaves(values)):
        raise TypeError(f"each takes a tensor or a list with one item for each member, but got {values!r}.")
    return Each([values])


def check_length(length: int | None, count: int, found: str) -> None:
    if length != count:
        raise ValueError(
            f"abreast.each got {found}, but there are {count} members. Give it a leading axis of {count}, or drop "
            "each if all members are to see the whole value."
        )


def _stacked(tensor: Tensor, count: int) -> Stacked:
    if tensor.shape[:1] != (count,):
        check_length(None, count, f"a tensor of shape {list(tensor.shape)}")
    return wrap(gather(tensor) if type(tensor) is Stacked else tensor)


def expand_each(values: Any, count: int, *, merge: bool = True) -> tuple[Any, TreeMap | None]:
    """What stands for `each(values)` in a call, and the map that made it, if one did. A list is merged into a copy."""
    if is_listed(values):
        check_length(len(values), count, f"{len(values)} values")
        return Merger()(list(values)) if merge else PerMember(values), None

    mapper = _EachMap(lambda tensor: _stacked(tensor, count))
    return mapper(values), mapper


class _EachMap(TreeMap):
    def _map(self, value: Any) -> Any:
        return without_member_axis(value, self) if isinstance(value, Distribution) else super()._map(value)


def _rejoined(old: Any, column: Sequence[Any], merge: Merger) -> Any:
    """One value from what each member has left of `old`. Members change the items of a `PerMember` in place."""
    if isinstance(old, PerMember):
        is_kept = all(new is item or parts_of(item) is not None for item, new in zip(old, column, strict=True))
        return old if is_kept else merge(column)
    if not any(isinstance(item, PerMember) for item in stacked_in(old)[0]):
        return merge(column)
    before, tables = parts_of(old) or {}, [parts_of(own) or {} for own in column]
    if any(type(own) is not type(old) for own in column) or any(own.keys() != tables[0].keys() for own in tables):
        return merge(column)
    parts = {key: _rejoined(before.get(key), [own[key] for own in tables], merge) for key in tables[0]}
    if not is_mutable(old):
        return with_parts(old, changed) if (changed := changes(before, parts)) else old
    refill(old, parts)
    return old


class Arguments(TreeMap):
    """`args` and `kwargs`, with stacked tensors for `each`, and `share(tensor)` for every other tensor.

    Without `share` they are for a loop, in which each member gets the very items that an `each` lists for it.
    """

    def __init__(self, args: Any, kwargs: Any, count: int, share: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__(share or (lambda tensor: tensor))
        self.count, self._fused = count, share is not None
        # The stacks and the mutable things in what was merged from lists. The caller would not see them change.
        self._merged: list[Tensor] = []
        self._merged_parts: list[tuple[Any, dict[Any, Any]]] = []
        #: The caller's stacks, the ids of what `share` gave, and the values that differ in more than numbers.
        self.stacks: list[Tensor] = []
        self.shared: dict[int, Tensor] = {}
        self.differing: list[PerMember] = []
        #: Whether some that differ only in numbers have been made one.
        self.has_numbers = False
        #: An argument that gives something new each time that it is used, if there is one.
        self.consumed: Any = None
        self._inner: list[TreeMap] = []
        # (A member's copy, the argument) for split or exported arguments that may overlap. Their copies do not.
        self._unlinked: list[tuple[Tensor, Tensor]] = []
        #: Whether there is nothing but tensors and numbers.
        self.simple = True
        self.args = tuple(map(self, args))
        self.kwargs = {key: self(value) for key, value in kwargs.items()}

    def _map(self, value: Any) -> Any:
        if has_member_axis(value):  # From an earlier call.
            return self(Each([value]))
        if isinstance(value, Each):
            if is_ordinary(value[0]):
                self.stacks.append(value[0])
                return _stacked(value[0], self.count)
            result, mapper = expand_each(value[0], self.count, merge=self._fused)
            if self._fused and isinstance(result, PerMember):
                result = (blend := Blend(stack=stack_alike)).of(result, "an abreast.each")
                self.has_numbers |= not isinstance(result, PerMember)
                self._merged_parts += blend.watched
            self.differing += [result] if isinstance(result, PerMember) else []
            self.simple = False
            found, parts = stacked_in(result)
            stacks = [x.stack for x in found if type(x) is Stacked]
            self.stacks += stacks
            if mapper is None:
                self._merged += stacks
                self._merged_parts += parts
            elif not isinstance(result, (Tensor, Distribution)):
                self._inner.append(mapper)
            return result
        if type(value) is Stacked:  # From an earlier call.
            check_length(len(value.stack), self.count, f"a stacked tensor of {len(value.stack)} members")
            self.stacks.append(value.stack)
            return value
        if isinstance(value, Tensor):
            if (is_ordinary(value) or type(value) is nn.Parameter) and value.layout == torch.strided:
                value = self.function(value)
                self.shared[id(value)] = value
            return value
        if type(value) is Numbers:
            raise value.part()
        self.simple = False
        self.consumed = value if is_consumed(value) else self.consumed
        return super()._map(value)

    def _is_copied(self, original: Any) -> bool:
        return super()._is_copied(original) and not isinstance(original, Each) and not has_member_axis(original)

    def opened(self) -> list[tuple[Any, dict[Any, Any]]]:
        """What the mutable arguments hold now, for `objects.undo`. Notes the stacks in them, too."""
        if self.simple:
            return self._merged_parts
        found, opened = stacked_in((self.args, self.kwargs), self._not_copied())
        self.stacks += [x.stack for x in found if type(x) is Stacked]
        self.differing = self.differing or [x for x in found if isinstance(x, PerMember)]  # In an earlier result.
        return opened

    def kinds(self) -> list[tuple[int, ...]]:
        """A key for each member. Those with equal keys could be given their arguments as one."""
        return list(zip(*(kinds_of(values, stacking=True) for values in self.differing), strict=False))

    def check_lists(self, journal: Journal) -> None:
        """Diverge if the call has changed something that an `each` listed."""
        if any(map(journal.was_written, self._merged)) or any(has_changed(*pair) for pair in self._merged_parts):
            raise Diverged("it changes an item of the list in an abreast.each")

    def check_numbers(self, opened: list[tuple[Any, dict[Any, Any]]]) -> None:
        """Diverge if the call has put Numbers in one of the `opened` values, where they would outlive it."""
        if find_in(added_to(opened), lambda x: type(x) is Numbers):
            raise Diverged("it stores a number in which members differ in a list, a dict or an object")

    def _not_copied(self) -> list[tuple[Any, Any]]:
        return [(old, old) for old, _ in self._seen.values() if isinstance(old, nn.Module) or callable(old)]

    def of_member(self, index: int, slices: Slices) -> tuple[Any, Any]:
        """(args, kwargs) for one turn of a loop."""
        if self.simple and not self.shared and not self.kwargs:
            return tuple([slices.argument_rows(x)[index] if type(x) is Stacked else x for x in self.args]), {}
        shared = list(self.shared.values())
        with recording(any(tensor.requires_grad for tensor in shared)):  # An argument says so under `no_grad` too.
            copies = list(zip(shared, cloned_together(shared), strict=True))
        for tensor, copy in copies:
            slices.stand_for(copy, tensor)
            is_apart = isinstance(tensor, Shell) or _torch.is_exported(tensor) or is_copied_apart(tensor)
            if is_apart and sum(overlap(tensor, other) for other in shared) > 1:
                self._unlinked.append((copy, tensor))
        pick = slices.picker(index, [*self._not_copied(), *copies])
        return tuple(map(pick, self.args)), {key: pick(value) for key, value in self.kwargs.items()}

    def join(self, turns: list[tuple[Any, Any]], slices: Slices) -> None:
        """Carry what members did to their copies of mutable arguments over to the arguments themselves."""
        compared = [pair for pair in self._unlinked if not _torch.is_exported(pair[0])]  # `.data` has no version.
        if any(version_of(copy) for copy, _ in self._unlinked) or not all(same_values(*pair) for pair in compared):
            warn_once(UNLINKED, category=UserWarning)
        restore, merge = slices.restorer(self._not_copied(), copies=True), Merger(by_leaf=True)
        columns = zip(*([*args, *kwargs.values()] for args, kwargs in turns), strict=True)
        for value, column in zip([*self.args, *self.kwargs.values()], columns, strict=True):
            if column[0] is not value and not isinstance(value, (Tensor, tuple)) and parts_of(value) is not None:
                merged = _rejoined(value, [restore(own) for own in column], merge)
                if isinstance(merged, PerMember):
                    raise RuntimeError(
                        f"Members left different things in their shared {type(value).__name__} argument. Give each "
                        "its own, with abreast.each([...])."
                    )
                refill(value, parts_of(merged) or {})

    def finish(self) -> None:
        """Carry what the call did to copied containers over to the caller's own."""
        for mapper in self._inner:
            mapper.write_back(lambda x: x.stack if type(x) is Stacked else own_copies(x, self.count))
        if not self.simple:
            self.write_back(lambda tensor: tensor)
