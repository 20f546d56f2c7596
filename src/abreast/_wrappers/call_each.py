"""`call_each`: one module, called with N sets of weights."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from abreast import _torch
from abreast._dispatch.gather import gather
from abreast._dispatch.interrupts import guarded
from abreast._dispatch.stack import MEMBERS
from abreast._dispatch.transform import call_at
from abreast._members.run import run
from abreast._members.weights import Weights, call_with_none, match
from abreast._ops.op import Op
from abreast._stacked.tensor import Stacked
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
    module = unwrap(_torch.behind_proxy(module))
    if not isinstance(module, nn.Module) or any(isinstance(child, ScriptModule) for child in module.modules()):
        raise TypeError(f"call_each takes an nn.Module that is not scripted, but got a {type(module).__name__}.")

    def invoke(weights: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        count, stacks = match(module, weights)
        stacks = {key: gather(x) if type(x) is Stacked else x for key, x in stacks.items()}
        with _torch.labelled("abreast.call_each"), _locks.setdefault(module, threading.RLock()):
            if count == 0:
                return call_with_none(module, stacks, args, kwargs)
            return run(Weights(module, count, stacks), lambda _: module, args, kwargs, fuse=True, advice=_ADVICE)

    with _torch.no_module_proxies() if _torch.is_exporting() else nullcontext():
        return call_at(MEMBERS, Op(invoke, (weights, *args), kwargs))
