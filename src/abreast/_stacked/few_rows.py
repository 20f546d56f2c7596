"""A dense gradient [N, *shape] in which only a few members' rows are filled, at the cost of those rows alone.

Its memory is kept from step to step, so the other rows are written once. A seal shows that nobody has written to them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import is_capturing
from abreast._stacked.constants import constant

#: What fills the row of a member that has no gradient.
ABSENT = -0.0

# On the CPU, `index_copy_` goes element by element. From this length, copying each row by itself is faster.
_LONG_ROW = 8192

Rows = tuple[int, ...]
#: Some members, and their gradients [len(members), *shape].
Piece = tuple[Rows, Tensor]


def index_of(rows: Sequence[int], device: torch.device) -> Tensor:
    return constant(tuple(rows), device, torch.int64)


def put_rows(whole: Tensor, rows: Rows, values: Tensor) -> None:
    if values.numel() >= _LONG_ROW * len(rows) and whole.is_cpu and _torch.is_bare(whole) and not values.requires_grad:
        _torch.copy_all([whole[row] for row in rows], values.unbind())
    else:
        whole.index_copy_(0, index_of(rows, whole.device), values)


def spread(pieces: Sequence[Piece], shape: torch.Size, into: Tensor | None = None) -> Tensor:
    """The sum of `pieces`, with all N rows. `into` must be absent in every row that the first piece lacks."""
    (rows, values), *others = pieces
    whole = values.new_full(shape, ABSENT) if into is None else into
    put_rows(whole, rows, values)
    for rows, values in others:
        whole.index_add_(0, index_of(rows, values.device), values)
    return whole


def as_sparse(pieces: Sequence[Piece], shape: torch.Size) -> Tensor:
    """The same sum, for autograd to add to a dense gradient without a pass over the other rows."""
    values = torch.cat([values for _, values in pieces])
    index = index_of([row for rows, _ in pieces for row in rows], values.device)
    return _torch.sparse_rows(index, values, shape)


def runs_as_written(tensor: Tensor) -> bool:
    """Whether work on `tensor` happens just once, now, and is not recorded to be replayed on other memory."""
    return _torch.is_bare(tensor) and (tensor.is_cpu or not is_capturing(tensor.device))


class Memory:
    """The memory of one parameter's latest such gradient."""

    def __init__(self) -> None:
        self._tensor: Tensor | None = None
        self._storage, self._is_reusable = 0, False
        #: While it is sealed, all rows but these are absent, and `_values`, if any, is a copy of them.
        self.rows: Rows = ()
        self._values: Tensor | None = None

    def gradient(self, pieces: Sequence[Piece], shape: torch.Size) -> Tensor:
        """`spread`, into the last gradient's memory if that has been dropped and never written."""
        rows, values = pieces[0]
        old, self._tensor, is_reusable = self._tensor, None, runs_as_written(values)
        fits = old is not None and (old.shape, old.dtype, old.device) == (shape, values.dtype, values.device)
        if old is not None and fits and is_reusable and self._is_reusable and _torch.is_sealed_and_unused(old):
            if self.rows != rows:
                old.index_fill_(0, index_of(self.rows, old.device), ABSENT)
            self._tensor, whole = old, spread(pieces, shape, old).data
        elif _torch.can_seal(whole := spread(pieces, shape)):
            self._tensor, self._storage = _torch.unseen_alias(whole), _torch.storage_id(whole)
            self._is_reusable = is_reusable
        self.seal(rows if len(pieces) == 1 else tuple({row: None for own, _ in pieces for row in own}))
        self._values = values if len(pieces) == 1 and is_reusable and self._tensor is not None else None
        return whole

    def holds(self, grad: Tensor | None) -> bool:
        """Whether `grad` is that gradient, and nobody else has written to it."""
        own = self._tensor
        if own is None or type(grad) is not Tensor or not _torch.is_sealed(own):
            return False
        return _torch.storage_id(grad) == self._storage and grad.shape == own.shape and grad.is_contiguous()

    def read(self, grad: Tensor) -> Tensor:
        """A contiguous copy of the filled rows of `grad`, which it `holds`. Whoever changes that must `write` it."""
        if self._values is not None and self._values.is_contiguous() and runs_as_written(grad):
            return self._values
        return grad.index_select(0, index_of(self.rows, grad.device))

    def write(self, grad: Tensor, values: Tensor) -> None:
        is_own = values is self._values
        put_rows(grad, self.rows, values)
        self.seal(self.rows)
        self._values = values if is_own else None

    def seal(self, rows: Rows) -> None:
        """After a write of abreast's own to a gradient that it `holds`. `rows` are those that are now filled."""
        if self._tensor is not None:
            _torch.seal(self._tensor)
        self.rows, self._values = rows, None

    def release(self) -> None:
        self._tensor = self._values = None
