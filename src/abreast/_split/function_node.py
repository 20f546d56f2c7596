"""The autograd node of a Function that runs on split tensors. Autograd sees pieces, and the Function whole tensors."""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, FunctionCtx, once_differentiable
from torch.utils.hooks import RemovableHandle

from abreast import _torch
from abreast._devices import send
from abreast._dispatch.gates import recomputing_alone
from abreast._dispatch.shell import flatten
from abreast._dispatch.stack import SPLIT, no_modes, suspended, thread
from abreast._ops.op import Op
from abreast._split.backward import is_built_in
from abreast._split.gradients import gradient_builder, scale_of
from abreast._split.group import Group
from abreast._split.pieces import PieceRunner
from abreast._split.tensor import Split
from abreast._torch.posing import node_class, pose_as

_HOOKS = ("register_prehook", "register_hook")
_ONCE_DIFFERENTIABLE = once_differentiable(id).__code__


def own_method(function: type, name: str) -> Any:
    """A method that the user's class defines, and does not just inherit from torch."""
    is_own = any(name in vars(kind) for kind in function.__mro__ if not is_built_in(kind))
    is_own = is_own and getattr(function, name) is not getattr(torch.autograd.Function, name)
    return getattr(function, name) if is_own else None


class Step:
    """What the node keeps for backward. It holds neither the arguments nor the node."""

    again: Callable[[], Any]
    outputs: list[slice]
    builders: list[Callable[[Sequence[Any]], Any]]

    def __init__(self, op: Op, owner: Any) -> None:
        self.owner, self.group = owner, op.transform.group
        self.inputs, self.cutters = _spans(op.args), [_cutter(x, self.group) for x in op.args]
        self.are_tensors = [isinstance(x, Tensor) for x in op.args]
        self.rebuild_saved: Callable[[Sequence[Any]], list[Any]] = list
        self.hooks = {name: OrderedDict[int, Any]() for name in _HOOKS}


class Context(FunctionCtx):
    """The Function's `ctx`. It has the node's own attributes."""

    __slots__ = ("_abreast_node",)

    def __init__(self, node: Any) -> None:
        self._abreast_node, self.__dict__ = node, vars(node)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_abreast_node"), name)

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        needs = self._abreast_node.needs_input_grad[2:]
        return tuple(any(needs[span]) for span in self._abreast_step.inputs)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        with suspended(SPLIT):  # Reading them may recompute a checkpoint.
            parts = self._abreast_node.saved_parts
        with no_modes(SPLIT):
            return tuple(self._abreast_step.rebuild_saved(parts))

    def save_for_backward(self, *tensors: Any) -> None:
        parts, self._abreast_step.rebuild_saved = flatten(tensors)
        self._abreast_node.save_for_backward(*parts)

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._abreast_node.mark_non_differentiable(*flatten(tensors)[0])

    def set_materialize_grads(self, value: bool) -> None:
        self._abreast_node.set_materialize_grads(value)


class OnPieces(torch.autograd.Function):
    """`call` is the Function's operation, the modes to run it under, and a list that gets the result."""

    @staticmethod
    def forward(node: Any, step: Step, call: tuple[Op, Any, list[Any]], *_: Any) -> tuple[Any, ...]:
        (op, modes, returned), owner = call, step.owner
        node._abreast_step, step.again = step, op.transform.recomputing()
        pose_as(node, owner)
        outer = _torch.mode_stacks()
        try:
            _torch.set_mode_stacks(modes)
            with op.transform.listening():
                if (set_up := own_method(owner, "setup_context")) is None:
                    result = owner.forward(Context(node), *op.args)
                else:
                    set_up(Context(node), op.args, result := owner.forward(*op.args))
            outputs = result if isinstance(result, tuple) else (result,)
            parts = flatten(outputs)[0]
        finally:
            _torch.set_mode_stacks(outer)
        for part in parts:
            if isinstance(part, Tensor) and part.requires_grad:  # It gets a new history, which its copies lack.
                for transform in thread.stack:
                    transform.copies.made_from(part).clear()  # type: ignore[attr-defined]
        step.outputs, step.builders = _spans(outputs), [_builder(y, step.group) for y in outputs]
        returned.append(result)
        return tuple(parts)

    @staticmethod
    def backward(node: Any, *parts: Any) -> tuple[Any, ...]:
        is_once = _is_once(inspect.unwrap(node._abreast_step.owner.backward, stop=_is_once))
        # The node that refuses a second derivative must go on the pieces.
        return None, None, *(once_differentiable(_backward) if is_once else _backward)(node, *parts)


def _registering(name: str) -> Callable[..., RemovableHandle]:
    def register(node: Any, hook: Callable[..., Any]) -> RemovableHandle:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("abreast."):  # Its own hooks are for pieces.
            return getattr(BackwardCFunction, name)(node, hook)
        handle = RemovableHandle(hooks := node._abreast_step.hooks[name])
        hooks[handle.id] = hook
        return handle

    return register


# The node is the `grad_fn` of the results, so the user may ask it for whole tensors too.
_Node = node_class(OnPieces)
_Node.register_prehook, _Node.register_hook = map(_registering, _HOOKS)
_Node.saved_parts, _Node.saved_tensors = _Node.saved_tensors, property(lambda node: Context(node).saved_tensors)


def _is_once(function: Any) -> bool:
    return getattr(function, "__code__", None) is _ONCE_DIFFERENTIABLE


def _backward(node: Any, *parts: Any) -> tuple[Any, ...]:
    step: Step = node._abreast_step
    given = tuple(build(parts[span]) for build, span in zip(step.builders, step.outputs, strict=True))
    # It may set generators, or run other weights. A pass of its own would wait for the other devices' threads, and
    # autograd would meanwhile run another Function inside this one.
    alone = torch.autograd.set_multithreading_enabled(False)
    with alone, recomputing_alone, step.again():
        for hook in list(step.hooks["register_prehook"].values()):
            given = hook(given) or given
        grads = step.owner.backward(Context(node), *given)
        grads, count = grads if isinstance(grads, tuple) else (grads,), len(step.cutters)
        if len(grads) < count or any(grad is not None for grad in grads[count:]):
            raise RuntimeError(
                f"function {step.owner.__name__}Backward returned an incorrect number of gradients (expected "
                f"{count}, got {len(grads)})"
            )
        for hook in list(step.hooks["register_hook"].values()):  # These see the gradients of tensors alone.
            own = tuple(grad for grad, is_tensor in zip(grads, step.are_tensors, strict=False) if is_tensor)
            changed = iter(hook(own, given) or own)
            grads = [next(changed) if is_tensor else None for is_tensor in step.are_tensors]
        with no_modes(SPLIT):
            return tuple(part for cutter, grad in zip(step.cutters, grads, strict=False) for part in cutter(grad))


def _spans(values: Sequence[Any]) -> list[slice]:
    """Where the parts of each value are in `flatten(values)`."""
    counts = (len(x.pieces) if isinstance(x, Split) else 1 for x in values)
    return [slice(start, end) for start, end in pairwise(accumulate(counts, initial=0))]


def _builder(y: Any, group: Group) -> Callable[[Sequence[Any]], Any]:
    """The function from the gradients of a result's parts to its true gradient."""
    if isinstance(y, Split):
        return gradient_builder(y)
    return lambda grads: None if grads[0] is None else group.true_gradient(grads[0])


def _cutter(x: Any, group: Group) -> Callable[[Any], Sequence[Any]]:
    """The function from the gradient of an argument to those of its parts. It does not keep the argument alive."""
    if not isinstance(x, Tensor):
        return lambda grad: [grad]
    if not isinstance(x, Split):
        device = x.device

        def whole(grad: Any) -> Sequence[Any]:
            if isinstance(grad, Split):
                return [grad.full_tensor(device)]
            is_away = isinstance(grad, Tensor) and grad.device in (*Split.transform().shards, *group.staged)
            return [send(grad, device) if is_away else grad]

        return whole
    axis, partition, shape, devices = x.axis or 0, x.partition, x.shape, [piece.device for piece in x.pieces]
    is_needed, scale = x.requires_grad, scale_of(x)

    def pieces(grad: Any) -> Sequence[Any]:
        if grad is None or not is_needed:
            return [None] * len(devices)
        grad = grad if grad.shape == shape else grad.sum_to_size(shape)  # Autograd does so too.
        parts = PieceRunner(Op(Tensor.backward, (), {}, Split.transform()), group, partition).cut(grad, axis)
        return [send(part if scale == 1 else part * scale, to) for part, to in zip(parts, devices, strict=True)]

    return pieces
