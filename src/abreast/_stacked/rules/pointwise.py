"""Operations that treat each element by itself, and those that need no data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import Decline, require
from abreast._dispatch.shell import describe, stand_in, with_stand_ins
from abreast._ops import families
from abreast._ops.op import Op
from abreast._stacked.tensor import FEWEST_TO_GROUP, RULES, Stacked, aligned, count_of, rewrap, stack_of, wrap, wrap_all

RULES.family(*families.DESCRIPTIONS)(describe)

#: Layouts that a stack, with its one more axis, cannot be asked for.
CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


@RULES.family(families.CASTS)
@RULES.family("clone detach zero Tensor.cpu Tensor.cuda Tensor.data Tensor.real Tensor.imag torch.real torch.imag")
@RULES.family("zeros_like ones_like empty_like full_like conj resolve_conj resolve_neg positive view_as_real")
def unary(op: Op) -> Any:
    x, *rest = op.args
    if (rest or op.kwargs) and (op.kwargs.get("memory_format") in CHANNELS_LAST or len(op.tensors()) > 1):
        raise Decline
    return rewrap(op.func(x.stack, *rest, **op.kwargs), x)


@RULES.family(families.POINTWISE, "Tensor.copy_")
def pointwise(op: Op) -> Any:
    args = op.args
    if len(args) == 1 and (not op.kwargs or (type(args[0]) is Stacked and len(op.tensors()) == 1)):
        result = op.func(args[0].stack, **op.kwargs)
        return rewrap(result, args[0]) if isinstance(result, Tensor) else wrap_all(result)
    tensors = op.tensors()
    ndim = max(x.ndim for x in tensors)
    if args and isinstance(args[0], Tensor) and args[0].ndim < ndim and op.written():
        raise Decline
    if len(tensors) > 1 and any(type(x) is Stacked and x.ndim == 0 for x in tensors):
        op = _with_scalars_cast(op, tensors)
    result = op.run(lambda x: aligned(x, ndim))
    return rewrap(result, args[0] if args else None) if isinstance(result, Tensor) else wrap_all(result)


@RULES.family("fill masked_fill")
def fill(op: Op) -> Any:
    require(not isinstance(op["value"], Tensor))  # It must have no axis, and a stack has one.
    return pointwise(op)


@RULES.family("celu elu hardshrink hardtanh isclose leaky_relu logit mvlgamma nan_to_num polygamma round softplus")
@RULES.family("softshrink threshold special.logit special.polygamma special.round")
def with_numbers(op: Op) -> Any:
    """These take numbers after their operands. A tensor with no axis passes for one, but a stack of them does not."""
    require(len(tensors := op.tensors()) == 1 or all(x.ndim for x in tensors if type(x) is Stacked))
    return pointwise(op)


@RULES.family("F.relu F.leaky_relu F.elu F.selu F.silu F.mish F.hardswish F.hardtanh")
def activation(op: Op) -> Any:
    """The commonest of the pointwise operations. Their keywords are never tensors, which spares the search."""
    (x,) = op.args
    result = op.func(x.stack, **op.kwargs)
    return x if result is x.stack else wrap(result)


@RULES.family("clamp clip")
def clamp(op: Op) -> Any:
    """In torch 2.13, the gradient of clamp raises if only its second bound has to be broadcast against."""
    bounds = {type(bound) for bound in (op["min"], op["max"]) if bound is not None}
    if Stacked in bounds and not all(issubclass(kind, Tensor) for kind in bounds):
        raise Decline  # Beside a number, a bound is read as a number too.
    if len(tensors := op.tensors()) == 3 and type(op.args[0]) is not Stacked:
        op = op.replace(input=wrap(stack_of(op.args[0], count_of(*tensors))))
    return pointwise(op)


def _with_scalars_cast(op: Op, tensors: list[Tensor]) -> Op:
    """A member's scalar has the member axis, so torch no longer treats it as one. Cast it and move it first."""
    require(Stacked not in map(type, map(op.kwargs.get, ("alpha", "value"))))  # These must be numbers.
    if len(devices := {x.device for x in tensors}) > 1:  # A scalar on the CPU goes with operands on any device.
        written, device = op.written(), next(device for device in devices if device.type != "cpu")
        moved = {id(x): x.to(device) for x in tensors if x.is_cpu and not x.ndim and not any(x is y for y in written)}
        op = op.mapped(lambda x: moved.get(id(x), x))
    if len({x.dtype for x in tensors} - {torch.bool}) < 2:
        return op
    if len(op.args) != 2 or len(tensors) != 2 or not all(isinstance(x, Tensor) for x in op.args) or op.written():
        raise Decline
    dtype = describe(op.like(torch.result_type, op.args, {}))
    return op.like(args=tuple(x.to(dtype) if x.ndim == 0 else x for x in op.args))


@RULES.family("where")
def where(op: Op) -> Any:
    require(len(op.args) + len(op.kwargs) == 3)
    return pointwise(op)


def _run(op: Op) -> Any:
    """Run an operation whose first argument alone may be stacked."""
    return op.transform.run_rule(op) if type(op.args[0]) is Stacked else op.transform.plain(op)


@RULES.family("Tensor.new_zeros Tensor.new_ones Tensor.new_empty Tensor.new_full Tensor.new_tensor Tensor.new")
def fresh(op: Op) -> Any:
    """The result is the same for all members, so it stays plain."""
    op = op.replace(input=stand_in(op.args[0]))
    require(Stacked not in map(type, op.tensors()))
    return _run(op)


@RULES.family("Tensor.to Tensor.type Tensor.type_as")
def convert(op: Op) -> Any:
    x, op = op.args[0], with_stand_ins(op)
    if type(x) is not Stacked:
        return _run(op)
    require(op.kwargs.get("memory_format") not in CHANNELS_LAST)
    result = op.run_on(x.stack)
    return rewrap(result, x) if isinstance(result, Tensor) else result


@RULES.family(*families.SHAPED_AS)
def shaped_as(op: Op) -> Any:
    return _run(op.like(getattr(Tensor, families.SHAPED_AS[op.name]), (op.args[0], op["other"].shape), {}))


@RULES.family("torch.broadcast_tensors")
def broadcast(op: Op) -> Any:
    shape = torch.broadcast_shapes(*(x.shape for x in op.args))
    return tuple(x if x.shape == shape else _run(op.like(Tensor.expand, (x, shape), {})) for x in op.args)


@RULES.family("torch.as_tensor torch.asarray torch.tensor")
def from_tensor(op: Op) -> Any:
    """These would reach the data from C++."""
    data = op["obj" if op.name == "asarray" else "data"]
    require(type(data) is Stacked)
    return rewrap(op.run(lambda x: x.stack), data)


@RULES.family(families.TO_PYTHON)
def to_python(op: Op) -> Any:
    """Members go on together for as long as they agree."""
    stack = op.args[0].stack.detach()
    first = op.func(stack[0])
    if isinstance(first, bool):
        stack = stack.bool()
    if op.transform.divergence:  # The attempt is lost already. A model that retries must get out.
        return first
    if not ((stack == stack[0]) | (stack.isnan() & stack[0].isnan())).all():
        # Groups would draw again, and those in which members then agree are no fair sample.
        has_keys = op.transform.attempting and not op.transform.has_drawn and len(stack) >= FEWEST_TO_GROUP
        keys = [repr(op.func(row)) for row in stack.unbind()] if has_keys else ()
        raise op.transform.diverged("members' own values reach Python, and differ", keys=keys)
    return first


@RULES.family("Tensor.__format__")
def formatted(op: Op) -> Any:
    x, spec = op.args
    return format(to_python(op.like(Tensor.item, (x,), {})), spec) if x.ndim == 0 else format(repr(x), spec)
