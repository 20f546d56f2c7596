"""Finds indices that count from a rank's own first row, under `batch="local"`.

The model sees the joined batch, in which every rank's index 0 means the first row of rank 0. Class labels, token ids
and indices that count through the whole batch are integers too, and are right. So integer arguments are followed
through the model, and judged where they pick or pool rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast._dispatch.stack import no_modes
from abreast._distributed.doubts import Doubt
from abreast._distributed.index_checks import Origin, doubt_of, judge, judge_masks
from abreast._distributed.lookups import lookups
from abreast._distributed.places import MOVES, Run, verb
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.backward import Unsplit
from abreast._split.tensor import Split, is_spread

_ARITHMETIC = frozenset("add sub mul div truediv floordiv floor_divide mod remainder fmod floor round abs".split())
# After these the values cannot be followed, nor after a single one is taken, which Python may read.
_READING, _LOSING = ("tolist", "numpy", "array"), ("argsort", "diff")
# The first result of these holds the values of their operand.
_ORDERING = frozenset({"sort", "unique", "unique_consecutive"})
# These take values from their first operand alone. The others say where, or like what.
_FIRST_ONLY = frozenset(
    """
    getitem index_select masked_select masked_fill gather take_along_dim repeat_interleave
    to type_as view_as reshape_as expand_as
    """.split()
)


class _Following(Unsplit):
    def shelled(self, op: Op) -> Any:
        return follow(op, self.run_rule)


class Followed(Split):
    """A split tensor that has an origin. Being of a subclass, it is asked first, also outside a call."""

    idle = _Following
    origin: Origin | None = None

    def rebuilder(self) -> Callable[[Sequence[Tensor]], Any]:
        build, origin = super().rebuilder(), self.origin
        return lambda pieces: mark(build(pieces), origin)


#: The origins of plain tensors.
whole_origins = WeakIdKeyDictionary()


def are_integers(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def origin_of(tensor: Any) -> Origin | None:
    if isinstance(tensor, Split):
        return tensor.origin if isinstance(tensor, Followed) else None
    return whole_origins.get(tensor) if isinstance(tensor, Tensor) else None


def mark(tensor: Tensor, origin: Origin | None) -> Tensor:
    if type(tensor) is Followed or (type(tensor) is Split and origin is not None):
        tensor.__class__, vars(tensor)["origin"] = Followed, origin
    elif origin is None:
        whole_origins.pop(tensor, None)
    elif type(tensor) is Tensor:
        whole_origins[tensor] = origin
    return tensor


def may_meet(op: Op) -> bool:
    """Whether an operation for which torch has asked no `Followed` could have an operand with an origin."""
    return op.func in (torch.sparse_coo_tensor, torch.tensor) or len(whole_origins) > 0


def follow(op: Op, run: Run) -> Any:
    """Run `op`, having judged the indices that it looks rows up by. Its results inherit their origin."""
    operands, name = op.tensors(), verb(op)
    if not any(map(origin_of, operands)):
        return run(op)
    with no_modes():
        for lookup in lookups(op.respelled() if op.kwargs else op, name):
            if (origin := origin_of(lookup.indices)) is not None:
                judge(op.name, lookup, origin)
    origin, first = _inherited(name, operands), origin_of(operands[0])
    if first is not None and (name in ("one_hot", "bincount") or (name == "eq" and _is_one(op.arg(1, "other")))):
        judge_masks(op.name, operands[0], first)
    result = run(op)
    takes_one = name in ("getitem", "select", "unbind") and any(not y.ndim for y in tensors_in(result)[:1])
    if first is not None and is_spread(operands[0]):
        if takes_one or name in ("max", "amax") or name in _ORDERING:
            first.counted.append(op.name)
        if takes_one or name in _READING or name in _LOSING:
            _lose(op.name, first, None if name in _LOSING else getattr(op.transform, "doubt", None))
    for y in tensors_in(result)[: 1 if name in _ORDERING else None]:
        if origin is not None and y.dtype != torch.bool:
            mark(y, origin)
        elif name in _ARITHMETIC:  # Perhaps in place.
            mark(y, None)
    return result


def _is_one(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Tensor) and not value.ndim)


def _lose(operation: str, origin: Origin, doubt: Doubt | None) -> None:
    if doubt is not None:
        doubt.error = doubt.error or doubt_of(operation, origin)
    elif (error := doubt_of(operation, origin)) is not None:  # Nothing would see it pick rows.
        raise error


def _inherited(name: str, operands: list[Tensor]) -> Origin | None:
    if name in MOVES or name in _ORDERING or name in ("minimum", "maximum", "tensor"):
        return next(filter(None, map(origin_of, operands[:1] if name in _FIRST_ONLY else operands)), None)
    if name not in _ARITHMETIC or (origin := origin_of(operands[0])) is None:
        return None
    # With other integers, or other rows, it is a new quantity: `arange(B) * T + lengths` counts through the batch.
    if any(isinstance(x, Split) or (x.ndim and not x.is_floating_point()) or x.requires_grad for x in operands[1:]):
        return None
    return replace(origin, passed=None)
