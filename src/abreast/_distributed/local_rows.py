"""Joins the ranks' rows as a call begins, and scales the gradients of a rank's own, under `batch="local"`.

Autograd gives a rank's rows the number of ranks times their true gradient. That scale must stay on the way to an
earlier model, whose parameters' gradients are averaged. It is undone on the way to every other input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from abreast import _torch
from abreast._autograd import graph
from abreast._autograd.copies import recording
from abreast._autograd.graph import Node
from abreast._distributed.collectives import Collective
from abreast._distributed.gradients import IfObserved, mapping_hook
from abreast._distributed.group import RankGroup
from abreast._distributed.world import World
from abreast._explain.report import user_line, warn_once
from abreast._split.backward import is_built_in
from abreast._split.partition import Partition
from abreast._split.tensor import Split, from_pieces

#: Keys of `node.metadata`: that the node makes a call's input, and the positions at which it undoes the scale.
_INPUT, _UNSCALED = "abreast.input", "abreast.unscaled"
_REPAIR = "Pass gather=False to keep the rows split, which gives them their true gradient."


def join_rows(group: RankGroup, rows: Tensor, axis: int, partition: Partition) -> Split:
    """The split tensor whose piece on this rank is `rows`."""
    world, users = group.world, graph.users([rows.grad_fn], stop=_is_boundary)
    models = [node for node in users if _is_boundary(node) or isinstance(_torch.leaf_of(node), torch.nn.Parameter)]
    from_models = graph.dependents(models, users)
    between = [node for node in from_models if not _is_boundary(node)]
    for node in between:
        _unscale(node, lambda parent: parent not in from_models, world)
    if _Output in map(_torch.function_of, models):
        _warn_of_functions(between, world)
        _warn_if_observed(rows, world, partial(_is_about_own_rows, world))
    if rows.requires_grad and not from_models:
        with recording():
            rows = rows.clone()
        entry: Node = rows.grad_fn
        entry.metadata[_INPUT] = True
        _unscale(entry, lambda _: True, world)
    return from_pieces(group, axis, partition, [rows])


def unscale_late(rows: Tensor, results: list[Tensor], world: World) -> None:
    """Undo the scale for rows that came to require a gradient only inside the call that gave `results`."""
    for node in graph.walk(y.grad_fn for y in results):
        _unscale(node, lambda parent: _torch.leaf_of(parent) is rows, world)


def _is_boundary(node: Node) -> bool:
    """Whether `node` belongs to an earlier call, or to its input or output."""
    return _torch.function_of(node) in (_Output, Collective) or _INPUT in node.metadata


def _unscale(node: Node, leads_to_input: Callable[[Node], bool], world: World) -> None:
    """Undo the scale of the gradients that `node` hands to some of its parents, once however often it is asked."""
    positions = {i for i, (parent, _) in graph.inputs(node).items() if leads_to_input(parent)}
    if positions and (positions := positions - node.metadata.setdefault(_UNSCALED, set())):
        node.metadata[_UNSCALED] |= positions
        node.register_hook(mapping_hook(lambda g: g if _is_about_own_rows(world) else g / world.size, positions))


def _is_about_own_rows(world: World) -> bool:
    """Whether the running pass is like `autograd.grad(y, x, ones)` on a rank's own rows. That has no scale to undo."""
    return _has_inputs(world) and world.pass_through_rows == _torch.backward_task()


def _has_inputs(world: World) -> bool:
    """`backward_has_inputs`, which by itself is False in the hooks of an input at which `autograd.grad` ends."""
    return _torch.backward_has_inputs() or world.pass_with_inputs == _torch.backward_task()


class _Output(torch.autograd.Function):
    """The identity on a rank's own rows of a result. `uneven_at` is the user's line, if the ranks' rows are uneven."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, world: World, uneven_at: tuple[str, int] | None) -> Tensor:
        ctx.world, ctx.uneven_at = world, uneven_at
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.world.pass_through_rows = _torch.backward_task()
        if ctx.uneven_at and not _torch.backward_has_inputs():
            warn_once(
                "The ranks have unequal numbers of rows, or of padded positions, so the mean of their losses, which "
                "is what a loss on plain rows means, is not the whole batch's loss. For that, pass gather=False and "
                "join the labels with abreast.split, or take the loss inside the model.",
                ctx.uneven_at,
                UserWarning,
            )
        return grad, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent


def as_output(piece: Tensor, world: World, is_uneven: bool) -> Tensor:
    """This rank's `piece` of a result, as the caller gets it."""
    if piece.requires_grad:
        piece = _Output.apply(piece, world, user_line() if is_uneven else None)
        _warn_if_observed(piece, world, partial(_has_inputs, world))
    return piece


def _warn_if_observed(rows: Tensor, world: World, is_true: Callable[[], bool]) -> None:
    """Warn, in backward, if the user's code sees the gradient of plain rows from a model, unless that `is_true()`."""
    where = user_line()

    def warn(_: Tensor) -> None:
        if not is_true():
            warn_once(
                f"With batch='local', the gradient that a hook, retain_grad or autograd.grad shows for a model's plain "
                f"rows is {world.size} times the whole batch's, as under DistributedDataParallel. {_REPAIR}",
                where,
                UserWarning,
            )

    IfObserved(rows, warn, lambda: _has_inputs(world) and not _torch.backward_has_inputs())


def _warn_of_functions(between_calls: Iterable[Node], world: World) -> None:
    for function in filter(None, map(_torch.function_of, between_calls)):
        is_linear = function is CheckpointFunction or is_built_in(function, ["abreast"])
        if not is_linear and not _torch.is_fsdp_hook(function) and not _torch.is_compiled_graph(function):
            warn_once(
                f"With batch='local', the backward of {function.__name__}, which is between two calls, gets "
                f"{world.size} times the whole batch's gradient. That is wrong unless it is linear in that gradient. "
                f"{_REPAIR}",
                category=UserWarning,
            )
