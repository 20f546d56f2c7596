"""Results on their way to the caller. Those that share memory, with each other or with an argument, go on doing so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch


def _is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a span of memory, so that a copy has the same strides."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _lies_in(tensor: Tensor, base: Tensor) -> bool:
    start = int(tensor.storage_offset() - base.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    is_plain = tensor.dtype == base.dtype and not tensor.is_conj() and not tensor.is_neg() and type(tensor) is Tensor
    return is_plain and start >= 0 and last < base.numel() and _is_dense(base)


def _is_read(view: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether `view` has a gradient of its own to speak of: a hook or a Function sees it, or a result comes from it."""
    if view.grad_fn is None or view.retains_grad or _torch.has_hooks(view):
        return True
    step: Any = view.grad_fn
    while step is not None and step is not _torch.view_base(view).grad_fn and step.next_functions:
        if _torch.function_of(step) is not None:
            return True
        step = step.next_functions[0][0]
    first, seen = _torch.node_number(view.grad_fn), set()
    waiting = [result.grad_fn for result in results if result is not view]
    while waiting:
        if (node := waiting.pop()) is view.grad_fn:
            return True
        if node is not None and node not in seen and _torch.node_number(node) > first:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return False


def handed_out(
    results: Sequence[Tensor], arrivals: Sequence[tuple[Tensor, Tensor]], send: Callable[[Tensor], Tensor]
) -> dict[int, Tensor]:
    """What the caller gets for each result, by id. `arrivals` are the caller's arguments and the copies of them."""
    groups, given = defaultdict(list), dict[int, Tensor]()
    for result in results:
        if result.layout == torch.strided and not result.is_nested and result.numel() and _torch.is_eager():
            groups[_torch.storage_id(result)].append(result)
    arguments = {_torch.storage_id(copy): (source, copy) for source, copy in arrivals}
    for storage, group in groups.items():
        if storage in arguments:
            outer, base = arguments[storage]
            if (outer.shape, outer.stride()) != (base.shape, base.stride()):
                continue
        else:
            bases = [*group, *map(_torch.view_base, group)] if len(group) > 1 else []
            bases.sort(key=lambda x: (not x.requires_grad, _torch.is_view(x)))
            if (found := next((x for x in bases if all(_lies_in(y, x) for y in group)), None)) is None:
                continue
            base, outer = found, given.setdefault(id(found), send(found))
        for result in group:
            if result is base or not _lies_in(result, base):
                continue
            place = (
                result.shape,
                result.stride(),
                outer.storage_offset() + result.storage_offset() - base.storage_offset(),
            )
            if not result.requires_grad:
                given[id(result)] = outer.detach().as_strided(*place)
            elif _torch.view_base(result) is base and not _is_read(result, results):
                given[id(result)] = outer.as_strided(*place)
            else:  # It keeps its own place in the graph, and shares only the values.
                given[id(result)] = send(result)
                given[id(result)].data = outer.detach().as_strided(*place)
    return {id(result): given[id(result)] if id(result) in given else send(result) for result in results}
