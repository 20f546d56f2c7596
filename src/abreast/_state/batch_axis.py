"""Which axis of a tensor is the batch, among a call's arguments, on the way into a layer, and among its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from typing import Any

from torch import Tensor

from abreast._state.tree import TreeMap


class MemberAxis(list[Any]):
    """A list of one value whose tensors are [N, *shape]: the first axis counts members, so the batch comes later.

    The value is a tensor, or a dict or dataclass of them. If it `is_listed`, its tensors have no such axis.
    """


def is_listed(values: Any) -> bool:
    """Whether `values` is a list or the like, with an item for each member."""
    return isinstance(values, Sized) and not isinstance(values, (Tensor, Mapping)) and not hasattr(values, "_fields")


class _Search(TreeMap):
    """Lists the tensors in a value, and how many member axes each has, by its id."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []
        self.member_axes: dict[int, int] = {}
        self._depth = 0
        super().__init__(lambda tensor: tensor)
        self(value)

    def _map(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self.member_axes[id(value)] = self._depth
            return value
        has_member_axis = isinstance(value, MemberAxis) and not is_listed(value[0])
        self._depth += has_member_axis
        super()._map(value)
        self._depth -= has_member_axis
        return value


class Batch:
    """The tensors in `arguments`, and the axis on which each has the batch: `dim`, unless `named` gives another."""

    def __init__(self, arguments: Any, dim: int = 0) -> None:
        found = _Search(arguments)
        self.tensors, self._member_axes, self.dim = found.tensors, found.member_axes, dim
        #: By the id of a tensor: the axis that the user gave for it, or None if it has no batch axis.
        self.named: dict[int, int | None] = {}

    def axis(self, tensor: Tensor) -> int | None:
        """Where the batch would be in `tensor`. None if it has no such axis."""
        axis, skipped = self.named.get(id(tensor), self.dim), self._member_axes.get(id(tensor), 0)
        ndim = tensor.ndim - skipped
        return None if axis is None or tensor.is_nested or not -ndim <= axis < ndim else axis % ndim + skipped

    def size(self) -> int | None:
        """The length of the first tensor that has a batch axis."""
        return next((x.shape[axis] for x in self.tensors if (axis := self.axis(x)) is not None), None)

    def with_rows(self) -> list[tuple[Tensor, int]]:
        """Each tensor that has a row for each sample, and its batch axis."""
        size = self.size()
        return [(x, axis) for x in self.tensors if (axis := self.axis(x)) is not None and x.shape[axis] == size]


def axis_of_made(shape: Sequence[int], size: int | None, dim: int) -> int | None:
    """The batch axis of a tensor that the model made, such as noise: `dim` or 0, if it has the batch's `size`."""
    return next((axis for axis in (dim, 0) if 0 <= axis < len(shape) and size in (None, shape[axis])), None)


def row_axes(shapes: Sequence[Sequence[int]], rows: Sequence[int], *, flattened: bool = False) -> list[int]:
    """The axes on which each of `shapes` has its own number of `rows`: for [(5, 3), (5, 2)] and [3, 2], axis 1.

    With `flattened`, axis 0 may also have several entries for each row, as after `x.flatten(0, 1)`.
    """
    found = []
    for axis, lengths in enumerate(zip(*shapes, strict=False)):
        per_row = lengths[0] // rows[0] if flattened and axis == 0 else 1
        if per_row and list(lengths) == [per_row * count for count in rows]:
            found.append(axis)
    return found
