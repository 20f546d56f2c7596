"""Finds indices that count from a rank's own first row, under `batch="local"`.

The model sees the joined batch, in which every rank's index 0 means the first row of rank 0. Class labels, token ids
and indices that count through the whole batch are integers too, and are right. So integer arguments are followed
through the model, and checked where they pick or pool rows.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast._dispatch.stack import no_modes
from abreast._distributed.checks.index_values import Origin, check_lookup, check_masks, error_if_local
from abreast._distributed.checks.operations import MOVES, base_name, lookups, picked_rows
from abreast._distributed.regions import Run, Watching
from abreast._explain.report import user_line
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.backward import PassiveTransform
from abreast._split.partition import Partition
from abreast._split.tensor import Split, is_scattered
from abreast._state.tree import leaves

_ARITHMETIC = frozenset("add sub mul div truediv floordiv floor_divide mod remainder fmod floor round abs".split())
# Values cannot be followed into Python, nor through `argsort` or `diff`. Taking one element counts as reading it.
_READING, _LOSING = ("tolist", "numpy", "array"), ("argsort", "diff")
# The first result of these holds the values of their operand.
_ORDERING = frozenset({"sort", "unique", "unique_consecutive"})
# These take values from their first operand alone. The other operands only give positions, a shape or a dtype.
_FIRST_ONLY = frozenset(
    """
    getitem index_select masked_select masked_fill gather take_along_dim repeat_interleave
    to type_as view_as reshape_as expand_as
    """.split()
)


class _PassiveWithIndices(PassiveTransform):
    def shelled(self, op: Op) -> Any:
        return follow(op, self.run_rule)


class SplitIndices(Split):
    """A split tensor that has an origin. Torch calls a subclass first, so it is checked outside a call too."""

    idle = _PassiveWithIndices
    origin: Origin | None = None

    def rebuilder(self) -> Callable[[Sequence[Tensor]], Any]:
        build, origin = super().rebuilder(), self.origin
        return lambda pieces: set_origin(build(pieces), origin)


#: The origins of plain tensors.
_plain_origins = WeakIdKeyDictionary()


def are_integers(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def origin_of(tensor: Any) -> Origin | None:
    if isinstance(tensor, Split):
        return tensor.origin if isinstance(tensor, SplitIndices) else None
    return _plain_origins.get(tensor) if isinstance(tensor, Tensor) else None


def set_origin(tensor: Tensor, origin: Origin | None) -> Tensor:
    if type(tensor) is SplitIndices or (type(tensor) is Split and origin is not None):
        tensor.__class__, vars(tensor)["origin"] = SplitIndices, origin
    elif origin is None:
        _plain_origins.pop(tensor, None)
    elif type(tensor) is Tensor:
        _plain_origins[tensor] = origin
    return tensor


def may_have_plain_indices(op: Op) -> bool:
    """Whether `op` could have an operand with an origin, though torch has found no `SplitIndices` among them."""
    return op.func in (torch.sparse_coo_tensor, torch.tensor) or len(_plain_origins) > 0


def follow(op: Op, run: Run, has_gathered: bool | None = None, in_python: PythonIndices | None = None) -> Any:
    """Run `op`, having checked the indices that it looks rows up by. Its results inherit their origin.

    `has_gathered` says whether the call has gathered rows, and is None outside a call.
    """
    operands, name = op.tensors(), base_name(op)
    if not any(map(origin_of, operands)):
        return run(op)
    with no_modes():
        for lookup in lookups(op.respelled() if op.kwargs else op, name):
            if (origin := origin_of(lookup.indices)) is not None:
                check_lookup(op.name, lookup, origin, may_have_gathered=has_gathered is not False)
    origin, first = _inherited(name, operands), origin_of(operands[0])
    makes_masks = name in ("one_hot", "bincount") or (name == "eq" and _is_one(op.get("other")))
    if first is not None and makes_masks and has_gathered is not None:
        check_masks(op.name, operands[0], first)
    result = run(op)
    takes_one = name in ("getitem", "select", "unbind") and any(not y.ndim for y in tensors_in(result)[:1])
    if first is not None and is_scattered(operands[0]):
        if takes_one or name in ("max", "amax") or name in _ORDERING:
            first.counted.append(op.name)
        if name in _LOSING or (in_python is None and (takes_one or name in _READING)):
            if (error := error_if_local(op.name, first)) is not None:  # Nothing would see these values pick rows.
                raise error
        elif in_python is not None and (takes_one or name in _READING):
            in_python.error = in_python.error or error_if_local(op.name, first)
    for y in tensors_in(result)[: 1 if name in _ORDERING else None]:
        if origin is not None and y.dtype != torch.bool:
            set_origin(y, origin)
        elif name in _ARITHMETIC:  # Perhaps in place.
            set_origin(y, None)
    return result


def _is_one(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Tensor) and not value.ndim)


def _inherited(name: str, operands: list[Tensor]) -> Origin | None:
    if name in MOVES or name in _ORDERING or name in ("minimum", "maximum", "tensor"):
        return next(filter(None, map(origin_of, operands[:1] if name in _FIRST_ONLY else operands)), None)
    if name not in _ARITHMETIC or (origin := origin_of(operands[0])) is None:
        return None
    # Combined with other integers or rows, it loses its origin: `arange(B) * T + lengths` is right as it is.
    if any(isinstance(x, Split) or (x.ndim and not x.is_floating_point()) or x.requires_grad for x in operands[1:]):
        return None
    return replace(origin, passed=None)


def run_opaque(op: Op, whole: Op) -> Any:
    """Run `whole`, which is a Function or scripted `op` on the gathered operands, and follow indices into it."""
    operands = leaves((op.args, op.kwargs))
    for operand, plain in zip(operands, leaves((whole.args, whole.kwargs)), strict=False):
        if (origin := origin_of(operand)) is not None:
            set_origin(plain, origin)
    # The Function gets copies of these. If its closure used the originals, their gradients would be lost.
    copied = {id(x) for x in operands if isinstance(x, Split) and x.requires_grad}

    def see(inner: Op, run: Run) -> Any:
        if any(id(x) in copied for x in inner.tensors()):
            _refuse_closure()
        return follow(inner, run)

    with Watching(see):
        result = whole.run()
    if any(isinstance(y, Split) for y in leaves(result)):
        _refuse_closure()
    return result


def _refuse_closure() -> NoReturn:
    raise RuntimeError(
        "Under torchrun, abreast cannot run an autograd Function that reaches the batch's rows through a closure or an "
        "attribute. Pass that tensor through abreast.gather first, and use the result in both places."
    )


class PythonIndices:
    """Holds the `error` for an argument that looks like a rank's own indices, once Python has read its values.

    Labels may be a permutation by chance, but they are only logged, compared, or paired with the rows in order. So the
    error waits until the model picks rows in some other way. The call's batch has `rows` on `dim`.
    """

    def __init__(self, rows: Partition, dim: int) -> None:
        self.rows, self.dim = rows, dim
        self.error: Exception | None = None
        # Whether the model has made a Python list of the rows. Indexing that list cannot be checked.
        self._is_listed = False
        # How often each line has picked each single row.
        self._picked: defaultdict[tuple[str, int], Counter[int]] = defaultdict(Counter)

    def see(self, op: Op) -> None:
        """Operations on the integer arguments themselves pick no rows."""
        if (self.error is None and op.name != "unbind") or not op.args or origin_of(op.args[0]) is not None:
            return
        name = base_name(op)
        picked = picked_rows(op, name, self.rows.total, self.dim)
        if self.error is None:
            self._is_listed |= picked is not None
            return
        if type(picked) is int:
            self._picked[user_line()][picked] += 1
        elif picked is not None and not isinstance(picked, Tensor):
            raise self.error
        for lookup in lookups(op, name):
            if lookup.size == self.rows.total and lookup.indices.ndim and lookup.indices.numel():
                with no_modes():
                    if lookup.indices.max() < max(self.rows.rows.values()):
                        raise self.error

    def finish(self) -> None:
        """Raise the error, unless the model picked every row equally often, as a loop over the batch does."""
        rows = range(self.rows.total)
        uneven = (len(counts) > 1 and len({counts[row] for row in rows}) > 1 for counts in self._picked.values())
        if self.error is not None and (self._is_listed or any(uneven)):
            raise self.error
