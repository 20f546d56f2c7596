"""Views, indexing and layout."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from abreast._autograd.copies import recording
from abreast._ops.op import Op
from abreast._stacked.rules.axes import listed, shifted
from abreast._stacked.tensor import (
    FINAL,
    RULES,
    Stacked,
    aligned,
    cannot_resize,
    cannot_save,
    is_folded,
    wrap,
)


def _unfolded(op: Op, x: Stacked) -> Tensor:
    """A contiguous copy, where a lone member would have made either a view or a copy: its layout is not known."""
    copy = x.stack.contiguous()
    op.transform.note_false_copy(copy, x)
    return copy


def _reshape(op: Op, x: Stacked, shape: Any, *, view: bool = False) -> Stacked:
    stack = _unfolded(op, x) if is_folded(x.stack) else x.stack
    shape = (stack.shape[0], *map(operator.index, shape))
    return wrap(stack.view(shape) if view else stack.reshape(shape))


@RULES.family("Tensor.view reshape")
def reshape(op: Op) -> Any:
    shape = listed(op, "size" if op.name == "view" else "shape")
    if any(isinstance(size, torch.dtype) for size in shape):
        return NotImplemented
    return _reshape(op, op.args[0], shape, view=op.name == "view")


@RULES.family("ravel")
def ravel(op: Op) -> Any:
    return _reshape(op, contiguous(op), [op.args[0].numel()])


@RULES.family("flatten")
def flatten(op: Op) -> Any:
    x = op.args[0]
    if x.ndim == 0:
        return _reshape(op, x, [1])
    start, end = shifted([op.arg(1, "start_dim", 0), op.arg(2, "end_dim", -1)], x.ndim)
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
    copy = x.stack.flatten(0, 1).contiguous(memory_format=layout).unflatten(0, x.stack.shape[:2])
    return wrap(copy)


@RULES.family("Tensor.is_contiguous Tensor.stride Tensor.dim_order")
def layout(op: Op) -> Any:
    x = op.args[0]
    member = torch.empty(x.shape, device="meta") if is_folded(x.stack) else x.stack[0]
    return op.func(member, *op.args[1:], **op.kwargs)


@RULES.family("Tensor.expand broadcast_to")
def expand(op: Op) -> Any:
    x, sizes = op.args[0], listed(op, "size")
    if -1 in sizes[: len(sizes) - x.ndim]:
        return NotImplemented
    return wrap(aligned(x, len(sizes)).expand(-1, *sizes)) if len(sizes) >= x.ndim else NotImplemented


@RULES.family("Tensor.repeat")
def repeat(op: Op) -> Any:
    x, sizes = op.args[0], listed(op, "repeats")
    return wrap(aligned(x, len(sizes)).repeat(1, *sizes)) if len(sizes) >= x.ndim else NotImplemented


@RULES.family("Tensor.unsqueeze_ Tensor.squeeze_ Tensor.t_ Tensor.transpose_ Tensor.swapaxes_ Tensor.swapdims_")
def reshape_in_place(op: Op) -> Any:
    x = op.args[0]
    if isinstance(x, torch.nn.Parameter):
        raise cannot_resize(f"calls {op.name} on a parameter")
    with recording():  # Under `no_grad` too, the tensor keeps its history.
        return x.hold(op.transform.run_rule(op.like(getattr(Tensor, op.name[:-1]))).stack)


@RULES.family("Tensor.resize_")
def resize(op: Op) -> Any:
    """Observers resize their buffers at every step, to the size that they have had since the first."""
    x = op.args[0]
    same = tuple(listed(op, "size")) == x.shape and "memory_format" not in op.kwargs
    return x if same and not x.requires_grad else raw_memory(op)


@RULES.family("Tensor.resize_as_ Tensor.set_ as_strided Tensor.storage_offset Tensor.is_set_to")
@RULES.family("Tensor.numpy Tensor.__array__ Tensor.__dlpack__ Tensor._base Tensor.share_memory_ as_strided_scatter")
@RULES.family("as_strided_copy")
def raw_memory(op: Op) -> Any:
    raise op.transform.diverged(f"{op.name} needs a member's own memory")


@RULES.family("Tensor.data_ptr Tensor.untyped_storage Tensor.storage Tensor._typed_storage")
def address(op: Op) -> Any:
    """How savers reach a tensor's bytes."""
    journal = op.transform.journal
    if journal is not None and journal.holds_parameter(op.args[0].stack):
        raise cannot_save()
    return raw_memory(op)


FINAL.update({reshape_in_place, resize, raw_memory, address})
