"""Which tensors cross between the caller and the plan's devices, as arguments and as results."""

from __future__ import annotations

from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast._ops.operands import ATOMS
from abreast._placement.run.batches import Arguments
from abreast._state.objects import ResultMap, parts_of, refill
from abreast._state.tree import TreeMap, entries, leaves

# The tensors that have gone back to a caller inside objects. They come in again if the object does.
_returned = WeakIdKeyDictionary()


def _is_object(value: Any) -> bool:
    """Whether `value` is of a class that says nothing of what it holds."""
    containers = Tensor, tuple, list, dict, deque, UserDict, UserList
    return type(value) not in ATOMS and not isinstance(value, containers) and not entries(value)


class _Inward(ResultMap):
    """An object may be a data set or a tokenizer, so of its tensors only those that `is_wanted` are mapped."""

    def __init__(self, function: Callable[[Tensor], Tensor], is_wanted: Callable[[Tensor], bool] | None) -> None:
        super().__init__(function)
        self._is_wanted, self._in_object = is_wanted, False

    def _map(self, value: Any) -> Any:
        if self._is_wanted is None:
            return TreeMap._map(self, value)
        if isinstance(value, Tensor) and self._in_object and not self._is_wanted(value):
            return value
        outer, self._in_object = self._in_object, self._in_object or _is_object(value)
        value, self._in_object = super()._map(value), outer
        return value


class _Outward(ResultMap):
    """Leaves the model's state where it is: objects that it holds, and caches that it says must not be moved."""

    def __init__(self, function: Callable[[Tensor], Tensor], known: Iterable[Any], model: nn.Module) -> None:
        super().__init__(function, known)
        self._model, self._in_object = model, False

    @cached_property
    def _held(self) -> set[int]:
        return {id(value) for module in self._model.modules() for value in vars(module).values()}

    @cached_property
    def _cache_keys(self) -> set[str]:
        """As a transformers model declares them. Its cache has a part for each layer, and would fill one device."""
        declared = (getattr(type(module), "_skip_keys_device_placement", None) for module in self._model.modules())
        return {key for keys in declared if keys for key in ([keys] if isinstance(keys, str) else keys)}

    def _map(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            mapped = self.function(value)
            if self._in_object and mapped is not value:
                _returned[mapped] = None
            return mapped
        for key, item in value.items() if isinstance(value, dict) else ():
            if _is_object(item) and key in self._cache_keys:
                self._seen.setdefault(id(item), (item, item))
        if (is_object := _is_object(value)) and id(value) in self._held:
            return value
        outer, self._in_object = self._in_object, self._in_object or is_object
        value, self._in_object = super()._map(value), outer
        return value


class Crossing:
    """One call's way in and out. A call of `forward` whose only tensors are inside objects has its batch there."""

    def __init__(self, model: nn.Module, arguments: Arguments, is_forward: bool) -> None:
        self._model, self._arguments = model, arguments
        #: The tensors among the arguments.
        self.tensors = leaves(arguments)
        self._is_wanted: Callable[[Tensor], bool] | None = None
        if (is_forward and not self.tensors) or _returned:
            self._is_wanted = (lambda _: True) if is_forward and not self.tensors else _returned.__contains__
            self.tensors = _collected(self.enter)

    def enter(self, function: Callable[[Tensor], Tensor]) -> Arguments:
        """The arguments, with `function` applied to each of `tensors`."""
        self._inward = _Inward(function, self._is_wanted)
        return self._inward(self._arguments)

    def _outward(self, function: Callable[[Tensor], Tensor]) -> _Outward:
        pairs = [(new, old) for old, new in self._inward.pairs() if new is not old or _is_object(old)]
        return _Outward(function, pairs, self._model)

    def results_in(self, result: Any) -> list[Tensor]:
        """The tensors that `leave` gives to its function."""
        filled = [list(entries(new)) or parts_of(new) for old, new in self._inward.pairs() if new is not old]
        return _collected(lambda function: self._outward(function)((result, filled)))

    def leave(self, result: Any, function: Callable[[Tensor], Tensor]) -> Any:
        """Carry what the model did to the containers over to the caller's, and give new tensors to `function`."""
        outward = self._outward(function)
        self._inward.write_back(outward)
        for old, new in self._inward.pairs():
            if new is not old and _is_object(old) and (parts := parts_of(new)) is not None:
                refill(old, {key: outward(item) for key, item in parts.items()})
        return outward(result)


def _collected(walk: Callable[[Callable[[Tensor], Tensor]], object]) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    walk(collect)
    return found
