"""`Reads`: the names by which some code that has run may have read the program's state."""

from __future__ import annotations

import gc
import math
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from abreast._compile.bytecode import imports_of, names_between, reflects

#: Whose code a frame runs. An installed library's counts as the user's.
Author = Literal["user", "stdlib", "torch", "abreast"]
Line = tuple[str, int]

_STDLIB = (sysconfig.get_path("stdlib"), "<frozen")


def author_of(frame: FrameType) -> Author:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in ("torch", "abreast"):
        return package  # type: ignore[return-value]
    if package == "typing_extensions" or package.startswith("namedtuple_"):  # The first patches `typing`.
        return "stdlib"
    return "stdlib" if package in sys.stdlib_module_names and frame.f_code.co_filename.startswith(_STDLIB) else "user"


@contextmanager
def profiled(function: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Tell `function` of each call. The collector waits, or finalizers would pass for the block's own code."""
    collects = gc.isenabled()
    try:
        gc.disable()
        sys.setprofile(function)
        yield
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()


class Ran(NamedTuple):
    """Code that has run, up to the offset `stop`. The standard library's is listed only if the user's has called it."""

    code: CodeType
    globals: dict[str, Any]
    author: Author
    stop: float = math.inf


class Reads:
    """Each name is given with a line that mentions it, for messages."""

    def __init__(self, ran: Iterable[Ran]) -> None:
        #: The attributes that the user's code names, and those that any code does.
        self.users_attributes: dict[str, Line] = {}
        self.attributes: set[str] = set()
        #: Whether the user's code may have read any other attribute too.
        self.reflects = False
        #: By the id of a module's globals: those, and the ones that the user's code names.
        self.globals: dict[int, tuple[dict[str, Any], dict[str, Line]]] = {}
        #: By the id of a function's code: the variables of its closure that it names.
        self.variables: dict[int, dict[str, Line]] = {}
        #: The modules that an `import` in the user's code may have meant, whether or not it was relative.
        self.imports: set[str] = set()
        for code, namespace, author, stop in ran:
            names = names_between(code, 0, stop)
            in_globals, attributes, variables = ({k: (code.co_filename, n) for k, n in x.items()} for x in names)
            self.attributes.update(attributes, [code.co_name])  # Python calls `__call__` and its kin by no name.
            self.variables[id(code)] = variables
            if author != "torch":
                self.reflects |= reflects(code)
            if author == "user":
                self.users_attributes.update(attributes)
                for name in imports_of(code):
                    packages = accumulate(str(namespace.get("__package__")).split("."), "{}.{}".format)
                    self.imports.update([name, name.partition(".")[0]], (f"{x}.{name}".rstrip(".") for x in packages))
                self.globals.setdefault(id(namespace), (namespace, {}))[1].update(in_globals)
