"""Results on their way to the caller. Those that share memory, with each other or with an argument, go on doing so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd import graph
from abreast._autograd.views import reads_as, shows_its_gradient, view_like


def _is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a span of memory, so that a copy has the same strides."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _lies_in(tensor: Tensor, base: Tensor) -> bool:
    start = int(tensor.storage_offset() - base.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return type(tensor) is Tensor and reads_as(tensor, base) and start >= 0 and last < base.numel() and _is_dense(base)


def _is_read(view: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether anything sees the gradient of `view` itself: a hook, a Function, or a result that comes from it."""
    if shows_its_gradient(view):
        return True
    node: graph.Node = view.grad_fn
    base = _torch.view_base(view).grad_fn
    if any(map(_torch.function_of, takewhile(lambda step: step is not base, graph.first_parents(node)))):
        return True
    others, first = [result.grad_fn for result in results if result is not view], _torch.node_number(node)
    return node in graph.walk(others, stop=lambda each: _torch.node_number(each) <= first)


def for_the_caller(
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
            same_values = partial(view_like, result, outer, start=int(base.storage_offset()))
            if not result.requires_grad or (_torch.view_base(result) is base and not _is_read(result, results)):
                given[id(result)] = same_values(detached=not result.requires_grad)
            else:  # It keeps its own place in the graph, and shares only the values.
                given[id(result)] = send(result)
                given[id(result)].data = same_values(detached=True)
    return {id(result): given[id(result)] if id(result) in given else send(result) for result in results}
