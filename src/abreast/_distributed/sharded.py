"""Tensors that FSDP2 has cut over the ranks: telling them apart, and refusing what would silently go wrong on them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from abreast import _torch
from abreast._dispatch.stack import current_transform
from abreast._distributed.collectives import replicated
from abreast._distributed.reducer import is_reducers_hook
from abreast._distributed.world import World
from abreast._explain.report import warn_once
from abreast._ops import families
from abreast._ops.op import Op
from abreast._stacked.absence import anyone_absent
from abreast._state.modules import modules_of

_ABOUT_A_TENSOR = families.DESCRIPTIONS | {"device", "requires_grad", "is_meta", "__hash__", "__len__"}

#: For each model, the ids of its unsharded parameters.
sharded_models: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()
meshes: set[Any] = set()


def refuse(what: str) -> NoReturn:
    """`what` may go on with a repair of its own."""
    repair = ", or pass shard=False." if ". " in what else ". Pass shard=False."
    raise RuntimeError(f"Under torchrun, shard=True is FSDP2, which does not support {what}{repair}")


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def refuse_member_copy(stacked: nn.Module) -> None:
    """A copy of a member would take FSDP's hooks along, and a write to one row of a sharded weight would be lost."""
    if any(stacked is module for model in sharded_models for module in modules_of(model)):
        refuse("member() or load_member(). Go through the state dict, which has a row for each member")


def for_member_optimizer(parameters: list[Tensor]) -> AbstractContextManager[None]:
    """The context for a step of `abreast.optim`. In it a plain tensor, such as N rates, may meet sharded parameters."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or module.DTensor not in map(type, parameters):
        return nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    for model, unsharded_ids in sharded_models.items():
        # The record of which members took part stays with the unsharded parameter, so the others would step too.
        if anyone_absent(unsharded_ids) and not set(map(id, parameters)).isdisjoint(map(id, model.parameters())):
            refuse("a step of abreast.optim for which only some members have a gradient, as after a subset's call")
    return implicit_replication()


def unsharded(tensor: Any, world: World) -> Tensor:
    """All of a weight that is read without calling the module that owns it, differentiably."""
    from torch.distributed.tensor import Partial

    if tensor.placements[0].is_partial():  # Such as a sum over a weight. DTensor cannot give it the gradient below.
        return replicated(tensor.full_tensor(), world)
    return tensor.full_tensor(grad_placements=[Partial("avg")])


def check_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if is_sharded(parameter):
            refuse(f"parameters that are sharded already, such as {name!r}. Wrap the model once")
        if nn.parameter.is_lazy(parameter):
            refuse(f"lazy parameters, such as {name!r}. Run the model once before you wrap it")
        check_hooks(name, _torch.hooks_of(parameter))


def check_hooks(name: str, hooks: Iterable[Any]) -> None:
    if not all(map(is_reducers_hook, hooks)):
        refuse(
            f"gradient hooks on parameters, such as {name!r}, which would never fire. Call "
            "register_post_accumulate_grad_hook after wrapping, or edit .grad after backward"
        )


def refuse_as_inputs(run: Callable[..., Any], request: _torch.Backward) -> Any:
    """FSDP keeps the sharded parameters out of the graph, so a pass for them would silently give no gradient."""
    inputs = [_torch.leaf_of(x.node) if isinstance(x, GradientEdge) else x for x in request.inputs]
    asked = {id(x) for x in inputs if is_sharded(x)}
    if asked and any(id(p) in asked for model in sharded_models for p in model.parameters()):
        refuse("parameters as the inputs of backward or autograd.grad. Call backward() alone, and read .grad")
    return run(request)


def check_dtensor(tensor: Any, *assigned: Any) -> None:
    """Sees `tensor.item()` and `tensor.data = assigned`, which silently go wrong on what is made of sharded weights."""
    if tensor.device_mesh not in meshes:
        return
    if not assigned and any(placement.is_partial() for placement in tensor.placements):
        warn_once(
            "This number is from this rank's part of the sharded weights alone. Call .full_tensor() first, on every "
            "rank.",
            category=UserWarning,
        )
    for value in assigned if current_transform() is None else ():  # A call has its own check.
        with torch.no_grad():  # `p.data += 1` assigns the memory that it has.
            if not is_sharded(value) or _torch.storage_id(value.to_local()) != _torch.storage_id(tensor.to_local()):
                refuse("assigning to the .data of a sharded tensor, which would be lost. Write .data.copy_(...)")


class Replaced(nn.Parameter):
    """What a parameter becomes once FSDP has put another in its place. An optimizer would silently skip it."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        refuse("a Parameter from before the model was wrapped, as it makes new ones. Build the optimizer afterwards")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Op(func, args, kwargs or {}).name not in _ABOUT_A_TENSOR:
            warn_once(
                "This Parameter is from before the model was wrapped. Under torchrun, shard=True makes new ones, and "
                "this one is no longer trained or used. Call model.parameters() again.",
                category=UserWarning,
            )
        with _torch.no_interception():
            return func(*args, **(kwargs or {}))
