"""The transforms that a thread is running, and ways to turn them off for a block.

    members -> split -> place -> torch

A torch call meets the highest transform first, and that one's own torch calls meet the next. Each transform is one of
torch's function modes, so torch does the handing down: a mode is off while it handles a call.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from torch.overrides import TorchFunctionMode

from abreast import _torch

if TYPE_CHECKING:
    from abreast._dispatch.transform import Transform

T = TypeVar("T")

#: The levels of the stack. A thread runs at most one transform of each.
BOTTOM, PLACE, SPLIT, MEMBERS = range(4)


class Mode(TorchFunctionMode):
    """A function mode of abreast's own, which `no_modes` turns off."""

    level: ClassVar[int]

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is None or _torch.mode_stacks()[0]:  # Ctrl-C inside `no_modes` leaves no mode to pop.
            super().__exit__(*exception)


class _Thread(threading.local):
    #: The lowest first.
    stack: tuple[Transform, ...] = ()


thread = _Thread()


def current_transform() -> Transform | None:
    """The highest transform that this thread is running. None outside a wrapper's call."""
    return thread.stack[-1] if thread.stack else None


def running(kind: type[T]) -> T | None:
    """The transform of this class that this thread is running, if there is one."""
    for transform in thread.stack:
        if isinstance(transform, kind):
            return transform
    return None


def in_members() -> bool:
    """Whether this thread is running the code of an Ensemble's members, or of `call_each`."""
    return bool(thread.stack) and thread.stack[-1].level == MEMBERS


def runs_below(level: int) -> bool:
    """Whether this thread is running a transform under `level`."""
    return bool(thread.stack) and thread.stack[0].level < level


def listening_below(level: float) -> Transform | None:
    """The transform under `level` that the next torch call would meet. One that is inside a rule is not listening."""
    for mode in reversed(_torch.mode_stacks()[0]) if thread.stack else ():
        if mode in thread.stack and mode.level < level:
            return mode
    return None


class suspended:
    """Context manager: run a block as if no transform at or above `level` were running. A generator would be slower."""

    def __init__(self, level: int = BOTTOM) -> None:
        self._level = level

    def __enter__(self) -> None:
        stack = self._stack = thread.stack
        thread.stack = stack and tuple([transform for transform in stack if transform.level < self._level])

    def __exit__(self, *exception: object) -> None:
        thread.stack = self._stack


@contextmanager
def no_modes(level: int = BOTTOM) -> Iterator[None]:
    """Run a block as a rule runs: the transforms at or above `level` see only operations on their own tensors."""
    functions, dispatches = before = _torch.mode_stacks()
    kept = [mode for mode in functions if not isinstance(mode, Mode) or mode.level < level]
    if len(kept) == len(functions):
        yield
        return
    try:
        _torch.set_mode_stacks((kept, dispatches))
        yield
    finally:
        _torch.set_mode_stacks(before)
