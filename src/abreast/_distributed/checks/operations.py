"""What the checks know of operations: which only move values, which operands are indices, and into which axis."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._ops.op import Op
from abreast._split.tensor import Split

_POOLING = frozenset("index_add index_reduce scatter_add scatter_reduce".split())
_WRITING = _POOLING | {"index_copy", "index_fill", "scatter"}
_CUTTING = frozenset("select narrow unbind split chunk tensor_split".split())
_PREFIXED = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod".split()} | {"__radd__", "__rmul__"}
#: Operations whose results hold the values of their operands.
MOVES = frozenset(
    """
    getitem select narrow unbind split chunk tensor_split index_select masked_select gather take_along_dim
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to
    t T mT transpose permute movedim swapaxes flip roll repeat repeat_interleave tile pad where masked_fill
    cat concat concatenate stack hstack vstack copy clone contiguous detach data as_tensor
    to cpu cuda type type_as long int short float double half bfloat16 clamp clamp_min clamp_max clip
    """.split()
)


def base_name(op: Op) -> str:
    """One name for `add`, `add_`, `__add__` and `__iadd__`."""
    name = op.name.partition(".")[0]
    return name[3:-2] if name in _PREFIXED else name.strip("_")


class Lookup(NamedTuple):
    """`indices` count along an axis of `size`. `target` is None if the operation makes that axis."""

    indices: Tensor
    target: Tensor | None
    axis: int
    size: int
    writes: bool = False
    #: Whether the rows that have one index are reduced to one.
    pools: bool = False


def lookups(op: Op, name: str) -> Iterator[Lookup]:
    """The lookups of `op`, whose `base_name` is `name`. Arguments that torch will refuse have none."""
    first = op["input"]
    if name in ("getitem", "setitem", "index_put"):
        for axis, index in _axes_of(first, op["indices"]):
            yield from _into(first, axis, index, name != "getitem", bool(op.get("accumulate")))
    elif name in _WRITING or name in ("index_select", "gather"):
        dim, index = op["dim"], op["index"]
        for lookup in _into(first, dim, index, name in _WRITING):
            along_rows = name in ("index_add", "index_reduce") or getattr(index, "axis", lookup.axis) == lookup.axis
            yield lookup._replace(pools=name in _POOLING and along_rows)
    elif name == "tensor_split":
        yield from _into(first, op["dim"], op.lengths())
    elif name in ("take", "take_along_dim"):
        yield from _into(first, op.get("dim") or 0, op["index" if name == "take" else "indices"])
    elif name in ("embedding", "embedding_bag"):
        index = op.get("indices", first)  # `torch.embedding` takes the weight first.
        yield from _into(op["weight"], 0, index)
        yield from _into(index, 0, op.get("offsets"))
    elif name in ("cross_entropy", "nll_loss"):
        yield from _into(first, 1, op["target"])
    elif name in ("one_hot", "bincount"):
        size = op["num_classes"] if name == "one_hot" else op["minlength"]
        yield Lookup(first, None, 0, size, writes=True)
    elif name == "sparse_coo_tensor":
        for size in set(op["size"] or ()):
            yield Lookup(op["indices"], None, 0, size, writes=True)


def _into(target: Any, axis: Any, index: Any, writes: bool = False, pools: bool = False) -> Iterator[Lookup]:
    is_index = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    if is_index and isinstance(target, Tensor) and type(axis) is int and -target.ndim <= axis < target.ndim:
        yield Lookup(index, target, axis % target.ndim, target.shape[axis], writes, pools)


def picked_rows(op: Op, name: str, rows: int, dim: int) -> Any:
    """The index by which `op` picks from an axis of the batch's `rows`; Ellipsis if it cuts them up, or else None."""
    if (name not in _CUTTING and name not in ("getitem", "setitem")) or not op.args:
        return None
    x = op.args[0]
    axis = x.axis if isinstance(x, Split) else dim if type(x) is Tensor else None
    if axis is None or not -x.ndim <= axis < x.ndim or x.shape[axis] != rows:
        return None
    if name not in _CUTTING:
        entry = next((entry for at, entry in _axes_of(x, op.args[1]) if at == axis % x.ndim), None)
        return None if isinstance(entry, slice) and entry == slice(None) else entry
    if op["dim"] not in (axis % x.ndim, axis % x.ndim - x.ndim):
        return None
    return op["index"] if name == "select" else ...


def _axes_of(x: Tensor, index: Any) -> Iterator[tuple[int, Any]]:
    """Each entry of `x[index]`, with the first axis that it takes."""
    is_several = isinstance(index, tuple) or (isinstance(index, list) and any(isinstance(i, Tensor) for i in index))
    entries = [entry for entry in (index if is_several else [index]) if entry is not None]
    widths = [entry.ndim if isinstance(entry, Tensor) and entry.dtype == torch.bool else 1 for entry in entries]
    axis = 0
    for entry, width in zip(entries, widths, strict=True):
        if entry is not Ellipsis:
            yield axis, entry
        axis += x.ndim - sum(widths) + 1 if entry is Ellipsis else width
