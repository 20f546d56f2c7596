"""Knows which tensors are the stacks of a living Ensemble.

It remembers the modules and not their tensors. So it follows a parameter that is replaced, and leaves no weak
reference on one, which `torch.utils.swap_tensors` would refuse.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from torch import Tensor, nn

from abreast import _torch
from abreast._members.trunks import own_shared, shared_names
from abreast._stacked.tensor import Stacked
from abreast._state.modules import modules_of

_roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def register(stacked: nn.Module) -> None:
    _roots[id(stacked)] = stacked


def any_ensemble() -> bool:
    return bool(_roots)


def roots() -> Iterator[nn.Module]:
    """The module of each ensemble, the newest first."""
    for reference in reversed(_roots.valuerefs()):  # A copy of the list, since another thread may add to it.
        if (root := reference()) is not None:
            yield root


def _modules() -> Iterator[nn.Module]:
    return (module for root in roots() for module in modules_of(root))


def stacked_parameters() -> Iterator[Tensor]:
    """The parameters of all ensembles that have a member axis, the newest first."""
    for module in _modules():
        shared = shared_names(module)
        for name, parameter in _torch.own_tensors(module)[0].items():
            if parameter is not None and type(parameter) is not Stacked and name not in shared:
                yield parameter


def outside_ensembles(tensors: list[Tensor]) -> list[Tensor]:
    """Those of `tensors` that are no ensemble's parameter, buffer or tensor attribute, or are in a shared trunk."""
    left = {id(tensor): tensor for tensor in tensors}
    for parameter in stacked_parameters():
        if left.pop(id(parameter), None) is not None and not left:
            return []
    trunk = {id(tensor) for module in _modules() for tensor in own_shared(module)}
    for module in _modules():
        for value in (*_torch.own_tensors(module)[1].values(), *vars(module).values()):
            if id(value) not in trunk:
                left.pop(id(value.stack if type(value) is Stacked else value), None)
    return list(left.values())
