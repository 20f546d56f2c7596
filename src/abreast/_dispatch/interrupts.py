"""Puts a thread's state right after Ctrl-C.

`with` and `finally` are not enough: an interrupt can arrive as `__exit__` begins, which then never runs. The thread
would be left with a torch mode on, or with gradients off.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import GeneratorType, TracebackType
from typing import Any, TypeVar

import torch

from abreast import _torch
from abreast._dispatch.stack import thread
from abreast._state.overlays import active_overlays, set_active_overlays

C = TypeVar("C", bound=Callable[..., Any])


def guarded(function: C) -> C:
    """Decorator: if `function` raises, the thread's modes and transforms are as they were before it began."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        transforms, modes, overlays = thread.stack, _torch.mode_stacks(), active_overlays()
        grad_enabled, multithreading = torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _finish_exits(error.__traceback__)
            thread.stack = transforms
            set_active_overlays(overlays)
            _torch.set_mode_stacks(modes)
            torch.set_grad_enabled(grad_enabled)
            torch.autograd.set_multithreading_enabled(multithreading)
            raise

    return run  # type: ignore[return-value]


def raise_interrupt_behind(error: BaseException | None, handled: BaseException | None) -> None:
    """Raise the Ctrl-C, if any, whose unwinding has caused `error`. The caller had `handled` one before it began."""
    while error is not None and error is not handled:
        if isinstance(error, KeyboardInterrupt):
            raise error
        error = error.__context__


def _finish_exits(traceback: TracebackType | None) -> None:
    """Leave the context managers that the exception kept from being left.

    A generator among them would otherwise clean up when it is collected, in the middle of later code.
    """
    while traceback is not None:
        frame, code = traceback.tb_frame, traceback.tb_frame.f_code
        if code.co_name in ("__enter__", "__exit__"):
            manager: Any = frame.f_locals.get("self")
            # Outer contexts have been left already, so this may find nothing to pop. The caller then sets all anew.
            with contextlib.suppress(Exception):
                if isinstance(manager, contextlib.ExitStack):
                    manager.close()
                elif isinstance(getattr(manager, "gen", None), GeneratorType):  # From `contextmanager`.
                    manager.gen.close()
                elif code.co_name == "__exit__" and traceback.tb_lineno == code.co_firstlineno:
                    manager.__exit__(None, None, None)
        traceback = traceback.tb_next
