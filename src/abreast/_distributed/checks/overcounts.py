"""Follows the results of the model's own sums and gathers, which hold the batch once for each rank.

They are right only if the model goes on to take the mean. Any other use of them raises.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._dispatch.shell import Shell
from abreast._distributed.checks.operations import MOVES, base_name
from abreast._distributed.regions import Run
from abreast._distributed.world import World
from abreast._explain.report import user_line, warn_once
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._state.tree import leaves

_DIVISIONS = frozenset("div divide true_divide truediv floor_divide floordiv".split())
_SCALINGS = _DIVISIONS | {"mul"}
_CARRYING = MOVES | {"wait_tensor", "wrap_tensor_autograd", "view_as_real", "view_as_complex"}
_MEANS = frozenset("mean nanmean max min amax amin median any all".split())
_TO_PYTHON = frozenset("item tolist numpy array __int__ __float__ __index__ format repr".split())
# A factor does not matter to these, nor to a comparison with 0.
_SCALE_FREE = frozenset("bool any all is_nonzero isfinite isnan isinf argmax argmin".split())
_COMPARISONS = frozenset("gt ge lt le eq ne".split())
# These do not mix the ranks' copies in a gathered tensor. Nor do reductions over an axis other than the first.
_POINTWISE = _COMPARISONS | _DIVISIONS | {*"add sub mul neg abs square pow sqrt exp log isfinite isnan isinf".split()}
_REDUCTIONS = _MEANS | {"sum", "argmax", "argmin"}
_FACTORIES = frozenset(
    """
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    new new_tensor new_empty new_empty_strided new_zeros new_ones new_full
    """.split()
)
_EPSILON = 1e-3
# What has become of a collective's result on one rank.
_RIGHT, _UNSEEN, _WRONG = range(3)


class ModelCollective:
    """One call of a collective. It `is_shared` if all ranks make it, and `is_rooted` if only one gets the result."""

    def __init__(self, name: str, *, is_shared: bool = True, is_rooted: bool = False) -> None:
        self.name, self.is_shared, self.is_rooted, self.where = name, is_shared, is_rooted, user_line()

    def __str__(self) -> str:
        return (
            f"{self.name}, at {self.where[0]}:{self.where[1]}, counts the batch once for each rank: under "
            "abreast.DataParallel, the model's tensors stand for all ranks' rows already. Remove the collective, and "
            "any division by the world size, as for one process. If it only serves a mean, take that inside the call."
        )

    def warn(self) -> None:
        warn_once(f"Unless it is divided by the world size, {self}", category=UserWarning)


@dataclass
class _Overcount:
    """What is known of a tensor that comes from the collective `source`."""

    source: ModelCollective
    #: The values are too large by this power of the number of ranks. It is 0 for a gather, which repeats them.
    power: int
    is_used: bool = False


def _key(tensor: Tensor) -> int:
    return id(tensor) if isinstance(tensor, Shell) else _torch.storage_id(tensor)


class Overcounts:
    """The overcounted tensors of one call. `batch` is its number of rows, if known."""

    def __init__(self, world: World, batch: int | None) -> None:
        self.world, self.batch = world, batch
        # What has become of each collective's result so far.
        self._states: dict[ModelCollective, int] = {}
        # By `_key`. Each entry keeps its tensor, so that no other takes its key.
        self._tensors: dict[int, tuple[Tensor, _Overcount]] = {}
        # The tensors that have just been multiplied by the number of ranks, with 1, or divided by it, with -1.
        self._scaled = WeakIdKeyDictionary()

    def add(self, source: ModelCollective, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """`outputs` is empty on a rank that does not get the result."""
        is_sum = source.name in ("all_reduce", "reduce")
        if not is_sum or any(self._scaled.get(x) != -1 for x in inputs):
            self._states[source] = _RIGHT if outputs else _UNSEEN
            self._note(outputs, _Overcount(source, int(is_sum)))

    def _note(self, tensors: list[Tensor], overcount: _Overcount) -> None:
        self._tensors |= {_key(x): (x, overcount) for x in tensors}

    def _of(self, tensor: Tensor) -> _Overcount | None:
        return self._tensors.get(_key(tensor), (None, None))[1]

    def follow(self, op: Op, run: Run) -> Any:
        if self._tensors and (found := list(filter(None, map(self._of, op.tensors())))):
            return self._use(op, run, found)
        result = run(op)
        if isinstance(result, Tensor) and op.args:
            first = op.args[0]
            if len(self._scaled) and isinstance(first, Tensor) and first in self._scaled and base_name(op) in MOVES:
                self._scaled[result] = self._scaled[first]
            elif power := self._power(op):
                self._scaled[result] = power
        return result

    def _power(self, op: Op) -> int:
        """1 if `op` multiplies by the number of ranks; -1 if it divides by that, or by that times the batch's rows."""
        number, size = op.get("other"), self.world.size
        if type(number) not in (int, float) or not number or (name := base_name(op)) not in _SCALINGS:
            return 0
        if name == "mul" and number == size:
            return 1
        divisor = round(1 / number if name == "mul" else number, 6)
        return -(divisor == size or (bool(self.batch) and divisor > 0 and divisor % (size * (self.batch or 1)) == 0))

    def _use(self, op: Op, run: Run, found: list[_Overcount]) -> Any:
        name, source, is_first = base_name(op), found[0].source, self._of(op.tensors()[0]) is not None
        power: int | None = None
        if name in _TO_PYTHON or op.name in _TO_PYTHON:
            source.warn()
            is_right = True
        elif name in ("bool", "is_nonzero") or (is_first and name in ("zero", "fill")):
            is_right = True
        elif name in _CARRYING:
            is_right, power = True, found[0].power
        else:
            is_right, power = self._summed(op, name, found) if found[0].power else _side_by_side(op, name, found)
        if not is_right and op.written():
            self._refuse(source)
        result = run(op)
        if not is_right and not op.written():
            if not tensors_in(result) or name in _FACTORIES:
                return result  # It asked only for a shape or the like.
            self._refuse(source)
        for each in found:
            each.is_used = True
        if power is not None:
            self._note(tensors_in(result), _Overcount(source, power))
        for x in op.written() if power is None else ():
            self._tensors.pop(_key(x), None)
        return result

    def _summed(self, op: Op, name: str, found: list[_Overcount]) -> tuple[bool, int | None]:
        """Whether `op` may take these sums, and the power of its result; None if that is as on one device."""
        operands, other = op.tensors(), op.get("other")
        is_small = type(other) in (int, float) and abs(other) <= _EPSILON
        is_vote = is_small or (name in ("eq", "ne") and type(other) in (int, float) and other == self.world.size)
        if name in _SCALE_FREE or (name in _COMPARISONS and is_vote):
            return True, None
        powers = [self._scaled.get(x, 0) if (overcount := self._of(x)) is None else overcount.power for x in operands]
        if name == "mul":
            return True, sum(powers) + self._power(op) or None
        if name in _DIVISIONS:
            return True, powers[0] - sum(powers[1:]) + self._power(op) or None
        if name in ("rtruediv", "rdiv", "reciprocal"):
            return True, -powers[0]
        is_linear = name in ("add", "sub") and (is_small or (len(operands) > 1 and len(set(powers)) == 1))
        return is_linear or name in ("sum", "mean", "neg"), found[0].power

    def _refuse(self, source: ModelCollective) -> None:
        if not (source.is_rooted and source.is_shared):
            raise RuntimeError(str(source))
        self._states[source] = _WRONG  # The other ranks hear of it as the call ends.

    def finish(self, result: Any) -> None:
        """Raise if overcounted values are returned, or if no rank was seen to use them. One rank alone may log them."""
        if not (states := self._states):
            return
        for _, overcount in self._tensors.values():
            states[overcount.source] = max(states[overcount.source], _RIGHT if overcount.is_used else _UNSEEN)
        states |= {overcount.source: _WRONG for overcount in map(self._of, leaves(result)) if overcount is not None}
        shared = [source for source in states if source.is_shared]
        rows = self.world.exchange([states[source] for source in shared], "the end of a call") if shared else []
        for source, theirs in zip(shared, zip(*rows, strict=False), strict=False):
            states[source] = _WRONG if _WRONG in theirs else min(theirs)
        if (wrong := next((source for source, state in states.items() if state != _RIGHT), None)) is not None:
            raise RuntimeError(str(wrong))


def _side_by_side(op: Op, name: str, found: list[_Overcount]) -> tuple[bool, int | None]:
    """`Overcounts._summed`, for gathered copies."""
    operands = op.tensors()
    if name in _REDUCTIONS and len(operands) == 1:
        dim = op.get("dim")
        dims = dim if isinstance(dim, (tuple, list)) else [dim or 0]
        if 0 not in dims and -operands[0].ndim not in dims:
            return True, 0
        return True, 1 if name == "sum" else None
    is_alone = all(not x.ndim for x in operands) or len(found) == len(operands)
    # Python's `sum` adds the parts of one gather, and starts from 0.
    if name == "add" and len(found) == len(operands) and len({overcount.source for overcount in found}) == 1:
        return True, int(len(operands) > 1 or op.get("other") == 0)
    return name in _POINTWISE and is_alone and not any(overcount.power for overcount in found), 0
