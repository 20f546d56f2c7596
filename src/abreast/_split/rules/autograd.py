"""Autograd's interface. The graph holds the pieces, so each request is passed on to them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle

from abreast._core import private
from abreast._core.copies import recording
from abreast._core.devices import send
from abreast._core.op import Op
from abreast._core.shell import flatten
from abreast._split.pieces import Frame
from abreast._split.scope import current_scope
from abreast._split.tensor import Memory, Split, resident

always = Split.always.family


def _parts_like(op: Op, x: Tensor, value: Tensor) -> list[Tensor]:
    """The parts that `value` has when it is laid out as `x` is."""
    if not isinstance(x, Split):
        return [value.whole(x.device) if isinstance(value, Split) else value]
    if value.shape != x.shape:
        raise RuntimeError(f"Expected a gradient of shape {tuple(x.shape)}, but got one of {tuple(value.shape)}.")
    if x.axis is None:
        device = x.pieces[0].device
        return [value.whole(device) if isinstance(value, Split) else send(value, device)]
    return list(Frame(op, x.group, x.partition).cut(value, x.axis))


def _gradient_parts(op: Op, x: Tensor, grad: Tensor) -> list[Tensor]:
    """From the gradient of the whole to that of each piece."""
    parts, scale = _parts_like(op, x, grad), _scale(x)
    return parts if scale == 1 else [part * scale for part in parts]


def _scale(x: Tensor) -> int:
    return x.group.gradient_scale if isinstance(x, Split) and x.axis is not None else 1


def _gradient_builder(x: Split) -> Callable[[Sequence[Tensor | None]], Split | None]:
    """From each piece's gradient to that of the whole. A piece that took no part has zeros."""
    build, blanks = x.rebuilder(), [(piece.shape, piece.dtype, piece.device) for piece in x.pieces]
    scale, settled = _scale(x), x.group.settled if x.axis is None else None

    def gradient(grads: Sequence[Tensor | None]) -> Split | None:
        if all(grad is None for grad in grads):
            return None
        if settled is not None or scale != 1:
            grads = [None if grad is None else settled(grad) if settled else grad / scale for grad in grads]
        pairs = zip(grads, blanks, strict=True)
        return build([torch.zeros(size, dtype=dtype, device=at) if g is None else g for g, (size, dtype, at) in pairs])

    return gradient


@always("torch.detach Tensor.detach Tensor.data")
def detach(op: Op) -> Any:
    x = op.args[0]
    return x.with_parts([op.func(piece) for piece in x.pieces]).viewing(x, x._meta)


@always("Tensor.requires_grad_ Tensor.detach_ Tensor.retain_grad")
def flag(op: Op) -> Any:
    x = op.args[0]
    source = x.argument
    if source is not None and op.name == "requires_grad_" and source.is_leaf:
        # The flag is the caller's to see, and so is the gradient.
        if op.arg(1, "requires_grad", True) != source.requires_grad:
            op.func(source, *op.args[1:], **op.kwargs)
            with recording():
                x.pieces = x.memory.copy.pieces = [part.clone() for part in _parts_like(op, x, source)]
        return x
    results = [op.func(piece, *op.args[1:], **op.kwargs) for piece in x.pieces]
    return None if results[0] is None else x


@always("Tensor.is_leaf Tensor.grad_fn Tensor.retains_grad Tensor._version Tensor.output_nr")
def ask(op: Op) -> Any:
    x = op.args[0]
    if op.name == "grad_fn" and x.node is not None:
        return x.node
    source = x.argument
    return op.func(x.pieces[0] if source is None or op.name == "retains_grad" else source)


@always("Tensor.grad")
def get_grad(op: Op) -> Any:
    x = op.args[0]
    source = x.argument
    if source is not None and source.is_leaf:
        return source.grad
    grads = [piece.grad for piece in x.pieces]
    grad = _gradient_builder(x)(grads)
    if grad is not None and not x.group.is_local:
        grad.memory = _Rescaled(grad.pieces[0], grads[0], _scale(x))
    return grad


class _Rescaled(Memory):
    """Carries a write to `x.grad`, where that is a copy, over to the gradient that autograd holds."""

    def __init__(self, shown: Tensor, held: Tensor, scale: int) -> None:
        self.shown, self.held, self.scale = shown, held, scale

    def changed(self, origin: Memory | None = None) -> None:
        self.held.copy_(self.shown * self.scale)
        super().changed(origin)


@always("Tensor.grad=")
def set_grad(op: Op) -> None:
    x, value = op.args
    if isinstance(x, Split) and (source := x.argument) is not None:
        x = source
    parts = x.pieces if isinstance(x, Split) else [x]
    for part, grad in zip(parts, [None] * len(parts) if value is None else _gradient_parts(op, x, value), strict=True):
        part.grad = grad


@always("Tensor.data=")
def set_data(op: Op) -> None:
    x, value = op.args
    with torch.no_grad():
        if not isinstance(x, Split):
            x.data = value.whole(x.device if x.device in value.group.devices else None)
            current_scope().wrote(x, rebound=True)
        elif x.shape == value.shape:
            for piece, data in zip(x.pieces, _parts_like(op, x, value), strict=True):
                piece.data = data
            x.become(x.with_parts(x.pieces))
        elif x.requires_grad:
            raise RuntimeError(
                f"Cannot give a split tensor of shape {tuple(x.shape)} that requires a gradient data of shape "
                f"{tuple(value.shape)}. Make a new tensor instead of assigning to .data."
            )
        else:
            value = value.detach()
            x.become(value if isinstance(value, Split) else resident(x.group, 0, value))


def _seeds(op: Op, outputs: Sequence[Tensor], given: Any) -> tuple[list[Tensor], list[Tensor | None]]:
    """The parts of `outputs`, and the gradient that each starts from."""
    seeds = [None] * len(outputs) if given is None else [given] if isinstance(given, Tensor) else given
    pairs: list[tuple[Tensor, Tensor | None]] = []
    for output, seed in zip(outputs, seeds, strict=True):
        if not isinstance(output, Split):
            pairs.append((output, None if seed is None else _parts_like(op, output, seed)[0]))
        elif seed is None:
            pairs.append((output.whole(), None))
        else:
            parts = list(zip(output.pieces, _gradient_parts(op, output, seed), strict=True))
            pairs += [pair for pair in parts if pair[0].requires_grad] or parts
    return [output for output, _ in pairs], [seed for _, seed in pairs]


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor) else list(value or ())


def differentiating(names_inputs: bool) -> AbstractContextManager[None]:
    """The context for a backward pass that abreast sees begin."""
    current_scope().copies.update_saved()
    # In torch 2.13, a pass for named inputs edits its table of nodes, with no lock, at each write to a view. With a
    # thread per device, about one in a few thousand then fails.
    return torch.autograd.set_multithreading_enabled(False) if names_inputs else nullcontext()


@always("Tensor.backward autograd.backward")
def backward(op: Op) -> None:
    kwargs = dict(op.kwargs)
    given = kwargs.pop("gradient" if "gradient" in kwargs else "grad_tensors", None)
    with recording():
        outputs, seeds = _seeds(op, _listed(op.args[0]), given)
    inputs = [_or_argument(x) for x in _listed(kwargs.pop("inputs", None))]
    with differentiating(bool(inputs)):
        torch.autograd.backward(outputs, seeds, inputs=flatten(inputs)[0] or None, **kwargs)


def _or_argument(x: Any) -> Any:
    source = x.argument if isinstance(x, Split) else None
    return x if source is None else source


@always("autograd.grad")
def grad(op: Op) -> Any:
    kwargs, inputs = dict(op.kwargs), _listed(op.args[1])
    if kwargs.get("is_grads_batched"):
        raise RuntimeError("is_grads_batched is not supported with split tensors. Use abreast.gather on them first.")
    with recording():
        outputs, seeds = _seeds(op, _listed(op.args[0]), kwargs.pop("grad_outputs", None))
    allow_unused, materialize = kwargs.pop("allow_unused", False), kwargs.pop("materialize_grads", False)
    parts = [part for part in flatten(inputs)[0] if part.requires_grad]
    if not all(x.requires_grad for x in inputs):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    with differentiating(True):
        grads = torch.autograd.grad(outputs, parts, seeds, allow_unused=True, **kwargs)
    found = dict(zip(map(id, parts), grads, strict=True))
    results = []
    for index, x in enumerate(inputs):
        result = _gradient_builder(x)([found.get(id(p)) for p in x.pieces]) if isinstance(x, Split) else found[id(x)]
        if result is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {index} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        results.append(torch.zeros_like(x) if result is None and materialize else result)
    return tuple(results)


class _Meeting(torch.autograd.Function):
    """The identity on all pieces, so that their gradients meet in one node."""

    @staticmethod
    def forward(ctx: Any, visit: Callable[..., Any], are_views: bool, *pieces: Tensor) -> tuple[Tensor, ...]:
        ctx.visit = visit
        # Torch refuses writes to a Function's views, which is right only if there is a base that would miss them.
        return pieces if are_views else tuple(piece.detach() for piece in pieces)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.visit(grads)


@always("Tensor.register_hook")
def register_hook(op: Op) -> Any:
    """The hook fires once, with the gradient of the whole batch."""
    x, hook = op.args
    if not x.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    if (source := x.argument) is not None:
        return source.register_hook(hook)
    if private.is_sharding_hook(hook):  # It only needs to know that backward has come this far.
        return x.pieces[0].register_hook(hook)
    gradient = _gradient_builder(x)
    if x.axis is None:
        return x.pieces[0].register_hook(lambda grad: _visit([hook], gradient, [grad])[0])
    if x.hooks is None:
        if x.used or x.is_leaf or x.retains_grad:
            pieces = [piece for piece in x.pieces if piece.requires_grad]
            tracked = [piece.requires_grad for piece in x.pieces]
            return register_multi_grad_hook(pieces, partial(_observe, hook, gradient, tracked))
        x.hooks = OrderedDict()
        with recording():
            x.pieces = list(
                _Meeting.apply(partial(_visit, x.hooks.values(), gradient), x.memory is not None, *x.pieces)
            )
    handle = RemovableHandle(x.hooks)
    x.hooks[handle.id] = hook
    return handle


def _visit(hooks: Iterable[Callable[..., Any]], gradient: Callable[..., Any], grads: Sequence[Any]) -> Sequence[Any]:
    for hook in list(hooks):
        whole = gradient(grads)
        changed = None if whole is None else hook(whole)
        grads = grads if changed is None else _gradient_parts(Op(hook, (), {}), whole, changed)
    return grads


def _observe(hook: Callable[..., Any], gradient: Callable[..., Any], tracked: list[bool], grads: Sequence[Any]) -> None:
    """Some of these gradients have gone on already, so it is too late to change them."""
    arrived = iter(grads)
    grad = gradient([next(arrived) if is_tracked else None for is_tracked in tracked])
    if grad is None:
        return
    versions = list(map(private.version, grad.pieces))
    result = hook(grad)
    if (result is not None and result is not grad) or versions != list(map(private.version, grad.pieces)):
        raise RuntimeError(
            "A gradient hook may change a split tensor's gradient only if it is registered before the tensor is used, "
            "and not on a leaf. Write `x = x.clone(); x.register_hook(...)`, and use that x from there on."
        )
