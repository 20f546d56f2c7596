"""A wrapper's `forward` reports the model's parameters. Exporters name inputs by them, and trainers choose columns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import torch


class WithModelsSignature:
    """Decorates a wrapper's `forward`, which stays a bound method unless the model's is none."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def __get__(self, wrapper: Any, owner: type | None = None) -> Callable[..., Any]:
        if wrapper is None:
            return self._forward
        own = wrapper._wrapped.forward
        if type(own) is MethodType and type(own.__func__) is FunctionType:
            signed = self._forward if torch.compiler.is_dynamo_compiling() else _signed(self._forward, own.__func__)
            return MethodType(signed, wrapper)
        bound: Any = functools.partial(self._forward, wrapper)
        bound.__name__, bound.__wrapped__ = "forward", own
        return bound


@functools.lru_cache(maxsize=256)
def _signed(function: FunctionType, like: FunctionType) -> FunctionType:
    """A copy of `function`. It has no `__wrapped__`, which accelerate would unwrap and bind to the wrapper."""
    copy: Any = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    with suppress(TypeError, ValueError):  # `like` wraps a builtin.
        copy.__signature__ = inspect.signature(like)
    return copy
