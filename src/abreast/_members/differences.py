"""Lets a fused call go on although members differ in the numbers among their attributes or arguments."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from abreast._members.objects import Merger, PerMember, Stack, is_consumed
from abreast._ops.operands import ATOMS
from abreast._stacked.numbers import Numbers, is_number
from abreast._stacked.tensor import Diverged
from abreast._state.contents import CODE, Parts, changes, has_changed, is_flat, is_mutable, parts_of
from abreast._state.join import Column
from abreast._state.modules import State, object_names
from abreast._state.objects import ObjectMap, find_in
from abreast._state.variables import CodeSearch


class _Unlike(Exception):
    """The values differ in more than numbers."""


class Blend(Merger):
    """Makes one value of N that differ only in numbers, and perhaps in tensors. `Numbers` take those places."""

    def __init__(self, kept: Iterable[int] = (), stack: Stack | None = None) -> None:
        super().__init__(kept, stack, by_leaf=True)
        #: Each mutable part of the results, with what it held. It stands for N objects, so it must stay as it is.
        self.watched: list[tuple[Any, Parts]] = []
        self._name = ""

    def __call__(self, column: Column) -> Any:
        value = super().__call__(column)
        if type(value) in ATOMS or all(item is value for item in column):
            return value
        if isinstance(value, PerMember):
            if not all(map(is_number, value)):
                raise _Unlike
            return Numbers(value, self._name)
        if is_consumed(value) or (is_flat(value) and not isinstance(value, set) and not is_number(value)):
            raise _Unlike  # A change to these would not show.
        if not isinstance(value, (Tensor, *CODE)) and is_mutable(value) and (parts := parts_of(value)) is not None:
            self.watched.append((value, parts))
        return value

    def of(self, values: Sequence[Any], name: str = "") -> Any:
        """One value for `values`, which `name` describes in messages. If there is none, `values` themselves."""
        self._name = name
        try:
            return self(values)
        except _Unlike:
            self._started.clear()
            return values


def stack_alike(tensors: list[Tensor]) -> Tensor:
    """`torch.stack`, for a `Blend`."""
    if any(x.dtype != tensors[0].dtype or x.layout != torch.strided for x in tensors):
        raise _Unlike
    return torch.stack(tensors)


def kinds_of(values: Sequence[Any], kept: Iterable[int] = (), *, stacking: bool = False) -> list[int]:
    """A key for each of `values`, equal among those that blend. With `stacking`, tensors of one shape do."""
    kept, firsts, keys = set(kept), list[Any](), []
    stack = stack_alike if stacking else None

    def is_like(first: Any, value: Any) -> bool:
        if stacking and isinstance(first, Tensor) and isinstance(value, Tensor):
            return (first.shape, first.dtype, first.device) == (value.shape, value.dtype, value.device)
        return Blend(kept, stack).of(pair := [first, value]) is not pair

    with torch.no_grad():
        for value in values:
            keys.append(next((key for key, first in enumerate(firsts) if is_like(first, value)), len(firsts)))
            firsts += [value] if keys[-1] == len(firsts) else []
            if 2 * len(firsts) > len(values):  # So many groups would gain nothing.
                return []
    return keys


class Differences:
    """The attributes that one fused call sees blended.

    `kept` are the ids of the objects that belong to all members, and `old` are the attributes' values before the call.
    """

    def __init__(self, kept: Iterable[int], old: Iterable[Any] = ()) -> None:
        self.blend, self._old = Blend(kept), {id(value): value for value in old}
        # By the id of a blended value: that, and the members' own values.
        self._origins: dict[int, tuple[Any, PerMember]] = {}

    def put(self, module: nn.Module, state: State, name: str) -> bool:
        """Blend one attribute in `state`. Says whether that could be done."""
        own = state[name]
        if not isinstance(own, PerMember):
            return False
        state[name] = value = self.blend.of(own, f"the attribute {name!r} of {type(module).__name__}")
        if value is not own and type(value) not in ATOMS:
            self._origins[id(value)] = value, own
        return value is not own

    def check(self, states: Sequence[State], opened: Iterable[tuple[Any, Parts]]) -> None:
        """Diverge if the call has changed a blended value, or has left a part of one where `take_out` does not look."""
        if any(has_changed(*pair) for pair in self.blend.watched):
            raise Diverged("it changes a list, a dict or an object in which members differ")
        kept, parts = self.blend.kept, {id(value) for value, _ in self.blend.watched}
        assigned = [x for state in states for name in object_names(state) if id(x := state[name]) not in self._old]
        new = [x for x in assigned if type(x) is not Numbers and id(x) not in self._origins], added_to(opened)
        found = find_in(new, lambda x: type(x) is Numbers or id(x) in parts or id(x) in kept)
        if any(id(x) not in kept for x in found):
            raise Diverged("it keeps a value in which members differ inside another attribute")

    def take_out(self, states: Sequence[State], names: Iterable[list[str]]) -> None:
        """After the call: give the attributes of these `names` each member's own value again."""
        for state, own in zip(states, names, strict=True):
            for name in own:
                if (origin := self._origins.get(id(value := state.get(name)))) is not None:
                    state[name] = origin[1]
                elif type(value) is Numbers:
                    state[name] = PerMember(value.of_members)


def added_to(opened: Iterable[tuple[Any, Parts]]) -> list[Any]:
    """What has been put in some mutable values since their parts were noted."""
    changed = (changes(parts, parts_of(value) or {}) for value, parts in opened if has_changed(value, parts))
    return [item for each in changed for item in each.values()]


class OwnNumbers(ObjectMap):
    """Maps a call's result to one with a `PerMember` for each of the Numbers in it."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__(lambda value: value, [(module, module) for module in modules])

    def _map(self, value: Any) -> Any:
        if isinstance(value, CODE) and find_in(value, lambda x: type(x) is Numbers):
            raise Diverged("it returns a function that uses a number in which members differ")
        return PerMember(value.of_members) if type(value) is Numbers else super()._map(value)


def may_ask_for_type(modules: Sequence[nn.Module], code: Iterable[Any]) -> bool:
    """Whether the user's code may do something like `type(x) is float`, in which no object can take a float's place."""
    return any(map(_class_asks, set(map(type, modules)))) or _asks((), code)


@lru_cache(maxsize=256)
def _class_asks(kind: type) -> bool:
    return _asks([kind], ())


def _asks(kinds: Sequence[type], code: Iterable[Any]) -> bool:
    methods = {name for kind in kinds for base in kind.__mro__ for name in vars(base)} - {"__init__"}
    waiting = list(code)
    search = CodeSearch(methods, lambda _, variable: waiting.append(variable.value))
    for kind in kinds:
        search.add_class(kind)
    for value in waiting:
        search.add_code(value)
    return any(_names_type(function.__code__) for function in search.functions)


@lru_cache(maxsize=4096)
def _names_type(code: CodeType) -> bool:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return ("type" in names and not names.isdisjoint(("float", "int"))) or any(map(_names_type, inner))
