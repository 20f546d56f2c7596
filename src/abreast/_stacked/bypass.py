"""Code that bypasses the shadows, and reaches the real module by a global name, as `model.head(x)` in a hook does.

It would compute with the module's own tensors. So an operation on one of those is given the call's instead.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from abreast._core.op import Op
from abreast._core.proxies import target_of
from abreast._core.report import is_library
from abreast._core.tree import map_operands
from abreast._stacked.binding import Binding

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def redirected(op: Op, binding: Binding) -> Op:
    """`op`, with the call's tensors for any that it has from the real module. It must come from the mode."""
    replaced = binding.replaced
    if not any(id(x) in replaced for x in op.tensors()):
        return op
    frames = list(_callers())
    if all(is_library(frame.f_code.co_filename) for frame in frames) or any(map(_is_signal_handler, frames)):
        return op
    # A tensor that was captured beforehand, such as the start of a proximal term, stands for itself.
    if binding.may_read_own and not _is_through_module(frames, binding):
        return op
    return Op(op.func, *map_operands(lambda x: replaced.get(id(x), x), (op.args, op.kwargs)))


def running_owner(method: Callable[..., Any]) -> Any:
    """The `self` of `method`, if that is running on this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_locals["self"] for frame in frames if frame.f_code is method.__code__), None)


def _callers() -> Iterator[FrameType]:
    """The frames that led to the operation, as far as abreast's own code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame is not None and (frame := frame.f_back) and not frame.f_code.co_filename.startswith(_PACKAGE):
        yield frame


def _is_signal_handler(frame: FrameType) -> bool:
    """A handler is passed the frame that it interrupts. It is no part of the model, and may be saving that."""
    return any(value is frame.f_back for value in frame.f_locals.values())


def _is_through_module(frames: list[FrameType], binding: Binding) -> bool:
    """Whether a method of a real module is running, or the user's innermost function names one."""
    innermost = next(frame for frame in frames if not is_library(frame.f_code.co_filename))
    named = [*innermost.f_locals.values(), *map(innermost.f_globals.get, innermost.f_code.co_names)]
    named += [frame.f_locals.get("self") for frame in frames]
    return any(binding.shadows.of(value) is not value for value in map(target_of, named))
