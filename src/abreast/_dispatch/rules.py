"""The table from torch functions to rules. Split and stacked tensors have one each."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from abreast import _torch
from abreast._ops.op import Op

#: Computes `op`, or declines it, before it has had any effect: it returns NotImplemented, or a helper raises `Decline`.
Rule = Callable[[Op], Any]

_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class Decline(Exception):
    """Raised by a rule's helpers, before any effect, to leave the operation to the fallback."""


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


class Rules(dict[Any, Rule]):
    """Maps each function to the rule of its family."""

    def __init__(self) -> None:
        super().__init__()
        self.families: dict[Rule, list[str]] = {}

    def family(self, names: str, *functions: Callable[..., Any]) -> Callable[[Rule], Rule]:
        """Register a rule for `names` (see `resolve`), which spaces separate, and for `functions`."""

        def register(rule: Rule) -> Rule:
            self.families.setdefault(rule, []).extend(names.split())
            for function in (*functions, *(function for name in names.split() for function in resolve(name))):
                self[function] = rule
            return rule

        return register


@cache
def python_body(func: Any) -> Callable[..., Any] | None:
    """A function of `torch.nn.functional` or `torch.functional`, less its hand-over to `__torch_function__`."""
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
        return NotImplemented
    with op.transform.listening():
        return body(*op.args, **op.kwargs)
