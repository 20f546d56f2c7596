"""Notices a weight that changes between forward and backward where autograd cannot see it, as through `.data`.

Backward would then read the new values on the weight's own device, and the old ones from its copies on the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._explain.report import warn_once

#: The version and the fingerprint of each alias, which lives for as long as autograd has saved it or a view of it.
#: A result has no version, as any write to it matters.
_watched = WeakIdKeyDictionary()


class _Alias(torch.autograd.Function):
    """The identity. Its result is no view, so it is the base of those that are taken of it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


def watched_alias(tensor: Tensor) -> Tensor:
    """`tensor`, which has two axes or more, with no copy. A backward pass that finds other values in it raises."""
    _install()
    alias = _Alias.apply(tensor)
    _watched[alias] = _torch.version(alias), _fingerprint(alias)
    return alias


def watch_result(copy: Tensor) -> None:
    """Have a backward pass warn if this result has been written to, as it is a copy where one device has an alias."""
    if copy.layout == torch.strided and _torch.is_eager():
        _install()
        _watched[copy] = None, _fingerprint(copy)


def accept(alias: Tensor | None) -> None:
    """The copies have followed a write, so the present values are the right ones."""
    if alias is not None and alias in _watched:
        _watched[alias] = _torch.version(alias), _fingerprint(alias)


def _fingerprint(tensor: Tensor) -> Tensor:
    with torch.autocast(tensor.device.type, enabled=False):
        return (
            tensor.detach().sum(tuple(range(1, tensor.ndim))) if tensor.ndim > 1 else tensor.detach().flatten().clone()
        )


def _start_comparing(aliases: Sequence[Tensor]) -> Callable[[], list[bool]]:
    """Returns a function that tells which have changed. It waits for no work that is queued after this call."""
    before, now = [_watched[alias][1] for alias in aliases], list(map(_fingerprint, aliases))
    same, sizes = torch.cat(before).isclose(torch.cat(now), 0, 0, equal_nan=True), list(map(len, now))
    arrived = None
    if (device := same.device).type != "cpu":
        same, arrived = same.to("cpu", non_blocking=True), torch.Event(device)
        arrived.record(torch.accelerator.current_stream(device))

    def changed() -> list[bool]:
        if arrived is not None and not arrived.query():
            arrived.synchronize()
        return [False] * len(sizes) if same.all() else [not rows.all() for rows in same.split(sizes)]

    return changed


def _start_all() -> list[tuple[list[tuple[int, torch.Size, bool]], Callable[[], list[bool]]]]:
    """By device: each tensor's id, shape and whether it is a result, and their comparison. It keeps none alive."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for alias, (version, before) in list(_watched.items()):
        # Autograd sees to those with a new version. One that was moved or resized cannot be compared.
        if version in (None, _torch.version(alias)) and (alias.device, alias.shape[:1] or (1,)) == (
            before.device,
            before.shape,
        ):
            by_device.setdefault(alias.device, []).append(alias)
    return [
        ([(id(x), x.shape, _watched[x][0] is None) for x in aliases], _start_comparing(aliases))
        for aliases in by_device.values()
    ]


def _was_read(key: int, request: _torch.Backward) -> bool:
    """Whether the pass that has just ended used an alias, which may belong to another graph."""
    alias = next((alias for alias in list(_watched) if id(alias) == key), None)
    if alias is None or not request.retain_graph:
        return alias is None
    waiting = [_torch.edge_of(x)[0] for x in request.roots if isinstance(x, GradientEdge) or x.requires_grad]
    seen = set(waiting)
    while waiting:
        new = {parent for parent, _ in waiting.pop().next_functions if parent is not None} - seen
        seen |= new
        waiting += new
    return alias.grad_fn is None or alias.grad_fn in seen


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    if not _watched or _torch.backward_task() != -1 or not _torch.is_eager():
        return run(request)
    with _torch.no_modes():
        comparisons = _start_all()
    grads = run(request)
    with _torch.no_modes():
        for aliases, changed in comparisons:
            for (key, shape, is_result), has_changed in zip(aliases, changed(), strict=True):
                if has_changed and is_result:
                    warn_once(
                        f"A result of shape {tuple(shape)} was written to, but it is a copy of a sharded parameter or "
                        "of a view, so the write acts as it would on a clone(). Write to the original instead.",
                        category=UserWarning,
                    )
                elif has_changed and _was_read(key, request):
                    raise RuntimeError(
                        f"A weight of shape {tuple(shape)} was changed between forward and backward, through .data or "
                        "by a fused optimizer. Some devices still had its old values, so discard the gradients of "
                        "this pass. Change the weight after backward, or run forward again."
                    )
    return grads


@cache
def _install() -> None:
    _torch.reroute_backward(_backward)
