"""Places the user's code that runs in backward, hooks and Functions, so that it may mix devices as forward does."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._dispatch.interrupts import guarded
from abreast._dispatch.stack import running
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._placement.run.module_calls import ModuleTransform

#: Makes a context in which operations are routed as in the call. It takes (source, copy) pairs to keep equal.
Context = Callable[[Sequence[tuple[Tensor, Tensor]]], AbstractContextManager[Any]]


def _sent(grads: Any, devices: Sequence[torch.device | None]) -> Any:
    """One gradient or a tuple of them, each on its device if it has one."""
    if not isinstance(grads, (tuple, list)):
        return _sent((grads,), devices)[0]
    pairs = itertools.zip_longest(grads, devices[: len(grads)])
    return tuple(send(x, device) if isinstance(x, Tensor) and device else x for x, device in pairs)


def _devices(values: Sequence[Any]) -> list[torch.device | None]:
    return [x.device if isinstance(x, Tensor) else None for x in values]


def tensor_hook(hook: Callable[[Any], Any], context: Context, device: torch.device) -> Callable[[Any], Any]:
    """Wrap the hook of a tensor on `device`, so that it may use tensors from any device, and run layers."""

    @guarded
    def placed(grad: Any) -> Any:
        given = _sent(grad, [device])
        with context(()):
            result = hook(given)
        return _sent(given if result is None else result, _devices([grad]))

    return placed


def move_hooks(source: Tensor, copy: Tensor) -> Tensor:
    """Move the hooks of `source` to `copy`, and return `copy`.

    They then run before the hooks and `retain_grad` that the caller adds to the copy, as they do on one device.
    """
    table, device = _torch.hook_table(source) or {}, source.device

    def call_hook(key: int, hook: Callable[[Any], Any], grad: Any) -> Any:
        return _sent(hook(_sent(grad, [device])), _devices([grad])) if key in table else None  # None after `remove()`.

    if not source.is_leaf and copy.grad_fn is not None and not _torch.in_func_transform():
        for key, hook in list(table.items()):
            table[key] = lambda _: None
            copy.register_hook(partial(call_hook, key, hook))
    return copy


def module_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Like `tensor_hook`, for the backward hook of a module. Outside a placed call, it returns `hook` unchanged."""
    backward_context = getattr(running(ModuleTransform), "backward_context", None)
    if backward_context is None:
        return hook
    context = backward_context()

    @guarded
    def placed(module: Any, grads: Any, *others: Any) -> Any:
        with context(()):
            result = hook(module, grads, *others)
        return _sent(result, _devices(grads))

    return placed


def place_function(op: Op, copies: Sequence[tuple[Tensor, Tensor]], result: Any, context: Context, owner: Any) -> None:
    """Route the backward of the Function `owner`, which gave `result`. It may run layers, as a checkpoint's does."""
    devices, weak = _devices(op.args), [(weakref.ref(source), weakref.ref(copy)) for source, copy in copies]

    def with_live_copies() -> AbstractContextManager[Any]:
        pairs = [(source(), copy()) for source, copy in weak]
        return context([(source, copy) for source, copy in pairs if source is not None and copy is not None])

    # Code that is marked `per_device` has no owner, and no node of its own.
    for node in () if owner is None else {tensor.grad_fn for tensor in tensors_in(result)}:
        _torch.wrap_backward(node, owner, with_live_copies, lambda grads: _sent(grads, devices))
