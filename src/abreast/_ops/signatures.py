"""The name of a torch function, and the names, positions and defaults of its parameters, as torch declares them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from abreast import _torch
from abreast._ops.families import RNNS

T = TypeVar("T")

#: The position and the default of each parameter. A required one has the default None.
Signature = dict[str, tuple[int, Any]]


def _required(names: str) -> Signature:
    return {name: (position, None) for position, name in enumerate(names.split())}


# C functions that have no schema. Any other such function is taken for an operator like `__mul__`: (input, other).
_WITHOUT_SCHEMA = {
    **dict.fromkeys(("__getitem__", "__setitem__"), "input indices value"),
    **dict.fromkeys(("cuda", "xpu"), "input device"),
    **dict.fromkeys(("tensor", "as_tensor"), "data dtype device"),
    "asarray": "obj dtype device",
    "__set__": "input value",
}
#: The two overloads of each of `RNNS`, which have the same parameters in different places.
PADDED_RNN = _required("input hx params has_biases num_layers dropout train bidirectional batch_first")
PACKED_RNN = _required("input batch_sizes hx params has_biases num_layers dropout train bidirectional")

_DIMS = ("dim", "dims", "dimension", "dim0", "dim1", "dim2", "source", "destination")


def cache_by_function(compute: Callable[[Any], T]) -> Callable[[Any], T]:
    """A cache for facts about a function. It leaves out partials, which are made for one call and hold its tensors."""

    class Cache(dict[Any, Any]):
        def __missing__(self, func: Any) -> T:
            if len(self) >= 4096:
                self.clear()
            return compute(func) if type(func) is partial else self.setdefault(func, compute(func))

    return Cache().__getitem__


@cache_by_function
def name_of(func: Any) -> str:
    """`add_` for `Tensor.add_`, `T` for the getter of `Tensor.T`, and `data=` for the setter of `Tensor.data`."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        owner = func.__self__
        return getattr(owner, "fget", owner).__name__ + ("" if name == "__get__" else "=")
    return name


@cache_by_function
def signature_of(func: Any) -> Signature:
    """`input` also names `self`, or else the first parameter. Empty for an RNN, whose call decides on its overload."""
    func = inspect.unwrap(func) if inspect.isfunction(func) else func  # `Tensor.__pow__` wraps a C function.
    name = getattr(func, "__name__", "")
    if inspect.isfunction(func):
        found = {
            p.name: (sys.maxsize if p.kind is p.KEYWORD_ONLY else at, None if p.default is p.empty else p.default)
            for at, p in enumerate(inspect.signature(func).parameters.values())
        }
    elif name in RNNS:
        return {}
    else:
        found = _from_schemas(func) or _required(_WITHOUT_SCHEMA.get(name, "input other"))
    return {"input": found.get("self", (0, None)), **found}


def _from_schemas(func: Any) -> Signature:
    """The positional parameters of all overloads. So `max` has both `dim` and `other` in second place.

    Where overloads disagree, the later position counts: `unbiased` is third in `var`, and not second.
    """
    found: Signature = {}
    for schema in _torch.schemas_of(func):
        arguments = [each for each in schema.arguments if not each.kwarg_only]
        if inspect.ismethoddescriptor(func):  # As in `where(condition, self, other)`.
            arguments.sort(key=lambda each: each.name != "self")
        for position, each in enumerate(arguments):
            # A schema writes "every axis" as [], where Python writes None.
            own = (tuple(each.default_value) or None) if isinstance(each.default_value, list) else each.default_value
            earlier, default = found.get(each.name, (0, None))
            found[each.name] = max(position, earlier), own if default is None else default
    return found


@cache_by_function
def dim_parameters(func: Any) -> tuple[str, ...]:
    """For an operator that works along axes, the parameters that name them: `dim0` and `dim1` for `transpose`."""
    return tuple(name for name in _DIMS if name in signature_of(func))
