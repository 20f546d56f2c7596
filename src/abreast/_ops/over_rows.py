"""An operator made of a function that treats each row by itself. Members hand their work down to the devices by it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

RowFunction = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor] | None]


def over_rows(
    function: RowFunction, rows: list[Tensor], shared: list[Tensor], *, written: list[Tensor], random: bool
) -> list[Tensor] | None:
    """`function(rows, shared)`, where row i of each result depends only on `shared` and on row i of each of `rows`.

    So it may run on any part of the rows. It returns None if it declines, writes only to `written`, which are among
    `rows`, and draws random numbers only if `random`.
    """
    if has_torch_function(tensors := [*rows, *shared]):
        return handle_torch_function(over_rows, tensors, function, rows, shared, written=written, random=random)
    return function(rows, shared)
