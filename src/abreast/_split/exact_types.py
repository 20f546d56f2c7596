"""Points out `type(x) is torch.Tensor` in a model. No subclass can make that true, so it is false of a split tensor."""

from __future__ import annotations

import dis
import inspect
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType
from weakref import WeakKeyDictionary

from torch import nn

from abreast._explain.report import is_library, warn_once
from abreast._split.only_torch import OLD_TYPES

_ADVICE = (
    "This line compares a type with torch.Tensor, or with one such as torch.FloatTensor. The batch's tensors are of "
    "another class here, so the model may take another path than on one device. Write isinstance(x, torch.Tensor), "
    "and test x.dtype."
)
_COMPARING = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_by_class: WeakKeyDictionary[type, list[tuple[str, int]]] = WeakKeyDictionary()


@lru_cache(maxsize=4096)
def _checks(code: CodeType) -> list[tuple[str, int]]:
    """The lines of some code that compare `type(...)` or `.__class__` with Tensor, or test for an old type."""
    if is_library(code.co_filename):
        return []
    found = [line for each in code.co_consts if isinstance(each, CodeType) for line in _checks(each)]
    if "Tensor" not in code.co_names and OLD_TYPES.isdisjoint(code.co_names):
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
            seen = {"isinstance"} if step.argval == "isinstance" else set()
        elif seen == {"isinstance"} and step.opname != "LOAD_CONST" and step.argval in OLD_TYPES:
            found.append((code.co_filename, line))
        elif step.argval == "Tensor" and step.opname != "LOAD_CONST":
            seen.add("Tensor")
    return found


def _checks_behind(kind: type) -> list[tuple[str, int]]:
    """`_checks` of a module's `forward`, and of the methods and the global functions that it names, in turn."""
    waiting, seen = [getattr(kind, "forward", None)], dict[CodeType, None]()
    while waiting:
        function = inspect.unwrap(each) if isinstance(each := waiting.pop(), (FunctionType, staticmethod)) else None
        if isinstance(function, FunctionType) and (code := function.__code__) not in seen:
            seen[code] = None
            for name in () if is_library(code.co_filename) else code.co_names:
                waiting += function.__globals__.get(name), inspect.getattr_static(kind, name, None)
    return [where for code in seen for where in _checks(code)]


@contextmanager
def explaining_type_checks(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Warn of such a line behind the `forward` of any of `modules`, and in the code that an error has come through."""
    for kind in set(map(type, modules)):
        if (found := _by_class.get(kind)) is None:
            found = _by_class[kind] = _checks_behind(kind)
        for where in found:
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
