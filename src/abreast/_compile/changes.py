"""`Changes`: finds what is different at every call, such as the number of the step."""

from __future__ import annotations

from types import CodeType
from typing import Any

from abreast._compile.arguments import Arguments, is_value
from abreast._compile.bytecode import names_between, parameters_of
from abreast._compile.guards import Change
from abreast._compile.tables import Place, Slot

# A flag has two values, and each is worth a recording. So is a value that lasts for many calls.
_MOST_VALUES, _RECENT_CALLS = 2, 32


class Changes:
    """`code` is the function's own. The slot of an argument is None and its name."""

    def __init__(self, code: CodeType | None) -> None:
        self._code = code
        #: How often the function has been called.
        self.calls = 0
        self._values: dict[Slot, dict[Any, int]] = {}
        #: The slots that have had many values.
        self.restless: dict[Slot, Place] = {}

    def note_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (code := self._code) is not None:
            positional, used = parameters_of(code)[: code.co_argcount], names_between(code).variables
            for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
                if name in used:
                    parts = Arguments((value,), {})
                    kind = repr((parts.structure, [x.shape for x in parts.tensors if not x.is_nested]))
                    self.note(Change(Place(repr(name), (code.co_filename, used[name])), False, (None, name), kind))

    def note(self, change: Change) -> None:
        slot, value = change.slot, change.value
        if slot is not None and slot not in self.restless:
            values = {x: call for x, call in self._values.get(slot, {}).items() if call > self.calls - _RECENT_CALLS}
            values[repr(value) if is_value(value) else (id(value), type(value) is list and len(value))] = self.calls
            self._values[slot] = values
            if len(values) > _MOST_VALUES:
                self.restless[slot] = change.place
