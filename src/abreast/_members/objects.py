"""Members' Python values: those that differ, and making one value of N."""

from __future__ import annotations

import operator
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from abreast._dispatch.stack import MEMBERS, running
from abreast._ops.operands import ATOMS
from abreast._placement.run.router import Router
from abreast._stacked.tensor import Stacked, diverged, wrap
from abreast._state.contents import CODE, Parts, is_flat, package_of, parts_of
from abreast._state.generators import is_generator
from abreast._state.join import Column, Join
from abreast._state.modules import is_wrapper
from abreast._state.objects import Leaf, ObjectMap, find_in
from abreast._state.tree import Found, Pair

Stack = Callable[[list[Tensor]], Tensor]


class PerMember(Leaf):
    """A Python value that differs between members: item i is member i's."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise diverged("members differ in a hook", list(map(id, self)))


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
    return isinstance(value, (Iterator, random.Random)) or is_generator(value)


def runs_later(result: Any, modules: Sequence[nn.Module]) -> str | None:
    """Describes what in `result` could run one of `modules` or use its parameters, if anything could."""
    own = {id(x) for module in modules for x in (module, *module._parameters.values()) if x is not None}

    def describe(value: Any) -> str | None:
        if isinstance(value, types.GeneratorType) or package_of(value) == "contextlib":
            return "a generator or a context manager"
        if is_wrapper(value) and value._level > MEMBERS:
            return "an Ensemble that is inside the members"
        if isinstance(value, torch.optim.Optimizer):
            return "an optimizer"
        return f"an object that refers to their {type(value).__name__}" if id(value) in own else None

    return next(map(describe, find_in(result, lambda value: describe(value) is not None)), None)


def stacked_in(value: Any, known: Iterable[Pair] = ()) -> tuple[list[Any], list[tuple[Any, Parts]]]:
    """The stacked tensors and `PerMember`s at any depth of `value`, and what `ObjectMap.opened` lists of it."""
    walk = ObjectMap(found := Found(), known)
    walk(value)
    return [item for item in found if isinstance(item, (Stacked, PerMember))], walk.opened


class Merger(Join):
    """Makes one value from each member's. Tensors are stacked, and what else differs gives a `PerMember`.

    That replaces the whole value, or with `by_leaf` only the part that differs. `kept` are the ids of objects that
    belong to all members, and `stack` joins tensors; without it, tensors that are not the same object differ.
    """

    def __init__(self, kept: Iterable[int] = (), stack: Stack | None = torch.stack, *, by_leaf: bool = False) -> None:
        self.kept, self.by_leaf = set(kept), by_leaf
        super().__init__(partial(_merge_leaves, self.kept, stack, by_leaf), mismatch=PerMember)

    def _parts(self, value: Any) -> Parts | None:
        return None if id(value) in self.kept or isinstance(value, CODE) or is_flat(value) else parts_of(value)

    def _build(self, values: Column, changed: Parts, start: Any) -> Any:
        if isinstance(start, PackedSequence) and changed.pop(1, None) is not None:  # `batch_sizes` is never stacked.
            sizes = [value.batch_sizes for value in values]
            changed |= {} if all(torch.equal(own, sizes[0]) for own in sizes) else {1: PerMember(sizes)}
        is_reordered = isinstance(start, Mapping) and any(list(value) != list(start) for value in values)
        if is_reordered or (not self.by_leaf and any(isinstance(item, PerMember) for item in changed.values())):
            return PerMember(values)
        return super()._build(values, changed, start)


def _merge_leaves(kept: set[int], stack: Stack | None, by_leaf: bool, values: Column) -> Any:
    first = values[0]
    if len(values) == 1 and (id(first) in kept or type(first) is Stacked):
        return first
    if not all(isinstance(value, Tensor) for value in values):
        same = _same_code if isinstance(first, CODE) else _equal
        alike = all(type(value) is type(first) and id(value) not in kept and same(value, first) for value in values)
        return first if alike else PerMember(values)
    if stack is None:
        return PerMember(values)
    own = [x.stack[index] if type(x) is Stacked else x for index, x in enumerate(values)]
    devices, router = {x.device for x in own}, running(Router)
    is_together = len(devices) == 1 or (router is not None and devices <= router.positions.keys())
    alike = is_together and all(x.shape == own[0].shape for x in own)
    if alike and (by_leaf or all(x.dtype == own[0].dtype and x.layout == torch.strided for x in own)):
        return wrap(stack(own))
    return PerMember(own)


def _same_code(a: Any, b: Any) -> bool:
    """Whether two functions do the same. What they refer to must be the same objects, not merely equal ones."""
    if a is b or (type(a) in ATOMS and type(a) is type(b) and a == b):
        return True
    items = a.values() if isinstance(a, dict) else a if isinstance(a, list) else ()
    layers = any(isinstance(item, (Tensor, nn.Module)) for item in items)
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
