"""`call_each`: one module, called with N sets of weights."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from abreast import _torch
from abreast._dispatch.gather import gather
from abreast._dispatch.interrupts import guarded
from abreast._dispatch.stack import MEMBERS
from abreast._dispatch.transform import call_at
from abreast._members.arguments import Each
from abreast._members.run import run
from abreast._members.weights import Weights, match
from abreast._ops.op import Op
from abreast._stacked.tensor import Stacked
from abreast._state.tree import TreeMap, map_tree
from abreast._wrappers.base import unwrap

# The attributes that a call assigns on a module, as an RNN does its weights, must not reach another thread's call.
_locks: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()
_ADVICE = "To skip the attempt, as an Ensemble's fuse=False does, loop over torch.func.functional_call."


@_torch.never_compiled
@guarded
def call_each(module: nn.Module, weights: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Call `module` once with each of N sets of weights, as one fused call. Differentiable to any order.

    The result is that of a loop over `torch.func.functional_call`, with each tensor stacked to [N, *shape].

    Args:
        module: Any module. Its other parameters and buffers are shared by all N.
        weights: From the names of some or all of its parameters and buffers to tensors [N, *shape].
        args, kwargs: The arguments of the call. All N see the same, but for those marked by `abreast.each`.
    """
    module = unwrap(module)
    if not isinstance(module, nn.Module) or any(isinstance(child, ScriptModule) for child in module.modules()):
        raise TypeError(f"call_each takes an nn.Module that is not scripted, but got a {type(module).__name__}.")

    def invoke(weights: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        count, stacks = match(module, weights)
        stacks = {key: gather(x) if type(x) is Stacked else x for key, x in stacks.items()}
        with _torch.labelled("abreast.call_each"), _locks.setdefault(module, threading.RLock()):
            if count == 0:
                return _call_none(module, stacks, args, kwargs)
            return run(Weights(module, count, stacks), lambda _: module, args, kwargs, fuse=True, advice=_ADVICE)

    return call_at(MEMBERS, Op(invoke, (weights, *args), kwargs))


def _one_row(empty: Tensor) -> Tensor:
    return empty.sum(0, keepdim=True).to(empty.dtype) if empty.ndim and not len(empty) else empty


class _OneRow(TreeMap):
    def _map(self, value: Any) -> Any:
        return Each([map_tree(_one_row, value[0])]) if isinstance(value, Each) else super()._map(value)


def _call_none(module: nn.Module, stacks: dict[int, Tensor], args: Any, kwargs: Any) -> Any:
    """With no weights, one call on zeros gives the shapes of the result, and keeps it in the graph."""
    args, kwargs = _OneRow(lambda tensor: tensor)((args, kwargs))
    team = Weights(module, 1, map_tree(_one_row, stacks), lasting=False)
    return map_tree(lambda tensor: tensor[:0], run(team, lambda _: module, args, kwargs, fuse=False, advice=_ADVICE))
