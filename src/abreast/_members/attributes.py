"""The members' attributes as the user reads and sets them from outside a call, where tensors are [N, *shape]."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from abreast._members.arguments import Each, expand_each
from abreast._members.distributions import with_member_axis
from abreast._members.inner_state import Box
from abreast._members.objects import PerMember, stacked_in
from abreast._members.trunks import shared_names
from abreast._ops.operands import ATOMS
from abreast._stacked.tensor import Stacked, stack_of, wrap
from abreast._state.contents import Closed
from abreast._state.modules import TENSOR_TABLES
from abreast._state.objects import ObjectMap
from abreast._state.tree import Pair


def is_property(module: nn.Module, name: str) -> bool:
    kinds = (property, functools.cached_property)
    return name not in vars(module) and isinstance(getattr(type(module), name, None), kinds)


class TensorName(Closed):
    """What a property returns in place of a parameter or buffer, so that the user gets the stack and not a copy."""

    def __init__(self, path: list[str]) -> None:
        self.path = tuple(path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorName) and other.path == self.path

    @classmethod
    def of(cls, value: Any, root: nn.Module) -> Any:
        named = [*root.named_parameters(), *root.named_buffers()] if isinstance(value, Tensor) else []
        return next((cls(name.split(".")) for name, tensor in named if tensor is value), value)


class Unstacked(ObjectMap):
    """Maps an attribute to what the user reads."""

    def __init__(self, count: int, known: list[Pair], is_inner: bool) -> None:
        # In an Ensemble inside a member, stacked tensors are the outer one's, and its own are in boxes.
        super().__init__(lambda x: x.stack if type(x) is Stacked and not is_inner else x, known)
        self.count, self.is_inner = count, is_inner

    def _map(self, value: Any) -> Any:
        if isinstance(value, Box) and self.is_inner:
            return value.values if isinstance(value.values, Tensor) else PerMember(value.values)
        if isinstance(value, Distribution) and not self.is_inner and stacked_in(value)[0]:
            return with_member_axis(value, functools.partial(stack_of, count=self.count), self.count)
        return super()._map(value)


def to_store(module: nn.Module, name: str, value: Any, count: int, shared: list[Any]) -> Any:
    """What `module` must hold when the user sets `name` to `value`. An object is added to `shared`."""
    old, is_tensor = vars(module).get(name), any(name in getattr(module, table) for table in TENSOR_TABLES)
    if name in shared_names(module):
        if isinstance(value, Each):
            raise ValueError(f"The members share {name!r}, so it cannot be given a value for each. Set one tensor.")
        return value
    if isinstance(value, Each):
        value = expand_each(value[0], count)[0]
        return value.stack if is_tensor and type(value) is Stacked else value
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        if module._modules.get(name) is not value:
            raise RuntimeError(
                f"{name!r} cannot be set to a module with weights, since each member needs its own. Change each "
                "ensemble.member(i), and build a new Ensemble from those."
            )
    elif isinstance(value, Tensor) and (is_tensor or isinstance(value, nn.Parameter)):
        if value.shape[:1] != (count,):
            raise ValueError(
                f"{name!r} needs a leading axis of {count}, one row a member, but has shape {list(value.shape)}. "
                f"Write torch.stack([value] * {count})."
            )
    elif type(old) is Stacked and isinstance(value, Tensor) and value.shape == old.stack.shape:
        return wrap(value)  # As it was read.
    elif type(value) not in ATOMS and not isinstance(value, (nn.Module, PerMember)):
        shared[:] = [*(other for other in shared if other is not old), value]
    return value
