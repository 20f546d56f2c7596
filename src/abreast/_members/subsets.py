"""Taking some members out of an ensemble's state for a call, and putting them back."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._devices import is_capturing
from abreast._dispatch.shell import memory_id
from abreast._dispatch.stack import thread
from abreast._explain.report import warn_once
from abreast._members.objects import MemberMap, Merger, PerMember
from abreast._split.parameters import Dealt, blocks_of
from abreast._stacked import absence
from abreast._stacked.few_rows import index_of
from abreast._stacked.overlaps import same_values
from abreast._stacked.rows import made_from, stack_kept
from abreast._stacked.tensor import Stacked

# By its id, each copy of some rows that a graph still holds, with its stack and those rows' indices.
_taken: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Tensor], Sequence[int]]] = {}


class _Take(torch.autograd.Function):
    """`index_select`, whose gradient says that the other members took no part."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, indices: Sequence[int]) -> Tensor:
        ctx.set_materialize_grads(False)
        absence.begin(ctx, stack)
        ctx.indices = tuple(indices)
        return stack.index_select(0, index_of(indices, stack.device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        # A loop says which of these members it has reached. A fused call reaches them all.
        chosen, ctx.members = ctx.members, set()
        if grad is not None:  # A copy, which clipping may write to.
            grad = absence.only_of(grad, chosen) if 0 < len(chosen) < len(grad) else absence.unmarked(grad)
        return absence.passed_on(ctx, [ctx.indices[place] for place in chosen] or ctx.indices, grad, ctx.indices), None


_take_directly = _torch.direct_apply(_Take)


def within(stack: Tensor, indices: Sequence[int]) -> tuple[Tensor, Sequence[int] | None]:
    """The plain stack that has these rows, and where they are in it. None if they are a whole piece of a dealt one."""
    if not isinstance(stack, Dealt):
        return stack, indices
    rows, piece = next((rows, piece) for rows, piece in blocks_of(stack) if indices[0] in rows)
    return piece, None if list(indices) == list(rows) else [index - rows.start for index in indices]


def take(whole: Tensor, chosen: Sequence[int]) -> Tensor:
    stack, indices = within(whole, chosen)
    if indices is None:
        return stack
    with recording():
        if stack.requires_grad and _torch.is_eager():
            is_plain = type(stack) is nn.Parameter and not thread.stack
            rows = (_take_directly if is_plain else _Take.apply)(stack, indices)
            key = id(rows)
            _taken[key] = weakref.ref(rows, lambda _: _taken.pop(key, None)), weakref.ref(stack), indices
            return rows
        return stack.index_select(0, index_of(indices, stack.device))


def warn_of_views(stacks: Sequence[Tensor | None]) -> None:
    """A subset works on a copy of each stack, so two that share memory would stop following each other."""
    memories = [memory_id(stack) for stack in stacks if stack is not None and stack.numel()]
    if len(set(memories)) < len(memories):
        warn_once(
            "The members keep a view of a buffer or a weight in an attribute. In a subset's call the two are separate "
            "copies, so a write to one does not reach the other. Take the view where it is used.",
            category=UserWarning,
        )


def has_rows(stack: Tensor, indices: Sequence[int], rows: Tensor) -> bool:
    """Whether `put` is known to change nothing. Versions would miss a write through `.data`."""
    if rows.is_meta or is_capturing(rows.device) or (rows.shape[1:], rows.dtype) != (stack.shape[1:], stack.dtype):
        return False
    return same_values(stack.detach().index_select(0, index_of(indices, stack.device)), rows)


def put(stack: Tensor, indices: Sequence[int], rows: Tensor) -> None:
    """Write `rows` back. An earlier call's backward must see that too, as it would without a copy."""
    _torch.data_of(stack).index_copy_(0, index_of(indices, stack.device), rows.detach())
    for reference, source, chosen in list(_taken.values()):
        if source() is not stack or (copy := reference()) is None:
            continue
        if copy is not rows and (copy.device, copy.dtype) == (stack.device, stack.dtype):
            copy.data.copy_(stack.data.index_select(0, index_of(chosen, stack.device)))


def check_fits(name: str, old: Tensor | None, new: Any) -> None:
    """Raise unless `new`, which some members have for a buffer, can be stacked with the others' rows of `old`."""
    if isinstance(new, Tensor) and old is not None and (new.shape, new.dtype) != (old.shape[1:], old.dtype):
        raise _misfit(name)


def _misfit(name: str) -> RuntimeError:
    return RuntimeError(
        f"A subset gave the buffer {name!r} another shape or dtype than the other members have, so they cannot be "
        "stacked. Call the whole ensemble first, or keep the value in a plain attribute."
    )


def replaced(name: str, old: Tensor | None, indices: Sequence[int], rows: Tensor | None) -> Tensor | None:
    """The stack of a buffer that some members have assigned."""
    if old is None or rows is None:
        raise _misfit(name)
    return old.index_copy(0, index_of(indices, old.device), rows)


def merged(old: Any, new: Any, indices: Sequence[int], total: int, known: list[tuple[Any, Any]], full: set[int]) -> Any:
    """An attribute that is `new` in the members at `indices`, and `old` in the rest.

    The stacked tensors in `new` hold just those members, unless their id is in `full`.
    """
    compare = Merger(kept := full.union(map(id, map(itemgetter(0), known))), None)
    # Usually no member has changed it, and then the others' values need no look.
    before = [old[index] for index in indices] if isinstance(old, PerMember) else [old] * len(indices)
    after = new if isinstance(new, PerMember) else [new] * len(indices)
    if not any(isinstance(compare(pair), PerMember) for pair in zip(before, after, strict=True)):
        return old

    def own(value: Any, place: int) -> Any:
        def pick(item: Any) -> Any:
            if type(item) is not Stacked or id(item) in full:
                return item
            return made_from.get(item.stack, item.stack)[place]

        return MemberMap(place, pick, known, copying=True)(value)

    places = {member: place for place, member in enumerate(indices)}
    values = [own(new, places[i]) if i in places else own(old, i) for i in range(total)]
    return Merger(kept, stack_kept)(values)
