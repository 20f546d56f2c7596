"""Where an operation runs when its operands are on different devices. Running and measuring share this rule.

1. One that writes runs where the written tensor is.
2. One with a parameter runs where the parameter is.
3. Any other runs on the latest of its operands' devices, so that work flows forward.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from abreast import _torch
from abreast._ops import families
from abreast._ops.op import Op

#: Rule 2 skips these. Otherwise a bias table that every layer adds would pull every layer's work to its device.
ARITHMETIC = frozenset(
    """
    add sub mul div addcmul lerp where masked_fill cat concat stack
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__
    """.split()
)

#: These run autograd, which finds its own way between devices.
AUTOGRAD = frozenset({"backward", "grad"})

#: Their operands are not moved. They read only shapes, or are about the very tensor, so a copy is wasted or wrong.
NO_MOVES = AUTOGRAD | frozenset(
    """
    view_as expand_as reshape_as resize_as_ is_same_size is_set_to result_type broadcast_tensors
    atleast_1d atleast_2d atleast_3d register_hook retain_grad data_ptr untyped_storage get_device
    _has_compatible_shallow_copy_type
    """.split()
)

#: Questions that read no data. They need no attention.
METADATA = families.DESCRIPTIONS | {"device", "stride", "is_contiguous"}


def leader(
    op: Op,
    operands: Sequence[Tensor],
    written: Sequence[Tensor],
    rank: Callable[[Tensor], int],
    is_parameter: Callable[[Tensor], bool],
) -> Tensor:
    """The operand that stays where it is. `rank` gives the position of an operand's device in the model's order."""
    if written:
        return written[0]
    parameters = [] if op.name in ARITHMETIC else list(filter(is_parameter, operands))
    return max(parameters or operands, key=rank)


def with_gradients_at_outputs(op: Op, move: Callable[[Tensor, Tensor], Tensor]) -> Op:
    """One of `AUTOGRAD`, with each gradient that it starts from replaced by `move(gradient, output)`."""
    key = next((key for key in ("gradient", "grad_tensors", "grad_outputs") if op.kwargs.get(key) is not None), None)
    if key is None:
        return op
    given = op.kwargs[key]
    outputs, gradients = (each if isinstance(each, (tuple, list)) else [each] for each in (op.args[0], given))
    moved = [
        move(gradient, output) if isinstance(gradient, Tensor) and isinstance(output, Tensor) else gradient
        for gradient, output in itertools.zip_longest(gradients, outputs[: len(gradients)])
    ]
    return op.like(kwargs={**op.kwargs, key: moved if gradients is given else moved[0]})


def can_replay(op: Op) -> bool:
    """Whether running `op` again, from the same default generators, is sure to give the same and do no harm."""
    if _torch.is_dispatcher_op(op.func) or op.kwargs.get("generator") is not None:
        return False
    # The user's own checkpoint must see every tensor that is saved, and a transform's tensors end with it.
    if _torch.saved_tensor_hooks() is not None or _torch.in_func_transform():
        return False
    if op.name in AUTOGRAD or op.name.endswith("=") or op.name in ("set_", "requires_grad_"):
        return False
    return not (op.name in families.RNNS and op.is_random())  # cuDNN keeps the state of an RNN's dropout to itself.
