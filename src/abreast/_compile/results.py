"""Builds a function's result anew from the outputs of its graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from enum import Enum
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from abreast._compile.arguments import is_value
from abreast._compile.obstacles import Obstacle
from abreast._dispatch.shell import Shell
from abreast._state.contents import object_parts, with_parts

#: Given the graph's outputs and the `values` of the call's `Arguments`, a part of the result.
Builder = Callable[[Sequence[Tensor], Sequence[Any]], Any]


class Result:
    """`value` taken apart: `build` gives another like it, with other `tensors`.

    What is among the call's `arguments`, or among the ids of `existing` objects, is not copied.
    """

    def __init__(self, value: Any, arguments: Sequence[Any], existing: Container[int]) -> None:
        self._arguments, self._existing = {id(x): i for i, x in enumerate(arguments)}, existing
        self._positions: dict[int, int] = {}
        self.tensors: list[Tensor] = []
        #: All else that it holds, to compare with another result's.
        self.constants: list[Any] = []
        self.build = self._builder(value)

    def _builder(self, value: Any) -> Builder:
        if id(value) in self._arguments and not is_value(value):
            index = self._arguments[id(value)]
            return lambda _, arguments: arguments[index]
        if isinstance(value, Shell):
            parts, rebuild = list(map(self._builder, value.parts())), value.rebuilder()
            return lambda *given: rebuild([part(*given) for part in parts])
        if isinstance(value, Tensor):
            if (position := self._positions.setdefault(id(value), len(self.tensors))) == len(self.tensors):
                self.tensors.append(value)
            get = itemgetter(position)
            return lambda outputs, _: get(outputs)
        if id(value) in self._existing or _is_fixed(value):
            self.constants.append(value)
            return lambda *_: value
        if (found := object_parts(value)) is None or callable(value):
            raise Obstacle(f"its result, or a variable that its last lines use, holds a {type(value).__name__}")
        builders = {key: self._builder(part) for key, part in found.items()}
        if type(value) in (tuple, list):
            kind, items = type(value), list(builders.values())
            return lambda *given: kind([item(*given) for item in items])
        empty = with_parts(value, dict.fromkeys(builders))
        return lambda *given: with_parts(empty, {key: builder(*given) for key, builder in builders.items()})


def _is_fixed(value: Any) -> bool:
    is_code = isinstance(value, (type, ModuleType, BuiltinFunctionType))
    is_code |= isinstance(value, FunctionType) and not value.__closure__ and not value.__defaults__
    return is_value(value) or is_code or isinstance(value, (complex, Enum))
