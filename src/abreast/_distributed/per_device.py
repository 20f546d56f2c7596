"""Gives the hooks and autograd Functions inside `per_device` code the true gradients of the rank's rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._distributed import places
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._state.tree import leaves


def run_on_pieces(run: Callable[[], Any], scale: int) -> Any:
    """Call `run`, for whose tensors autograd will have `scale` times the true gradient."""
    if not torch.is_grad_enabled():
        return places.within(places.UNCHECKED, run)
    first, unrecorded = _torch.next_node_number(), set[int]()
    with places.Watching(partial(_follow, scale, unrecorded)):
        result = places.within(places.UNCHECKED, run)
    nodes = _nodes_since(first, result)
    # A checkpoint's backward makes a pass of its own, whose gradients for its weights must keep their scale.
    is_hiding = bool(unrecorded - {id(_torch.leaf_of(node)) for node in nodes})
    for node in nodes:
        function = _torch.function_of(node)
        if function is None or _torch.node_number(node) < first or _is_linear(function):
            continue
        if not is_hiding or _torch.is_backward_hook(function):
            node.register_prehook(lambda grads: tuple(g if g is None else g / scale for g in grads))
            node.register_hook(lambda grads, _: tuple(g if g is None else g * scale for g in grads))
        else:
            _warn(f"the backward of {function.__name__}, beside weights that are used without autograd,", scale)
    return result


def _is_linear(function: Any) -> bool:
    return function.__module__.startswith(("torch.", "abreast.")) and not _torch.is_backward_hook(function)


def _follow(scale: int, unrecorded: set[int], op: Op, run: places.Run) -> Any:
    if not torch.is_grad_enabled():
        unrecorded.update(id(x) for x in op.tensors() if isinstance(x, torch.nn.Parameter) and x.requires_grad)
    if op.func is Tensor.retain_grad:
        _warn("retain_grad", scale)
    if op.func is not Tensor.register_hook or op.args[0].is_leaf or _torch.is_fsdp_hook(hook := op.args[1]):
        return run(op)

    def true_hook(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return hook(grad)
        changed = hook(grad := grad / scale)
        return (grad if changed is None else changed) * scale

    return op.args[0].register_hook(true_hook)


def _warn(what: str, scale: int) -> None:
    warn_once(
        f"Under torchrun, {what} inside per_device code gets {scale} times the true gradient. Move it out of the "
        "marked code.",
        category=UserWarning,
    )


def _nodes_since(first: int, result: Any) -> set[Any]:
    """The nodes behind `result`, as far as the first that are older than the number `first`."""
    found = {y.grad_fn for y in leaves(result)} - {None}
    waiting: list[Any] = list(found)
    while waiting:
        if _torch.node_number(node := waiting.pop()) >= first:
            new = {parent for parent, _ in node.next_functions if parent is not None} - found
            found |= new
            waiting += new
    return found
