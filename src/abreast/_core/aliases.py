"""Leads aliases such as `relu = Relu.apply` through the gates, if they were taken before those were installed.

Up to torch 2.13 such an alias runs Python code that finds the gate by itself. In torch 2.14 it is bound straight to
C++, which would run the Function on shells and lose its gradient. So the aliases are looked for, once, and replaced.
"""

from __future__ import annotations

import gc
from functools import wraps
from types import BuiltinMethodType, CellType, FunctionType
from typing import Any

import torch

from abreast._core.shell import has_shell
from abreast._core.tree import tensors_in


def rebind() -> None:
    """Replace each alias that can be replaced. Have the others refuse shells."""
    if aliases := _aliases():
        _replace(aliases)
        del aliases
        for function in {alias.__self__ for alias in _aliases()}:
            _refuse_shells(function)


def _aliases() -> list[Any]:
    return [
        each
        for each in gc.get_objects()
        if type(each) is BuiltinMethodType
        and each.__name__ == "apply"
        and isinstance(each.__self__, type)
        and issubclass(each.__self__, torch.autograd.Function)
    ]


def _replace(aliases: list[Any]) -> None:
    """Assign to the globals, attributes, closures, default arguments, dicts and lists that hold `aliases`."""
    gated = {id(alias): vars(torch.autograd.Function)["apply"].__get__(None, alias.__self__) for alias in aliases}
    holders = [holder for holder in gc.get_referrers(*aliases) if holder is not aliases]
    # Classes come first, since writing to the dict of one would leave Python's attribute cache stale.
    owners = [owner for owner in gc.get_referrers(*holders) if issubclass(type(owner), (type, FunctionType))]
    for holder in owners + holders:
        entries: Any = ()
        if issubclass(type(holder), dict):
            entries, assign = dict.items(holder), dict.__setitem__
        elif type(holder) is list:
            entries, assign = enumerate(holder), list.__setitem__  # type: ignore[assignment]
        elif type(holder) is CellType:
            holder.cell_contents = gated[id(holder.cell_contents)]
        elif type(holder) is FunctionType:
            if any(id(value) in gated for value in holder.__defaults__ or ()):
                holder.__defaults__ = tuple(gated.get(id(value), value) for value in holder.__defaults__ or ())
        elif issubclass(type(holder), type):
            entries, assign = vars(holder).items(), type.__setattr__  # type: ignore[assignment]
        elif type(holder).__dictoffset__:
            holder = vars(holder)
            entries, assign = holder.items(), dict.__setitem__
        for key, value in list(entries):
            if id(value) in gated:
                assign(holder, key, gated[id(value)])


def _refuse_shells(function: Any) -> None:
    """A Function that comes through the gate is given plain tensors."""
    stock, name = function.forward, function.__name__

    @wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if has_shell(tensors_in((args, kwargs))):
            raise RuntimeError(
                f"{name} was called through an alias of {name}.apply that abreast cannot follow on torch "
                f"{torch.__version__}, such as one in a tuple, a partial or a local variable. "
                f"Its gradient would be lost. Call {name}.apply(...) itself, or keep the alias in an attribute."
            )
        return stock(*args, **kwargs)

    function.forward = staticmethod(forward)
