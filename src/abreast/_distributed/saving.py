"""Plain checkpoints of a model whose weights FSDP has cut over the ranks, and of its optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast._devices import CPU
from abreast._dispatch.stack import no_modes
from abreast._distributed.agreement import agree
from abreast._distributed.sharded import is_sharded
from abreast._distributed.world import World
from abreast._split.arguments import Arguments
from abreast._split.call import Call
from abreast._state.shadows import Shadows
from abreast._state.tree import map_tree


def on_host(world: World, what: str, value: Any, *, is_wanted: bool) -> Any:
    """`value` with its sharded tensors whole in host memory, on the ranks where it `is_wanted`. All must do `what`."""
    agree(world, what, Arguments(lambda: None, (), {}, 0, {}), local=None)

    def whole(tensor: Any) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        gathered = tensor.full_tensor()
        return gathered.to(CPU) if is_wanted else tensor

    with torch.no_grad(), no_modes():
        return map_tree(whole, value)


@contextmanager
def whole_model(world: World, what: str, module: nn.Module, *, is_wanted: bool) -> Iterator[Any]:
    """As `on_host`, for a module. It gives shadows that hold the whole weights."""
    sharded = list(filter(is_sharded, module.parameters()))
    pairs = zip(sharded, on_host(world, what, sharded, is_wanted=is_wanted), strict=True)
    if not is_wanted:
        yield module
        return
    wholes = {id(p): nn.Parameter(whole, p.requires_grad) for p, whole in pairs}
    shadows = Shadows.holding(module, lambda tensor: wholes.get(id(tensor), tensor))
    try:
        yield shadows.root
    finally:
        shadows.release()


def save_whole(world: World, call: Call) -> Any:
    """Rank 0 runs the model's own `save_pretrained`. The others wait."""
    what, result, failure = f"calls {type(call.module).__name__}.save_pretrained", None, None
    with whole_model(world, what, call.module, is_wanted=world.rank == 0) as model:
        try:
            if world.rank == 0:
                result = model.save_pretrained(*call.arguments.args, **call.arguments.kwargs)
        except Exception as error:
            failure = error
    first_failure = world.objects(failure and repr(failure))[0]
    if first_failure is not None:
        raise failure or RuntimeError(f"save_pretrained failed on rank 0, which writes the files: {first_failure}")
    return result


def cut_like_parameters(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A plain state dict for `optimizer`, with this rank's part of the state of each sharded parameter."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = dict(zip(keys, (p for group in optimizer.param_groups for p in group["params"]), strict=False))

    def part(parameter: Any, name: str, value: Any) -> Any:
        if not is_sharded(parameter) or type(value) is not Tensor or name == "step":
            return value
        if not value.ndim and parameter.ndim:
            return value
        from torch.distributed.tensor import Replicate, distribute_tensor

        placements = parameter.placements if value.shape == parameter.shape else [Replicate()]
        return distribute_tensor(value, parameter.device_mesh, placements, src_data_rank=None).clone()

    states = saved["state"].items()
    return saved | {"state": {key: {n: part(parameters.get(key), n, x) for n, x in own.items()} for key, own in states}}
