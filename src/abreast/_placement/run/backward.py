"""The user's code that runs in backward: hooks and Functions. Its operands follow, as they do in forward."""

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
from abreast._placement.run.scopes import ModuleTransform

#: Gives a context in which operands follow as they did in the call. It takes (source, copy) pairs to keep equal.
Resume = Callable[[Sequence[tuple[Tensor, Tensor]]], AbstractContextManager[Any]]


def _sent(grads: Any, devices: Sequence[torch.device | None]) -> Any:
    """One gradient or a tuple of them, each on its device if it has one."""
    if not isinstance(grads, (tuple, list)):
        return _sent((grads,), devices)[0]
    pairs = itertools.zip_longest(grads, devices[: len(grads)])
    return tuple(send(x, device) if isinstance(x, Tensor) and device else x for x, device in pairs)


def _devices(values: Sequence[Any]) -> list[torch.device | None]:
    return [x.device if isinstance(x, Tensor) else None for x in values]


def tensor_hook(hook: Callable[[Any], Any], resume: Resume, device: torch.device) -> Callable[[Any], Any]:
    """Wrap the hook of a tensor on `device`, so that it may use tensors from any device, and run layers."""

    @guarded
    def placed(grad: Any) -> Any:
        given = _sent(grad, [device])
        with resume(()):
            result = hook(given)
        return _sent(given if result is None else result, _devices([grad]))

    return placed


def pass_hooks_on(source: Tensor, copy: Tensor) -> Tensor:
    """Make the hooks of `source` the first of `copy`, which stands for it, and return `copy`.

    What the caller asks of the copy, such as a retained gradient, then comes after them, as it does on one device.
    """
    table, device = _torch.hook_table(source) or {}, source.device

    def passed_on(key: int, hook: Callable[[Any], Any], grad: Any) -> Any:
        return _sent(hook(_sent(grad, [device])), _devices([grad])) if key in table else None  # It may be removed.

    if not source.is_leaf and copy.grad_fn is not None and not _torch.in_func_transform():
        for key, hook in list(table.items()):
            table[key] = lambda _: None
            copy.register_hook(partial(passed_on, key, hook))
    return copy


def _module_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    resuming = getattr(running(ModuleTransform), "resuming", None)
    if resuming is None:
        return hook
    resume = resuming()

    @guarded
    def placed(module: Any, grads: Any, *others: Any) -> Any:
        with resume(()):
            result = hook(module, grads, *others)
        return _sent(result, _devices(grads))

    return placed


def install() -> None:
    """From now on, wrap likewise the backward hooks of each module that runs in a placed call."""
    _torch.wrap_module_backward_hooks(_module_hook)


def place_function(op: Op, copies: Sequence[tuple[Tensor, Tensor]], result: Any, resume: Resume, owner: Any) -> None:
    """`op` has applied the Function `owner`. Its backward may run layers again, as that of a checkpoint does."""
    devices, weak = _devices(op.args), [(weakref.ref(source), weakref.ref(copy)) for source, copy in copies]

    def context() -> AbstractContextManager[Any]:
        pairs = [(source(), copy()) for source, copy in weak]
        return resume([(source, copy) for source, copy in pairs if source is not None and copy is not None])

    for node in {tensor.grad_fn for tensor in tensors_in(result)}:
        _torch.wrap_backward(node, owner, context, lambda grads: _sent(grads, devices))
