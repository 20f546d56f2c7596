"""Shows true gradients to the user's hooks and autograd Functions, or warns where that cannot be done.

Autograd gives a rank's rows the number of ranks times their true gradient. It gives a whole tensor this rank's own
gradient, and the mean over the ranks is the true one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from abreast import _torch
from abreast._autograd import graph
from abreast._dispatch.shell import Shell
from abreast._distributed.regions import Run, Watching
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._split.backward import is_built_in
from abreast._split.group import Group
from abreast._state.tree import leaves

# Longer lists and dicts, such as a vocabulary, are not searched at each call.
_LONGEST = 1000


def mapping_hook(function: Callable[[Tensor], Tensor], positions: Container[int] | None = None) -> Callable[..., Any]:
    """A hook or pre-hook for a node, which applies `function` to its gradients, or to those at `positions`."""
    return lambda grads, *_: tuple(
        function(grad) if grad is not None and (positions is None or i in positions) else grad
        for i, grad in enumerate(grads)
    )


class IfObserved:
    """Calls `hook` with the gradient of `tensor`, but only if a hook or `retain_grad` sees it too, or `is_asked()`."""

    def __init__(self, tensor: Tensor, hook: Callable[[Tensor], Any], is_asked: Callable[[], bool] = bool) -> None:
        self.hook, self.is_asked, self.tensor = hook, is_asked, weakref.ref(tensor)
        _torch.register_first_hook(tensor, unserializable_hook(self))
        self.table = weakref.ref(_torch.hook_table(tensor))

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        tensor, hooks = self.tensor(), (self.table() or {}).values()
        is_observed = any(not isinstance(hook, IfObserved) and not _torch.is_fsdp_hook(hook) for hook in hooks)
        is_observed = is_observed or (tensor is not None and tensor.retains_grad)
        return self.hook(grad) if grad is not None and (is_observed or self.is_asked()) else None


def correct_whole_tensors(model: nn.Module, results: list[Tensor], group: Group, nodes: set[Any], first: int) -> None:
    """Give true gradients to whole tensors that the pieces have used, if the model has returned or kept them.

    `nodes` made those tensors, in a call whose first node has the number `first`.
    """
    returned = {id(y): y for y in results if y.grad_fn in nodes}
    kept = {id(x): x for x in _attributes(model) if id(x) not in returned and x.grad_fn in nodes}
    group.correct_gradients(list(returned.values()))
    for tensor in kept.values():  # Averaging costs a collective, so it is skipped if nothing looks at the gradient.
        IfObserved(tensor, group.true_gradient)

    def if_asked(grad: Tensor) -> Tensor:
        return group.true_gradient(grad) if _torch.backward_has_inputs() else grad

    # `autograd.grad` may take a gradient before the tensor's hooks have seen it, so correct it where it comes from.
    edges = {(x.grad_fn, x.output_nr) for x in (*returned.values(), *kept.values())}
    for node in _nodes_since(first, results) if edges else ():
        if positions := {i for i, edge in graph.inputs(node).items() if edge in edges}:
            node.register_hook(mapping_hook(if_asked, positions))


def _attributes(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        values = [value for name, value in vars(module).items() if name not in _torch.MODULE_STATE]
        values = [value for value in values if not isinstance(value, (list, dict)) or len(value) <= _LONGEST]
        yield from (x for x in leaves([values, _torch.own_tensors(module)[1]]) if not isinstance(x, Shell))


def _nodes_since(first: int, results: Sequence[Tensor]) -> list[graph.Node]:
    """The nodes behind `results`, up to and including the first ones with a number below `first`."""
    return list(graph.walk((y.grad_fn for y in results), stop=lambda node: _torch.node_number(node) < first))


def run_per_device(run: Callable[[], Any], scale: int) -> Any:
    """Run `per_device` code, for whose tensors autograd will have `scale` times the true gradient."""
    if not torch.is_grad_enabled():
        return run()
    first, unrecorded = _torch.next_node_number(), set[int]()
    with Watching(partial(_follow_per_device, scale, unrecorded)):
        result = run()
    nodes = _nodes_since(first, leaves(result))
    # A checkpoint's backward makes a pass of its own, whose gradients for its weights must keep their scale.
    has_hidden_weights = bool(unrecorded - {id(_torch.leaf_of(node)) for node in nodes})
    for node in nodes:
        if (function := _torch.function_of(node)) is None or _torch.node_number(node) < first:
            continue
        is_users = not is_built_in(function)  # Those of torch and abreast are linear in the gradient.
        if _torch.is_backward_hook(function) or (is_users and not has_hidden_weights):
            node.register_prehook(mapping_hook(lambda grad: grad / scale))
            node.register_hook(mapping_hook(lambda grad: grad * scale))
        elif is_users:
            _warn_of_scale(
                f"the backward of {function.__name__}, beside weights that are used without autograd,", scale
            )
    return result


def _follow_per_device(scale: int, unrecorded: set[int], op: Op, run: Run) -> Any:
    """Give tensor hooks the true gradient, and note in `unrecorded` the weights that are used without autograd."""
    if not torch.is_grad_enabled():
        unrecorded.update(id(x) for x in op.tensors() if isinstance(x, nn.Parameter) and x.requires_grad)
    if op.func is Tensor.retain_grad:
        _warn_of_scale("retain_grad", scale)
    if op.func is not Tensor.register_hook or op.args[0].is_leaf or _torch.is_fsdp_hook(hook := op.args[1]):
        return run(op)

    def true_hook(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return hook(grad)
        changed = hook(grad := grad / scale)
        return (grad if changed is None else changed) * scale

    return op.args[0].register_hook(true_hook)


def _warn_of_scale(what: str, scale: int) -> None:
    message = f"Under torchrun, {what} inside per_device code gets {scale} times the true gradient."
    warn_once(f"{message} Move it out of the marked code.", category=UserWarning)
