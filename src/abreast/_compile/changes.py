"""`Changes`: finds what is different at every call, such as the number of the step."""

from __future__ import annotations

from collections import defaultdict
from types import CodeType
from typing import Any

from abreast._compile.bytecode import names_between, parameters_of
from abreast._compile.guards import Change
from abreast._compile.reach import Place, Slot
from abreast._state.modules import is_constant

# A flag has two values, and each is worth a recording.
_MOST_VALUES = 2


class Changes:
    """`code` is the function's own. The slot of an argument is None and its name."""

    def __init__(self, code: CodeType | None) -> None:
        self._code = code
        self._values: dict[Slot, set[Any]] = defaultdict(set)
        #: The slots that have had many values.
        self.restless: dict[Slot, Place] = {}

    def note_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (code := self._code) is not None:
            positional, used = parameters_of(code)[: code.co_argcount], names_between(code).variables
            for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
                if name in used and is_constant(value):
                    self.note(Change(Place(repr(name), (code.co_filename, used[name])), False, (None, name), value))

    def note(self, change: Change) -> None:
        if change.slot is not None and change.slot not in self.restless:
            values = self._values[change.slot]
            values.add(repr(change.value) if is_constant(change.value) else len(values))
            if len(values) > _MOST_VALUES:
                self.restless[change.slot] = change.place
