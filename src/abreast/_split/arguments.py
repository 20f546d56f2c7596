"""Which arguments of a call are the batch, and handing back what the call did to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from abreast._core import private
from abreast._core.devices import send
from abreast._core.report import note_fallback
from abreast._core.shell import Shell
from abreast._core.tree import TreeMap, leaves
from abreast._split.api import can_split
from abreast._split.call import SplitCall

Dims = dict[str, int | None]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _parameters(function: Any) -> list[inspect.Parameter]:
    if isinstance(function, torch.ScriptMethod):
        return [inspect.Parameter(each.name, _POSITIONAL[1]) for each in function.schema.arguments[1:]]
    return list(inspect.signature(function).parameters.values())


def check_dims(dims: Mapping[str, int | None] | None, module: nn.Module) -> Dims:
    """`dims`, if each of its names is a parameter of some public method of the model."""
    if not dims:
        return {}
    if not isinstance(dims, Mapping) or not all(axis is None or type(axis) is int for axis in dims.values()):
        raise TypeError(f"dims maps parameter names to an axis or None, as in {{'hidden': 1}}, but got {dims!r}.")
    names = [name for name in dir(type(module)) if not name.startswith("_") and not hasattr(nn.Module, name)]
    methods = [getattr(module, name) for name in names if inspect.isfunction(getattr(type(module), name))]
    own = _parameters(module.forward)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
        known = list(dict.fromkeys(each.name for method in (module.forward, *methods) for each in _parameters(method)))
        if unknown := [name for name in dims if name not in known]:
            raise ValueError(
                f"dims names {unknown[0]!r}, but no method of {type(module).__name__} has such a parameter. "
                f"Choose from {', '.join(map(repr, known))}."
            )
    return dict(dims)


def named_axes(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dims: Dims) -> dict[int, int | None]:
    """The axis that `dims` gives each tensor, by its id."""
    if not dims:
        return {}
    parameters = _parameters(function)
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    values = {**dict(zip(names, args, strict=False)), **kwargs}
    values |= {each.name: args[len(names) :] for each in parameters if each.kind is each.VAR_POSITIONAL}
    axes = {}
    for name in dims.keys() & values.keys():
        for tensor in leaves(values[name]):
            axis = axes[id(tensor)] = dims[name]
            if axis is not None and not -tensor.ndim <= axis < tensor.ndim:
                raise ValueError(
                    f"dims gives axis {axis} for {name!r}, which has shape {tuple(tensor.shape)}. "
                    "Give its batch axis, or None if it has none."
                )
    return axes


class _Placer:
    """Maps each of the caller's tensors to what the model gets."""

    def __init__(self, call: SplitCall, axes: dict[int, int | None]) -> None:
        self.call, self.axes = call, axes
        #: Each tensor that was moved whole, its copy, and the copy's version.
        self.moved: list[tuple[Tensor, Tensor, int]] = []

    def axis(self, tensor: Tensor) -> int | None:
        axis = self.axes.get(id(tensor), self.call.dim)
        if axis is None or tensor.is_nested or not -tensor.ndim <= axis < tensor.ndim:
            return None
        return axis % tensor.ndim

    def __call__(self, tensor: Tensor) -> Tensor:
        call, axis = self.call, self.axis(tensor)
        if isinstance(tensor, Shell):
            return tensor
        if call.group.size > 1 and axis is not None and (id(tensor) in self.axes or tensor.shape[axis] == call.batch):
            if not can_split(tensor):
                note_fallback(type(tensor).__name__, f"cannot be split, so it went whole to {call.group.home}")
            elif tensor.shape[axis] > 1:
                return call.argument(tensor, axis)
        moved = send(tensor, call.group.home)
        if moved is not tensor:
            self.moved.append((tensor, moved, private.version(moved)))
        return moved


class Arguments:
    """`args` and `kwargs` as the model gets them: the batch split, and other tensors on the home device."""

    def __init__(
        self, call: SplitCall, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dims: Dims
    ) -> None:
        axes = named_axes(function, args, kwargs, dims)
        for value in (*args, *kwargs.values()):
            if isinstance(value, PackedSequence):  # Its data is split as it enters an RNN.
                axes |= dict.fromkeys(map(id, leaves(value)))
        self._placer = _Placer(call, axes)
        for tensor in leaves((args, kwargs)):
            if (axis := self._placer.axis(tensor)) is not None:
                call.batch = tensor.shape[axis]
                break
        self._map = TreeMap(self._placer)
        self.args = tuple(map(self._map, args))
        self.kwargs = {name: self._map(value) for name, value in kwargs.items()}

    def hand_back(self, result: Any, finish: Callable[[Tensor], Tensor]) -> Any:
        """Carry the call's writes over to the caller's tensors and containers, and return `result` in their terms."""
        for tensor, moved, version in self._placer.moved:
            if private.version(moved) != version:
                with torch.set_grad_enabled(torch.is_grad_enabled() and not (tensor.is_leaf and tensor.requires_grad)):
                    tensor.copy_(send(moved, tensor.device))
        return self._map.write_back(finish)(result)
