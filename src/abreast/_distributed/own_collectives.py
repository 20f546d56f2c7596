"""Refuses those of the model's own collectives that would count the batch once for each rank.

Inside a call every tensor stands for the whole batch, so all ranks put the same values in. A broadcast or a maximum
then changes nothing, and values that differ between ranks are not the batch's. A sum or a gather repeats the batch,
which is right only if the model goes on to take the mean. So their results are followed until it does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast._core import private
from abreast._core.op import Op
from abreast._core.report import user_line, warn_once
from abreast._core.shell import Shell
from abreast._core.tree import leaves, tensors_in
from abreast._distributed import places
from abreast._distributed.digests import checksums, digest, outline
from abreast._distributed.places import MOVES, Run, verb
from abreast._distributed.world import World, current_world

# ProcessGroup's methods, by the names that users know. All but the reductions take their outputs first.
_METHODS = {
    "all_reduce": "allreduce allreduce_coalesced",
    "reduce": "reduce",
    "all_gather": "allgather _allgather_base all_gather_single allgather_coalesced all_gather_single_coalesced "
    "allgather_into_tensor_coalesced",
    "gather": "gather",
    "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_single reduce_scatter_single_coalesced "
    "reduce_scatter_tensor_coalesced",
    "all_to_all": "alltoall alltoall_base all_to_all_single",
}
_NAMES = {method: name for name, methods in _METHODS.items() for method in methods.split()}
_IDEMPOTENT = ("MAX", "MIN", "AVG", "BAND", "BOR")
_DIVISIONS = frozenset("div divide true_divide truediv floor_divide floordiv".split())
_CARRYING = MOVES | {"wait_tensor", "wrap_tensor_autograd", "view_as_real", "view_as_complex"}
_MEANS = frozenset("mean max min amax amin median".split())
_TO_PYTHON = frozenset("item tolist numpy array __int__ __float__ __index__".split())
# The repeats do not matter to these, nor to a comparison with 0.
_TRUTHS = frozenset("bool any all is_nonzero isfinite isnan isinf argmax argmin".split())
_COMPARISONS = frozenset("gt ge lt le eq ne".split())
_EPSILON = 1e-3


def _message(name: str, where: tuple[str, int]) -> str:
    return (
        f"{name}, at {where[0]}:{where[1]}, counts the batch once for each rank: under abreast.DataParallel, the "
        "model's tensors stand for all ranks' rows already. Remove the collective, and any division by the world size, "
        "as for one process. For a metric, make it a submodule or pass it sync_on_compute=False."
    )


@dataclass
class _Repeat:
    """Values that hold the batch once for each rank: side by side, or else summed."""

    name: str
    where: tuple[str, int]
    is_sum: bool
    is_used: bool = False

    def error(self) -> RuntimeError:
        return RuntimeError(_message(self.name, self.where))


class Repeats:
    """The results of one call's own collectives. `batch` is its number of rows, if known."""

    def __init__(self, world: World, batch: int | None) -> None:
        self.world, self.batch = world, batch
        # By storage. Each keeps its tensor, so that no other takes its place.
        self._repeats: dict[int, tuple[Tensor, _Repeat]] = {}
        # The whole tensors that have just been divided by the number of ranks, so that their sum is a mean.
        self._divided = WeakIdKeyDictionary()

    def note(self, tensors: list[Tensor], repeat: _Repeat) -> None:
        self._repeats |= {private.storage_id(x): (x, repeat) for x in tensors}

    def collected(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if name == "all_gather" or not all(x in self._divided for x in inputs):
            self.note(outputs, _Repeat(name, user_line(), is_sum=name == "all_reduce"))

    def _of(self, value: Any) -> _Repeat | None:
        is_plain = isinstance(value, Tensor) and not isinstance(value, Shell)
        return self._repeats.get(private.storage_id(value), (None, None))[1] if is_plain else None

    def follow(self, op: Op, run: Run) -> Any:
        if (functional := functional_name(op)) is not None:
            is_repeat = _is_repeat(self.world, functional, op.tensors(), None)
            result = run(op)
            if is_repeat:
                self.collected(functional, op.tensors(), tensors_in(result))
            return result
        if self._repeats and (repeats := list(filter(None, map(self._of, op.tensors())))):
            return self._use(op, run, repeats)
        result = run(op)
        if type(result) is Tensor and op.args:
            is_moved = len(self._divided) and type(op.args[0]) is Tensor and op.args[0] in self._divided
            if (is_moved and verb(op) in MOVES) or self._takes_mean(op):
                self._divided[result] = True
        return result

    def _takes_mean(self, op: Op) -> bool:
        """Whether `op` divides by the number of ranks, or by that times the batch's rows."""
        number, size = op.arg(1, "other"), self.world.size
        if type(number) not in (int, float) or not number or ((name := verb(op)) != "mul" and name not in _DIVISIONS):
            return False
        divisor = round(1 / number if name == "mul" else number, 6)
        return divisor == size or (bool(self.batch) and divisor > 0 and divisor % (size * (self.batch or 1)) == 0)

    def _use(self, op: Op, run: Run, repeats: list[_Repeat]) -> Any:
        name, operands, other, repeat = verb(op), op.tensors(), op.arg(1, "other"), repeats[0]
        is_first, are_all = self._of(operands[0]) is not None, len(repeats) == len(operands)
        is_small = type(other) in (int, float) and abs(other) <= _EPSILON
        is_ratio = name in _DIVISIONS and len(repeats) == 2
        is_mean = (is_ratio or self._takes_mean(op)) if repeat.is_sum else name in _MEANS
        if is_mean or name in _TRUTHS or (name in _COMPARISONS and is_small) or (is_first and name in ("zero", "fill")):
            after = None
        elif name in _TO_PYTHON or op.name in _TO_PYTHON:
            warn_once(
                f"Unless it is divided by the world size, {_message(repeat.name, repeat.where)}", None, UserWarning
            )
            after = None
        elif any(isinstance(x, Shell) for x in operands) and name in _CARRYING | {"mul", *_DIVISIONS}:
            raise repeat.error()
        elif name in _CARRYING or (len(repeats) == 1 and (name == "mul" or (name in _DIVISIONS and is_first))):
            after = replace(repeat, is_used=False)
        elif name == "sum" or (name in ("add", "sub") and ((are_all and len(operands) > 1) or is_small)):
            after = replace(repeat, is_sum=True, is_used=False)
        elif op.written() or (tensors_in(result := run(op)) and not name.endswith("_like") and "new" not in name):
            raise repeat.error()
        else:
            return result  # It asked only for a shape or the like.
        for each in repeats:
            each.is_used = True
        result = run(op)
        if after is not None:
            self.note(tensors_in(result), after)
        for x in op.written() if after is None else ():
            self._repeats.pop(private.storage_id(x), None)
        return result

    def finish(self, result: Any) -> None:
        """Raise if repeated values are returned, or have been left where they were not seen again."""
        if self._repeats:
            unused = (repeat for _, repeat in self._repeats.values() if not repeat.is_used)
            if (repeat := next(filter(None, map(self._of, leaves(result))), None) or next(unused, None)) is not None:
                raise repeat.error()


def functional_name(op: Op) -> str | None:
    """The kind of `op`, if it is a functional collective that could repeat the batch."""
    if (name := private.functional_collective(op.func)) is None:
        return None
    if any(isinstance(argument, str) and argument.upper() in _IDEMPOTENT for argument in op.args):
        return None
    return next((kind for kind in _METHODS if name.startswith(kind) and kind != "reduce"), None)


def refuse(name: str) -> None:
    raise RuntimeError(_message(name, user_line()))


def _is_repeat(world: World, name: str, inputs: list[Tensor], group: Any) -> bool:
    """Whether all ranks put the same in. Raises if so, unless the result can be followed."""
    objects = private.objects_in_flight()
    if all(isinstance(each, (str, bool, type(None))) for each in objects) and objects:
        return False
    if any(isinstance(x, Shell) for x in leaves(objects or inputs)):
        refuse(name + "_object" * bool(objects))
    if group is None or group.size() == world.size:  # Else some ranks are not here to be asked.
        with private.no_modes():
            mine = digest(outline(objects or inputs, lambda x: f"{x.shape}{checksums([x])}"))
        if len({row[0] for row in world.exchange([mine], f"the model's own {name}")}) > 1:
            return False
    if objects or name not in ("all_reduce", "all_gather") or places.innermost() is places.GATHERED:
        refuse(name + "_object" * bool(objects))
    return True


def _gate(method: str, run: Callable[[], Any], group: Any, arguments: tuple[Any, ...]) -> Any:
    world, name = current_world(), _NAMES[method]
    if world is None or any(group is own for own in (world.rows, world.gradients, world.host)) or group.size() < 2:
        return run()
    place = places.innermost()
    if place is None or place is places.PIECES or private.backward_task() >= 0:
        return run()
    reduces = name in ("all_reduce", "reduce")
    operation = getattr(arguments[-1], "reduceOp", arguments[-1])
    if (
        reduces
        and isinstance(operation, dist.ReduceOp)
        and any(operation == getattr(dist.ReduceOp, x) for x in _IDEMPOTENT)
    ):
        return run()
    inputs = tensors_in(arguments[0 if reduces else 1])
    if _is_repeat(world, name, inputs, group):
        place.collected(name, inputs, tensors_in(arguments[0]))
    return run()


@cache
def install() -> None:
    private.reroute_collectives(list(_NAMES), _gate)
