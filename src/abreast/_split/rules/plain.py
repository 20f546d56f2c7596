"""Rules for operations inside a call that have no split argument.

None of them declines, as that would be slow here: each calls `run_plain` where it has nothing to add.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU, send
from abreast._dispatch.rules import Rules
from abreast._ops import families
from abreast._ops.op import Op
from abreast._split.backward import returning_plain
from abreast._split.orders import Order, note_order, order_of
from abreast._split.rules.autograd import differentiating
from abreast._split.rules.conversions import convert
from abreast._split.rules.layers import PER_SAMPLE, sample_axes
from abreast._split.rules.recurrent import packed_partition
from abreast._split.tensor import Split, scattered
from abreast._split.writes import Mirror, moved
from abreast._state.batch_axis import axis_of_made

rules = Rules()


@rules.family("torch.arange")
def _arange(op: Op) -> Any:
    result = op.transform.run_plain(op)
    has_start = len(op.args) > 1 or "end" in op.kwargs
    counts_from_zero = op.args and (not has_start or (op["start"] == 0 and op["step"] == 1))
    if counts_from_zero and not op.kwargs.keys() & {"start", "out"}:
        op.transform.aranges[_torch.storage_id(result)] = result
    return result


@rules.family("Tensor.to Tensor.cpu Tensor.cuda Tensor.xpu Tensor.type_as")
def _move(op: Op) -> Any:
    x, result, transform = op.args[0], convert(op), op.transform
    if (x.device.type == "cpu") != (result.device.type == "cpu") and not op.kwargs.get("non_blocking"):
        transform.waited = True
    if x.device != result.device and x.dtype == result.dtype == torch.int64 and x.ndim == 1 and transform.is_arange(x):
        transform.aranges[_torch.storage_id(result)] = result
    return result


@rules.family(families.TO_PYTHON)
def _wait(op: Op) -> Any:
    op.transform.waited |= op.args[0].device.type != "cpu"
    return op.run()


@rules.family("nonzero argwhere torch.where masked_select bincount unique unique_consecutive")
def _find(op: Op) -> Any:
    """The size of the result depends on the values."""
    if op.name != "where" or len(op.args) + len(op.kwargs) == 1:
        op.transform.waited |= op.transform.group.home == CPU or any(x.device != CPU for x in op.tensors())
    return op.transform.run_plain(op)


@rules.family("Tensor.__floordiv__ torch.floor_divide Tensor.floor_divide torch.div Tensor.div")
def _divide_an_order(op: Op) -> Any:
    """`order // k` gives each row's token, if a token has k experts."""
    result = op.transform.run_plain(op)
    if len(op.args) == 2 and type(step := op.args[1]) is int and step > 0 and "out" not in op.kwargs:
        order = order_of(op.transform, op.args[0])
        if order is not None and not order.is_inverse and result.dtype == torch.int64:
            note_order(op.transform, result, Order(order.rows, order.step * step))
    return result


@rules.family("argsort Tensor.__setitem__")
def _invert_an_order(op: Op) -> Any:
    """`order.argsort()`, or `inverse[order] = arange(n)`."""
    is_sort, transform = op.name == "argsort", op.transform
    order = order_of(transform, op.args[not is_sort]) if op.args else None
    if order is None or order != Order(order.rows):
        return transform.run_plain(op)
    if is_sort:
        inverts = len(op.args) == 1 and op.kwargs.keys() <= {"dim", "stable"}
    else:
        inverts = all(type(x) is Tensor and x.shape == (order.rows.total,) and x.dtype == torch.int64 for x in op.args)
        inverts = inverts and transform.is_arange(op.args[2])
    result = transform.run_plain(op)
    if inverts:
        note_order(transform, result if is_sort else op.args[0], Order(order.rows, is_inverse=True))
    return result


@rules.family("Tensor.backward autograd.backward autograd.grad")
def _differentiate(op: Op) -> Any:
    """Torch may miss a split argument of these, and of the setters below, so they come here as plain operations."""
    if any(isinstance(tensor, Split) for tensor in op.tensors()):
        return op.transform.run_rule(op)
    with differentiating(op, op.name == "grad" or bool(op["inputs"])):
        return op.run()


@rules.family("Tensor.data= Tensor.grad=")
def _set(op: Op) -> Any:
    if isinstance(op["value"], Split):
        return op.transform.run_rule(op)
    return _set_on_its_shard(op) if isinstance(op.args[0], torch.nn.Parameter) else _set_for_the_caller(op)


def _set_on_its_shard(op: Op) -> Any:
    """A sharded parameter that is given `.data` or `.grad` stays with its gradient and its optimizer state."""
    (x, value), transform = op.args, op.transform
    if value is None or not {x.device, value.device} <= set(transform.shards):
        return transform.run_plain(op)
    op.func(x, copy := moved(value, x.device))
    if op.name == "data=":
        transform.wrote(x, rebound=True)
        if copy is not value:
            Mirror(value, x).watch(transform)
    return None


def _set_for_the_caller(op: Op) -> Any:
    (x, value), transform = op.args, op.transform
    if (mirror := _mirror_of_a_leaf(op)) is None:
        return transform.run_plain(op)
    op.func(mirror.source, value if value is None else send(value, mirror.source.device))
    if op.name == "data=":
        op.run()
        transform.copies.drop(x, rebound=True)
        Mirror(mirror.source, x).watch(transform)
    return None


def _mirror_of_a_leaf(op: Op) -> Any:
    """The Mirror of the first operand, an argument that was moved, if the caller's tensor is a leaf."""
    mirror = op.transform.mirrors.get(_torch.storage_id(x := op.args[0]))
    if mirror is None or mirror.copy is not x or isinstance(mirror.source, Split):
        return None
    return mirror if mirror.source.is_leaf else None


@rules.family("Tensor.register_hook")
def _hook(op: Op) -> Any:
    return op.replace(hook=returning_plain(op["hook"], op.transform.shards)).run()


@rules.family("Tensor.requires_grad_ Tensor.requires_grad= Tensor.grad Tensor.is_leaf")
def _ask_the_caller(op: Op) -> Any:
    """For an argument that was moved, `requires_grad` and `.grad` are those of the caller's tensor."""
    x, transform = op.args[0], op.transform
    if (mirror := _mirror_of_a_leaf(op)) is None:
        return _averaged(op) if op.name == "grad" and not transform.group.is_one_process else op.run()
    if x.is_leaf and op.name in ("requires_grad_", "requires_grad="):
        result = op.run()
        mirror.track()
        return result
    result = op.run_on(mirror.source)
    if result is not mirror.source and isinstance(result, Tensor):
        Mirror(result, copy := moved(result, x.device)).watch(transform)
        return copy
    return x if result is mirror.source else result


def _averaged(op: Op) -> Any:
    """`weight.grad`. Ranks average it as backward ends, which is too late for a Function that reads it in its own."""
    grad, transform = op.run(), op.transform
    is_early = grad is not None and _torch.backward_task() >= 0 and transform.fsdp is None
    if is_early and isinstance(op.args[0], torch.nn.Parameter):
        with torch.no_grad():
            grad.data.copy_(transform.group.true_gradient(grad))
    return grad


@rules.family("VF._pack_padded_sequence")
def _pack(op: Op) -> Any:
    return op.replace(lengths=op["lengths"].cpu()).run()


@rules.family(*families.CONVOLUTIONS, *families.RNNS, *families.RNN_CELLS, "F.linear F.embedding", *PER_SAMPLE)
@rules.family("torch._grouped_mm")
def _split_at_a_layer(op: Op) -> Any:
    """A batch that the model made itself, such as noise, is split as it enters a layer."""
    transform, group, x = op.transform, op.transform.group, op.args[0] if op.args else None
    if type(x) is not Tensor or x.ndim < 2 or (x.device not in group.devices and x.device not in group.staged):
        return transform.run_plain(op)
    axis = _batch_axis(op, x)
    if axis is None or not transform.accepts(x.shape[axis]) or op.written():
        return transform.run_plain(op)
    if (batch_sizes := op.lengths()) is None:
        partition = transform.partition(group, x.shape[axis])
    else:
        partition = packed_partition(group, batch_sizes)
    return transform.run_rule(op.replace(input=scattered(transform, group, x, axis, partition)))


def _batch_axis(op: Op, x: Tensor) -> int | None:
    """The axis of a layer's input that holds the batch, if one does."""
    name, batch, dim = op.name, op.transform.batch, op.transform.dim
    if op.func in PER_SAMPLE:  # In an Ensemble, the members' axis comes first.
        axis = axis_of_made(x.shape[1 : sample_axes(op).stop], batch, dim)
        return None if axis is None else axis + 1
    if name in families.CONVOLUTIONS:
        return 0 if x.ndim == op["weight"].ndim else None
    if name in ("linear", "embedding"):
        return axis_of_made(x.shape[:-1] if name == "linear" else x.shape, batch, dim)
    return 0 if op.get("batch_first", True) else 1  # Cells and packed sequences have their rows first.
