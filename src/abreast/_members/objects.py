"""Members' Python values: those that differ, and making one value of N."""

from __future__ import annotations

import operator
import random
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast._ops.operands import ATOMS
from abreast._stacked.tensor import Stacked, diverged, wrap
from abreast._state.objects import CODE, Leaf, ObjectMap, find_in, is_flat, parts_of, with_parts
from abreast._state.objects import Missing as Missing  # Released pickles name it here.
from abreast._state.tree import entries


class PerMember(Leaf):
    """A Python value that differs between members: item i is member i's."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise diverged("members differ in a hook")


class MemberMap(ObjectMap):
    """Maps a value for all members to member `index`'s. `function` gets each tensor."""

    def __init__(self, index: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.index = index

    def _map(self, value: Any) -> Any:
        return self(value[self.index]) if isinstance(value, PerMember) else super()._map(value)


class DeepMap(ObjectMap):
    """Also maps each member's item of a `PerMember`."""

    def _map(self, value: Any) -> Any:
        if not isinstance(value, PerMember):
            return super()._map(value)
        items = list(map(self, value))
        return value if all(map(operator.is_, items, value)) else PerMember(items)


def is_consumed(value: Any) -> bool:
    """Whether `value` is an iterator, or a random generator of Python or NumPy."""
    return isinstance(value, (Iterator, random.Random)) or type(value).__module__.startswith("numpy.random")


def runs_later(result: Any, modules: Sequence[torch.nn.Module]) -> str | None:
    """Describes what in `result` could run one of `modules` or use its parameters, if anything could."""
    own = {id(x) for module in modules for x in (module, *module._parameters.values()) if x is not None}

    def describe(value: Any) -> str | None:
        if isinstance(value, types.GeneratorType) or type(value).__module__ == "contextlib":
            return "a generator or a context manager"
        if isinstance(value, torch.optim.Optimizer):
            return "an optimizer"
        return f"an object that refers to their {type(value).__name__}" if id(value) in own else None

    return next(map(describe, find_in(result, lambda value: describe(value) is not None)), None)


def stacked_in(value: Any, known: Iterable[tuple[Any, Any]] = ()) -> tuple[list[Any], list[tuple[Any, dict[Any, Any]]]]:
    """The stacked tensors and `PerMember`s at any depth of `value`, and what `ObjectMap.opened` lists of it."""
    found: list[Any] = []

    def note(item: Any) -> Any:
        found.extend([item] * isinstance(item, (Stacked, PerMember)))
        return item

    walk = ObjectMap(note, known)
    walk(value)
    return found, walk.opened


class Merger:
    """Makes one value from each member's. Tensors are stacked, and what else differs gives a `PerMember`.

    That replaces the whole value, or with `by_leaf` only the part that differs. `kept` are the ids of objects that
    belong to all members, and `stack` joins tensors; without it, tensors that are not the same object differ.
    """

    def __init__(
        self,
        kept: Iterable[int] = (),
        stack: Callable[[list[Tensor]], Tensor] | None = torch.stack,
        *,
        by_leaf: bool = False,
    ) -> None:
        self.kept, self.stack, self.by_leaf = set(kept), stack, by_leaf
        self._seen: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def __call__(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if type(first) in ATOMS:
            same = all(value is first or (type(value) is type(first) and value == first) for value in values)
            return first if same else PerMember(values)
        if all(value is first for value in values) and (len(values) > 1 or id(first) in self.kept):
            return first
        key = tuple(map(id, values))
        if key not in self._seen:
            self._seen[key] = values, first  # Ends the walk at a cycle.
            self._seen[key] = values, self._merge(values)
        return self._seen[key][1]

    def _merge(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if all(isinstance(value, Tensor) for value in values):
            return self._merge_tensors(values)
        if any(type(value) is not type(first) or id(value) in self.kept for value in values):
            return PerMember(values)
        if isinstance(first, CODE):
            return first if all(_same_code(value, first) for value in values) else PerMember(values)
        every = [None if is_flat(value) else parts_of(value) for value in values]
        if every[0] is None:
            return first if all(_equal(value, first) for value in values) else PerMember(values)
        if any(parts is None or list(parts) != list(every[0]) for parts in every):
            return PerMember(values)
        merged = {key: self([parts[key] for parts in every]) for key in every[0]}  # type: ignore[index]
        if isinstance(first, PackedSequence):
            same = all(torch.equal(value.batch_sizes, first.batch_sizes) for value in values)
            merged[1] = first.batch_sizes if same else PerMember(value.batch_sizes for value in values)
        if not self.by_leaf and any(isinstance(item, PerMember) for item in merged.values()):
            return PerMember(values)
        changed = {key: item for key, item in merged.items() if item is not every[0][key]}
        return with_parts(first, changed) if changed else first

    def _merge_tensors(self, values: Sequence[Tensor]) -> Any:
        if len(values) == 1 and type(values[0]) is Stacked:
            return values[0]
        if self.stack is None:
            return PerMember(values)
        own = [x.stack[index] if type(x) is Stacked else x for index, x in enumerate(values)]
        first = own[0]
        alike = all(x.shape == first.shape and x.device == first.device for x in own)
        if alike and (self.by_leaf or all(x.dtype == first.dtype and x.layout == torch.strided for x in own)):
            return wrap(self.stack(own))
        return PerMember(own)


def _same_code(a: Any, b: Any) -> bool:
    """Whether two functions do the same. What they refer to must be the same objects, not merely equal ones."""
    if a is b or (type(a) in ATOMS and type(a) is type(b) and a == b):
        return True
    layers = isinstance(a, (list, dict)) and any(isinstance(x, (Tensor, torch.nn.Module)) for _, x in entries(a))
    if type(a) is not type(b) or not (layers or isinstance(a, (tuple, *CODE))):
        return False
    if getattr(a, "__code__", None) is not getattr(b, "__code__", None):
        return False
    mine, theirs = parts_of(a), parts_of(b)
    if mine is None or theirs is None or mine.keys() != theirs.keys():
        return False
    # A function that calls itself refers to itself.
    return all((item is a and theirs[key] is b) or _same_code(item, theirs[key]) for key, item in mine.items())


def _equal(a: Any, b: Any) -> bool:
    if hasattr(a, "__array__"):
        return a.shape == b.shape and a.dtype == b.dtype and bool((a == b).all())
    return a is b or (a == b) is True
