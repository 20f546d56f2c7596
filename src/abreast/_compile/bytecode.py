"""What a function's bytecode names, and where it can be cut into a head and a tail."""

from __future__ import annotations

import dis
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_VARIABLES = frozenset((*dis.haslocal, *dis.hasfree))
_NO_NEXT = frozenset(
    """
    RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE JUMP_FORWARD JUMP_ABSOLUTE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT
    """.split()
)
_PROLOGUE = frozenset({"MAKE_CELL", "COPY_FREE_VARS", "RESUME"})
_REFLECTION = ("getattr", "hasattr", "vars", "dir", "__dict__", "__getattribute__", "attrgetter")
# As in `getattr(self.config, "scale", None)`.
_WITH_FIXED_NAME = re.compile(r"(get|has)attr LOAD_\w+( LOAD_ATTR)* LOAD_CONST( LOAD_\w+)? (PRE)?CALL")
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Names(NamedTuple):
    """The names that some code mentions, each with a line: one that assigns it, or else the first."""

    globals: dict[str, int]
    #: Strings count too, since `getattr` may get them.
    attributes: dict[str, int]
    #: Locals, and variables of the closure.
    variables: dict[str, int]


@lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@lru_cache(maxsize=4096)
def names_between(code: CodeType, start: int = 0, stop: float = math.inf) -> Names:
    """The names in the instructions from the offset `start` up to `stop`."""
    names, lines, line = Names({}, {}, {}), dict(dis.findlinestarts(code)), code.co_firstlineno
    for each in _instructions(code):
        line = lines.get(each.offset) or line
        if not start <= each.offset < stop or each.opname in _PROLOGUE:
            continue
        if each.opcode in _VARIABLES:
            table = names.variables
        elif each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            table = names.globals
        else:
            table = names.attributes
        for name in each.argval if type(each.argval) is tuple else (each.argval,):
            if isinstance(name, str) and (name not in table or each.opname.startswith("STORE")):
                table[name] = line
    if "super" in names.globals and code.co_argcount:  # It reads the first argument by no name.
        names.variables.setdefault(code.co_varnames[0], names.globals["super"])
    return names


@lru_cache(maxsize=4096)
def reflects(code: CodeType) -> bool:
    """Whether the code may read an attribute that it does not name, as `getattr(self, f"layer{i}")` does."""
    instructions = (x for x in _instructions(code) if x.opname != "PUSH_NULL")
    words = (x.argval if type(x.argval) is str and x.argval in _REFLECTION else x.opname for x in instructions)
    return not set(_REFLECTION).isdisjoint(_WITH_FIXED_NAME.sub("", " ".join(words)).split())


@lru_cache(maxsize=4096)
def imports_of(code: CodeType) -> list[str]:
    return [each.argval for each in _instructions(code) if each.opname == "IMPORT_NAME"]


def catches(code: CodeType) -> bool:
    """Whether it has an `except` clause. Python 3.10 does not tell that from a `finally`."""
    words = " ".join(each.opname for each in _instructions(code))
    return any(sign in words for sign in ("CHECK_EXC_MATCH", "PUSH_EXC_INFO POP_TOP", "SETUP_FINALLY"))


@lru_cache(maxsize=256)
def cuts_of(code: CodeType) -> frozenset[int]:
    """The offsets of the statements that are inside no loop, `with` or `try`."""
    if code.co_flags & _RESUMABLE or code.co_nlocals + len(code.co_cellvars) > 255:  # `Tail` keeps no EXTENDED_ARG.
        return frozenset()
    instructions = _instructions(code)
    following = {each.offset: after.offset for each, after in pairwise(instructions)}
    by_offset, depths, waiting = {each.offset: each for each in instructions}, {0: 0}, [0]
    covered = [(entry.start, entry.end) for entry in getattr(dis.Bytecode(code), "exception_entries", ())]
    while waiting:
        each = by_offset[waiting.pop()]
        targets = [(each.argval, True)] if each.opcode in _JUMPS else []
        if each.opname in ("SETUP_FINALLY", "SETUP_WITH"):  # Python 3.10 has these in place of exception entries.
            covered.append((each.offset + 1, each.argval))
        elif targets and each.argval <= each.offset:
            covered.append((each.argval, each.offset + 1))
        for target, jump in targets + ([] if each.opname in _NO_NEXT else [(following[each.offset], False)]):
            if target not in depths:
                depths[target] = depths[each.offset] + dis.stack_effect(each.opcode, each.arg, jump=jump)
                waiting.append(target)
    starts = (offset for offset, _ in dis.findlinestarts(code) if depths.get(offset) == 0)
    return frozenset(offset for offset in starts if not any(start <= offset < end for start, end in covered))


def parameters_of(code: CodeType) -> tuple[str, ...]:
    """The names of the parameters, the starred ones last."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()]


class Tail:
    """The statements of `function` from the offset `cut` on. It needs the head's values of the locals in `names`."""

    def __init__(self, function: FunctionType, cut: int) -> None:
        code = function.__code__
        names = (*code.co_varnames, *(name for name in code.co_cellvars if name not in code.co_varnames))
        needed, of_head = names_between(code, cut).variables, names_between(code, 0, cut).variables
        self.names = [name for name in names if name in needed and name in of_head]
        self._parameters = [name for name in parameters_of(code) if name in needed and name not in of_head]
        self._signature = inspect.signature(function, follow_wrapped=False)
        # The head's instructions become NOPs, so all offsets stay valid. Every local becomes a parameter.
        kept = {each.offset for each in _instructions(code) if each.opname in _PROLOGUE}
        nop = bytes([dis.opmap["NOP"], 0])
        head = b"".join(code.co_code[at : at + 2] if at in kept else nop for at in range(0, cut, 2))
        tail = code.replace(
            co_code=head + code.co_code[cut:],
            co_flags=code.co_flags & ~_STARRED,
            co_varnames=names,
            co_nlocals=len(names),
            co_argcount=len(names),
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
        )
        self._run = FunctionType(tail, function.__globals__, None, (None,) * len(names), function.__closure__)

    def run(self, values: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` and `kwargs` are the function's. The tail takes those that the head never mentions from there."""
        if self._parameters:
            (bound := self._signature.bind(*args, **kwargs)).apply_defaults()
            values = values | {name: bound.arguments[name] for name in self._parameters}
        return self._run(**values)


@contextmanager
def at_each_cut(code: CodeType | None, reached: Callable[[FrameType], None]) -> Iterator[None]:
    """In the first run of `code` inside the block, call `reached` before each statement of `cuts_of(code)`."""
    cuts, waiting = cuts_of(code) if code else (), [code]

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and frame.f_lasti in cuts:
            reached(frame)
        return frame.f_trace  # To name itself would make a cycle, which would keep the arguments.

    def on_call(frame: FrameType, *_: Any) -> Any:
        return on_line if waiting and frame.f_code is waiting[0] and waiting.pop() else None

    previous = sys.gettrace()
    try:
        sys.settrace(on_call if cuts else previous)
        yield
    finally:
        sys.settrace(previous)


class _ReachedCut(BaseException):
    """Ends a head, and holds its locals."""


def run_head(call: Callable[[], Any], code: CodeType, cut: int) -> tuple[bool, Any]:
    """Stop `call` as `code` reaches the offset `cut`. Gives (True, its locals), or (False, result) if it returns."""

    def stop(frame: FrameType) -> None:
        if frame.f_lasti == cut:
            raise _ReachedCut(dict(frame.f_locals))

    try:
        with at_each_cut(code, stop):
            return False, call()
    except _ReachedCut as reached:
        return True, reached.args[0]
