"""The methods of an Ensemble that change which members it has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._dispatch.gather import gather
from abreast._dispatch.stack import MEMBERS, in_members, no_modes, suspended
from abreast._distributed.sharded import refuse_member_copy
from abreast._members import loading
from abreast._members.axes import member_indices, shared_among
from abreast._members.selection import LostMembers, Selection, uninterrupted, views_of
from abreast._state.modules import modules_of
from abreast._wrappers.base import Wrapper
from abreast.optim import _edits
from abreast.optim._population import never_replayed

Optimizers = Optimizer | Iterable[Optimizer] | None


class _UnlessTheModelHasOne(property):
    """A method that gives way to the model's own attribute of that name. The class still has the function."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__(method)
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, wrapper: Any, kind: Any = None) -> Any:
        if wrapper is not None and hasattr(modules_of(wrapper._wrapped)[0], name := self._method.__name__):
            return wrapper._read((), wrapper._wrapped, name)
        return self._method.__get__(wrapper, kind)


class MemberEdits(Wrapper):
    """A base of `Ensemble`, and of nothing else."""

    def _is_own(self, name: str) -> bool:
        return super()._is_own(name) and (name != "select_members" or "_wrapped" not in vars(self))

    def _agree(self, what: str, values: Any) -> None:
        """Where the members are dealt over ranks, raise unless all of those do `what` with these `values`."""
        if self._dealing is not None:
            self._dealing.dealer.agree(what, values)

    @contextmanager
    def _editing(self, method: str) -> Iterator[None]:
        """A DataParallel or a ModelParallel around the ensemble must not take the edits for the model's work."""
        if self._level != MEMBERS or in_members():
            raise RuntimeError(
                f"{method} cannot change an Ensemble that is inside the members of another, nor run in a member's "
                "code. Call it on the outermost Ensemble, between calls."
            )
        refuse_member_copy(self._wrapped)
        never_replayed(method)
        with self._lock.held, no_modes(), suspended(), torch.inference_mode(False), torch.no_grad():
            yield

    def load_member(self, index: int, source: nn.Module | Mapping[str, Any], *, optimizer: Optimizers = None) -> None:
        """Overwrite one member's parameters and buffers with those of a module or a state dict.

        With `optimizer`, or a list of them, that member's optimizer state starts afresh and its gradient is dropped. It
        keeps its hyperparameters, and stays frozen if it was.
        """
        row = self._row(index)
        if not isinstance(source, (nn.Module, Mapping)):
            raise TypeError(f"load_member takes a module or a state dict, but got a {type(source).__name__}.")
        if optimizer is None:
            loading.load_row(self._wrapped, row, self.member(index), source)
            return
        with self._editing("load_member with an optimizer"):
            shared = shared_among(self.parameters())
            stacks = {id(x): x for x in self.parameters() if id(x) not in shared}
            optimizers, _ = _edits.sort_out([optimizer], stacks, "load_member")
            edits = [edit for each in optimizers for edit in _edits.restarted(each, stacks, row)]
        loading.load_row(self._wrapped, row, self.member(index), source)
        with self._editing("load_member"):
            for edit in edits:
                edit()

    @_UnlessTheModelHasOne
    def select_members(self, indices: Iterable[int] | slice | Tensor, optimizer: Optimizers = None, *more: Any) -> None:
        """`select_members(indices, optimizer)` copies, drops and reorders members in place.

        New member j is old member `indices[j]`, with its parameters, gradients, buffers, attributes and hooks. A mask
        [N] keeps the members that it marks. The Parameter objects stay the same.

        `optimizer` is one or several. Each member's state, hyperparameters and frozen flag follow it there, and in the
        optimizer's schedulers. An optimizer that is left out raises at its next step.
        """
        indices = gather(indices) if isinstance(indices, Tensor) else indices
        with self._editing("select_members"):
            if self._indices is not None:
                raise RuntimeError("select_members on a subset would change all members. Call it on the ensemble.")
            if not (chosen := member_indices(indices, self._total, "select_members", "ensemble")):
                raise ValueError(f"An Ensemble needs at least one member, but {indices!r} selects none.")
            self._agree("selects members", chosen)
            selection = Selection(self._wrapped, self._total, self._shared, chosen)
            optimizers, schedulers = _edits.sort_out([optimizer, *more], selection.stacks, "select_members")
            edits = [x for each in optimizers for x in _edits.selected(each, schedulers, selection.stacks, chosen)]
            if chosen == list(range(self._total)):
                return
            edits = [*selection.edits, functools.partial(self._recount, len(chosen)), *edits]
            edits += _edits.left_behind(optimizers, selection.stacks)
            with uninterrupted():
                for edit in edits:
                    edit()
            if self._dealing is not None:
                self._dealing.place_own_tensors(self._members().stacks)

    def _recount(self, total: int) -> None:
        """A subset goes on naming the same places, unless their number has changed."""
        self._lock.last = None
        self._lock.shadows.clear()
        for state in [vars(self), *views_of(self._lock)] if total != self._total else ():
            state["_total"] = total
            if state["_indices"] is not None:
                state["_indices"] = LostMembers(len(state["_indices"]))
