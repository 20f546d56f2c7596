"""Takes a rank's own part of a call's results under `batch="local"`: its rows, lengths and entries of lists."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.fingerprints import watch_result
from abreast._devices import send
from abreast._distributed.coincidences import layer_counts
from abreast._distributed.group import ranks_of
from abreast._distributed.local_rows import as_output
from abreast._distributed.padding import Padding
from abreast._distributed.paths import Path, find
from abreast._distributed.samples import is_list
from abreast._distributed.transform import RankTransform
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._split.partition import Partition
from abreast._split.pieces import PieceRunner
from abreast._split.tensor import Split
from abreast._state.objects import ResultMap
from abreast._state.tree import Pair, leaves

# The paths of results' lists are remembered. Keys such as file names would make ever more.
_MOST_PATHS = 1024


@dataclass
class OwnResults:
    """For one call, whose results go to `output`, and have `member_axes` axes that count members.

    `samples` says who has which entries of each joined list, and is None if the wrapper has never joined one.
    `list_lengths` has the first length of each list in the results, or None if it has ever had another length than the
    batch. It is updated.
    """

    transform: RankTransform
    member_axes: int
    output: torch.device
    padding: Padding
    samples: Sequence[Partition] | None
    list_lengths: dict[Path, int | None]

    def rows(self, tensor: Tensor) -> Tensor:
        """This rank's rows of a result, or all of one that has no batch axis."""
        transform = self.transform
        world, rows = transform.world, transform.rows
        group = ranks_of(world, transform.group.home)  # It has a piece for each rank, also after micro-batches.
        if isinstance(tensor, Split) and tensor.group.cuts_layers:  # It comes from a cut weight, and has no rows.
            tensor = tensor.full_tensor()
        if isinstance(tensor, Split) and tensor.axis is not None:
            axis, partition = tensor.axis, tensor.group.by_rank(tensor.partition)
            piece = tensor.group.own_piece(tensor.pieces, axis, tensor.partition)
            if len(tensor.pieces) > 1 and tensor.aliases is not None:  # On one device, a write would reach others.
                watch_result(piece)
            if rows is not None and partition is not rows and partition.rows == rows.rows:  # They were reordered.
                (piece,) = PieceRunner(Op(self.rows, (), {}), group, rows).cut(tensor, axis)
                partition = rows
        else:
            whole = tensor.full_tensor() if isinstance(tensor, Split) else tensor
            axis = transform.dim if transform.dim < 0 else transform.dim + self.member_axes
            has_rows = rows is not None and -whole.ndim <= axis < whole.ndim and whole.shape[axis] == rows.total
            if rows is None or not has_rows or not transform.has_gathered or (whole.is_leaf and whole.requires_grad):
                return whole if whole.is_leaf else group.shared(whole, None)
            warn_once(
                f"A result of shape {tuple(whole.shape)} was computed whole on every rank. As it has the batch's size "
                f"on dim {axis}, each rank gets its own rows of it. With gather=False it would come back whole."
            )
            (piece,) = group.scatter(whole, axis := axis % whole.ndim, partition := rows, None)
        is_uneven = False
        if rows is not None:
            piece, is_uneven = self.padding.cut(piece, axis, partition, rows, world.rank)
        if transform.group.staged:  # The hooks must be on the very tensor that the caller gets.
            piece = send(piece, self.output)
        return as_output(piece, world, is_uneven or len(set(world.counts(partition))) > 1)

    def lists(self, values: dict[str, Any], given: Container[int]) -> list[Pair]:
        """Each list in `values` that has an entry for each sample, with this rank's entries. It skips those `given`."""
        rows = self.transform.rows
        if rows is None or not rows.total:
            return []
        partitions = {each.total: each for each in (rows, *(self.samples or ())) if each.total}

        def is_wanted(path: Path, value: Any) -> bool:
            if not is_list(value) or id(value) in given:
                return id(value) in given and is_list(value)
            key = (self.padding.kind, *path)
            first = self.list_lengths.get(key, len(value)) if len(value) in partitions else None
            if key in self.list_lengths or len(self.list_lengths) < _MOST_PATHS:
                self.list_lengths[key] = first
            return first is not None and self._are_samples(value, rows, has_varied=first != len(value))

        found = {id(value): value for _, value in find(values, is_wanted) if id(value) not in given}
        return [(value, self._own_entries(value, partitions[len(value)])) for value in found.values()]

    def _are_samples(self, entries: Sequence[Any], rows: Partition, *, has_varied: bool) -> bool:
        """Whether a list that is as long as the batch is to be cut. One with an entry for each layer may be as long."""
        if type(entries) is tuple and not all(isinstance(x, (str, dict)) for x in entries):
            return False
        if all(any(_has_rows(x, rows) for x in leaves(entry, ResultMap)) for entry in entries):
            return False
        if self.samples is None:
            if self.transform.has_gathered:
                warn_once(
                    "A result is a list as long as the whole batch, and every rank gets all of it. To get the rank's "
                    "own entries, pass a list with an entry for each sample too, and name that in dims.",
                    category=UserWarning,
                )
            return False
        are_scalars = all(isinstance(x, float) or (isinstance(x, Tensor) and not x.ndim) for x in entries)
        if not has_varied and (are_scalars or self._may_be_layers(entries)):
            warn_once(
                f"A result is a list{' of scalars' * are_scalars} as long as the whole batch, so each rank gets its "
                "own entries of it. If they are not one for each sample, but for each layer, say, return a tuple of "
                "tensors or a dict.",
                category=UserWarning,
            )
        return True

    def _may_be_layers(self, entries: Sequence[Any]) -> bool:
        """Whether the model has as many layers, or the entries have whole tensors that no single row has gone into."""
        are_whole = any(not isinstance(x, Split) or x.axis is None for x in leaves(entries, ResultMap))
        return (are_whole and not self.transform.has_gathered) or len(entries) in layer_counts(self.padding.model)

    def _own_entries(self, entries: Sequence[Any], partition: Partition) -> Sequence[Any]:
        """All entries' tensors pass through one node, so that every rank's backward makes the same collectives."""
        group = ranks_of(world := self.transform.world, self.transform.group.home)
        owned = [[x for x, slot in zip(entries, partition.owners, strict=True) if slot == r] for r in range(world.size)]
        new: dict[int, Tensor] = {}
        by_dtype = defaultdict[torch.dtype, list[tuple[int, Tensor]]](list)
        for rank, own in enumerate(owned):
            for x in leaves(own, ResultMap):
                if isinstance(x, Split) and id(x) not in new:
                    new[id(x)] = x.full_tensor()
                if _torch.has_history(new.get(id(x), x)):
                    by_dtype[x.dtype].append((rank, x))
        pieces: dict[int, Tensor] = {}
        for found in by_dtype.values():
            mine = [x for rank, x in found if rank == world.rank]
            with recording():
                flat = torch.cat([new.get(id(x), x).to(group.home).reshape(-1) for _, x in found])
                (piece,) = group.scatter(flat, 0, Partition.of((rank, x.numel()) for rank, x in found), None)
                piece = as_output(piece, world, len(set(world.counts(partition))) > 1)
                parts = piece.split([x.numel() for x in mine]) if mine else ()
                pieces |= {id(x): part.reshape(x.shape).clone() for x, part in zip(mine, parts, strict=True)}
        new |= pieces
        return type(entries)(ResultMap(lambda x: new.get(id(x), x))(owned[world.rank]))  # type: ignore[call-arg]


def _has_rows(x: Tensor, rows: Partition) -> bool:
    """Whether `x` has something of each of the batch's rows."""
    if not isinstance(x, Split) or x.axis is None or x.group.cuts_layers:
        return False
    return x.group.by_rank(x.partition).slots == rows.slots and x.partition.total % rows.total == 0
