"""Tells whether an ensemble's modules are as they were at an earlier call, in a few microseconds."""

from __future__ import annotations

import inspect
import operator
import traceback
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import stateless

from abreast._stacked.tensor import OWN_ATTRIBUTES
from abreast._state.contents import Contents
from abreast._state.modules import TENSOR_TABLES, call_hooks

_tables = operator.itemgetter(*TENSOR_TABLES, "_modules")
_form = operator.attrgetter("shape", "dtype", "device")
_FUNCTIONAL_CALLS = [inspect.unwrap(f).__code__ for f in (torch.func.functional_call, stateless.functional_call)]


class ModelState:
    """Notes all that a fused call's states are made from, for modules whose attributes are tensors and constants.

    It is made before the states are, so that what another thread changes in between shows at the next call.
    The stacks' values do not matter.
    """

    def __init__(self, modules: list[nn.Module], stacks: list[Tensor]) -> None:
        self._modules, self._stacks, self._owners = modules, stacks, [*modules, *stacks]
        self._tables = [table for state in map(vars, modules) for table in (*_tables(state), *call_hooks(state))]
        self._contents, self._forms = Contents([*map(vars, self._owners), *self._tables]), self._current_forms()
        self.watch([])

    @classmethod
    def of(cls, modules: list[nn.Module]) -> ModelState | None:
        """None while something else stands in for the tensors, as under `functional_call`. That must not be kept."""
        if not all(isinstance(table, dict) for module in modules for table in _tables(vars(module))):
            return None
        if any(frame.f_code in _FUNCTIONAL_CALLS for frame, _ in traceback.walk_stack(None)):
            return None  # The caller's buffers look like the model's own.
        parameters = [x for module in modules for x in module._parameters.values() if x is not None]
        buffers = [x for module in modules for x in module._buffers.values() if x is not None]
        return cls(modules, parameters + buffers) if all(type(x) is nn.Parameter for x in parameters) else None

    def watch(self, stacked: list[Tensor]) -> None:
        """Also note the stacked tensors that stand for the stacks."""
        self._stacked, self._stand_ins = stacked, Contents(list(map(vars, stacked)))

    def _current_forms(self) -> list[Any]:
        """`to` and `.data =` change a tensor's form, and `swap_tensors` its `__dict__`, with no assignment."""
        dicts, sizes = map(id, map(vars, self._owners)), map(len, self._tables)
        kinds = map(type, self._modules)
        return [torch.is_inference_mode_enabled(), *kinds, *dicts, *sizes, *map(_form, self._stacks)]

    def has_marks(self) -> bool:
        """Whether the user's code may have put an attribute on a stacked tensor, or found one there."""
        return not OWN_ATTRIBUTES.issuperset(chain(*map(vars, self._stacked)))

    def has_changed(self) -> bool:
        return self._contents.has_changed() or self._stand_ins.has_changed() or self._current_forms() != self._forms
