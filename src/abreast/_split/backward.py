"""Runs the user's code that autograd calls: hooks, and the forward and backward of a custom Function.

Autograd must get plain tensors from that code, but its closures may hold split tensors or sharded layers.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._explain.report import note_fallback
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._split.base import SplitBase
from abreast._split.fallback import fallback
from abreast._split.opaque import is_per_device, run_marked
from abreast._split.partial_backward import is_needless
from abreast._split.tensor import Split, is_scattered

#: The devices that a sharded model is on, home first. It is empty if the model is not sharded.
Shards = Sequence[torch.device]

# Torch calls `__torch_function__` for only some of the arguments of these, so it may miss a split one.
_UNSEEN = ("backward", "grad", "data=", "grad=")


class PassiveTransform(SplitBase):
    """Runs operations on split tensors, but splits no plain ones. It serves outside a call, in hooks and in Functions.

    If it `gathers`, results come back plain, as a Function must return them. `outer` hears of its writes.
    """

    def __init__(self, shards: Shards = (), gathers: bool = False, outer: SplitBase | None = None) -> None:
        super().__init__()
        self.shards, self.sharded, self._gathers, self.outer = shards, bool(shards), gathers, outer

    def plain(self, op: Op) -> Any:
        if op.name in _UNSEEN and any(isinstance(tensor, Split) for tensor in op.tensors()):
            return self.shelled(op)
        return self.run_plain(op)

    def run_rule(self, op: Op) -> Any:
        group = next((x.group for x in op.tensors() if isinstance(x, Split) and x.group.staged), None)
        with nullcontext() if group is None else group.placing():
            return super().run_rule(op)

    def shelled(self, op: Op) -> Any:
        def gathered(x: Tensor) -> Tensor:
            if not isinstance(x, Split) or x.aliases is not None or any(x is operand for operand in op.tensors()):
                return x  # Writes to a view must reach its base.
            if is_scattered(x):
                note_fallback(op.name, "its result was gathered, inside an autograd Function")
            return x.full_tensor()

        result = self.run_rule(op)
        return map_operands(gathered, result) if self._gathers and op.func != Tensor.grad.__get__ else result  # type: ignore[union-attr]

    def opaque(self, op: Op, owner: Any) -> Any:
        if any(isinstance(x, Split) for x in op.tensors()):
            return opaque_on_splits(op, owner)
        return super().opaque(watched(op, owner), owner)

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        shards, gathers = self.shards, self._gathers
        return lambda: PassiveTransform(shards, gathers).active()


Split.idle = PassiveTransform


def is_built_in(owner: Any, packages: Container[str] = ("abreast", "torch")) -> bool:
    """Whether `owner` is an autograd Function that one of `packages` defines."""
    return isinstance(owner, type) and owner.__module__.partition(".")[0] in packages


def opaque_on_splits(op: Op, owner: Any) -> Any:
    """Run a Function or scripted code that has a split argument."""
    name, below = getattr(owner, "__name__", None) or getattr(owner, "name", "script"), op.transform.handed_down
    if is_per_device(owner):
        return run_marked(below(op, owner), name, None, is_function=True)
    # Its weights are on the home device.
    if isinstance(owner, torch.ScriptMethod) and not any(map(is_scattered, op.tensors())):
        return below(op, owner).run(lambda x: x.full_tensor() if isinstance(x, Split) else x)
    is_one_process = next(x for x in op.tensors() if isinstance(x, Split)).group.is_one_process
    return fallback(below(watched(op, owner) if is_one_process else op, owner), name=name, opaque=True)


def watched(op: Op, owner: Any) -> Op:
    """`op`, which applies `owner`. A Function of the user's, or a module's backward hooks, get a `PassiveTransform`."""
    if _torch.is_backward_hook(owner):
        return op.like(partial(_with_module_hooks, op.func, op.transform.shards))
    if not isinstance(owner, type) or is_built_in(owner):
        return op
    return op.like(partial(_apply, op.func, owner, op.transform))


def _apply(apply: Callable[..., Any], function: Any, transform: SplitBase, /, *args: Any, **kwargs: Any) -> Any:
    with (in_function := PassiveTransform(transform.shards, True, transform)).active():
        result = apply(*args, **kwargs)
    devices = [x.device if isinstance(x, Tensor) else None for x in args]
    for node in {tensor.grad_fn for tensor in tensors_in(result) if not isinstance(tensor, Split)}:
        _torch.wrap_backward(node, function, in_function.recomputing(), partial(_plain_on, devices, transform.shards))
    return result


def _plain_on(devices: Sequence[torch.device | None], shards: Shards, grads: Any) -> Any:
    """A gradient, or a tuple of them, as autograd wants it: plain, and on the device of its tensor."""
    if isinstance(grads, (tuple, list)):
        return tuple(_plain_on(devices[index : index + 1], shards, grad) for index, grad in enumerate(grads))
    device = devices[0] if devices else None
    if isinstance(grads, Split):
        return grads.full_tensor(device)
    return send(grads, device) if isinstance(grads, Tensor) and device and grads.device in shards else grads


def hook_across_shards(hook: Callable[..., Any], shards: Shards) -> Callable[..., Any]:
    """`hook`, changed so that it can combine weights from several of `shards` after the call has ended."""

    def run(*args: Any) -> Any:
        with PassiveTransform(shards).active():
            return hook(*args)

    return run if shards else hook


def returning_plain(hook: Callable[..., Any], shards: Shards) -> Callable[..., Any]:
    """`hook_across_shards`, for the hook of a plain tensor or a node. A split result is gathered."""

    def plain(given: Any, *rest: Any) -> Any:
        if is_needless(of_node=isinstance(given, tuple)):
            return None
        devices = [None if grad is None else grad.device for grad in (given if isinstance(given, tuple) else [given])]
        return _plain_on(devices, shards, hook_across_shards(hook, shards)(given, *rest))

    return hook if _torch.is_fsdp_hook(hook) else plain


def _with_module_hooks(apply: Callable[..., Any], shards: Shards, /, *args: Any) -> Any:
    """Apply the Function that carries a module's backward hooks. Torch adds those later, so backward wraps them."""
    result = apply(*args)
    for node in {tensor.grad_fn for tensor in result if _torch.is_backward_hook(_torch.function_of(tensor.grad_fn))}:
        node.register_prehook(partial(_wrap_hooks, _torch.hook_table_of_node(node), set(), shards))
    return result


def _wrap_hooks(table: dict[int, Any], done: set[int], shards: Shards, _: Any) -> None:
    table.update({key: returning_plain(table[key], shards) for key in table.keys() - done})
    done.update(table)
