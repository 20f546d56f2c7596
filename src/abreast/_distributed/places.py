"""What kind of code the thread is in. It is read from the stack, which unlike a variable is right after Ctrl-C."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

from abreast._dispatch.stack import SPLIT, Mode
from abreast._ops.op import Op

T = TypeVar("T")

#: Runs an operation.
Run = Callable[[Op], Any]

#: Code that has been given gathered rows; and code whose collectives run as written, as `per_device` code's do.
GATHERED, UNCHECKED = "gathered", "unchecked"


def within(place: Any, run: Callable[[], T]) -> T:
    """Call `run`, inside which `innermost` gives `place`."""
    return run()


def innermost() -> Any:
    """None outside every `within`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not within.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["place"]


class Watching(Mode):
    """Shows `follow` the operations of code that runs while the call is suspended."""

    level = SPLIT

    def __init__(self, follow: Callable[[Op, Run], Any]) -> None:
        self.follow = follow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self.follow(Op(func, args, kwargs or {}), Op.run)


def verb(op: Op) -> str:
    """One name for `add`, `add_`, `__add__` and `__iadd__`."""
    name = op.name.partition(".")[0]
    return name[3:-2] if name in _PREFIXED else name.strip("_")


_PREFIXED = frozenset(
    {f"__i{name}__" for name in "add sub mul div truediv floordiv mod".split()} | {"__radd__", "__rmul__"}
)

#: Operations whose results hold the values of their operands.
MOVES = frozenset(
    """
    getitem select narrow unbind split chunk tensor_split index_select masked_select gather take_along_dim
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to
    t T mT transpose permute movedim swapaxes flip roll repeat repeat_interleave tile pad where masked_fill
    cat concat concatenate stack hstack vstack copy clone contiguous detach data as_tensor
    to cpu cuda type type_as long int short float double half bfloat16 clamp clamp_min clamp_max clip
    """.split()
)
