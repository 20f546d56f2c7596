"""Reading and writing by index."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import require
from abreast._ops.op import Op
from abreast._stacked.fallback import fallback
from abreast._stacked.tensor import RULES, Stacked, aligned, count_of, stack_of, wrap


def _items(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_basic(item: Any) -> bool:
    return type(item) in (int, slice) or item is None or item is Ellipsis


def _is_ids(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim > 0 and item.dtype in (torch.int32, torch.int64)


@RULES.family("Tensor.__getitem__")
def getitem(op: Op) -> Any:
    x, items = op.args[0], _items(op.args[1])
    if type(x) is Stacked and all(map(_is_basic, items)):
        return wrap(x.stack[(slice(None), *items)])
    if all(_is_basic(item) or _is_ids(item) for item in items) and any(map(_is_ids, items)):
        require(sum(item is Ellipsis for item in items) < 2)
        return _by_ids(x, items)
    tensors = [item for item in items if isinstance(item, Tensor)]
    require(tensors and all(item.ndim == 0 and item.dtype != torch.bool for item in tensors))
    if type(x) is Stacked and all(type(item) is not Stacked for item in tensors):
        return getitem(op.like(op.func, (x, tuple(int(i) if isinstance(i, Tensor) else i for i in items)), {}))
    result = fallback(op)  # An index with no axis is an int to a lone member, and gives a view.
    op.transform.note_false_copy(result.stack, x)
    return result


def _by_ids(x: Tensor, items: tuple[Any, ...]) -> Stacked:
    """Torch applies ints and slices first, then the tensors. The member's number joins those as one more."""
    count, ndim = count_of(x, *items), max(item.ndim for item in items if isinstance(item, Tensor))
    stack = stack_of(x, count)[(slice(None), *(item if _is_basic(item) else slice(None) for item in items))]
    kept = [item for item in items if type(item) is not int]
    ids: list[Any] = []
    for item in kept:
        width = stack.ndim - len(kept) if item is Ellipsis else 1
        ids += [slice(None)] * width if _is_basic(item) else [aligned(item, ndim)]
    result = stack[(torch.arange(count, device=stack.device).view(count, *[1] * ndim), *ids)]
    # The axes of the ids come first, unless the tensors stand side by side: then they take those tensors' place.
    places = [place for place, item in enumerate(ids) if isinstance(item, Tensor)]
    start = places[0] if places[-1] - places[0] == len(places) - 1 else 0
    axes = range(1, ndim + 1)
    return wrap(result.movedim(tuple(axes), tuple(axis + start for axis in axes)).contiguous())


@RULES.family("Tensor.__setitem__")
def setitem(op: Op) -> Any:
    x, index, value = op.args
    require(all(map(_is_basic, _items(index))))
    basic = (slice(None), *_items(index))
    if isinstance(value, Tensor):
        ndim = x.stack[basic].ndim - 1
        require(value.ndim <= ndim)
        value = aligned(value, ndim)
    x.stack[basic] = value
    return None


@RULES.family("F.one_hot")
def one_hot(op: Op) -> Any:
    """Without `num_classes`, the shape depends on a member's own data."""
    classes = op["num_classes"]
    require(type(classes) is int and classes > 0)
    return wrap(op.run_on(op.args[0].stack))
