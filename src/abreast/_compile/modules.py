"""A module whose calls are compiled."""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch import nn

from abreast._compile.function import CompiledFunction


class _Compiled:
    """Mixed into a module's class. An instance shares the `__dict__` of `_original`, and so all its state."""

    __slots__ = ()
    _original: nn.Module
    _compiled: CompiledFunction

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        original = getattr(self, "_original", None)
        if original is None or vars(original) is not vars(self):  # It is a shadow, or an ensemble's copy.
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        return self._compiled(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compiled_module, (self._original, self._compiled.compiles)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return compiled_module(copy.deepcopy(self._original, memo), self._compiled.compiles)


@functools.lru_cache(maxsize=256)
def _compiled_class(own: type) -> type:
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__slots__": ("_original", "_compiled")}
    return type(own)(own.__name__, (_Compiled, own), names)


def compiled_module(module: nn.Module, compiles: bool) -> nn.Module:
    """An instance of a subclass of the module's class. The module itself goes on running eagerly."""
    module = module._original if isinstance(module, _Compiled) else module
    kind: type = type(module)
    new: Any = object.__new__(_compiled_class(kind))
    object.__setattr__(new, "__dict__", vars(module))
    object.__setattr__(new, "_original", module)
    object.__setattr__(new, "_compiled", CompiledFunction(module, compiles))
    return new
