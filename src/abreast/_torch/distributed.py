"""`torch.distributed`: its store and collectives, DistributedDataParallel and FSDP2."""

from __future__ import annotations

import importlib
import inspect
import sys
import traceback
from functools import cache
from typing import Any

import torch

from abreast._torch.operators import is_dispatcher_op

_FSDP_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state"
_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def job_store() -> Any:
    """The store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def checkpoint_chunk(start: int, piece: torch.Tensor) -> Any:
    """Describes, for `torch.distributed.checkpoint`, the part of a tensor that begins at the row `start`."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size([start, *[0] * (piece.ndim - 1)]), piece.shape)


def checkpoint_item(name: str, tensor: torch.Tensor, chunk: Any) -> Any:
    """The request to save that part of `tensor`."""
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
    return WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)


def all_gather_single(target: torch.Tensor, source: torch.Tensor, group: Any) -> None:
    """`all_gather_into_tensor`, which torch 2.13 renames to `all_gather_single`."""
    stock = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
    stock(target, source, group=group)


def objects_in_flight() -> list[Any]:
    """The object that `all_gather_object` or `gather_object` is sending, if this thread is in one."""
    codes = [
        inspect.unwrap(getattr(torch.distributed, name)).__code__ for name in ("all_gather_object", "gather_object")
    ]
    return [frame.f_locals["obj"] for frame, _ in traceback.walk_stack(None) if frame.f_code in codes]


def functional_collective(func: Any) -> str | None:
    """The name of `func`, if it is an operator of `torch.distributed._functional_collectives`."""
    if not is_dispatcher_op(func):
        return None
    space, _, name = getattr(func, "_overloadpacket", func)._qualified_op_name.partition("::")
    return name if space in ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional") else None


def in_ddp_forward() -> bool:
    """Whether a DistributedDataParallel is running its module."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def is_fsdp_hook(hook: Any) -> bool:
    """Whether `hook` is one of the Functions or tensor hooks by which FSDP2 follows backward. They change nothing."""
    return _FSDP_STATE in sys.modules and id(getattr(hook, "__func__", hook)) in _fsdp_hook_ids()


@cache
def _fsdp_hook_ids() -> set[int]:
    """Ids, since a user's hook need not be hashable."""
    state, group = importlib.import_module(_FSDP_STATE), importlib.import_module(_FSDP_GROUP)
    hooks = [state.FSDPState._pre_backward, group.RegisterPostBackwardFunction]
    if hasattr(state, "RegisterPreBackwardFunction"):  # Not in torch 2.11.
        hooks.append(state.RegisterPreBackwardFunction)
    return set(map(id, hooks))


def drop_fsdp_mark(module: torch.nn.Module) -> None:
    """Other libraries read this mark to learn that FSDP2 manages a module."""
    vars(module).pop("_is_fsdp_managed_module", None)


def in_fsdp() -> bool:
    """Whether this thread is in the code by which FSDP2 gathers and frees weights."""
    modules = {id(vars(sys.modules[name])) for name in (_FSDP_STATE, _FSDP_GROUP) if name in sys.modules}
    return any(id(frame.f_globals) in modules for frame, _ in traceback.walk_stack(None))
