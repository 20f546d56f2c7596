"""Points out `type(x) is torch.Tensor` in a model. No subclass can make that true, so it is false of a split tensor."""

from __future__ import annotations

import dis
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType

from torch import nn

from abreast._explain.report import is_library, warn_once

_ADVICE = (
    "This line compares a type with torch.Tensor. The batch's tensors are of a subclass here, so the model may take "
    "another path than on one device. Write isinstance(x, torch.Tensor)."
)
_COMPARING = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")


@lru_cache(maxsize=4096)
def _checks(code: CodeType) -> list[tuple[str, int]]:
    """The lines of some code that compare `type(...)` or `.__class__`, and name Tensor."""
    if is_library(code.co_filename):
        return []
    found = [line for each in code.co_consts if isinstance(each, CodeType) for line in _checks(each)]
    if "Tensor" not in code.co_names:
        return found
    starts, line, seen = dict(dis.findlinestarts(code)), code.co_firstlineno, set[str]()
    for step in dis.get_instructions(code):
        if (start := starts.get(step.offset)) is not None and start != line:
            line, seen = start, set()
        if step.opname in _COMPARING:
            found += [(code.co_filename, line)] * ("Tensor" in seen and "type" in seen)
            seen = set()
        elif (step.opname, step.argval) in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")):
            seen.add("type")
        elif step.argval == "isinstance" or "JUMP" in step.opname:
            seen = set()
        elif step.argval == "Tensor" and step.opname != "LOAD_CONST":
            seen.add("Tensor")
    return found


@contextmanager
def explaining_type_checks(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Warn of such a line in the `forward` of any of `modules`, and in the code that an error has come through."""
    for kind in set(map(type, modules)):
        if (code := getattr(getattr(kind, "forward", None), "__code__", None)) is not None:
            for where in _checks(code):
                warn_once(_ADVICE, where, UserWarning)
    try:
        yield
    except Exception as error:
        lines = [where for frame, _ in traceback.walk_tb(error.__traceback__) for where in _checks(frame.f_code)]
        for file, line in dict.fromkeys(lines):
            if not hasattr(error, "add_note"):  # Python 3.10.
                warn_once(_ADVICE, (file, line), UserWarning)
            elif (note := f"abreast: {file}:{line}: {_ADVICE}") not in getattr(error, "__notes__", ()):
                error.add_note(note)
        raise
