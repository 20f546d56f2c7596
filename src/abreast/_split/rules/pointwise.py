"""Operators that work element by element."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import require
from abreast._ops import families
from abreast._ops.op import Op
from abreast._split.pieces import PieceRunner, first_scattered, leader, rowwise, rule, runner_for


def broadcast_all(op: Op) -> tuple[PieceRunner, Op, int]:
    """Cut every operand of an operator that broadcasts them together. Returns the result's split axis too."""
    tensors = op.tensors()
    lead = leader(op, tensors)
    runner, axis = runner_for(op, lead)
    from_end = lead.ndim - axis
    args = tuple([runner.broadcast(value, from_end) for value in op.args])
    kwargs = op.kwargs and {name: runner.broadcast(value, from_end) for name, value in op.kwargs.items()}
    return runner, op.like(op.func, args, kwargs), max([tensor.ndim for tensor in tensors]) - from_end


@rule(families.POINTWISE, "Tensor.fill_ Tensor.zero_ torch.fill Tensor.copy_ positive resolve_conj resolve_neg")
def pointwise(op: Op) -> Any:
    runner, cut, axis = broadcast_all(op)
    return runner.result(cut, axis)


@rule(families.CASTS, "clone Tensor.conj torch.conj torch.real torch.imag Tensor.real Tensor.imag view_as_real")
@rule("isin bucketize")
def unary(op: Op) -> Any:
    """Each element by itself, or against a whole table."""
    return rowwise(op)


@rule(
    """
    F.dropout torch.dropout torch.dropout_ F.alpha_dropout rrelu bernoulli poisson torch.normal Tensor.normal_
    Tensor.uniform_ Tensor.exponential_ Tensor.geometric_ Tensor.cauchy_ Tensor.log_normal_ Tensor.random_
    """
)
def random_pointwise(op: Op) -> Any:
    require(op.name != "normal" or not any(isinstance(value, (tuple, list)) for value in op.args))
    runner, cut, axis = broadcast_all(op)
    return runner.result(cut, axis, random=op.is_random())


@rule("feature_dropout feature_alpha_dropout")
def channel_dropout(op: Op) -> Any:
    require(first_scattered(op)[1] <= 1 or not op.is_random())
    return rowwise(op, random=op.is_random())


@rule("broadcast_tensors")
def broadcast_tensors(op: Op) -> Any:
    require(all(isinstance(value, Tensor) for value in op.args))
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in op.args))
    return tuple(tensor.expand(shape) for tensor in op.args)


@rule("equal allclose")
def compare_all(op: Op) -> Any:
    first, second = op["input"], op["other"]
    require(first.shape == second.shape and first.dtype == second.dtype)
    return bool((torch.eq if op.name == "equal" else torch.isclose)(*op.args, **op.kwargs).all())
