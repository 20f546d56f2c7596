"""Refuses lists that have an entry for each of a rank's samples, under `batch="local"`.

Lists are never joined, so the model would get the whole batch beside a list for part of it. Most such lists differ
between ranks, and the call's first exchange refuses them. The others look like a list of views, or of sizes, that is
as long as the rank's batch by chance. They show by what the model does.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from abreast._core.op import Op
from abreast._core.report import warn_once
from abreast._core.tree import ATOMS, entries, leaves
from abreast._distributed.lookups import axes_of
from abreast._distributed.places import Run, verb
from abreast._split.arguments import Arguments, by_name
from abreast._split.partition import Partition
from abreast._split.tensor import Split

REPAIR = (
    "Stack or pad a list that has an entry for each sample into tensors with a row for each, or pass every rank the "
    "whole batch with batch='whole'."
)
# The position of `dim` among the arguments.
_CUTTING = {"select": 1, "narrow": 1, "unbind": 1, "split": 2, "chunk": 2, "tensor_split": 2}


class Suspect:
    """Watches a call whose argument `name` may be such a list, and raises if the model goes through the samples."""

    def __init__(self, name: str, length: int, rows: Partition, dim: int) -> None:
        self.name, self.length, self.rows, self.dim = name, length, rows, dim

    def error(self, evidence: str) -> ValueError:
        return ValueError(
            f"{self.name!r} is a list of {self.length} on each rank, and {evidence}, so it seems to have an entry for "
            f"each of the rank's samples. But with batch='local' the model sees all ranks' rows, and lists are never "
            f"joined. {REPAIR}"
        )

    def follow(self, op: Op, run: Run) -> Any:
        name = verb(op)
        if name == "pad_sequence" and any(isinstance(x, Split) for x in op.tensors()):
            raise self.error("the model pads sequences to make a batch")
        if self.rows.rows.get(0) == self.length and self._takes_a_row(op, name):
            raise self.error(f"the model picks rows with {op.name}")
        return run(op)

    def _takes_a_row(self, op: Op, name: str) -> bool:
        if (name not in _CUTTING and name not in ("getitem", "setitem")) or not op.args:
            return False
        x = op.args[0]
        axis = x.axis if isinstance(x, Split) else self.dim if type(x) is Tensor else None
        if axis is None or not -x.ndim <= axis < x.ndim or x.shape[axis] != self.rows.total:
            return False
        if name in _CUTTING:
            return op.arg(_CUTTING[name], "dim", 0) in (axis % x.ndim, axis % x.ndim - x.ndim)
        entry: Any = next((entry for at, entry in axes_of(x, op.args[1]) if at == axis % x.ndim), None)
        if isinstance(entry, slice):
            return len(range(self.rows.total)[entry]) in (1, self.length)
        is_list = isinstance(entry, (list, tuple)) or (not isinstance(entry, Tensor) and getattr(entry, "ndim", 0) > 0)
        return len(entry) == self.length if is_list else type(entry) is int


def _lists(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The lists, plain tuples and arrays in an argument, outermost first, with their paths."""
    is_array = getattr(value, "ndim", 0) and hasattr(type(value), "__array_interface__")
    if isinstance(value, list) or type(value) is tuple or is_array:
        yield path, value
    if path.count("[") < 3:  # A container may hold itself.
        for key, item in enumerate(value) if isinstance(value, tuple) else entries(value):
            if type(item) not in ATOMS and not isinstance(item, Tensor):
                yield from _lists(item, f"{path}[{key!r}]")


def suspect(
    arguments: Arguments, partitions: dict[int, Partition], rows: Partition, ranks: int, cleared: set[str]
) -> Suspect | None:
    """Raise, warn or return a watcher, if an argument may be such a list. All ranks decide alike.

    `cleared` has the paths of the lists that have been of another length than the rank's batch. It is updated.
    """
    if not any(True for value in (*arguments.args, *arguments.kwargs.values()) for _ in _lists(value, "")):
        return None
    given = set(map(id, (*arguments.args, *arguments.kwargs.values())))
    counts, found = {rows.rows.get(rank, 0) for rank in range(ranks)}, None
    for name, argument in by_name(arguments.function, arguments.args, arguments.kwargs).items():
        for path, value in _lists(argument, name):
            if value is argument and id(value) not in given:  # It is `*args`.
                continue
            own = [x for x in leaves(value) if id(x) in partitions]
            is_named = any(id(x) in arguments.named for x in own)
            # With no other rows to go by, samples of one shape cannot be told from views of one batch.
            is_all = len(own) == len(partitions) == len(value) > 1 and not is_named
            is_all = is_all and len({(x.shape, x.dtype) for x in own}) == 1
            if counts != {len(value)}:
                cleared.add(path)
            if path in cleared and not is_all:
                continue
            found = found or Suspect(path, len(value), rows, arguments.dim)
            if any(partitions[id(x)] is not rows for x in own):
                raise Suspect(path, len(value), rows, 0).error("its tensors are not as long as the batch")
            is_unclear = is_all or not (is_named or (own and isinstance(value[0], Tensor)))
            if is_unclear and isinstance(value, list):
                warn_once(
                    f"With batch='local' lists are never joined, and {path!r} may have an entry for each of the "
                    f"rank's samples. {REPAIR} If each of its tensors is a batch, name their axis in dims. If the "
                    "ranks share its values, pass a tuple.",
                    category=UserWarning,
                )
    return found
