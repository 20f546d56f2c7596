"""Refuses lists that have an entry for each of a rank's samples under `batch="local"`, if `dims` does not name them.

Those are not joined, so the model would get the whole batch beside a list for part of it. Most such lists differ
between ranks, and the call's first exchange refuses them. The others cannot be told from a list of views or sizes
that is as long as the rank's batch by chance, so abreast watches what the model does.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from abreast._distributed.checks.operations import base_name, picked_rows
from abreast._distributed.world import World
from abreast._explain.report import user_line, warn_once
from abreast._ops.op import Op
from abreast._ops.operands import ATOMS
from abreast._split.arguments import Arguments
from abreast._split.partition import Partition
from abreast._split.tensor import Split
from abreast._state.batch_axis import MemberAxis, is_listed
from abreast._state.contents import container_parts
from abreast._state.tree import leaves

# How far to look into an argument. A container may hold itself.
_DEPTH = 3
REPAIR = (
    "Stack or pad a list that has an entry for each sample into tensors with a row for each, or have it joined: "
    "name its argument in dims, as 'samples'."
)


class SampleList:
    """Watches a call whose argument `name` may be such a list, and raises if the model goes through the samples."""

    def __init__(self, name: str, length: int, rows: Partition, dim: int) -> None:
        self.name, self.length, self.rows, self.dim = name, length, rows, dim
        # The single rows that each line of the model has picked.
        self._picked: dict[tuple[str, int], set[int]] = {}

    def error(self, evidence: str) -> ValueError:
        return ValueError(
            f"{self.name!r} is a list of {self.length} on each rank, and {evidence}, so it seems to have an entry for "
            f"each of the rank's samples. But with batch='local' the model sees all ranks' rows, and this list is not "
            f"joined. {REPAIR} If it is not such a list, pass a dict, or name it in dims: with the batch axis of its "
            "tensors, or None."
        )

    def see(self, op: Op) -> None:
        name = base_name(op)
        if name == "pad_sequence" and any(isinstance(x, Split) for x in op.tensors()):
            raise self.error("the model pads sequences to make a batch")
        if self.rows.rows.get(0) == self.length:
            entry = picked_rows(op, name, self.rows.total, self.dim)
            entry = range(self.rows.total)[entry] if isinstance(entry, slice) else entry
            if type(entry) is int or (isinstance(entry, range) and len(entry) == 1):
                self._picked.setdefault(user_line(), set()).add(entry[0] if isinstance(entry, range) else entry)
            elif entry is ... or (_is_list(entry) and len(entry) == self.length):
                raise self.error(f"the model picks rows with {op.name}")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context for the call. A loop over the list stops short of the batch, or fails at the list's end."""
        samples, evidence = set(range(self.length)), "the model goes through as many rows"
        try:
            yield
        except Exception as error:
            if any(picked - {self.length} == samples for picked in self._picked.values()):
                raise self.error(evidence) from error
            raise
        if samples in self._picked.values():
            raise self.error(evidence)


def _is_list(value: Any) -> bool:
    is_array = getattr(value, "ndim", 0) and hasattr(type(value), "__array_interface__")
    return isinstance(value, (list, range)) or type(value) is tuple or bool(is_array)


def _lists(value: Any, path: str, joined: Container[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The lists, plain tuples and arrays in an argument, outermost first, with their paths."""
    if id(value) in joined:
        return
    if isinstance(value, MemberAxis):  # The list in `each([a, b])` has an entry for each member, not for each sample.
        value = dict(enumerate(value[0])) if is_listed(value[0]) else value[0]
    if _is_list(value):
        yield path, value
    if depth < _DEPTH:
        for key, item in (container_parts(value) or {}).items():
            if type(item) not in ATOMS and not isinstance(item, Tensor):
                yield from _lists(item, f"{path}[{key!r}]", joined, depth + 1)


def check_arguments(
    arguments: Arguments, partitions: dict[int, Partition], rows: Partition, world: World, checked: set[str]
) -> SampleList | None:
    """Raise, warn or return a watcher, if an argument may be such a list. All ranks decide alike.

    `checked` has the paths of the lists that have been of another length than the rank's batch. It is updated.
    """
    if not any(True for value in (*arguments.args, *arguments.kwargs.values()) for _ in _lists(value, "", ())):
        return None
    given = set(map(id, (*arguments.args, *arguments.kwargs.values())))
    counts, found = set(world.counts(rows)), None
    joined = {id(each.new) for each in arguments.stand_ins if each.own is not None}
    for name, argument in arguments.by_name().items():
        for path, value in _lists(argument, name, joined):
            if value is argument and id(value) not in given:  # It is `*args`.
                continue
            own = [x for x in leaves(value) if id(x) in partitions]
            # If the list holds all tensors of the call, and they have one shape, they may be samples or views of one
            # batch.
            is_all = len(own) == len(partitions) == len(value) > 1 and len({(x.shape, x.dtype) for x in own}) == 1
            if counts != {len(value)}:
                checked.add(path)
            if path in checked and not is_all:
                continue
            if any(partitions[id(x)] is not rows for x in own):
                found = found or SampleList(path, len(value), rows, arguments.dim)
                continue
            are_tensors = bool(own) and all(isinstance(item, Tensor) for item in value)
            # Tensors of several shapes that all have the batch's length are feature maps, and not samples.
            if name in arguments.dims or (are_tensors and len({x.shape for x in own}) > 1):
                continue
            found = found or SampleList(path, len(value), rows, arguments.dim)
            if isinstance(value, list) and (is_all or not are_tensors):
                warn_once(
                    f"With batch='local' lists are never joined unless dims names them, and {path!r} may have an "
                    f"entry for each of the rank's samples. {REPAIR} If it is not such a list, name it in dims: with "
                    "the batch axis of its tensors, or None.",
                    category=UserWarning,
                )
    return found
