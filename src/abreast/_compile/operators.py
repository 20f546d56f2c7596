"""Which operators and functions of torch cannot be replayed."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
from torch.distributions import Distribution

from abreast import _torch
from abreast._compile.obstacles import Obstacle
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in

_VALUE = "a tensor's value reaches Python"
_MEMORY = "it hands a tensor's memory to NumPy, or to other code that is not torch's"
_SEEDS = "it seeds a random generator"
#: By a function's name: the reason, and the kind of repair. None of these goes through torch's dispatcher.
UNSEEN = {
    "tolist": (_VALUE, "value"),
    **dict.fromkeys(("numpy", "__array__", "__dlpack__", "_to_dlpack", "apply_", "map_"), (_MEMORY, "numpy")),
    **dict.fromkeys(("manual_seed", "seed"), (_SEEDS, "random")),
    "write_record": ("it saves to a file", "call"),
    "retain_grad": ("it calls retain_grad", "other"),
}
_VALIDATION = {Distribution.__init__.__code__, Distribution._validate_sample.__code__}
# They read the memory of a tensor among their arguments, with no operator to show it.
_READ_ON_HOST = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"})


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    return is_dense and not _torch.has_own_kernels(tensor)


def draws(op: Op) -> bool:
    """Whether an operator that has reached the dispatcher draws random numbers."""
    func: Any = op.func
    return torch.Tag.nondeterministic_seeded in func.tags and op.get("dropout_p", op.get("dropout", 1)) != 0


def obstacle_in_operator(op: Op) -> Obstacle | None:
    """For an operator that has reached the dispatcher."""
    func: Any = op.func
    if torch.Tag.data_dependent_output in func.tags:
        is_check = any(frame.f_code in _VALIDATION for frame, _ in traceback.walk_stack(sys._getframe()))
        return Obstacle("a distribution checks its arguments", "check") if is_check else Obstacle(_VALUE, "value")
    name = _torch.kernel_name(func)
    by_ids = name == "aten::index" and not any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(op.args[1]))
    if torch.Tag.dynamic_output_shape in func.tags and op.kwargs.get("output_size") is None and not by_ids:
        return Obstacle(f"the shape of the result of {name} depends on a tensor's values", "shape")
    if func.namespace in ("c10d", "_c10d_functional"):
        return Obstacle("it communicates with other processes")
    if any(isinstance(x, torch.Generator) for x in (*op.args, *op.kwargs.values())):
        return Obstacle("it draws from a torch.Generator of its own", "random")
    if any(isinstance(x, torch.UntypedStorage) for x in op.args):
        return Obstacle("it uses a storage, as DataParallel does for a write to .data or for members that take turns")
    if not all(map(is_plain, op.tensors())):
        return Obstacle(f"{name} is given a sparse, nested or quantized tensor, or one of a subclass")
    return None


def obstacle_in_function(op: Op) -> Obstacle | None:
    """For a function that has reached `__torch_function__`."""
    if (name := op.name) in UNSEEN:
        return Obstacle(*UNSEEN[name])
    if op.lengths() is not None or name == "ctc_loss":
        return Obstacle(f"{name} reads its lengths from a tensor", "shape")
    if name in _READ_ON_HOST:
        values = [*op.args, *op.kwargs.values()]
        if name in ("__getitem__", "__setitem__") and type(values[1]) is tuple:  # An index for each axis.
            values[1:2] = values[1]
        if any(isinstance(value, (list, tuple)) and tensors_in(value) for value in values):
            return Obstacle(f"{name} reads the values of the tensors in a list", "stack")
    return None


def name_of(func: Any) -> str:
    """`add_` for any overload of `aten::add_`. Empty for what is no operator."""
    return _torch.kernel_name(func).removeprefix("aten::") if _torch.is_dispatcher_op(func) else ""
