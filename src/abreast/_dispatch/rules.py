"""The table from torch functions to rules. Split and stacked tensors have one each."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

from abreast import _torch
from abreast._ops.op import Op

#: Computes an operation, or raises `Decline` before it has had any effect.
Rule = Callable[[Op], Any]

_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class Decline(Exception):
    """Raised by a rule, before any effect, to leave the operation to the fallback."""


def require(condition: object) -> None:
    """State what a rule covers. It declines otherwise."""
    if not condition:
        raise Decline


def resolve(name: str) -> list[Any]:
    """The functions that `name` stands for.

    `add` is every spelling in torch, Tensor and F: `add_`, `__add__`, `__radd__` and `__iadd__` too.
    `F.relu` is that one function, `Tensor.T` a property's getter, and `Tensor.data=` its setter.
    """
    space, _, base = name.rpartition(".")
    accessor = "__set__" if base.endswith("=") else "__get__"
    base = base.rstrip("=")
    if space:
        places = [(space, base)]
    else:
        places = [(space, spelled) for space in ("torch", "VF", "Tensor", "F", "nn") for spelled in (base, f"{base}_")]
        places += [("Tensor", f"__{prefix}{base}__") for prefix in ("", "r", "i")]
    found = [getattr(_torch.NAMESPACES[space], spelled, None) for space, spelled in places]
    found = [getattr(item, accessor) if inspect.isdatadescriptor(item) else item for item in found]
    return [item for item in found if callable(item) and not isinstance(item, type)]


@dataclass(frozen=True, slots=True)
class Entry:
    """A rule, with the names and the options that it was registered with."""

    rule: Rule
    names: tuple[str, ...] = ()
    #: For split tensors: it runs even if each split argument is all on one slot, and must report its own writes.
    always: bool = False
    #: For stacked tensors: its errors go to the user. They are meant, or follow an effect that no fallback may repeat.
    raises: bool = False


class Rules(dict[Any, Entry]):
    """Maps each function to the rule of its family."""

    def __init__(self) -> None:
        super().__init__()
        #: All that were registered, for the list of operators in the docs and for the test of their names.
        self.entries: list[Entry] = []

    def family(self, *operators: str | Callable[..., Any], **options: bool) -> Callable[[Rule], Rule]:
        """Register a rule for functions, and for names (see `resolve`), of which one string may hold several.

        It replaces any earlier rule for them. `options` are those of `Entry`.
        """
        names = tuple(name for each in operators if isinstance(each, str) for name in each.split())
        functions = [*filter(callable, operators), *(function for name in names for function in resolve(name))]

        def register(rule: Rule) -> Rule:
            self.entries.append(entry := Entry(rule, names, **options))
            self.update(dict.fromkeys(functions, entry))
            return rule

        return register


@cache
def python_body(func: Any) -> Callable[..., Any] | None:
    """A function of `torch.nn.functional` or `torch.functional`, less its hand-over to `__torch_function__`.

    `torch.overrides.redispatch_function` does this too, but is newer than torch 2.11.
    """
    if not isinstance(func, FunctionType) or func.__module__ not in ("torch.nn.functional", "torch.functional"):
        return None
    if not any(check in func.__code__.co_names for check in _CHECKS):
        return None
    names = {**func.__globals__, **dict.fromkeys(_CHECKS, lambda *_: False)}
    body = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


def decompose(op: Op) -> Any:
    """The rule for functions that torch writes in Python: run the body, so that each step meets its own rule."""
    body = python_body(op.func)
    if body is None:
        raise Decline
    with op.transform.listening():
        return body(*op.args, **op.kwargs)
