"""`compile`: record a step once, and replay it without Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from abreast._compile.function import CompiledFunction
from abreast._compile.modules import compiled_module

C = TypeVar("C", bound=Callable[..., Any])
_BACKENDS = ("inductor", "eager")


@overload
def compile(function: C, /, *, backend: str = ...) -> C: ...
@overload
def compile(*, backend: str = ...) -> Callable[[C], C]: ...


def compile(function: Any = None, /, *, backend: str = "inductor") -> Any:
    """Record what `function` computes, compile that, and from then on run it in place of the function's Python.

    The result always equals the eager call's. The first three calls are eager. Whatever changes between calls takes
    effect, and what cannot be replayed runs eagerly, with a warning that gives your line. Also a decorator.

    Args:
        function: A whole training step, with `zero_grad`, `backward` and the optimizer's `step`, or any other function.
            For a module, the result is a module that shares all its state, and whose calls are compiled, with their
            backward pass.
        backend: "inductor", or "eager" to replay the recorded operators one by one. That starts at once.
    """
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, _BACKENDS))}, but is {backend!r}.")
    if function is None:
        return lambda function: compile(function, backend=backend)
    if not callable(function):
        raise TypeError(
            f"abreast.compile takes a function or a module, but got a {type(function).__name__}. Pass the function "
            "itself, as in abreast.compile(step), and not the result of calling it."
        )
    if issubclass(type(function), nn.Module):  # A child of a wrapper passes for a module, and is none.
        return compiled_module(function, backend == "inductor")
    return CompiledFunction(function, backend == "inductor")
