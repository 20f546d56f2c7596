"""Where an operation runs when its operands are on different devices. Running and measuring share this rule.

1. One that writes runs where the written tensor is.
2. One with a parameter runs where the parameter is.
3. Any other runs on the last of its operands' devices in the model's order, so that no work moves to an earlier one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU, send
from abreast._dispatch.shell import Shell
from abreast._ops import families
from abreast._ops.op import Op

#: Rule 2 skips these. Otherwise a bias table that every layer adds would pull every layer's work to its device.
ARITHMETIC = frozenset(
    """
    add sub mul div addcmul lerp where masked_fill cat concat stack
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__
    """.split()
)

#: These run a backward pass, in which autograd itself moves gradients between devices. See `runs_autograd`.
AUTOGRAD = frozenset({"backward", "grad"})

#: Their operands are not moved. They read only shapes, or need the tensor object itself and not a copy of it.
NO_MOVES = AUTOGRAD | frozenset(
    """
    view_as expand_as reshape_as resize_as_ is_same_size is_set_to result_type broadcast_tensors
    atleast_1d atleast_2d atleast_3d register_hook retain_grad data_ptr untyped_storage get_device
    _has_compatible_shallow_copy_type
    """.split()
)

#: These read no data, and run as they are.
METADATA = families.DESCRIPTIONS | {"device", "stride", "is_contiguous"}

#: These may move a tensor to another device.
CONVERSIONS = frozenset({"to", "type_as", "cuda", "xpu", "as_tensor", "asarray"})


def fixed_operands(op: Op) -> Sequence[Tensor]:
    """Those that must stay where they are. `in_parts` is what the split rules make of a layer with a cut weight."""
    if op.name == "in_parts":
        return op.args[1]
    return () if (lengths := op.lengths()) is None else [lengths]


def is_getter(op: Op) -> bool:
    """Whether `op` reads an attribute, as `x.grad` does."""
    return getattr(op.func, "__name__", None) == "__get__"


def runs_autograd(op: Op) -> bool:
    """Whether `op` is `backward` or `autograd.grad`. The attribute `x.grad` has the same name as the latter."""
    return op.name in AUTOGRAD and not is_getter(op)


def deciding_operand(
    op: Op,
    operands: Sequence[Tensor],
    written: Sequence[Tensor],
    position: Callable[[Tensor], int],
    is_parameter: Callable[[Tensor], bool],
) -> Tensor:
    """The operand on whose device `op` runs. `position` gives the index of an operand's device in the model's order."""
    if written:
        return written[0]
    parameters = [] if op.name in ARITHMETIC else list(filter(is_parameter, operands))
    return max(parameters or operands, key=position)


def with_gradients_at_outputs(op: Op, devices: Collection[torch.device]) -> Op:
    """`op`, which `runs_autograd`, with each initial gradient on its output's device, if both are among `devices`."""
    key = next((key for key in ("gradient", "grad_tensors", "grad_outputs") if op.kwargs.get(key) is not None), None)
    if key is None:
        return op
    given = op.kwargs[key]
    outputs, gradients = (each if isinstance(each, (tuple, list)) else [each] for each in (op.args[0], given))
    moved = list(gradients)
    for index, (gradient, output) in enumerate(zip(gradients, outputs, strict=False)):
        if all(isinstance(x, Tensor) and x.device in devices for x in (gradient, output)):
            moved[index] = send(gradient, output.device)
    return op.like(kwargs={**op.kwargs, key: moved if gradients is given else moved[0]})


def can_replay(op: Op) -> bool:
    """Whether running `op` again, from the same default generators, gives the same result and has no side effect."""
    if _torch.is_dispatcher_op(op.func) or op.kwargs.get("generator") is not None:
        return False
    # The user's checkpoint must see every saved tensor, and the tensors of `torch.func` are invalid once it returns.
    # Under forward mode, abreast's kernels save other tensors than they would in the replay.
    if _torch.saved_tensor_hooks() is not None or not _torch.is_eager():
        return False
    is_setter = getattr(op.func, "__name__", None) in ("__set__", "__delete__")
    if is_setter or op.name in AUTOGRAD or op.name in ("set_", "requires_grad_"):
        return False
    return not (op.name in families.RNNS and op.is_random())  # cuDNN's dropout state cannot be saved and restored.


def _is_among(target: Any, devices: Collection[torch.device]) -> bool:
    """Whether `target` names an accelerator of the plan. A move to the CPU is never skipped."""
    if not isinstance(target, (torch.device, str, int)) or (device := torch.device(target)).type == "cpu":
        return False
    return device in devices or (device.index is None and any(device.type == each.type for each in devices))


def has_foreign_memory(tensor: Tensor) -> bool:
    """Whether torch does not own the memory, as after `from_numpy`, so that a write to it may not be intercepted."""
    is_on_host = tensor.device == CPU and tensor.layout == torch.strided and not isinstance(tensor, Shell)
    return is_on_host and not tensor.untyped_storage().resizable()


def without_move(op: Op, devices: Collection[torch.device]) -> Op:
    """`op`, one of `CONVERSIONS`, without any move from one of `devices` to another.

    On one device, `x.to(y.device)` is x itself. So it is here too, and x is copied when an operation needs it.
    """
    tensor = op.args[0] if op.args else None
    if not isinstance(tensor, Tensor) or tensor.device not in devices or has_foreign_memory(tensor):
        return op
    if op.get("copy"):
        return op
    if op.name in ("cuda", "xpu"):
        layout = op.kwargs.get("memory_format", torch.preserve_format)
        return op.like(Tensor.to, (tensor,), {"memory_format": layout}) if _is_among(op.name, devices) else op
    target = op["other"] if op.name == "type_as" else op.kwargs.get("other", op.kwargs.get("tensor", op["device"]))
    if isinstance(target, Tensor):
        options = {key: value for key, value in op.kwargs.items() if value is not target}
        return op.like(Tensor.to, (tensor, target.dtype, *op.args[2:]), options) if target.device in devices else op
    return op.replace(device=tensor.device) if _is_among(target, devices) else op
