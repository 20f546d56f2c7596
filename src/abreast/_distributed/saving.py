"""`save_pretrained` of a model whose weights FSDP has cut over the ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from abreast._devices import CPU
from abreast._dispatch.stack import no_modes
from abreast._distributed.agreement import agree
from abreast._distributed.fsdp import is_sharded
from abreast._distributed.world import World
from abreast._split.arguments import Arguments
from abreast._split.call import Call
from abreast._state.shadows import Shadows


def save_whole(world: World, call: Call) -> Any:
    """Rank 0 runs the model's own method, on shadows that hold the whole weights in host memory. The others wait."""
    module, arguments = call.module, call.arguments
    agree(world, f"calls {type(module).__name__}.save_pretrained", Arguments(lambda: None, (), {}, 0, {}), local=None)
    wholes: dict[int, Tensor] = {}
    with torch.no_grad(), no_modes():
        for tensor in filter(is_sharded, module.parameters()):
            whole = tensor.full_tensor()  # type: ignore[attr-defined]
            if world.rank == 0:
                wholes[id(tensor)] = nn.Parameter(whole.to(CPU), tensor.requires_grad)
    result, failure = None, None
    if world.rank == 0:
        shadows = Shadows.holding(module, lambda tensor: wholes.get(id(tensor), tensor))
        try:
            result = shadows.root.save_pretrained(*arguments.args, **arguments.kwargs)  # type: ignore[operator]
        except Exception as error:
            failure = error
        finally:
            shadows.release()
    first_failure = world.objects(failure and repr(failure))[0]
    if first_failure is not None:
        raise failure or RuntimeError(f"save_pretrained failed on rank 0, which writes the files: {first_failure}")
    return result
