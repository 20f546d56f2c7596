"""Each member's own attributes, for a call that runs member by member."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import nn

from abreast import _torch
from abreast._members import trunks
from abreast._members.member_hooks import HOOK_TABLES
from abreast._members.objects import Merger
from abreast._members.slices import Slices
from abreast._members.states import CallStates, StandIns
from abreast._stacked.tensor import Stacked, cannot_save
from abreast._state.hooks import Hook, HookTable
from abreast._state.modules import MODULE_INTERNALS, TENSOR_TABLES, State, assign
from abreast._state.tree import Pair
from abreast._state.variables import Missing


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

    def _rows(self, tensor: Any) -> Sequence[Any]:
        return self._slices.state_rows(tensor) if type(tensor) is Stacked else [tensor] * self._slices.count

    def parameters(self, index: int) -> StandIns:
        """The stand-ins of the parameters."""
        return {key: (stack, rows[index]) for key, stack, rows in self._parameters}

    def of(self, index: int) -> list[State]:
        """A state for each module."""
        call, states = self._call, []
        if call.code or any(call.names):
            pick, hooks = (self._slices.picker(index, self._known, is_state=flag) for flag in (True, False))
        for shared, names in zip(call.states, call.names, strict=True):
            states.append(state := {**shared, "_parameters": {}, "_buffers": {}})
            for key in names:
                assign(state, key, pick(shared[key]))
            for key in _torch.CALL_HOOKS if call.code else ():
                state[key] = hooks(state[key]) if state[key] else state[key]
            saving = state["_state_dict_hooks"]
            if index:  # A hook that every member registers must be there once.
                for key in HOOK_TABLES:
                    state[key] = state[key].copy() if state[key] else OrderedDict()
                state["_state_dict_hooks"]["abreast"] = _forbid_saving
            else:
                state["_state_dict_hooks"] = _NoSaving(saving)
        for place, key, table, columns in self._tables:
            states[place][key].update(zip(table, columns[index], strict=True))
        return states

    def merge(self, modules: list[nn.Module], turns: list[list[State]], assigned: bool) -> None:
        """Unless some turn has `assigned` an attribute, only lists and other objects can have changed."""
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
