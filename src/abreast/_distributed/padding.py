"""`pad=`: brings the ranks' tensors to one length as a call begins, and gives each rank's results its own length again.

A length reaches a result as a Python int, so only its value tells which axis has it. An axis has an argument's length
if it has had that size in every call. Until that has been seen of two sizes, it may be chance, so it warns if the
size could have come from elsewhere.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.shell import Shell
from abreast._distributed.coincidences import MadeSizes, table_sizes, widths
from abreast._distributed.paths import Path, find, text_of
from abreast._explain.report import warn_once
from abreast._split.arguments import Arguments, StandIn
from abreast._split.partition import Partition

Fills = dict[str, float]
_REPAIR = "Take the loss inside the model, or pass gather=False and join the labels with abreast.split(..., pad=)."


def check_pad(pad: Mapping[str, float] | None) -> Fills:
    if pad is not None and not (
        isinstance(pad, Mapping) and all(isinstance(n, str) and isinstance(x, (int, float)) for n, x in pad.items())
    ):
        raise TypeError(f"pad maps names to the number to pad with, as in {{'labels': -100}}, but got {pad!r}.")
    return dict(pad or {})


def fill_for(path: Path, fills: Fills) -> float | None:
    """The innermost name decides."""
    return next((fills[key] for key in reversed(path) if isinstance(key, str) and key in fills), None)


def resized(x: Tensor, sizes: Mapping[int, int], fill: float = 0) -> Tensor:
    """A copy of `x` with these `sizes` on its axes, cut or filled at their ends. It is `x` if it has them already."""
    for axis, size in sizes.items():
        if size != x.shape[axis]:
            more = x.new_full((*x.shape[:axis], max(size - x.shape[axis], 0), *x.shape[axis + 1 :]), fill)
            x = torch.cat([x.narrow(axis, 0, min(size, x.shape[axis])), more], axis)
    return x


def _warn_if_padded_in_front(path: Path, x: Tensor, axis: int, fill: float) -> None:
    """A negative fill, as of labels, also masks a prompt. Tokens and attention masks show the side of the padding."""
    if x.ndim == 2 and x.numel() and not x.is_floating_point() and fill >= 0:
        first, last = (x.select(1 - axis, end) == fill for end in (0, -1))
        if first.any() and not first.all() and not last.any():
            warn_once(
                f"{text_of(path)!r} seems to be padded on the left, but pad= adds to its right, which changes what "
                "the model generates. Pad it to one length on all ranks, or call the wrapper's .module.",
                category=UserWarning,
            )


class _Length(NamedTuple):
    """An axis of a padded argument. `offset` counts from its batch axis, and `sizes` has each rank's own."""

    path: Path
    offset: int
    longest: int
    sizes: tuple[int, ...]


@dataclass
class _Axis:
    """What the calls so far have shown of one axis of a result."""

    #: The paths and offsets of the lengths that it has always had.
    sources: set[tuple[Path, int]]
    first_size: int
    has_varied: bool = False
    was_cut: bool = False
    #: Whether an operation of the model has made an axis of `first_size` anew.
    was_made: bool = False


@dataclass
class Padding:
    """The padding of one call. `known` lasts from call to call, and `kind` tells apart calls with other results."""

    fills: Fills
    model: nn.Module = field(default_factory=nn.Module)
    known: dict[Any, _Axis] = field(default_factory=dict)
    kind: Any = None
    #: Whether this is one of the first calls of its kind, in which a check may wait for the device.
    is_early: bool = False

    def __post_init__(self) -> None:
        #: By the id of each tensor that may be padded: its path, itself, and its batch axis.
        self.tensors: dict[int, tuple[Path, Tensor, int]] = {}
        self._lengths: list[_Length] = []
        self._sizes: dict[int, dict[int, int]] = {}
        self._copies: list[tuple[Tensor, Tensor, int]] = []
        self._other_sizes: set[int] = set()
        self._results = 0
        self._made = MadeSizes(set(), 0)

    def choose(self, arguments: Arguments) -> dict[Path, StandIn]:
        """Find the tensors to pad. Returns an alias for each that is passed again with another fill, as labels are."""
        first: dict[int, float | None] = {}
        aliases = {}
        for path, x in find(arguments.by_name(), lambda _, value: isinstance(value, Tensor)) if self.fills else ():
            axis, fill = arguments.axis(x), fill_for(path, self.fills)
            if axis is None or isinstance(x, Shell):
                self._other_sizes.update(x.shape if axis is None else ())
                continue
            if first.setdefault(id(x), fill) != fill:
                aliases[path] = StandIn(x, x := x.view_as(x))
            if fill is None:
                self._other_sizes.update(x.shape[:axis], x.shape[axis + 1 :])
            else:
                self.tensors.setdefault(id(x), (path, x, axis))
        self.tensors = dict(sorted(self.tensors.items(), key=lambda item: text_of(item[1][0])))
        return aliases

    def shapes(self) -> list[int]:
        return [size for _, x, _ in self.tensors.values() for size in x.shape]

    def learn(self, columns: Iterable[Sequence[int]]) -> None:
        """`columns` has every rank's value of each of `shapes`. A rank with no rows has no say in the joined length."""
        columns = iter(columns)
        for key, (path, x, batch_axis) in self.tensors.items():
            shapes, self._sizes[key] = list(islice(columns, x.ndim)), {}
            for axis, sizes in enumerate(shapes):
                if axis != batch_axis:
                    longest = max([n for n, rows in zip(sizes, shapes[batch_axis], strict=True) if rows] or sizes)
                    self._sizes[key][axis] = longest
                    self._lengths.append(_Length(path, axis - batch_axis, longest, tuple(sizes)))

    def pad(self, arguments: Arguments, device: torch.device) -> None:
        """Make the tensors `ready`, on `device` and at the joined length."""
        for key, (path, x, axis) in self.tensors.items():
            own, fill = arguments.move(x, device), fill_for(path, self.fills) or 0
            with torch.inference_mode(False), torch.set_grad_enabled(_torch.has_history(own)):  # So that writes count.
                copy = arguments.ready[key] = resized(own, self._sizes[key], fill)
            if copy is not own:
                self._copies.append((x, copy, _torch.version(copy)))
                if self.is_early:
                    _warn_if_padded_in_front(path, x, axis, fill)

    def watcher(self, rows: Partition | None) -> MadeSizes | None:
        """What is to see the call's operations, if anything."""
        if not self.is_early or not self._lengths or rows is None or not rows.total:
            return None
        self._made = MadeSizes({each.longest for each in self._lengths} - {0}, rows.total)
        return self._made

    def hand_back(self) -> None:
        """Carry the model's writes over to the caller's tensors."""
        for x, copy, version in self._copies:
            if _torch.version(copy) != version and copy.ndim == x.ndim:
                x.copy_(resized(copy, dict(enumerate(x.shape))))

    def cut(self, piece: Tensor, axis: int, partition: Partition, rows: Partition, rank: int) -> tuple[Tensor, bool]:
        """This rank's `piece` of a result at its own lengths, and whether those differ between ranks."""
        if not self._lengths or not rows.total:
            return piece, False
        self._results += 1
        each = partition.total // rows.total
        # The batch may have been flattened with a length, which then comes after it or before it.
        is_after = each > 1 and partition is rows.stretched(each)
        is_before = each > 1 and not is_after and partition is rows.repeated(each)
        if is_after or is_before:
            count = rows.rows.get(rank, 0)
            piece = piece.unflatten(axis, (count, each) if is_after else (each, count))
        offsets = {at: at - axis - is_before for at in range(piece.ndim)}
        found = {at: sizes for at, by in offsets.items() if by and (sizes := self._sizes_of(piece.shape, at, by))}
        piece = resized(piece, {at: sizes[rank] for at, sizes in found.items()})
        return piece.flatten(axis, axis + 1) if is_after or is_before else piece, bool(found)

    def _sizes_of(self, shape: Sequence[int], axis: int, offset: int) -> tuple[int, ...] | None:
        """Each rank's own size for this axis of a result, if they differ."""
        size, what = shape[axis], f"axis {axis} of a result with {len(shape)} axes"
        sources = {each[:2] for each in self._lengths if each.longest == size}
        key = self.kind, tuple(each[:2] for each in self._lengths), self._results, len(shape), offset
        seen = self.known.setdefault(key, _Axis(sources, size))
        seen.sources &= sources
        seen.has_varied |= size != seen.first_size
        seen.was_made |= size in self._made.found
        if not seen.sources and seen.was_cut and not seen.has_varied:
            warn_once(
                f"In earlier calls abreast took {what} for a padded length, and cut it to each rank's own. But it is "
                f"always {size} long, so those results were wrong. {_REPAIR}",
                category=UserWarning,
            )
        lengths = [each for each in self._lengths if each[:2] in seen.sources]
        if all(set(each.sizes) == {size} for each in lengths):
            return None
        may_be_chance = not seen.has_varied and (seen.was_made or size in self._constants)
        if may_be_chance or len({each.sizes for each in lengths}) > 1:
            lengths = [each for each in lengths if each.offset == offset and (len(shape) > 2 or not may_be_chance)]
        if len({each.sizes for each in lengths}) != 1:
            warn_once(
                f"abreast cannot tell yet which padded length, if any, {what} has, as several sizes are {size}. So it "
                f"is not cut to the rank's own length. {_REPAIR}",
                category=UserWarning,
            )
            return None
        if set(lengths[0].sizes) == {size}:
            return None
        if may_be_chance or (not seen.has_varied and not seen.was_cut and size in table_sizes(self.model)):
            warn_once(
                f"abreast takes {what} for the padded length of {text_of(lengths[0].path)!r}, and cuts it to the "
                f"rank's own. That is wrong if it is {size} long by chance, as the model has that size too. {_REPAIR}",
                category=UserWarning,
            )
        seen.was_cut = True
        return lengths[0].sizes

    @cached_property
    def _constants(self) -> set[int]:
        """The sizes that an axis could have from the model, or from an axis that needed no padding."""
        unpadded = {each.longest for each in self._lengths if len(set(each.sizes)) == 1}
        return self._other_sizes | unpadded | widths(self.model)
