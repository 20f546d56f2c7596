"""`torch.func`, forward-mode autograd, `torch.compile` and `torch.jit.trace`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

import torch
import torch.utils._pytree
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from abreast._torch.export import is_exporting

_C = TypeVar("_C", bound=Callable[..., Any])
_functorch: Any = torch._C._functorch

#: For each class in torch's pytree registry, its `flatten_fn` and `unflatten_fn`.
PYTREE_NODES = torch.utils._pytree.SUPPORTED_NODES
#: Whether the caller is inside a `torch.func` transform.
in_func_transform = torch._C._are_functorch_transforms_active
#: How many `torch.func` transforms the caller is inside; None for none.
transform_level = torch._C._functorch.maybe_current_level
#: Context manager: the block runs outside the caller's `torch.func` transforms. Their tensors need `untransformed`.
no_transforms = temporarily_clear_interpreter_stack
#: Whether `torch.jit.trace` is recording.
is_jit_tracing = torch._C._is_tracing


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside a tensor of a `torch.func` transform. Under `vmap`, it is the first of the batch."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        axis, tensor = _functorch.maybe_get_bdim(tensor), _functorch.get_unwrapped(tensor)
        tensor = tensor if axis < 0 else tensor.select(axis, 0)
    return tensor


def in_transform_other_than_jvp() -> bool:
    return any(level.key() != _functorch.TransformType.Jvp for level in _functorch.get_interpreter_stack() or ())


def in_forward_mode() -> bool:
    """Whether tensors may have tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def needs_stock_operators() -> bool:
    """Whether a transform is active that custom operators and Functions cannot serve.

    Nested forward modes silently get zeros from a Function's `jvp`, `functionalize` raises on any Function, and under
    `torch.compile` a custom operator's gradient is closed to `torch.func`.
    """
    if in_forward_mode():
        return True
    if not in_func_transform():
        return False
    return torch.compiler.is_compiling() or any(
        level.key() == _functorch.TransformType.Functionalize for level in _functorch.get_interpreter_stack()
    )


def is_eager() -> bool:
    """Whether this is eager code under no transform, where any autograd Function will do."""
    return not (in_func_transform() or in_forward_mode() or is_jit_tracing() or is_exporting())


@contextmanager
def vmap_without_loops() -> Iterator[None]:
    """Have `torch.vmap` raise for an operator that it has no rule for, where it would warn and loop."""
    before = _functorch._is_vmap_fallback_enabled()
    _functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_enabled(before)


def skip_compiling(function: Callable[..., Any], *, recursive: bool) -> None:
    """Have `torch.compile` run `function` as Python and, if `recursive`, all that it calls. It imports no Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if recursive else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def never_compiled(function: _C) -> _C:
    """Decorator: `torch.compiler.disable`, without its slow import."""

    @wraps(function)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    skip_compiling(disabled, recursive=True)
    disabled._torchdynamo_disable = True  # type: ignore[attr-defined]  # A compiled caller then does not inline it.
    return disabled  # type: ignore[return-value]


def run_while_tracing(function: _C) -> _C:
    """Decorator: `torch.compile` calls the function once, as it traces, and keeps the result.

    It is what `torch.compiler.assume_constant_result` does, without its slow import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def has_autocast(kind: str) -> bool:
    """`torch.amp.is_autocast_available`, which `torch.compile` cannot trace in torch 2.11."""
    return torch.amp.is_autocast_available(kind)
