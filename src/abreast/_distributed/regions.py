"""Tells the checks what kind of code a thread is running, and shows them code that no transform sees."""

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

#: The regions. GATHERED is code that was given gathered rows. In UNCHECKED code, such as `per_device` code, collectives
#: run as written. For the rest of a call, the region is that call's `Overcounts`.
GATHERED, UNCHECKED = "gathered", "unchecked"


def within(region: Any, run: Callable[[], T]) -> T:
    """Call `run`, inside which `innermost` gives `region`."""
    return run()


def innermost() -> Any:
    """None outside every `within`. It is read from the frames, as Ctrl-C could leave a variable wrong."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not within.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["region"]


class Watching(Mode):
    """Shows `follow` the operations of code that runs while the transform is suspended."""

    level = SPLIT

    def __init__(self, follow: Callable[[Op, Run], Any]) -> None:
        self.follow = follow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self.follow(Op(func, args, kwargs or {}), Op.run)
