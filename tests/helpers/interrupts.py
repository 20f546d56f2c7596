"""Ctrl-C at every point where Python would deliver it."""

import contextlib
import itertools
import sys

import torch

from abreast import _torch
from abreast._dispatch.stack import current_transform
from abreast._explain.report import is_library


def _thread_state():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.autograd.is_multithreading_enabled()
    return current_transform(), _torch.mode_stacks(), modes


def interrupted_everywhere(call, every=1):
    """Interrupt `call()` as each function of abreast, torch or contextlib begins, in turn. Yields after each time.

    With `every`, only some of the functions take their turn, but each `__enter__` and `__exit__` does.
    """
    for turn in itertools.count():
        steps, others = itertools.count(), itertools.count()

        def trace(frame, event, argument, turn=turn, steps=steps, others=others):
            code = frame.f_code
            if is_library(code.co_filename) or code.co_filename == contextlib.__file__:
                chosen = code.co_name in ("__enter__", "__exit__") or next(others) % every == 0
                if chosen and next(steps) == turn:
                    raise KeyboardInterrupt

        before, outer, unraisable = _thread_state(), sys.gettrace(), sys.unraisablehook
        try:
            sys.unraisablehook = lambda _: None  # Python drops an exception in a finalizer.
            sys.settrace(trace)
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(outer)
            sys.unraisablehook = unraisable
        assert _thread_state() == before, turn
        if next(steps) <= turn:
            assert turn > 0
            return
        yield turn
