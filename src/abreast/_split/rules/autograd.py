"""Autograd's interface. The graph holds the pieces, so each request is passed on to them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.shell import flatten, stand_in
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._split.fallback import fallback
from abreast._split.gradients import gradient_builder, gradient_parts, parts_like, scale_of
from abreast._split.later import so_far
from abreast._split.partial_backward import note_retaining
from abreast._split.pieces import always, same_on_each
from abreast._split.tensor import AliasSet, Split, on_one_slot


@always("torch.detach Tensor.detach Tensor.data")
def detach(op: Op) -> Any:
    x = op.args[0]
    return x.with_parts(same_on_each(op)).viewing(x, x.meta)


@always("Tensor.requires_grad_ Tensor.detach_ Tensor.retain_grad")
def flag(op: Op) -> Any:
    x = op.args[0]
    source = x.argument
    if source is not None and op.name == "requires_grad_" and source.is_leaf:
        # Set the flag on the caller's tensor and split that again, so that the gradient reaches it.
        if op["requires_grad"] != source.requires_grad:
            op.run_on(source)
            with recording():
                parts = [part.clone() for part in parts_like(op, x, source)]
            x.pieces = x.aliases.copy.pieces = x.group.held(parts, x.slots)
            x.aliases.note_versions()
        return x
    if op.name == "retain_grad":
        x.track_evenly()
        note_retaining(x.pieces)
        if source is not None:
            source.retain_grad()
    results = [op.run_on(piece) for piece in x.pieces]
    return None if results[0] is None else x


@always("init.constant_ init.normal_ init.uniform_ init.kaiming_uniform_")
def initialize(op: Op) -> Any:
    """These turn gradients off only after they have handed over to `__torch_function__`."""
    with torch.no_grad():
        return fallback(op)


@always("Tensor.is_leaf Tensor.grad_fn Tensor.retains_grad Tensor._version Tensor.output_nr")
def ask(op: Op) -> Any:
    x = op.args[0]
    if op.name == "grad_fn" and x.node is not None:
        return x.node
    source = x.argument
    piece = next((piece for piece in so_far(x.pieces) if piece.requires_grad), x.pieces[0])
    return op.func(piece if source is None or op.name == "retains_grad" else source)


@always("Tensor.grad")
def get_grad(op: Op) -> Any:
    x = op.args[0]
    source, x = x.argument, x if x.retaining is None else x.retaining
    if source is not None and source.is_leaf:
        return source.grad
    _torch.reroute_grouping(Split, stand_in)  # Torch groups by device in C++, where a split tensor is on `meta`.
    grads = [piece.grad for piece in x.pieces]
    grad = gradient_builder(x)(grads)
    if grad is not None and not x.group.is_one_process:
        grad.aliases = _Rescaled(grad.pieces, grads, scale_of(x))
    return grad


class _Rescaled(AliasSet):
    """Carries a write to `x.grad`, where that is a copy, over to the gradient that autograd holds."""

    def __init__(self, shown: Sequence[Tensor], held: Sequence[Tensor | None], scale: int) -> None:
        self.shown, self.held, self.scale = shown, held, scale

    def changed(self, transform: Any, origin: AliasSet | None = None) -> None:
        for shown, held in zip(self.shown, self.held, strict=True):
            if held is not None:
                held.copy_(shown * self.scale)
        super().changed(transform, origin)


@always("Tensor.grad=")
def set_grad(op: Op) -> None:
    x, value = op.args
    if isinstance(x, Split) and (source := x.argument) is not None:
        x = source
    parts = x.pieces if isinstance(x, Split) else [x]
    for part, grad in zip(parts, [None] * len(parts) if value is None else gradient_parts(op, x, value), strict=True):
        part.grad = grad


@always("Tensor.data=")
def set_data(op: Op) -> None:
    x, value = op.args
    with torch.no_grad():
        if not isinstance(x, Split):
            x.data = value.gathered_for("data=", x.device if x.device in value.group.devices else None)
            op.transform.wrote(x, rebound=True)
        elif x.shape == value.shape:
            source, aliases = x.argument, x.aliases
            for piece, data in zip(x.pieces, parts_like(op, x, value), strict=True):
                piece.data = data
            x.become(x.with_parts(x.pieces))
            if source is not None:  # It is still the caller's tensor, whose `.grad` the model may go on to read.
                source.data, x.aliases = x.gathered_for("data=", source.device), aliases
                op.transform.arguments.setdefault(_torch.storage_id(source), []).append(aliases)
        elif x.requires_grad:
            raise op.transform.refusal(
                f"Cannot give a split tensor of shape {tuple(x.shape)} that requires a gradient data of shape "
                f"{tuple(value.shape)}. Make a new tensor instead of assigning to .data."
            )
        else:
            value = value.detach()
            x.become(value if isinstance(value, Split) else on_one_slot(x.group, 0, value))


def _seeds(op: Op, outputs: Sequence[Tensor], given: Any) -> tuple[list[Tensor], list[Tensor | None]]:
    """The parts of `outputs`, and the gradient that each starts from."""
    seeds = [None] * len(outputs) if given is None else [given] if isinstance(given, Tensor) else given
    pairs: list[tuple[Tensor, Tensor | None]] = []
    for output, seed in zip(outputs, seeds, strict=True):
        if not isinstance(output, Split):
            pairs.append((output, None if seed is None else parts_like(op, output, seed)[0]))
        elif seed is None:
            pairs.append((output.full_tensor(), None))
        else:
            parts = list(zip(output.pieces, gradient_parts(op, output, seed), strict=True))
            pairs += [pair for pair in parts if pair[0].requires_grad] or parts
    return [output for output, _ in pairs], [seed for _, seed in pairs]


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor) else list(value or ())


def differentiating(op: Op, names_inputs: bool) -> AbstractContextManager[None]:
    """The context for a backward pass that begins inside a call, or from a split tensor."""
    op.transform.copies.update_saved()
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
    with differentiating(op, bool(inputs)):
        torch.autograd.backward(outputs, seeds, inputs=flatten(inputs)[0] or None, **kwargs)


def _or_argument(x: Any) -> Any:
    source = x.argument if isinstance(x, Split) else None
    return x if source is None else source


@always("autograd.grad")
def grad(op: Op) -> Any:
    kwargs, inputs = dict(op.kwargs), _listed(op["inputs"])
    # If one argument was computed from another, the graph links only the caller's tensors.
    if op.transform.has_related_arguments:
        inputs = [_or_argument(x) for x in inputs]
    if kwargs.get("is_grads_batched"):
        raise op.transform.refusal("is_grads_batched cannot serve split tensors. Use abreast.gather on them first.")
    with recording():
        outputs, seeds = _seeds(op, _listed(op["outputs"]), kwargs.pop("grad_outputs", None))
    allow_unused, materialize = kwargs.pop("allow_unused", False), kwargs.pop("materialize_grads", False)
    parts = [part for part in flatten(inputs)[0] if part.requires_grad]
    if not all(x.requires_grad for x in inputs):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    if len(parts) < len(flatten(inputs)[0]):
        warn_once(
            "abreast gives zeros for the gradient of the rows that were not computed from a tensor that requires one. "
            "Call retain_grad() on the split tensor before it is used.",
            category=UserWarning,
        )
    with differentiating(op, True):
        grads = torch.autograd.grad(outputs, parts, seeds, allow_unused=True, **kwargs)
    found = dict(zip(map(id, parts), grads, strict=True))
    results = []
    for index, x in enumerate(inputs):
        result = gradient_builder(x)([found.get(id(p)) for p in x.pieces]) if isinstance(x, Split) else found[id(x)]
        if result is None and not allow_unused:
            raise _torch.unused_input(index)
        result = torch.zeros_like(x) if result is None and materialize else result
        if result is not None and (given := _listed(op["inputs"])[index]) is not x:
            result = given.with_parts(parts_like(op, given, result))
        results.append(result)
    return tuple(results)
