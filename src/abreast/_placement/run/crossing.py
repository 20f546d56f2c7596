"""Which tensors cross between the caller and the plan's devices, as arguments and as results."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast._placement.run.batches import Arguments
from abreast._state.contents import is_object
from abreast._state.objects import ResultMap
from abreast._state.tree import Found, TreeMap, leaves

# The tensors that have gone back to a caller inside objects. They come in again if the object does.
_returned = WeakIdKeyDictionary()


class _Inward(ResultMap):
    """An object may be a data set or a tokenizer, so of its tensors only those that `is_wanted` are mapped."""

    def __init__(self, function: Callable[[Tensor], Tensor], is_wanted: Callable[[Tensor], bool] | None) -> None:
        super().__init__(function)
        self._is_wanted = is_wanted

    def _map(self, value: Any) -> Any:
        if self._is_wanted is None:
            return TreeMap._map(self, value)
        is_skipped = isinstance(value, Tensor) and self.in_object and not self._is_wanted(value)
        return value if is_skipped else super()._map(value)


class _Outward(ResultMap):
    """Leaves the model's state where it is: objects that it holds, and caches that it says must not be moved."""

    def __init__(self, function: Callable[[Tensor], Tensor], known: Iterable[Any], model: nn.Module) -> None:
        super().__init__(function, known)
        self._model = model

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
            if self.in_object and mapped is not value:
                _returned[mapped] = None
            return mapped
        for key, item in value.items() if isinstance(value, dict) else ():
            if is_object(item) and key in self._cache_keys:
                self._seen.setdefault(id(item), (item, item))
        return value if is_object(value) and id(value) in self._held else super()._map(value)


class Crossing:
    """One call's way in and out. A call of `forward` whose only tensors are inside objects has its batch there."""

    def __init__(self, model: nn.Module, arguments: Arguments, is_forward: bool) -> None:
        self._model, self._arguments = model, arguments
        #: The tensors among the arguments.
        self.tensors = leaves(arguments)
        self._is_wanted: Callable[[Tensor], bool] | None = None
        if (is_forward and not self.tensors) or _returned:
            self._is_wanted = (lambda _: True) if is_forward and not self.tensors else _returned.__contains__
            self.enter(found := Found())
            self.tensors = list(found)

    def enter(self, function: Callable[[Tensor], Tensor]) -> Arguments:
        """The arguments, with `function` applied to each of `tensors`."""
        self._inward = _Inward(function, self._is_wanted)
        return self._inward(self._arguments)

    def _outward(self, function: Callable[[Tensor], Tensor]) -> _Outward:
        pairs = [(new, old) for old, new in self._inward.pairs() if new is not old or is_object(old)]
        return _Outward(function, pairs, self._model)

    def results_in(self, result: Any) -> list[Tensor]:
        """The tensors that `leave` gives to its function."""
        self._outward(found := Found())((result, [parts for _, parts in self._inward.copies()]))
        return list(found)

    def leave(self, result: Any, function: Callable[[Tensor], Tensor]) -> Any:
        """Carry what the model did to the containers over to the caller's, and give new tensors to `function`."""
        outward = self._outward(function)
        self._inward.refill_originals(outward)
        return outward(result)
