"""Modes and other switches that decide who sees an operation, and which kernel runs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

#: Context manager: neither modes nor subclasses see the calls inside.
no_interception = torch._C.DisableTorchFunction
#: Context manager: neither dispatch modes nor subclasses see the kernels inside.
no_dispatch = torch._C._DisableTorchDispatch
#: The `__torch_function__` of a subclass that has none.
no_torch_function = torch._C._disabled_torch_function_impl
#: Context manager: autocast is off on every device.
no_autocast = torch._C._DisableAutocast
#: Context manager: operators skip autograd.
below_autograd = torch._C._AutoDispatchBelowAutograd
#: Context manager, given a name: labels the block in `torch.profiler`, at almost no cost while that is off.
labelled = torch._C._profiler._RecordFunctionFast


def mode_stacks() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes, outermost first."""
    if not torch._C._len_torch_function_stack() and not torch._C._len_torch_dispatch_stack():
        return [], []
    return (
        torch.overrides._get_current_function_mode_stack(),
        torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
    )


def set_mode_stacks(stacks: tuple[list[Any], list[Any]]) -> None:
    """Make `mode_stacks` give `stacks` again."""
    for owner, now, wanted in zip((torch.overrides, torch.utils._python_dispatch), mode_stacks(), stacks, strict=True):
        shared = next((i for i, (a, b) in enumerate(zip(now, wanted, strict=False)) if a is not b), len(wanted))
        for _ in now[shared:]:
            owner._pop_mode()
        for mode in wanted[min(shared, len(now)) :]:
            owner._push_mode(mode)


@contextmanager
def unseen_by_checkpoints() -> Iterator[None]:
    """Hide a block from a selective checkpoint, which must count the same operators when it recomputes."""
    if not torch._C._len_torch_dispatch_stack():
        yield
        return
    functions, before = mode_stacks()
    set_mode_stacks((functions, [mode for mode in before if type(mode).__module__ != "torch.utils.checkpoint"]))
    try:
        yield
    finally:
        set_mode_stacks((mode_stacks()[0], before))


def below_dispatch() -> AbstractContextManager[Any]:
    """Inside `__torch_dispatch__`, a context in which views and writes are tracked again, as in ordinary code."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def as_without_modes(op: Any, has_subclasses: bool) -> AbstractContextManager[Any]:
    """Inside a dispatch mode, the context in which the kernel of `op` does what it would do under no mode.

    Torch turns off all that lies above the mode. The calls that a kernel makes would then count no versions, ignore
    conjugate and negative views, and not be autocast. Only autograd, which has had its turn, must stay off.
    """
    stack, keys = ExitStack(), torch._C.DispatchKey
    is_custom = op.namespace not in ("aten", "prim")
    if is_custom and not has_subclasses and not torch._C._len_torch_dispatch_stack():
        stack.enter_context(torch.overrides.enable_reentrant_dispatch())
        stack.enter_context(no_dispatch())
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        return stack
    for key in (keys.Conjugate, keys.Negative, keys.ZeroTensor, *[keys.ADInplaceOrView] * is_custom):
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
    return stack


@contextmanager
def unfused_rnns() -> Iterator[None]:
    """Have RNNs run step by step, and not in a library whose workspace a dry run cannot see."""
    before = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before[0])
        torch._C._set_cudnn_enabled(before[1])
