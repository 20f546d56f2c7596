"""Views, indexing and layout."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.rules import require
from abreast._ops import families
from abreast._ops.op import Op
from abreast._stacked.rules.axes import shifted
from abreast._stacked.tensor import RULES, Stacked, aligned, cannot_resize, cannot_save, is_folded, wrap


def _unfolded(op: Op, x: Stacked) -> Tensor:
    """A contiguous copy, where a lone member would have made either a view or a copy: its layout is not known."""
    copy = x.stack.contiguous()
    op.transform.note_false_copy(copy, x)
    return copy


def _as_size(size: Any) -> Any:
    """An export's dynamic size, and the tensor that a trace has for one, must not become a fixed number."""
    is_traced = type(size) is Tensor and _torch.is_jit_tracing()
    return size if is_traced or type(size) is torch.SymInt else operator.index(size)


def _reshape(op: Op, x: Stacked, shape: Any, *, view: bool = False) -> Stacked:
    stack = _unfolded(op, x) if is_folded(x.stack) else x.stack
    shape = (stack.shape[0], *[size if type(size) is int else _as_size(size) for size in shape])
    return wrap(stack.view(shape) if view else stack.reshape(shape))


@RULES.family("reshape")
def reshape(op: Op) -> Any:
    return _reshape(op, op.args[0], op.listed("shape"))


@RULES.family("Tensor.view")
def view(op: Op) -> Any:
    require(not isinstance(op["dtype"], torch.dtype))
    return _reshape(op, op.args[0], op.listed("size"), view=True)


@RULES.family("ravel")
def ravel(op: Op) -> Any:
    return _reshape(op, contiguous(op), [op.args[0].numel()])


@RULES.family("flatten")
def flatten(op: Op) -> Any:
    x = op.args[0]
    if x.ndim == 0:
        return _reshape(op, x, [1])
    start, end = shifted([op["start_dim"], op["end_dim"]], x.ndim)
    if start == end:
        return x
    return wrap((_unfolded(op, x) if is_folded(x.stack) else x.stack).flatten(start, end))


@RULES.family("Tensor.contiguous")
def contiguous(op: Op) -> Any:
    x = op.args[0]
    layout = op.kwargs.get("memory_format", torch.contiguous_format)
    if layout == torch.contiguous_format and is_folded(x.stack):
        copy = wrap(_unfolded(op, x))
        op.transform.note_needless_copy(copy)
        return copy
    if x.stack[0].is_contiguous(memory_format=layout):
        return x
    if layout == torch.contiguous_format:
        return wrap(x.stack.contiguous())
    return wrap(x.stack.flatten(0, 1).contiguous(memory_format=layout).unflatten(0, x.stack.shape[:2]))


@RULES.family("Tensor.is_contiguous Tensor.stride Tensor.dim_order")
def layout(op: Op) -> Any:
    x = op.args[0]
    member = torch.empty(x.shape, device="meta") if is_folded(x.stack) else x.stack[0]
    return op.run_on(member)


@RULES.family("Tensor.expand broadcast_to")
def expand(op: Op) -> Any:
    x, sizes = op.args[0], op.listed("size")
    require(len(sizes) >= x.ndim and -1 not in sizes[: len(sizes) - x.ndim])
    return wrap(aligned(x, len(sizes)).expand(-1, *sizes))


@RULES.family("Tensor.repeat")
def repeat(op: Op) -> Any:
    x, sizes = op.args[0], op.listed("repeats")
    require(len(sizes) >= x.ndim)
    return wrap(aligned(x, len(sizes)).repeat(1, *sizes))


@RULES.family(*families.IN_PLACE_VIEWS, raises=True)
def reshape_in_place(op: Op) -> Any:
    x = op.args[0]
    if isinstance(x, torch.nn.Parameter):
        raise cannot_resize(f"calls {op.name} on a parameter")
    with recording():  # Under `no_grad` too, the tensor keeps its history.
        return x.hold(op.transform.run_rule(op.like(getattr(Tensor, families.IN_PLACE_VIEWS[op.name]))).stack)


@RULES.family("Tensor.resize_", raises=True)
def resize(op: Op) -> Any:
    """Observers resize their buffers at every step, to the size that they have had since the first."""
    x = op.args[0]
    same = tuple(op.listed("size")) == x.shape and "memory_format" not in op.kwargs
    return x if same and not x.requires_grad else raw_memory(op)


@RULES.family(
    "Tensor.resize_as_ Tensor.set_ Tensor.storage_offset Tensor.is_set_to Tensor._base Tensor.share_memory_",
    "as_strided as_strided_copy as_strided_scatter Tensor.numpy Tensor.__array__ Tensor.__dlpack__",
    raises=True,
)
def raw_memory(op: Op) -> Any:
    raise op.transform.diverged(f"{op.name} needs a member's own memory")


@RULES.family("Tensor.data_ptr Tensor.untyped_storage Tensor.storage Tensor._typed_storage", raises=True)
def address(op: Op) -> Any:
    """How savers reach a tensor's bytes."""
    journal = op.transform.journal
    if journal is not None and journal.holds_parameter(op.args[0].stack):
        raise cannot_save()
    return raw_memory(op)
