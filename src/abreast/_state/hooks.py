"""A module's hooks, as its shadow runs them.

A hook must see the shadow's tensors and attributes. Yet many look their module up, as in `names[module]`, or ask
`module is layer`. So `Shadows.adapted` calls a hook in one of three ways:

- One of torch's, or one that belongs to the model as `self.remember` does, gets the shadow.
- One that refers to none of the modules gets the real module, under an overlay that shows the shadow's tensors.
- Any other, and any whose shadow has other attributes than the module, gets a proxy of the shadow. That equals the real
  module, also as a key.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast._state.proxies import Proxy

Hook = Callable[..., Any]


class _EqualClass(type):
    """The class of a proxy equals the module's, so that `type(module) in handlers` works."""

    own: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.own

    def __hash__(cls) -> int:
        return hash(cls.own)


@functools.lru_cache(maxsize=256)
def _proxy_class(own: type) -> type[Proxy]:
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__slots__": (), "own": own}
    return _EqualClass(own.__name__, (Proxy,), names)  # type: ignore[return-value]


def proxy_of(shadow: nn.Module, module: nn.Module) -> Proxy:
    """What a hook of `module` is given in place of `shadow`."""
    kind: type = type(module)
    return _proxy_class(kind)(shadow, module)


def on_proxy(hook: Hook, module: nn.Module, shadow: nn.Module, /, *rest: Any) -> Any:
    """Run a hook of `module` on `shadow`."""
    return hook(proxy_of(shadow, module), *rest)


# A handle refers weakly to the `HookTable` that gave it. This keeps that alive for as long as the module's own table.
_with_handles = WeakIdKeyDictionary()


class HookTable(MutableMapping[int, Hook]):
    """Gives `adapt(hook)` for each hook in `table`. Hooks are added to `table` itself, and removed from it."""

    def __init__(self, table: MutableMapping[int, Hook], adapt: Callable[[Hook], Hook]) -> None:
        self._table: Any = weakref.ref(table)
        self._adapt: Callable[[Hook], Hook] | None = adapt

    def close(self) -> None:
        """Drop `adapt`, which keeps the call's tensors alive. Handles go on working."""
        self._adapt = None

    @contextmanager
    def adapting(self, adapt: Callable[[Hook], Hook]) -> Iterator[None]:
        """Use another `adapt` for a block."""
        own, self._adapt = self._adapt, adapt
        try:
            yield
        finally:
            self._adapt = own

    def copy(self) -> OrderedDict[int, Hook]:
        return OrderedDict(self)

    def __getitem__(self, key: int) -> Hook:
        hook = (self._table() or {})[key]
        return hook if self._adapt is None else self._adapt(hook)

    def __setitem__(self, key: int, hook: Hook) -> None:
        self._table()[key] = hook
        _with_handles.setdefault(self._table(), {})[key] = self

    def __delitem__(self, key: int) -> None:
        del self._table()[key]
        _with_handles.get(self._table(), {}).pop(key, None)

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._table()))

    def __len__(self) -> int:
        return len(self._table())

    def move_to_end(self, key: int, last: bool = True) -> None:
        self._table().move_to_end(key, last)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._table().__reduce_ex__(protocol)
