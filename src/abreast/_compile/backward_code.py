"""The user's code in the backward pass of a compiled call: hooks, and the `backward` of autograd Functions.

The caller runs that pass after the call, so no observer has seen it. Code that may have an effect, or read state that
no guard covers, must not run in a dry run, let alone be replayed.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional as F

from abreast._compile.bytecode import names_between
from abreast._compile.obstacles import Obstacle
from abreast._compile.reads import author_of, profiled
from abreast._state.modules import is_constant

_BUILTINS = frozenset("abs float int isinstance len list max min range sum tuple zip".split())


@contextmanager
def only_plain_backward_code(observed: Container[int]) -> Iterator[None]:
    """Raises an `Obstacle` as other code begins. Code whose id is in `observed` is run again by a checkpoint."""

    def check(frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event == "call" and id(code) not in observed and author_of(frame) == "user" and not _is_plain(frame):
            where = code.co_filename, code.co_firstlineno
            raise Obstacle(f"its backward pass runs {code.co_name}, which may use more than tensors", "step", where)

    with profiled(check):
        yield


def _is_plain(frame: FrameType) -> bool:
    """Whether it names nothing but torch's functions, tensors, and constants that a Function's `ctx` holds."""
    code, names = frame.f_code, names_between(frame.f_code)
    attributes = {"saved_tensors", "needs_input_grad", code.co_consts[0] if code.co_consts else None}
    for name, value in frame.f_locals.items():
        if isinstance(value, FunctionCtx):
            attributes.update(key for key, x in vars(value).items() if is_constant(x) or isinstance(x, Tensor))
        elif not isinstance(value, Tensor) and (name in code.co_freevars or not _is_gradients(value)):
            return False
    for name in names.globals:
        value = frame.f_globals.get(name)
        is_library = isinstance(value, ModuleType) and value.__name__.partition(".")[0] in ("torch", "math")
        if not is_library and not (value is None and name in _BUILTINS):
            return False
    return names.attributes.keys() - attributes <= _torch_names()


def _is_gradients(value: Any) -> bool:
    return all(x is None or isinstance(x, Tensor) for x in (value if type(value) is tuple else [value]))


@cache
def _torch_names() -> frozenset[str]:
    keywords = "dim keepdim min max alpha out dtype device".split()
    return frozenset((*dir(Tensor), *dir(torch), *dir(F), *keywords)) - {"save", "load", "grad", "data"}
