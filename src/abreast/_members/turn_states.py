"""Each member's own attributes, for a call that runs member by member."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from abreast import _torch
from abreast._members import trunks
from abreast._members.member_hooks import HOOK_TABLES
from abreast._members.objects import Merger, PerMember
from abreast._members.slices import Slices
from abreast._members.states import CallStates, StandIns
from abreast._stacked.tensor import Stacked, cannot_save
from abreast._state.contents import Parts, has_changed, is_flat, parts_of
from abreast._state.hooks import Hook, HookTable
from abreast._state.modules import MODULE_INTERNALS, TENSOR_TABLES, State, assign
from abreast._state.tree import Pair
from abreast._state.variables import Missing

_hook_tables = itemgetter(*HOOK_TABLES)
# A member gets its own part of these, and not a copy.
_PICKED = (Tensor, PerMember)


class TurnStates:
    """Makes a member's states from those of `call`, and merges all members' into those again."""

    def __init__(self, call: CallStates, known: list[Pair], slices: Slices) -> None:
        self._call, self._known, self._slices = call, known, slices
        # For each table that is not empty: its module's place, its key, its names and each member's tensors.
        self._tables = [
            (place, key, list(table), list(zip(*map(self._rows, table.values()), strict=True)))
            for place, state in enumerate(call.states)
            for key in TENSOR_TABLES
            if (table := state[key])
        ]
        self._parameters = [(key, stack, self._rows(x)) for key, (stack, x) in call.parameters.items()]
        self._named = [(place, names) for place, names in enumerate(call.names) if names]
        # Each value that was copied for a turn: the copy, the original, and what the copy held.
        self._copies: list[tuple[Any, Any, Parts | None]] = []
        # Few members register hooks, and tables for them take long to make. So until one does, the turns after the
        # first have the same tables. These are the states that those turns' are copied from, and the copies.
        self._pattern: list[State] = []
        self._sharing: list[list[State]] = []
        self._hook_tables: list[Any] = []

    def _rows(self, tensor: Any) -> Sequence[Any]:
        return self._slices.state_rows(tensor) if type(tensor) is Stacked else [tensor] * self._slices.count

    def parameters(self, index: int) -> StandIns:
        """The stand-ins of the parameters."""
        return {key: (stack, rows[index]) for key, stack, rows in self._parameters}

    def of(self, index: int) -> list[State]:
        """A state for each module."""
        call = self._call
        states = [{**shared, "_parameters": {}, "_buffers": {}} for shared in self._pattern or call.states]
        if self._named:
            pick = self._slices.picker(index, self._known, is_state=True)
            for place, names in self._named:
                for key in names:
                    assign(states[place], key, pick(call.states[place][key]))
            self._copies += [(new, old, parts_of(new)) for new, old in pick.inverse() if not isinstance(old, _PICKED)]
        if not self._pattern:
            self._give_hooks(states, index)
        if self._pattern:
            self._sharing.append(states)
        for place, key, table, columns in self._tables:
            states[place][key].update(zip(table, columns[index], strict=True))
        return states

    def _give_hooks(self, states: list[State], index: int) -> None:
        if self._call.code:
            pick = self._slices.picker(index, self._known)
            for state in states:
                state.update({key: pick(state[key]) for key in _torch.CALL_HOOKS if state[key]})
        if not index:
            for state in states:
                state["_state_dict_hooks"] = _NoSaving(state["_state_dict_hooks"])
            return
        has_hooks = any(any(_hook_tables(state)) for state in states)
        for state in states:  # A hook that every member registers must be there once.
            state.update(_own_hook_tables(state))
        if not has_hooks:
            tables = [dict(zip(HOOK_TABLES, _hook_tables(state), strict=True)) for state in states]
            self._pattern = [shared | own for shared, own in zip(self._call.states, tables, strict=True)]
            self._hook_tables = [table for own in tables for table in own.values()]

    def after(self, states: list[State]) -> None:
        """The turn that has these `states` has ended. If it has registered a hook, no other member has that."""
        if sum(map(len, self._hook_tables)) > len(states):  # Each module has `_forbid_saving`.
            for state in chain(*(others for others in self._sharing if others is not states)):
                state.update(_own_hook_tables({}))
            self._hook_tables = []

    def merge(self, modules: list[nn.Module], turns: list[list[State]], assigned: bool) -> None:
        """Unless some turn has `assigned` an attribute, only lists and other objects can have changed."""
        if not assigned and not any(_differs(*copy) for copy in self._copies):
            return  # The modules keep their very objects, as a compiled step expects.
        call, slices = self._call, self._slices
        kept = [*(value for value, _ in self._known), *(value for _, value in call.earlier.values())]
        restore, merge = slices.restorer(self._known), Merger(map(id, kept), slices.stacked)
        for module, state, names, *column in zip(modules, call.states, call.names, *turns, strict=True):
            skipped = MODULE_INTERNALS.union(trunks.shared_names(module))
            tables = [(state, column), (state["_buffers"], [own["_buffers"] for own in column])]
            for merged, rows in tables if assigned else tables[:1]:
                keys = (
                    {key: None for row in (merged, *rows) for key in row if key not in skipped} if assigned else names
                )
                for key in keys:
                    assign(merged, key, merge([restore(row.get(key, Missing)) for row in rows]))


def _differs(copy: Any, original: Any, parts: Parts | None) -> bool:
    if is_flat(copy):
        return isinstance(Merger(stack=None)([original, copy]), PerMember)
    return parts is None or has_changed(copy, parts)


def _own_hook_tables(state: State) -> State:
    tables: State = {key: state[key].copy() if state.get(key) else OrderedDict() for key in HOOK_TABLES}
    tables["_state_dict_hooks"]["abreast"] = _forbid_saving
    return tables


class _NoSaving(HookTable):
    """The first member's state dict hooks. Those that it adds or removes are added to the module's, or removed."""

    def __init__(self, table: Any) -> None:
        super().__init__(table, lambda hook: hook)

    def values(self) -> list[Hook]:  # type: ignore[override]
        return [*super().values(), _forbid_saving]


def _forbid_saving(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state dict hook for a member's turn, in which each member would save over the one before."""

    def refuse(protocol: Any) -> None:
        raise cannot_save()

    for name in module._parameters:
        if (tensor := state.get(prefix + name)) is not None:
            vars(tensor)["__reduce_ex__"] = refuse
