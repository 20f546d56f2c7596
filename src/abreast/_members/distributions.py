"""`torch.distributions` objects that cross the edge of a call. They keep their batch shape apart from their tensors.

One that leaves gains the member axis as its first batch axis, so that each member has draws of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from abreast._dispatch.stack import in_members
from abreast._stacked.tensor import Stacked
from abreast._stacked.transform import drawing_for_each
from abreast._state.contents import with_parts
from abreast._state.objects import ResultMap, find_in

_MARK = "_has_member_axis"
# torch's own attributes that no constraint describes, and how many event axes each has.
_EVENT_AXES = {"_capacitance_tril": 2, "_unbroadcasted_scale_tril": 2, "_unbroadcasted_cov_factor": 2}


def with_member_axis(distribution: Distribution, stack: Callable[[Any], Any], count: int, depth: int = 0) -> Any:
    """A copy whose tensors are `stack(tensor)`, and whose batch shape is N and then at least `depth` axes."""
    depth = max(depth, len(distribution.batch_shape))
    nested = functools.partial(with_member_axis, stack=stack, count=count, depth=depth)
    changed: dict[str, Any] = {}
    for name, value in vars(distribution).items():
        axes = _event_axes(distribution, name, value)

        def padded(tensor: Tensor, axes: int | None = axes) -> Tensor:
            """With an axis of 1 for each batch axis that it is broadcast over, or N would be taken for that."""
            missing = 0 if axes is None else depth + axes - tensor.ndim
            return stack(tensor)[(slice(None), *[None] * missing)] if missing > 0 else stack(tensor)

        changed[name] = _Inside(padded, nested)(value)
    shape = (count, *[1] * (depth - len(distribution.batch_shape)), *distribution.batch_shape)
    return with_parts(distribution, {**changed, "_batch_shape": torch.Size(shape), _MARK: True})


def _event_axes(distribution: Distribution, name: str, value: Any) -> int | None:
    """How many of the last axes of the tensors in this attribute are not batch axes. None if it has all of those."""
    batch = distribution.batch_shape
    try:
        constraint = distribution.arg_constraints.get(name.removeprefix("_unbroadcasted_"))
    except NotImplementedError:
        constraint = None
    if constraint is not None and not constraints.is_dependent(constraint):
        return constraint.event_dim
    if name in _EVENT_AXES:
        return _EVENT_AXES[name]
    return None if isinstance(value, Tensor) and value.shape[: len(batch)] == batch else len(distribution.event_shape)


class _Inside(ResultMap):
    def __init__(self, tensor: Callable[[Any], Any], distribution: Callable[[Any], Any]) -> None:
        super().__init__(tensor)
        self._distribution = distribution

    def _map(self, value: Any) -> Any:
        return self._distribution(value) if isinstance(value, Distribution) else super()._map(value)


def has_member_axis(value: Any) -> bool:
    """Whether `value` is a distribution that a call returned."""
    return isinstance(value, Distribution) and _MARK in vars(value)


def without_member_axis(distribution: Distribution, wrap: Callable[[Any], Any]) -> Any:
    """The inverse of `with_member_axis`, for a distribution whose first batch axis counts the members."""
    inside = _Inside(wrap, functools.partial(without_member_axis, wrap=wrap))
    result = with_parts(distribution, {name: inside(value) for name, value in vars(distribution).items()})
    result._batch_shape = distribution.batch_shape[1:]
    vars(result).pop(_MARK, None)
    return result


# A distribution inside an object of the user's keeps stacked tensors, as the object's own code expects.


class _DrawsForEach:
    """Outside a call, torch would make one draw of noise for all members."""

    __slots__ = ()
    _own: type

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        return _drawn(self, self._own.sample, args, kwargs)  # type: ignore[attr-defined]

    def rsample(self, *args: Any, **kwargs: Any) -> Any:
        return _drawn(self, self._own.rsample, args, kwargs)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._own,), vars(self)


def _blank(own: type) -> Any:
    return object.__new__(_drawing_class(own))


@functools.lru_cache(maxsize=64)
def _drawing_class(own: type) -> type:
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__slots__": (), "_own": own}
    return type(own)(own.__name__, (_DrawsForEach, own), names)


def _drawn(distribution: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    count = None if in_members() else _count_in(distribution)
    if count is None:
        return method(distribution, *args, **kwargs)
    with drawing_for_each(count):
        return method(distribution, *args, **kwargs)


def _count_in(value: Any) -> int | None:
    return next((len(x.stack) for x in find_in(value, lambda x: type(x) is Stacked)), None)


class _Drawing(ResultMap):
    def _map(self, value: Any) -> Any:
        mapped = super()._map(value)
        if not isinstance(value, Distribution) or isinstance(value, _DrawsForEach) or not _count_in(value):
            return mapped
        kind: type = type(value)
        drawing: Any = _blank(kind)
        vars(drawing).update(vars(mapped))
        return drawing


def drawing_for_each_member(value: Any) -> Any:
    """`value`, an object of the user's, in which each distribution of stacked tensors draws for each member."""
    return _Drawing(lambda tensor: tensor)(value)
