"""Questions about a tensor, changes of device and dtype, `zeros_like` and its kin, and values that reach Python."""

from __future__ import annotations

from typing import Any

import torch

from abreast import _torch
from abreast._devices import CPU, as_device
from abreast._dispatch.rules import require
from abreast._dispatch.shell import describe, stand_in, with_stand_ins
from abreast._ops import families
from abreast._ops.op import Op
from abreast._split.fallback import fallback
from abreast._split.pieces import always, first_scattered, on_each, rowwise, rule, runner_for
from abreast._split.tensor import Split

always(*families.DESCRIPTIONS)(describe)


@always("Tensor.stride Tensor.is_contiguous Tensor.storage_offset Tensor.dim_order")
def strides(op: Op) -> Any:
    return op.run_on(op.args[0].meta)


@always("Tensor._base")
def base(op: Op) -> None:
    """A split tensor has no plain base. FSDP asks this of every result."""
    return None


@always("is_inference is_conj is_neg Tensor.is_pinned Tensor.is_shared")
def ask_a_piece(op: Op) -> Any:
    return op.run_on(op.args[0].pieces[0])


@rule("Tensor.data_ptr Tensor.untyped_storage Tensor.storage Tensor.__dlpack__")
def no_address(op: Op) -> Any:
    raise op.transform.refusal(
        f"A split tensor is on several devices, so it has no {op.name}. Mark the function or module that needs one "
        "with abreast.per_device, which gives it plain pieces, or pass it abreast.gather(x)."
    )


def _stays(op: Op, x: Split, device: Any) -> bool:
    """Whether a move to `device` leaves `x` split. A sharded model's weights report other devices than the home."""
    if device is None:
        return True
    device = torch.device(device)
    if device.type == "meta":
        return False
    device = as_device(device)
    if device in x.group.staged and device != CPU:
        return True
    return device == x.device or (device in x.group.devices and op.transform.sharded)


def convert(op: Op) -> Any:
    """`to` or one of its kin, for a plain tensor. Between the devices of a sharded model it stays the same tensor."""
    x, result, shards = op.args[0], op.run(), op.transform.shards
    if result is x or not {x.device, result.device} <= set(shards) or result.dtype != x.dtype:
        return result
    return result if _asks_for_a_copy(op) or "memory_format" in op.kwargs else x


def _asks_for_a_copy(op: Op) -> bool:
    """In each overload of `to`, `copy` is the second flag, after `non_blocking`."""
    return op.kwargs.get("copy", [value for value in op.args if isinstance(value, bool)][1:] == [True])


@always("Tensor.to")
def to(op: Op) -> Any:
    x, op = op.args[0], with_stand_ins(op)
    if not isinstance(x, Split):
        return convert(op)
    args = [value for value in op.args[1:] if not isinstance(value, bool)]
    device, dtype, memory_format = _torch.parse_to(*args, **{k: v for k, v in op.kwargs.items() if k != "copy"})
    options: dict[str, Any] = {"memory_format": memory_format} if memory_format is not None else {}
    if not _stays(op, x, device):
        op.transform.waited |= device == CPU
        return x.gathered_for("to", device).to(dtype or x.dtype, **options)
    if not _asks_for_a_copy(op) and dtype in (None, x.dtype):
        return x if memory_format in (None, torch.preserve_format) else x.contiguous(**options)
    x.used = True
    return x.with_parts(on_each(x, torch.Tensor.to, dtype or x.dtype, copy=True, **options))


@always("Tensor.cpu Tensor.cuda Tensor.xpu Tensor.type_as")
def to_by_another_name(op: Op) -> Any:
    x = op.args[0]
    if op.name == "type_as":
        return x.to(op["other"])
    device = op.get("device")
    if device is None and x.device.type == op.name:
        return x
    return x.to(torch.device(op.name, device) if isinstance(device, int) else device or op.name)


@always("Tensor.type")
def type_(op: Op) -> Any:
    result = op.run_on(stand_in(op.args[0]))
    return result if isinstance(result, str) else op.args[0].to(result)


def _on_each_device(op: Op) -> Op:
    return op.like(kwargs={name: value for name, value in op.kwargs.items() if name != "device"})


@rule("zeros_like ones_like empty_like full_like rand_like randn_like randint_like")
def like(op: Op) -> Any:
    require(_stays(op, first_scattered(op)[0], op.kwargs.get("device")))
    return rowwise(_on_each_device(op), random=op.is_random())


@rule("Tensor.new_tensor Tensor.new")
def new_plain(op: Op) -> Any:
    first, *others = op.tensors()
    require(not any(isinstance(x, Split) for x in others) and not (op.name == "new" and others))
    return op.run_on(stand_in(first))


@rule("Tensor.new_zeros Tensor.new_ones Tensor.new_empty Tensor.new_full")
def new(op: Op) -> Any:
    """The result is split if it has an axis as long as the split one."""
    (x, axis), shape = first_scattered(op), op.listed("size")
    total, is_listed = x.partition.total, isinstance(op["size"], (tuple, list))
    is_sizes = is_listed or all(type(size) is int for size in shape)
    if not is_sizes or total not in shape or not _stays(op, x, op.kwargs.get("device")):
        return new_plain(op)
    require(not any(isinstance(tensor, Split) for tensor in op.tensors()[1:]))
    axis = axis if tuple(shape[axis : axis + 1]) == (total,) else list(shape).index(total)
    op = _on_each_device(op if is_listed else op.like(args=(x, shape)))
    return rowwise(op.replace(size=runner_for(op, x)[0].shapes(shape, axis)), axis)


@always(families.TO_PYTHON)
def to_python(op: Op) -> Any:
    op.transform.waited = True
    return fallback(op, quietly=op.name != "tolist" or not op.args[0].dtype.is_floating_point)


@always("Tensor.numpy Tensor.__array__")
def to_numpy(op: Op) -> Any:
    x = op.args[0]
    if x.axis is None and x.aliases is None:
        return fallback(op)
    array = op.run_on(x.gathered_for("numpy", None if x.argument is None else x.argument.device))
    array.flags.writeable = False  # It is a copy, where the user expects a view.
    return array


@always("Tensor.__repr__ Tensor.__format__")
def text(op: Op) -> Any:
    x = op.args[0]
    if op.name == "__format__" and (x.ndim == 0 or op["format_spec"]):
        return op.run_on(x.full_tensor().detach())
    if x.axis is not None and not x.group.is_one_process:  # Printing on one rank must not wait for the others.
        own = x.group.own_piece(x.pieces, x.axis, x.partition).detach()
        return f"split(this rank's rows={own!r}, dim={x.axis}, of={x.partition.total})"
    how = f"on='{x.pieces[0].device}'" if x.axis is None else f"dim={x.axis}, rows={list(x.partition.rows.values())}"
    return f"split({x.full_tensor().detach()!r}, {how})"


@always("Tensor.__reduce_ex__ Tensor.__deepcopy__")
def saved(op: Op) -> Any:
    """Pickles and deep copies are plain tensors, so that a checkpoint never depends on the devices."""
    x = op.args[0]
    plain = x.gathered_for(op.name.strip("_")).detach().requires_grad_(x.requires_grad)
    if isinstance(x, torch.nn.Parameter):
        plain = torch.nn.Parameter(plain, x.requires_grad)
    return plain.__reduce_ex__(op["proto"]) if op.name == "__reduce_ex__" else plain
