"""Autograd's own interface. The graph holds the stacks, and no member's result depends on another's."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.stack import MEMBERS, suspended
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._stacked.shared import own_copies
from abreast._stacked.tensor import RULES, Stacked, cannot_resize, count_of, stack_of, wrap

# Each of these has its effect on the graph or on `.grad`, which a fallback must not repeat.
rule = partial(RULES.family, raises=True)


@rule("Tensor.is_leaf Tensor.grad_fn Tensor.retains_grad Tensor.retain_grad Tensor._version Tensor.is_inference")
@rule("Tensor.requires_grad_ Tensor.requires_grad= detach_ Tensor.is_pinned Tensor.is_shared is_conj is_neg")
def of_the_stack(op: Op) -> Any:
    x = op.args[0]
    result = op.run_on(x.stack)
    return x if result is x.stack else result


@rule("Tensor.grad")
def gradient(op: Op) -> Any:
    x = op.args[0]
    if not x.stack.is_leaf and isinstance(x, torch.nn.Parameter):
        raise RuntimeError(
            "A subset's weights are copies, so a member's method cannot read their .grad. Use torch.autograd.grad, or "
            "call the method on the whole ensemble."
        )
    if x.stack.grad is None:
        return None
    if (journal := op.transform.journal) is not None:
        journal.before_gradient(x.stack)
    return wrap(x.stack.grad)


@rule("Tensor.grad=")
def set_gradient(op: Op) -> None:
    x, value = op.args
    if (journal := op.transform.journal) is not None:
        journal.before_gradient(x.stack)
    x.stack.grad = None if value is None else _own_stack(value, len(x.stack))


def _own_stack(value: Tensor, count: int) -> Tensor:
    return value.stack.contiguous() if type(value) is Stacked else own_copies(value, count).contiguous()


@rule("Tensor.data=")
def set_data(op: Op) -> None:
    x, value = op.args
    if isinstance(x, torch.nn.Parameter) and value.shape != x.shape:
        raise cannot_resize(f"changes one from {list(x.shape)} to {list(value.shape)}")
    stack = _own_stack(value, len(x.stack))
    x.stack.data = stack.detach()
    x.hold(x.stack)
    if type(value) is not Stacked or stack is not value.stack:
        op.transform.note_false_copy(stack, value)


@rule("Tensor.register_hook")
def register_hook(op: Op) -> Any:
    x, hook = op.args

    def for_each_member(grads: Tensor | None) -> Tensor | None:
        if grads is None:
            return None
        with suspended(MEMBERS):
            results = [grad if (new := hook(grad)) is None else new for grad in grads.unbind()]
            # A hook that was set outside the call may have used stacked tensors.
            return torch.stack([y.stack[index] if type(y) is Stacked else y for index, y in enumerate(results)])

    op.transform.note_hook(hook)
    return x.stack.register_hook(for_each_member)


def _seeds(outputs: list[Any], given: Any, count: int) -> list[Tensor]:
    given = list(given) if isinstance(given, (tuple, list)) else [given] * len(outputs)
    if any(seed is None and output.numel() != 1 for output, seed in zip(outputs, given, strict=True)):
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    return [
        torch.ones_like(stack_of(output, count)) if seed is None else stack_of(seed, count)
        for output, seed in zip(outputs, given, strict=True)
    ]


@rule("autograd.grad")
def grad(op: Op) -> Any:
    outputs, inputs = (tensors_in(each) for each in op.args[:2])
    if any(type(x) is not Stacked for x in inputs) or op.kwargs.get("is_grads_batched"):
        raise op.transform.diverged(
            "a gradient is taken with respect to a tensor that all members share, unless abreast.each gives it"
        )
    op.transform.before_backward(outputs, inputs)
    count = count_of(*inputs)
    options = {**op.kwargs, "grad_outputs": _seeds(outputs, op.kwargs.get("grad_outputs"), count)}
    with suspended(MEMBERS):
        grads = torch.autograd.grad(
            [stack_of(y, count) for y in outputs], [stack_of(x, count) for x in inputs], **options
        )
    # Autograd hands one expanded gradient to all members where it can, and that could not be written to.
    return map_operands(lambda g: wrap(g.contiguous() if g.stride(0) == 0 else g), grads)


@rule("Tensor.backward autograd.backward")
def backward(op: Op) -> None:
    outputs, count = tensors_in(op.args[0]), count_of(*op.tensors())
    options = dict(op.kwargs)
    seeds = _seeds(outputs, options.pop("gradient" if "gradient" in options else "grad_tensors", None), count)
    stacks = [stack_of(y, count) for y in outputs]
    if inputs := tensors_in(options.pop("inputs", None)):
        options["inputs"] = [x.stack if type(x) is Stacked else x for x in inputs]
    op.transform.before_backward(stacks)
    with suspended(MEMBERS):
        torch.autograd.backward(stacks, seeds, **options)
