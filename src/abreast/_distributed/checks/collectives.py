"""Refuses those of the model's own collectives that would count the batch once for each rank.

Inside a call every tensor stands for the whole batch, so all ranks put the same values in. A broadcast or a maximum
then changes nothing, and values that differ between ranks are not the batch's. A sum or a gather repeats the batch,
which is right only if the model goes on to take the mean. So their results are followed until it does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor

from abreast import _torch
from abreast._dispatch.shell import Shell
from abreast._distributed import regions
from abreast._distributed.checks.overcounts import ModelCollective, Overcounts
from abreast._distributed.digests import digest_of_contents
from abreast._distributed.launch import current_world
from abreast._distributed.world import World
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._state.tree import leaves

# By the names that users know: ProcessGroup's methods, and the operators of the functional collectives.
# All the methods but the reductions and `send` take their outputs first.
_METHODS = {
    "all_reduce": "allreduce allreduce_coalesced",
    "reduce": "reduce",
    "all_gather": "allgather _allgather_base all_gather_single allgather_coalesced all_gather_single_coalesced "
    "allgather_into_tensor_coalesced",
    "gather": "gather",
    "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_single reduce_scatter_single_coalesced "
    "reduce_scatter_tensor_coalesced",
    "all_to_all": "alltoall alltoall_base all_to_all_single",
    "send": "send",
}
_OPERATORS = {
    **dict.fromkeys("all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_".split(), "all_reduce"),
    **{f"all_gather_into_tensor{form}": "all_gather" for form in ("", "_out", "_coalesced")},
    **{f"reduce_scatter_tensor{form}": "reduce_scatter" for form in ("", "_out", "_coalesced")},
    "all_to_all_single": "all_to_all",
}
_NAMES = {method: name for name, methods in _METHODS.items() for method in methods.split()}
_IDEMPOTENT = ("MAX", "MIN", "AVG", "BAND", "BOR")
_FOLLOWED = ("all_reduce", "reduce", "all_gather", "gather")


@cache
def _gathers() -> dict[Any, str]:
    """The gathers that call `__torch_function__`, and so reach a split tensor as one operation."""
    names = ("all_gather", "all_gather_into_tensor", "all_gather_single", "gather")
    return {getattr(dist, name): name for name in names if hasattr(dist, name)}


def follow(overcounts: Overcounts, op: Op, run: regions.Run) -> Any:
    """Run an operation of the model. Collectives that bypass `__torch_function__` go to `_gate` instead."""
    if (name := _functional_name(op)) is not None:
        is_overcount = _is_overcount(overcounts.world, name, op.tensors(), None)
        result = run(op)
        if is_overcount:
            overcounts.add(ModelCollective(name), op.tensors(), tensors_in(result))
        return result
    if _gathers_rows(op):
        result, is_rooted = run(op), op.func is dist.gather
        outputs = tensors_in(op["gather_list"] if is_rooted else op.args[0])
        overcounts.add(ModelCollective(_gathers()[op.func], is_rooted=is_rooted), [], outputs)
        return result
    return overcounts.follow(op, run)


def _gathers_rows(op: Op) -> bool:
    """With `async_op`, the values would arrive only after the fallback has written them back to the pieces."""
    return op.func in _gathers() and not op.kwargs.get("async_op") and any(isinstance(x, Shell) for x in op.tensors())


def region_for(op: Op) -> str:
    """The region for `op` to run in, once its split operands have been gathered."""
    if (name := _functional_name(op)) is not None:
        _refuse(name)
    return regions.UNCHECKED if _gathers_rows(op) and isinstance(regions.innermost(), Overcounts) else regions.GATHERED


def _functional_name(op: Op) -> str | None:
    """The kind of `op`, if it is a functional collective that could repeat the batch."""
    name = _OPERATORS.get(_torch.functional_collective(op.func) or "")
    return None if name is None or any(isinstance(x, str) and x.upper() in _IDEMPOTENT for x in op.args) else name


def _refuse(name: str) -> None:
    raise RuntimeError(str(ModelCollective(name)))


def _is_overcount(world: World, name: str, inputs: list[Tensor], group: Any) -> bool:
    """Whether all ranks pass the same values. If so it raises, unless `Overcounts` can follow the result."""
    objects = _torch.objects_in_flight()
    name += "_object" * bool(objects)
    if objects and all(isinstance(each, (str, bool, type(None))) for each in objects):
        return False
    if any(isinstance(x, Shell) for x in leaves(objects or inputs)):
        _refuse(name)
    are_all_here = group is None or group.size() == world.size
    if are_all_here and not world.is_same(digest_of_contents(objects or inputs), f"the model's own {name}"):
        return False
    if objects and _are_scalars(objects[0]):  # Python may well take their mean.
        ModelCollective(name).warn()
        return False
    if name not in _FOLLOWED or regions.innermost() is regions.GATHERED:
        _refuse(name)
    return True


def _are_scalars(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else [value]
    return all(isinstance(each, (int, float, str)) or getattr(each, "ndim", None) == 0 for each in values)


def _gate(method: str, run: Callable[[], Any], group: Any, arguments: tuple[Any, ...]) -> Any:
    world, name = current_world(), _NAMES[method]
    if world is None or any(group is own for own in (world.rows, world.gradients, world.host)) or group.size() < 2:
        return run()
    region = regions.innermost()
    if region is None or region is regions.UNCHECKED or _torch.backward_task() >= 0:
        return run()
    if name == "send":  # Only two ranks take part, so their values cannot be compared. Only sending rows is refused.
        if region is regions.GATHERED or any(isinstance(x, Shell) for x in arguments[0]):
            _refuse(name)
        return run()
    reduces, is_rooted = name in ("all_reduce", "reduce"), name in ("reduce", "gather")
    operation = getattr(arguments[-1], "reduceOp", arguments[-1])
    if isinstance(operation, dist.ReduceOp) and any(operation == getattr(dist.ReduceOp, x) for x in _IDEMPOTENT):
        return run()
    inputs = leaves(arguments[0 if reduces else 1])
    if _is_overcount(world, name, inputs, group):
        is_here = not is_rooted or getattr(arguments[-1], "rootRank", group.rank()) == group.rank()
        source = ModelCollective(name, is_shared=group.size() == world.size, is_rooted=is_rooted)
        region.add(source, inputs, leaves(arguments[0]) if is_here else [])
    return run()


def install() -> None:
    _torch.reroute_collectives(tuple(_NAMES), _gate)
