"""The attributes of a module, the modules of a model, and how to tell abreast's wrappers among them."""

from __future__ import annotations

import operator
from typing import Any, TypeGuard

from torch import nn

from abreast import _torch
from abreast._ops.operands import ATOMS
from abreast._state.variables import Missing

#: A module's `__dict__`.
State = dict[str, Any]

#: The attributes in which a module keeps its tensors.
TENSOR_TABLES = ("_parameters", "_buffers")
#: The attributes that belong to nn.Module itself, and not to the user's model.
MODULE_INTERNALS = _torch.MODULE_STATE | _torch.DERIVED_STATE
#: Gives the tables of forward and backward hooks in a `State`.
call_hooks = operator.itemgetter(*_torch.CALL_HOOKS)


class WrapperBase(nn.Module):
    """The base class of `DataParallel`, `ModelParallel` and `Ensemble`."""

    #: The model inside. It is kept in `__dict__`, and is not a child module.
    _wrapped: nn.Module
    #: How many of the first axes of each result count members.
    _member_axes = 0
    #: Transforms under this level go on running during a call. The others make way for it.
    _level: int


def is_wrapper(value: Any) -> TypeGuard[WrapperBase]:
    """Whether `value` is one of abreast's wrappers, and already holds its model."""
    return isinstance(value, WrapperBase) and "_wrapped" in vars(value)


def modules_of(root: nn.Module, wrappers: list[nn.Module] | None = None) -> list[nn.Module]:
    """Each module of the tree once, with abreast's wrappers replaced by what they wrap, and added to `wrappers`."""
    found, seen = [root], {id(root), id(None)}
    for index, module in enumerate(found):
        while isinstance(module, WrapperBase):
            if wrappers is not None:
                wrappers.append(module)
            module = found[index] = module._wrapped
        for child in module._modules.values():
            if (key := id(child)) not in seen:
                seen.add(key)
                found.append(child)  # type: ignore[arg-type]
    return found


def is_constant(value: Any) -> bool:
    """Whether `value` is a number or the like, or a tuple of such, as `kernel_size` is."""
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def object_names(state: State) -> list[str]:
    """The names of the user's attributes that are not constants, and so may lead to tensors or modules."""
    names = state.keys() - MODULE_INTERNALS
    return [name for name in names if type(state[name]) not in ATOMS and not is_constant(state[name])]


def differing(first: State, second: State) -> list[str]:
    """The names of the user's attributes in which two states differ."""
    if guarded := [name for name in second if type(name) is not str]:  # These keys raise when they are looked up.
        return guarded
    names = (first.keys() | second.keys()) - MODULE_INTERNALS
    return [name for name in names if first.get(name, Missing) is not second.get(name, Missing)]


def assign(state: State, name: str, value: Any) -> None:
    """Set an attribute, or delete it if `value` is `Missing`."""
    if value is Missing:
        state.pop(name, None)
    else:
        state[name] = value


def skip_flatten_parameters() -> None:
    """Takes the place of an RNN's `flatten_parameters`, which would move weights that are not the RNN's own."""
