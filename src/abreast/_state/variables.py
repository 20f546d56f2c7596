"""What the user's code can reach by name: globals, variables of closures and attributes of classes."""

from __future__ import annotations

import operator
import sysconfig
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from abreast._explain.report import is_library

# A library's globals are its caches and flags, which do not change what it computes.
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Missing:
    """Stands for an attribute, an item or a variable that is not there."""


class Variable:
    """One name of `owner`, which is a dict of globals, a class or a cell. While it is unbound, `value` is `Missing`."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    @property
    def value(self) -> Any:
        try:
            return self.owner[self.name] if isinstance(self.owner, dict) else getattr(self.owner, self.name)
        except (KeyError, ValueError, AttributeError):
            return Missing

    @value.setter
    def value(self, value: Any) -> None:
        (operator.setitem if isinstance(self.owner, dict) else setattr)(self.owner, self.name, value)

    @value.deleter
    def value(self) -> None:
        (operator.delitem if isinstance(self.owner, dict) else delattr)(self.owner, self.name)


def _is_the_users(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    file = function.__code__.co_filename
    return not is_library(file) and not file.startswith((*_INSTALLED, "<frozen"))


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals, attributes and free variables that some code mentions, with those of the functions inside it."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset((*code.co_names, *code.co_freevars)).union(*inner)


def functions_of(value: Any) -> Iterator[FunctionType]:
    """The user's functions that run when `value`, a function, method or partial, is called."""
    if isinstance(value, (MethodType, staticmethod, classmethod)):
        yield from functions_of(value.__func__)
    elif isinstance(value, (partial, property)):
        yield from functions_of(value.func if isinstance(value, partial) else value.fget)
    elif isinstance(value, FunctionType):
        yield from filter(_is_the_users, [value])
        yield from functions_of(vars(value).get("__wrapped__"))


@lru_cache(maxsize=256)
def is_users_class(kind: Any) -> bool:
    """Whether the user has written any of the class's own methods."""
    return any(True for value in vars(kind).values() for _ in functions_of(value))


def variables_of(function: FunctionType) -> Iterator[tuple[str, Variable]]:
    """The names, outside itself, that `function` may read or assign."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, Variable(cell, "cell_contents")
    for name in names_in(code):
        yield name, Variable(function.__globals__, name)


class CodeSearch:
    """Follows the user's code by the names that it mentions, and hands each variable to `found`.

    It starts from the `methods` of each class that is added. If one of them mentions `self.helper`, then `helper` of
    every added class is followed too.
    """

    def __init__(self, methods: set[str], found: Callable[[str, Variable], None]) -> None:
        self._names, self._found = set(methods), found
        self._classes: set[type] = set()
        self.functions: set[FunctionType] = set()

    def add_code(self, value: Any) -> None:
        for function in functions_of(value):
            if function not in self.functions:
                self.functions.add(function)
                for item in variables_of(function):
                    self._found(*item)
                new = names_in(function.__code__) - self._names
                self._names |= new
                for kind in list(self._classes):
                    self._look_in(kind, new)

    def add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and is_users_class(base):
                self._classes.add(base)
                self._look_in(base, self._names)

    def _look_in(self, kind: type, names: frozenset[str] | set[str]) -> None:
        for name in vars(kind).keys() & names:
            if hasattr(value := vars(kind)[name], "__get__"):
                self.add_code(value)
            else:
                self._found(name, Variable(kind, name))
