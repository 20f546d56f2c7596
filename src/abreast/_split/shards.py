"""Which device keeps each parameter under `shard=True`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from abreast._core import private

# A parameter that is trained has a gradient and, with Adam, two tensors of state.
_TRAINED = 4


def shard_plan(module: nn.Module, devices: Sequence[torch.device]) -> dict[int, torch.device]:
    """A device for each parameter, by its id: the largest first, each to the device that has least.

    Parameters stay whole, so that they remain the same objects under the same names. Scalars, which users put in
    their loss, stay on the first device, and so do those of norm layers that use buffers, and those of scripted code.
    """
    at_home = (private.NormWithStatistics, torch.jit.ScriptModule)
    staying = {id(p) for child in module.modules() if isinstance(child, at_home) for p in child.parameters()}
    load = dict.fromkeys(devices, 0)
    plan = {}
    parameters = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
    staying |= {id(p) for p in parameters if p.numel() == 1}
    for parameter in sorted(parameters, key=lambda p: (id(p) not in staying, -p.nbytes)):
        device = devices[0] if id(parameter) in staying else min(reversed(load), key=load.__getitem__)
        plan[id(parameter)] = device
        load[device] += parameter.nbytes * (_TRAINED if parameter.requires_grad else 1)
    return plan
