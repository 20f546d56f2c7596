"""A stacked call's result, as the caller gets it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributions import Distribution

from abreast._autograd.originals import stands_for
from abreast._dispatch.shell import flatten, memory_id
from abreast._members.distributions import drawing_for_each_member, with_member_axis
from abreast._members.objects import Merger, PerMember, stacked_in
from abreast._stacked.rows import is_row, standing_for
from abreast._stacked.shared import own_copies
from abreast._stacked.tensor import Stacked
from abreast._state.contents import is_object, is_registered
from abreast._state.tree import TreeMap


def fused_result(result: Any, count: int, existing: Container[int]) -> Any:
    """`result`, with plain tensors [N, *shape]. None of them shares the memory whose ids are `existing`."""
    return _stack(count, existing, result) if isinstance(result, Tensor) else _Result(count, existing)(result)


def joined_results(results: Sequence[Any], kept: Iterable[int]) -> Any:
    """What a fused call would have given, from each member's result. `kept` are the ids of what belongs to all."""
    return Merger(kept, torch.stack if isinstance(results[0], Tensor) else _joined, by_leaf=True)(results)


class _Result(TreeMap):
    def __init__(self, count: int, existing: Container[int]) -> None:
        super().__init__(partial(_stack, count, existing, linked=True))
        self.count = count

    def _map(self, value: Any) -> Any:
        if isinstance(value, Distribution):
            if any(isinstance(item, PerMember) for item in stacked_in(value)[0]):
                raise ValueError(
                    f"Members returned {type(value).__name__}s that differ in their shapes or in a plain number, which "
                    "cannot be made one. Return the tensors that they are made from."
                )
            return with_member_axis(value, self, self.count)
        if isinstance(value, PerMember):
            return list(value)
        if dataclasses.is_dataclass(value) or not (is_object(value) or is_registered(value)):
            return super()._map(value)
        # Any other object keeps its stacked tensors, as its own methods expect, and may be passed back in.
        return drawing_for_each_member(value)


def _stack(count: int, existing: Container[int], tensor: Tensor, *, linked: bool = False) -> Tensor:
    """If `linked`, another result may have been computed from this one, so a copy must show that gradient too."""
    if type(tensor) is not Stacked:
        copy = own_copies(tensor, count).contiguous()
        return _link(copy, tensor, refuse_gradient, refuse_gradient) if linked and tensor.grad_fn else copy
    stack = tensor.stack
    if stack.layout != torch.strided:
        return stack
    if memory_id(stack) in existing:
        return stack.clone(memory_format=torch.contiguous_format)
    copy = stack.contiguous()
    return _link(copy, stack, _first, _listed) if linked and copy is not stack else copy


def _link(copy: Tensor, source: Tensor, join: Callable[..., Any], cut: Callable[..., Any]) -> Tensor:
    for part, original in zip(flatten([copy])[0], flatten([source])[0], strict=True):
        stands_for(part, [original], join, cut)
    return copy


def _first(grads: Sequence[Tensor]) -> Tensor:
    return grads[0]


def _listed(_: Any, grad: Tensor) -> list[Tensor]:
    return [grad]


def refuse_gradient(*_: Any) -> NoReturn:
    raise RuntimeError(
        "This result is the same in all members, so abreast computed it once, and cannot give each member's own "
        "gradient of it. Pass the input as abreast.each(x.expand(len(ensemble), *x.shape))."
    )


def _joined(own: list[Tensor]) -> Tensor:
    """An argument or a weight that is returned as it is comes as a plain copy, as from a fused call."""
    return torch.stack(own) if all(map(is_row, own)) else standing_for(torch.stack(own), own)
