"""A rank's rows of a collated batch, and whether the wrapper can join those that the ranks have collated apart."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from abreast._distributed.digests import digest, outline
from abreast._distributed.fsdp import FullyShard
from abreast._distributed.world import World
from abreast._split.arguments import SAMPLES
from abreast._split.partition import even
from abreast._state.contents import container_parts, with_parts
from abreast._state.tree import leaves
from abreast._wrappers.data_parallel import DataParallel
from abreast.integrations._steps import entries_of, with_entries


def world_of(wrapper: Any) -> World | None:
    """The job over whose ranks `wrapper` splits its batches, if there is one."""
    ranks = wrapper._join() if isinstance(wrapper, DataParallel) else None
    return None if ranks is None else ranks.world


def shards_of(wrapper: Any) -> FullyShard | None:
    """What has cut the weights of `wrapper` over the ranks, if anything."""
    return None if world_of(wrapper) is None else wrapper._ranks.fsdp


class Rows:
    """What a rank passes to `wrapper` of a joined batch."""

    def __init__(self, wrapper: DataParallel, world: World) -> None:
        self.world, self.is_local = world, wrapper._batch == "local"
        self.dim, self.dims, self.pad = wrapper.dim, wrapper._dims, wrapper._pad
        self._are_samples = {} if wrapper._ranks is None else wrapper._ranks.are_samples

    def share(self, total: int) -> slice:
        counts = self.world.counts(even(total, self.world.size))
        return slice(start := sum(counts[: self.world.rank]), start + counts[self.world.rank])

    def count(self, batch: Any) -> int:
        return next((x.shape[self.dim] for x in leaves(batch) if -x.ndim <= self.dim < x.ndim), 0)

    def _axis(self, name: str, tensor: Tensor) -> int | None:
        axis = self.dims.get(name, self.dim)
        return axis % tensor.ndim if isinstance(axis, int) and -tensor.ndim <= axis < tensor.ndim else None

    def _is_per_sample(self, name: str, value: Any, count: int) -> bool:
        """Whether `value` is a list that the wrapper joins. One with views of the batch may be as long by chance."""
        if not isinstance(value, (list, tuple)) or self.dims.get(name) not in (0, SAMPLES) or len(value) != count:
            return False
        return self.dims[name] == SAMPLES or self._are_samples.get((name,), True) or not _have_rows(value, count)

    def cut(self, batch: Any, total: int, *, to_nothing: bool = False) -> Any:
        """This rank's rows of a batch of `total` samples."""

        def own(name: str, value: Any) -> Any:
            if self._is_per_sample(name, value, total):
                return value[slice(0) if to_nothing else self.share(total)]
            if isinstance(value, Tensor) and (axis := self._axis(name, value)) is not None:
                rows = slice(0, 0) if to_nothing else self.share(value.shape[axis])
                return value.narrow(axis, rows.start, rows.stop - rows.start)
            parts = container_parts(value)
            return with_parts(value, {key: own(name, part) for key, part in parts.items()}) if parts else value

        return with_entries(batch, {name: own(name, value) for name, value in entries_of(batch).items()})

    def form(self, batch: Any, count: int) -> int:
        """A number that ranks have in common if the wrapper can join their batches of `count` samples, or else 0."""
        forms: list[str | None] = []
        for name, value in entries_of(batch).items():
            forms += [name, *self._forms(name, value, count, name in self.pad)]
        return 0 if None in forms else digest(forms)

    def _forms(self, name: str, value: Any, count: int, is_padded: bool) -> Iterator[str | None]:
        """None stands for a value that the whole batch may not share, such as a count that the collator has made."""
        is_named, parts = name in self.dims, container_parts(value)
        if self._is_per_sample(name, value, count):
            yield "samples"
        elif isinstance(value, Tensor):
            axis = self._axis(name, value)
            sizes = value.ndim if is_padded else [size for dim, size in enumerate(value.shape) if dim != axis]
            has_rows = axis is not None and value.shape[axis] == count
            yield f"{value.dtype} {sizes}" if has_rows or is_named else None
        elif parts is None or (isinstance(value, (list, tuple)) and len(value) == count):
            yield outline(value, lambda x: str(x.shape)) if value is None or is_named else None
        else:
            for key, part in parts.items():
                yield from (str(key), *self._forms(name, part, count, is_padded or key in self.pad))


def _have_rows(value: Any, count: int) -> bool:
    return {x.shape[:1] for x in leaves(value)} == {(count,)}
