"""A call of an Ensemble that is inside the members of another.

If the N outer members run fused, the M inner members of each run as one Ensemble of N * M: every tensor on the way in
goes from [N, M, *shape] to [N * M, *shape], and every result back. Whatever that cannot do makes the outer members
diverge. In their loop each has an ordinary Ensemble of M.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.shell import memory_id, memory_of
from abreast._dispatch.stack import MEMBERS, no_modes, running, suspended
from abreast._members import run, training
from abreast._members.arguments import Each, check_length
from abreast._members.attempts import Finder
from abreast._members.inner_state import Box, Boxing, Unboxing, shared_by
from abreast._members.members import Members
from abreast._members.objects import PerMember, stacked_in
from abreast._members.stacking import Stacks
from abreast._ops.op import Op
from abreast._stacked.binding import ShadowBinding
from abreast._stacked.number_rules import NumbersTransform
from abreast._stacked.shared import is_ordinary
from abreast._stacked.tensor import Diverged, Stacked, marks_of, stack_of, wrap
from abreast._stacked.transform import RESHAPES, MembersTransform
from abreast._stacked.turns import BoundTransform
from abreast._state.batch_axis import is_listed
from abreast._state.contents import has_changed, refill
from abreast._state.modules import TENSOR_TABLES
from abreast._state.objects import find_in
from abreast._state.tree import TreeMap, map_tree

# These are about the very tensor, and an inner member's weight is only a view of the outer Ensemble's.
_NEEDS_THE_STACK = RESHAPES | set("grad grad= grad_fn is_leaf requires_grad_ requires_grad= register_hook".split())
# The memory of the gradients that `_unshared` has passed on.
_passed_on: weakref.WeakSet[Any] = weakref.WeakSet()


def _unshared(grads: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor] | None:
    """A hook of `flatten`. For `a + b` it gives both a view of one gradient, which autograd would store as it is."""
    (grad,) = grads
    with suppress(NotImplementedError):  # A batched gradient has no memory to ask for, and is never stored.
        if grad is not None:
            if (memory := memory_of(grad)) in _passed_on:
                return (grad.clone(),)
            _passed_on.add(memory)
    return None


class _Merged:
    """Takes tensors between N outer members, each with `inner` members of its own, and N * `inner` members."""

    def __init__(self, outer: MembersTransform, inner: int) -> None:
        self.outer, self.inner = outer, inner
        #: By their memory, the stacks that the outer members would not see a write to.
        self.unseen: dict[int, Tensor] = {}

    def own(self, tensor: Tensor) -> Tensor:
        """The stack for a tensor [M, *shape] of the outer members'."""
        self.outer.check_counts([tensor])
        with recording() if tensor.requires_grad else nullcontext():
            stack = stack_of(tensor, self.outer.count).flatten(0, 1)
        if type(stack) is Tensor and (node := stack.grad_fn) is not None:
            node.register_hook(_unshared)
        if type(tensor) is not Stacked or memory_id(stack) != memory_id(tensor):
            self.unseen[memory_id(stack)] = stack
        return stack

    def argument(self, stack: Tensor) -> Tensor:
        """Note a stack that is an argument of the inner call, and so may share its memory with another."""
        self.unseen[memory_id(stack)] = stack
        return stack

    def shared(self, tensor: Tensor) -> Tensor:
        """What stands for a tensor that is the same for all inner members."""
        if type(tensor) is not Stacked:
            return tensor
        with recording() if tensor.requires_grad else nullcontext():
            return wrap(self.argument(self.own(wrap(tensor.stack.unsqueeze(1).expand(-1, self.inner, *tensor.shape)))))

    def back(self, stack: Tensor) -> Stacked:
        """The inverse of `own`."""
        return wrap(stack.unflatten(0, (self.outer.count, len(stack) // self.outer.count)))


class _MergedUnboxing(Unboxing):
    def __init__(self, root: nn.Module, merged: _Merged) -> None:
        super().__init__(root)
        self.function, self.merged = merged.shared, merged

    def _map(self, value: Any) -> Any:
        if isinstance(value, PerMember):
            raise Diverged("members differ in an attribute of an Ensemble inside them")
        if not isinstance(value, Box) or value.depth:
            return super()._map(value)
        if isinstance(value.values, Tensor):
            return wrap(self.merged.own(value.values))
        return PerMember(value.values * self.merged.outer.count)


class _MergedBoxing(Boxing):
    def __init__(self, root: nn.Module, unboxing: _MergedUnboxing) -> None:
        super().__init__(root, unboxing.inverse())
        self.merged = unboxing.merged

    def _map(self, value: Any) -> Any:
        is_outer = type(value) is Stacked and len(value.stack) != self.merged.outer.count * self.merged.inner
        if is_outer or isinstance(value, PerMember):
            raise Diverged("an Ensemble inside a member keeps a value that its members do not each have")
        if type(value) is Stacked and value.stack.requires_grad and (value.stack.is_leaf or value.stack.retains_grad):
            raise Diverged("an Ensemble inside a member keeps a tensor that is to have a .grad")
        return Box(self.merged.back(value.stack)) if type(value) is Stacked else super()._map(value)


def _lent(root: nn.Module, outer: BoundTransform | None) -> AbstractContextManager[None]:
    binding = outer and outer.binding
    return binding.shadows.lending(root) if isinstance(binding, ShadowBinding) else nullcontext()


@contextmanager
def _unboxed(root: nn.Module, outer: BoundTransform | None) -> Iterator[None]:
    Unboxing(root).apply()
    try:
        with _lent(root, outer):
            yield
    finally:
        Boxing(root).apply()


@contextmanager
def _merged(root: nn.Module, merged: _Merged) -> Iterator[None]:
    """For a block, the outer call's shadows under `root` are the model of an Ensemble of N * M."""
    unboxing = _MergedUnboxing(root, merged)
    unboxing.apply()
    tables = [(vars(module), key, vars(module)[key]) for module in unboxing.modules for key in TENSOR_TABLES]
    stacks = {id(x): (x, merged.own(x)) for *_, table in tables for x in table.values() if x is not None}
    for x, stack in stacks.values():
        vars(_torch.as_parameter(stack) if isinstance(x, nn.Parameter) else stack).update(marks_of(x))
    for state, key, table in tables:
        state[key] = {name: x if x is None else stacks[id(x)][1] for name, x in table.items()}
    try:
        with _lent(root, merged.outer):
            yield
    finally:
        back = TreeMap(merged.back, [(stack, x) for x, stack in stacks.values()])
        for state, key, table in tables:
            refill(table, back(state[key]))
            state[key] = table
        for x, stack in stacks.values():
            vars(x).update(marks_of(stack))
        _MergedBoxing(root, unboxing).apply()


class _MergedArguments(TreeMap):
    def __init__(self, merged: _Merged, count: int) -> None:
        self.merged = _Merged(merged.outer, count)
        self.merged.unseen = merged.unseen
        super().__init__(self.merged.shared)

    def _map(self, value: Any) -> Any:
        if not isinstance(value, Each):
            return super()._map(value)
        values = value[0]
        if is_listed(values):
            check_length(len(values), self.merged.inner, f"{len(values)} values")
            if not all(
                isinstance(x, Tensor) and (x.shape, x.dtype) == (values[0].shape, values[0].dtype) for x in values
            ):
                raise Diverged("an Ensemble inside a member is given an abreast.each of more than tensors of one shape")
            values = wrap(torch.stack([stack_of(x, self.merged.outer.count) for x in values], 1))
        return Each([map_tree(self._own, values)])

    def _own(self, tensor: Tensor) -> Tensor:
        check_length(len(tensor) if tensor.ndim else None, self.merged.inner, f"a tensor of shape {list(tensor.shape)}")
        return self.merged.argument(self.merged.own(tensor))


class _InnerTransform(NumbersTransform):
    """The outer call may yet diverge, so its journal guards all that this one writes."""

    meets_other_counts = True

    def __init__(self, merged: _Merged, *args: Any) -> None:
        super().__init__(*args)
        self.outer, self._unseen, self.journal.outer = merged.outer, merged.unseen, merged.outer.journal
        self._views = set(map(id, self.journal.stacks))

    def shelled(self, op: Op) -> Any:
        if op.name in _NEEDS_THE_STACK and any(id(getattr(x, "stack", None)) in self._views for x in op.args[:1]):
            raise self.diverged(f"{op.name.rstrip('=')} is asked of a weight of an Ensemble inside a member")
        return super().shelled(op)

    def protect(self, tensor: Any) -> None:
        if memory_id(tensor) in self._unseen:
            raise self.diverged("an Ensemble inside a member writes to an argument, or to a tensor that it shares")
        self.outer.protect(tensor)
        self.outer.written.add(memory_id(tensor))
        super().protect(tensor)

    def close(self) -> None:
        super().close()
        self._unseen = {}


def _members(ensemble: Any, outer: BoundTransform | None, count: int = 1) -> Members:
    """The members of `count` outer members. Code that backward runs for them must find the outer call's weights."""
    state, name = shared_by(ensemble)
    root, total, chosen = ensemble._wrapped, ensemble._total, ensemble._indices

    @contextmanager
    def resumed() -> Iterator[None]:
        opened = _merged(root, _Merged(outer, total)) if isinstance(outer, MembersTransform) else _unboxed(root, outer)
        with outer.binding.resumed() if outer else nullcontext(), opened:
            yield

    shared, copied = state.get(name, ([], ()))
    stacks = Stacks(root, count * total, shared, copied, (), ensemble._lock.shadows, resumed)
    return Members(stacks, chosen and [first + i for first in range(0, count * total, total) for i in chosen])


@contextmanager
def in_one_member(ensemble: Any, action: str) -> Iterator[Members]:
    """The members of an inner Ensemble, for an `action` that only one outer member at a time can take."""
    outer = running(BoundTransform)
    if isinstance(outer, MembersTransform):
        raise outer.diverged(f"an Ensemble inside a member {action}")
    if outer is not None:
        outer.meets_other_counts = outer.may_keep_other_counts = True
    with no_modes(MEMBERS), suspended(MEMBERS), _unboxed(ensemble._wrapped, outer):
        yield _members(ensemble, outer)


def call(ensemble: Any, find: Finder, args: Any, kwargs: Any, advice: str) -> Any:
    """`run.run`, for an inner Ensemble."""
    outer = running(MembersTransform)
    is_ours = outer and isinstance(outer.binding, ShadowBinding) and outer.binding.shadows.has(ensemble._wrapped)
    is_fused = is_ours and ensemble._fuse
    if torch.is_grad_enabled() and (ensemble._indices is not None or not is_fused):
        training.may_leave_out.add(ensemble._lock)
    if outer is None or not is_fused:
        with in_one_member(ensemble, "has fuse=False" if is_ours else "is called by another wrapper") as members:
            return run.run(members, find, args, kwargs, fuse=ensemble._fuse, advice=advice)
    outer.meets_other_counts = True
    with no_modes(MEMBERS), suspended(MEMBERS):
        try:
            return _fused(ensemble, outer, find, args, kwargs)
        except Diverged as error:
            raise outer.diverged(error.reason, error.where) from None


def _fused(ensemble: Any, outer: MembersTransform, find: Finder, args: Any, kwargs: Any) -> Any:
    outer.check_generator()
    outer.check_fresh((args, kwargs))
    merged = _Merged(outer, ensemble._total)
    args, kwargs = _MergedArguments(merged, len(ensemble))((args, kwargs))
    is_simple = all(isinstance(x, Tensor) or (type(x) is Each and is_ordinary(x[0])) for x in (*args, *kwargs.values()))
    shadows = cast(ShadowBinding, outer.binding).shadows
    mutable = [] if is_simple else stacked_in((args, kwargs), [(x, x) for x in shadows.all()])[1]
    with _merged(ensemble._wrapped, merged):
        members = _members(ensemble, outer, outer.count)
        result = run.fused(members, find, args, kwargs, partial(_InnerTransform, merged))
    outer.note_draws()
    if members.has_numbers and not isinstance(result, Tensor):  # It may hold a list of N * M.
        raise Diverged("the members of an Ensemble inside a member differ in a number, and return more than a tensor")
    outer.may_keep_other_counts |= members.has_code or not is_simple
    if any(has_changed(*pair) for pair in mutable):
        raise Diverged("an Ensemble inside a member changes a list, a dict or an object among its arguments")
    if not isinstance(result, Tensor) and find_in(result, lambda x: isinstance(x, (Stacked, Distribution))):
        raise Diverged("an Ensemble inside a member returns a distribution, or an object that holds tensors")
    return map_tree(merged.back, result)
