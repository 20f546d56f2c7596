"""Proxies: objects that behave as a module does, and that `isinstance` takes for one."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from torch import nn


class Proxy:
    """Forwards calls, attributes and items to `target`. It equals `identity`, also as the key of a dict."""

    __slots__ = ("__weakref__", "_identity", "_target")

    def __init__(self, target: nn.Module, identity: nn.Module) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_identity", identity)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._target.__class__

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return vars(self._target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._target, name)

    def __getitem__(self, key: Any) -> Any:
        return self._target[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._target[key] = target_of(value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._target)

    def __contains__(self, item: Any) -> bool:
        return target_of(item) in self._target

    def __len__(self) -> int:
        return len(self._target)

    def __bool__(self) -> bool:
        return bool(self._target)

    def __eq__(self, other: Any) -> bool:
        other = other._identity if is_proxy(other) else other
        return other is self._identity or other is self._target

    def __hash__(self) -> int:
        return hash(self._identity)

    def __dir__(self) -> list[str]:
        return dir(self._target)

    def __repr__(self) -> str:
        return repr(self._target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self._target,), 0)  # Copies and pickles are of the module itself.


def is_proxy(value: Any) -> bool:
    return issubclass(type(value), Proxy)


def target_of(value: Any) -> Any:
    """The module behind a `Proxy`; any other value as it is."""
    return value._target if is_proxy(value) else value
