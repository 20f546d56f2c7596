"""Tells whether an ensemble's modules are as they were at an earlier call, in a few microseconds."""

from __future__ import annotations

import operator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from abreast._stacked.tensor import OWN_ATTRIBUTES
from abreast._state.contents import Contents
from abreast._state.modules import TENSOR_TABLES, call_hooks

_tables = operator.itemgetter(*TENSOR_TABLES, "_modules")
_form = operator.attrgetter("shape", "dtype", "device")


class ModelState:
    """Notes all that a fused call's states are made from, for modules whose attributes are tensors and constants.

    `stand_ins` pairs each stack with the stacked tensor that stands for it. The stacks' values do not matter.
    """

    def __init__(self, modules: list[nn.Module], stand_ins: list[tuple[Tensor, Tensor]]) -> None:
        self._modules, self._stacks = modules, [stack for stack, _ in stand_ins]
        self._stacked = [tensor for _, tensor in stand_ins]
        self._owners = [*modules, *self._stacks, *self._stacked]
        tables = [table for state in map(vars, modules) for table in (*_tables(state), *call_hooks(state))]
        self._contents, self._forms = Contents([*map(vars, self._owners), *tables]), self._current_forms()

    @classmethod
    def of(cls, modules: list[nn.Module], stand_ins: list[tuple[Tensor, Tensor]]) -> ModelState | None:
        """None while something else stands in for the parameters, as under `functional_call`. That must not be kept."""
        tables = [module._parameters for module in modules]
        is_plain = all(isinstance(table, dict) for module in modules for table in _tables(vars(module)))
        is_own = is_plain and all(x is None or type(x) is nn.Parameter for table in tables for x in table.values())
        return cls(modules, stand_ins) if is_own else None

    def _current_forms(self) -> list[Any]:
        """`to` and `.data =` change a tensor's form, and `swap_tensors` its `__dict__`, with no assignment."""
        dicts = map(id, map(vars, self._owners))
        return [torch.is_inference_mode_enabled(), *map(type, self._modules), *dicts, *map(_form, self._stacks)]

    def has_marks(self) -> bool:
        """Whether the user's code may have put an attribute on a stacked tensor, or found one there."""
        return not OWN_ATTRIBUTES.issuperset(chain(*map(vars, self._stacked)))

    def has_changed(self) -> bool:
        return self._contents.has_changed() or self._current_forms() != self._forms
