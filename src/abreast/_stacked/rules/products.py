"""Matrix products."""

from __future__ import annotations

import math
import string
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import has_torch_function_variadic

from abreast import functional
from abreast._dispatch.rules import Decline, require
from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import MEMBERS, runs_below
from abreast._kernels.checks import autocast
from abreast._kernels.linear import unchecked_linear
from abreast._ops.op import Op
from abreast._stacked.tensor import RULES, Stacked, aligned, count_of, stack_of, wrap

# The kernel's autograd Function saves a transposing copy of the weight's gradient. For a layer with few inputs that
# copy is nearly free, and torch's own backward took 0.6 to 0.9 of the time (two AMD EPYC cores).
_NARROW = 32
# Up to this many multiplications, the Function's own Python takes longer than the layer.
_TINY = 1 << 16


@RULES.family("F.linear")
def linear(op: Op) -> Any:
    x, weight, bias = op.args if len(op.args) == 3 else (op["input"], op["weight"], op["bias"])
    if type(weight) is not Stacked and type(bias) is not Stacked:
        require(x.ndim)
        return wrap(F.linear(x.stack, weight, bias))
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Decline
    if type(x) is type(weight) is type(bias):
        return wrap(linear_of(x.stack, weight.stack, bias.stack))
    count = count_of(weight, bias)
    return wrap(linear_of(stack_of(x, count), stack_of(weight, count), stack_of(bias, count)))


def _any_shell(*tensors: Tensor | None) -> bool:
    return any(isinstance(x, Shell) for x in tensors)


def linear_of(stack: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`stack` [N, *, in] through `weight` [N, out, in] and `bias` [N, out]."""
    shape, (_, out, features) = stack.shape, weight.shape
    size = math.prod(shape)
    if bias is not None and size == shape[0] * features:
        bias = bias.expand(1, *bias.shape)[0]  # With one row to sum over, its gradient is a view. See `aligned`.
    # A transform below gets the layer as one operator. A user's mode must not change the path: it is off when a
    # checkpoint recomputes, and a square weight would then be saved transposed with no error.
    if has_torch_function_variadic(stack, weight, bias) and (runs_below(MEMBERS) or _any_shell(stack, weight, bias)):
        return functional.linear(stack, weight, bias)
    is_narrow = features <= _NARROW and 2 * features <= out
    if bias is not None and len(shape) == 3 and (is_narrow or (type(size) is int and size * out <= _TINY)):
        # With an axis of 1, a transposed gradient would be stored with strides that DDP warns of.
        matrices = weight.mT if min(out, features) > 1 else weight.reshape(shape[0], features, out)
        return torch.baddbmm(bias.unsqueeze(1), stack, matrices)
    return unchecked_linear(*autocast(stack, weight, bias))


@RULES.family("matmul linalg.matmul")
def matmul(op: Op) -> Any:
    require(len(operands := op.tensors()) == 2)
    a, b = operands[::-1] if op.name == "__rmatmul__" else operands
    require(a.ndim and b.ndim)
    if type(b) is not Stacked and b.ndim <= 2:
        return wrap(aligned(a, 0) @ b)
    count = count_of(a, b)
    left, right = stack_of(a, count), stack_of(b, count)
    right = right.unsqueeze(-1) if b.ndim == 1 else right
    if right.ndim == 3:  # One matrix a member, which broadcasting would copy for each batch of the other operand.
        rows = left.reshape(count, math.prod(a.shape[:-1]), a.shape[-1])
        result = torch.bmm(rows, right).view(*left.shape[:-1], right.shape[-1])
    else:
        left = left.unsqueeze(1) if a.ndim == 1 else left
        ndim = max(left.ndim, right.ndim) - 1
        result = aligned(wrap(left), ndim) @ aligned(wrap(right), ndim)
        result = result.squeeze(-2) if a.ndim == 1 else result
    return wrap(result.squeeze(-1) if b.ndim == 1 else result)


_RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1), "vdot": (1, 1)}


@RULES.family("mm bmm mv dot vdot")
def product_of_fixed_rank(op: Op) -> Any:
    require(len(op.args) + len(op.kwargs) == 2)
    a, b = op.tensors()
    require((a.ndim, b.ndim) == _RANKS[op.name] and a.shape[:-2] == b.shape[:-2])
    require(op.name != "vdot" or not a.dtype.is_complex)
    # Autocast treats products with a vector differently on each device.
    require(b.ndim != 1 or not torch.is_autocast_enabled(a.device.type))
    return matmul(op)


@RULES.family("torch.addmm Tensor.addmm torch.baddbmm Tensor.baddbmm")
def product_and_sum(op: Op) -> Any:
    require(len(op.args) == 3 and len(op.tensors()) == 3)
    base, a, b = op.args
    count, ndim = count_of(*op.args), 2 if op.name == "addmm" else 3
    require(a.ndim == ndim and b.ndim == ndim and base.ndim <= ndim)
    if ndim == 2:
        return wrap(torch.baddbmm(aligned(base, 2), stack_of(a, count), stack_of(b, count), **op.kwargs))
    base = aligned(base, 3).expand(count, *a.shape[:2], b.shape[2])
    operands = (x.flatten(0, 1) for x in (base, stack_of(a, count), stack_of(b, count)))
    return wrap(torch.baddbmm(*operands, **op.kwargs).unflatten(0, (count, a.shape[0])))


@RULES.family("torch.einsum")
def einsum(op: Op) -> Any:
    equation, *operands = op.args
    operands = list(operands[0]) if isinstance(operands[0], (tuple, list)) else operands
    require(isinstance(equation, str) and "->" in equation)
    member = next(letter for letter in string.ascii_letters if letter not in equation)
    inputs, output = equation.split("->")
    terms = [member * (type(x) is Stacked) + term for term, x in zip(inputs.split(","), operands, strict=True)]
    return wrap(torch.einsum(f"{','.join(terms)}->{member}{output}", *(aligned(x, 0) for x in operands)))
