"""Taking some members out of an ensemble's state for a call, and putting them back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._core import private
from abreast._core.objects import ObjectMap
from abreast._stacked.absence import ABSENT, expect_absence, unmarked
from abreast._stacked.constants import constant
from abreast._stacked.objects import Merger, PerMember
from abreast._stacked.tensor import Stacked


def _index(indices: Sequence[int], device: torch.device) -> Tensor:
    return constant(tuple(indices), device, torch.int64)


class _Take(torch.autograd.Function):
    """`index_select`, whose gradient marks the other members as absent."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, index: Tensor) -> Tensor:
        ctx.stack, ctx.index = stack, index
        return stack.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        expect_absence(ctx.stack)
        return grad.new_full(ctx.stack.shape, ABSENT).index_copy_(0, ctx.index, unmarked(grad)), None


def take(stack: Tensor, indices: Sequence[int]) -> Tensor:
    index = _index(indices, stack.device)
    return _Take.apply(stack, index) if stack.requires_grad and private.is_eager() else stack.index_select(0, index)


def put(stack: Tensor, indices: Sequence[int], rows: Tensor) -> None:
    stack.data.index_copy_(0, _index(indices, stack.device), rows.detach())


def replaced(name: str, old: Tensor | None, indices: Sequence[int], rows: Tensor | None) -> Tensor | None:
    """The stack of a buffer that some members have assigned."""
    if old is None or rows is None or old.shape[1:] != rows.shape[1:] or old.dtype != rows.dtype:
        raise RuntimeError(
            f"A subset gave the buffer {name!r} another shape or dtype than the other members have, so they cannot be "
            "stacked. Call the whole ensemble first, or keep the value in a plain attribute."
        )
    return old.index_copy(0, _index(indices, old.device), rows)


def merged(old: Any, new: Any, indices: Sequence[int], total: int, known: list[tuple[Any, Any]], full: set[int]) -> Any:
    """An attribute that is `new` in the members at `indices`, and `old` in the rest.

    The stacked tensors in `new` hold just those members, unless their id is in `full`.
    """
    kept = {*full, *(id(value) for value, _ in known)}
    if not isinstance(new, PerMember) and not isinstance(Merger(kept, None)([old, new]), PerMember):
        return old

    def own(value: Any, place: int) -> Any:
        def pick(item: Any) -> Any:
            if isinstance(item, PerMember):
                return mapper(item[place])
            return item.stack[place] if type(item) is Stacked and id(item) not in full else item

        mapper = ObjectMap(pick, known, copying=True)
        return mapper(value)

    places = {member: place for place, member in enumerate(indices)}
    values = [own(new, places[i]) if i in places else own(old, i) for i in range(total)]
    return Merger(kept)(values)
