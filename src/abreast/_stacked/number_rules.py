"""Operations that take a number in which members differ. With no rule here, that one operation runs for each member."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import Decline, Rules, require
from abreast._ops import families
from abreast._ops.op import Op
from abreast._stacked import fallback
from abreast._stacked.constants import constant
from abreast._stacked.numbers import Numbers, is_number, numbers_in, of_member
from abreast._stacked.rules.attention import multi_head
from abreast._stacked.tensor import Diverged, Stacked, rewrap, stack_of, stack_or_plain, wrap
from abreast._stacked.transform import MembersTransform
from abreast._state.objects import find_in

_RULES = Rules()
_RATES = ("p", "dropout", "dropout_p")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_DROPOUTS = {
    "dropout",
    "alpha_dropout",
    "feature_alpha_dropout",
    *families.CHANNEL_DROPOUTS,
    *families.RNNS,
    *_ATTENTION,
}


class _Varied(Op):
    __slots__ = ()

    def is_random(self) -> bool:
        """A rate may be zero in some members only."""
        return any(of_member(self, index).is_random() for index in range(self.transform.count))


class NumbersTransform(MembersTransform):
    """A fused call that may meet `Numbers`. Looking for them takes time, so other calls do without."""

    def _has_numbers(self, op: Op) -> bool:
        return self.binding.has_numbers and bool(numbers_in(op.args) or (op.kwargs and numbers_in(op.kwargs)))

    def plain(self, op: Op) -> Any:
        return self.shelled(op) if self._has_numbers(op) else super().plain(op)

    def shelled(self, op: Op) -> Any:
        return super().shelled(_Varied(op.func, op.args, op.kwargs, self) if self._has_numbers(op) else op)

    def run_rule(self, op: Op) -> Any:
        if not self._has_numbers(op):
            return super().run_rule(op)
        first, *others = found = numbers_in((op.args, op.kwargs))
        if any(len(x.of_members) != self.count for x in found):
            raise first.part(())
        if op.kwargs.get("requires_grad") or not all(fallback.is_dense(stack_or_plain(x)) for x in op.tensors()):
            raise first.part()
        is_rate = not others and op.name in _DROPOUTS and any(op.get(name) is first for name in _RATES)
        if is_rate and _are_rates(first) and not _Varied(op.func, op.args, op.kwargs, self).is_random():
            op = of_member(op, 0)
            return super().run_rule(op) if Stacked in map(type, op.tensors()) else super().plain(op)
        try:
            require(op.func in _RULES and op.args and "out" not in op.kwargs)
            return _RULES[op.func].rule(op)
        except Decline:
            pass
        try:
            return fallback.loop(op, self.count)
        except Diverged as error:  # As when the numbers are strides.
            keys = [repr([x.of_members[index] for x in found]) for index in range(self.count)]
            self.divergence = error.reason, error.where, keys
            raise Diverged(*self.divergence) from None

    def opaque(self, op: Op, owner: Any) -> Any:
        if self._has_numbers(op):
            return fallback.opaque(self.handed_down(op, owner), owner, self.count)
        return super().opaque(op, owner)

    def before_opaque(self, op: Op, name: str) -> None:
        super().before_opaque(of_member(op, 0), name)

    def _reaches_members(self, value: Any) -> bool:
        return super()._reaches_members(value) or bool(find_in(value, lambda x: type(x) is Numbers))


def _are_rates(numbers: Any) -> bool:
    return type(numbers) is Numbers and all(0 <= value <= 1 for value in numbers.of_members)


def _operand(op: Op) -> Any:
    """The one tensor among the arguments, which must be the first and hold floats."""
    x = op.args[0]
    require(isinstance(x, Tensor) and len(op.tensors()) == 1 and x.dtype.is_floating_point)
    return x


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Torch computes with a number in this, and rounds only the result."""
    return torch.float32 if dtype.itemsize < 4 else dtype


def _column(op: Op, number: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, 1, ...]: each member's `number`, which broadcasts against the stack of `x`."""
    require(type(number) is Numbers or is_number(number))
    values = number.of_members if type(number) is Numbers else (number,) * op.transform.count
    return constant(tuple(map(float, values)), x.device, dtype).view(-1, *[1] * x.ndim)


def _stack(op: Op, x: Tensor) -> Tensor:
    return stack_of(x, op.transform.count)


@_RULES.family("add sub subtract rsub mul multiply div divide true_divide truediv pow")
def arithmetic(op: Op) -> Any:
    require(len(op.args) == 2 and not op.kwargs and len(op.tensors()) == 1 and op.name != "__rpow__")
    (x,), (number,) = op.tensors(), numbers_in(op.args)
    stack, dtype = _stack(op, x), x.dtype
    if not dtype.is_floating_point:  # A mask or a count, times a float.
        require(
            "mul" in op.name and not dtype.is_complex and not op.written() and int not in map(type, number.of_members)
        )
        stack = stack.to(dtype := torch.get_default_dtype())
    # Autocast may widen the result of these.
    require(_wide(dtype) == dtype or not ("pow" in op.name or op.name in ("__rdiv__", "__rtruediv__")))
    column = _column(op, number, x, _wide(dtype))
    result = op.func(*((stack, column) if op.args[0] is x else (column, stack)))
    return rewrap(result if result.dtype == dtype else result.to(dtype), x)


@_RULES.family("lt le gt ge eq ne clamp_min clamp_max")
def against_bound(op: Op) -> Any:
    x = _operand(op)
    require(len(op.args) == 2)
    return rewrap(op.func(_stack(op, x), _column(op, op.args[1], x, x.dtype)), x)


@_RULES.family("clamp clip")
def clamp(op: Op) -> Any:
    x = _operand(op)
    bounds = [None if op[name] is None else _column(op, op[name], x, x.dtype) for name in ("min", "max")]
    return rewrap(op.func(_stack(op, x), *bounds), x)


def _scaled(op: Op, x: Any, factor: Tensor) -> Any:
    """`x * factor`, in place if `op` is."""
    if op.written():
        x.stack.mul_(factor)
        return x
    return wrap((_stack(op, x) * factor).to(x.dtype))


@_RULES.family("F.leaky_relu")
def leaky_relu(op: Op) -> Any:
    x = _operand(op)
    return _scaled(op, x, torch.where(_stack(op, x) > 0, 1.0, _column(op, op["negative_slope"], x, _wide(x.dtype))))


@_RULES.family("F.dropout", *families.CHANNEL_DROPOUTS)
def dropout(op: Op) -> Any:
    x, rates, rank = _operand(op), op["p"], families.CHANNEL_DROPOUTS.get(op.name, 0)
    require(_are_rates(rates) and (not rank or (x.ndim == rank + 2 and x.numel())))
    like, wide = _stack(op, x).detach(), _wide(x.dtype)
    for axis in range(-rank, 0):
        like = like.narrow(axis, 0, 1)
    scales = Numbers([1 / (1 - rate) if rate < 1 else 0 for rate in rates.of_members], rates.taken_from)
    # A result takes the layout of its operand, which must not be one that members share.
    noise = torch.rand_like(like.contiguous() if like.stride(0) == 0 else like, dtype=wide)
    result = _scaled(op, x, noise.ge_(_column(op, rates, x, wide)).mul_(_column(op, scales, x, wide)))
    if 0 in rates.of_members and result is not x:  # A lone member with that rate gets `x` itself.
        op.transform.note_false_copy(result.stack, x)
        op.transform.note_needless_copy(result)
    return result


@_RULES.family("F.multi_head_attention_forward")
def attention(op: Op) -> Any:
    """Its body asks whether the rate is above zero, if it is to return the weights."""
    rates = op["dropout_p"]
    require(_are_rates(rates) and len(numbers_in((op.args, op.kwargs))) == 1)
    require(0 not in rates.of_members or not op["need_weights"])
    return multi_head(op)


@_RULES.family("torch.broadcast_tensors")
def broadcast(op: Op) -> Any:
    """`torch.distributions` takes Numbers for a tensor. It would have made a number one like its first tensor."""
    like = next(iter(op.tensors()), torch.empty(()))
    require(like.dtype.is_floating_point)

    def tensor(x: Any) -> Any:
        return wrap(constant(tuple(map(float, x.of_members)), like.device, like.dtype).clone())

    return op.transform.run_rule(op.like(args=tuple(tensor(x) if type(x) is Numbers else x for x in op.args)))
