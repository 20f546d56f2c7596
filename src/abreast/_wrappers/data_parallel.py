"""`DataParallel`: one batch over several devices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from abreast._autograd.originals import sent
from abreast._devices import Device, as_device, as_devices
from abreast._dispatch.shell import Shell, flatten
from abreast._distributed.padding import check_pad
from abreast._distributed.ranks import Ranks, check_batch, group_for, own_devices
from abreast._distributed.reducer import Reducer
from abreast._distributed.sharded import refuse
from abreast._loading.empty import Where
from abreast._ops.op import Op
from abreast._split.arguments import Arguments, check_dims
from abreast._split.call import Call
from abreast._split.group import group_of
from abreast._split.shards import adopt, homes, place
from abreast._split.transform import SplitTransform
from abreast._state.tree import leaves, map_tree
from abreast._wrappers.base import Path, descend, method_of
from abreast._wrappers.loading import needs_values
from abreast._wrappers.model_parallel import _NEED_WHOLE_WEIGHTS, ModelParallel
from abreast._wrappers.multi_device import MultiDeviceWrapper
from abreast._wrappers.ranks_of_stages import RanksOfStages, first_device

_DDP_OPTIONS = "find_unused_parameters", "broadcast_buffers", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb"
_UNEVEN = (
    "Every rank makes each call, so one that has run out of batches must go on with empty ones, such as x[:0], and "
    "step its optimizer too"
)
#: What DistributedDataParallel has and this wrapper lacks, with what to do.
_OF_DDP = {
    "join": _UNEVEN,
    "join_hook": _UNEVEN,
    "register_comm_hook": "It averages the gradients in their own dtype, so leave the hook out",
    "process_group": "It runs on all ranks of the job, so leave the group out",
}


def _check_ddp_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        is_all_ranks = name == "process_group" and (value is None or value is torch.distributed.group.WORLD)
        if name not in _DDP_OPTIONS and not is_all_ranks:
            advice = f" {_OF_DDP[name]}." if name in _OF_DDP else ""
            raise TypeError(f"DataParallel got an unexpected keyword argument {name!r}.{advice}")


class DataParallel(MultiDeviceWrapper):
    """Runs each call of `module` once, on tensors that are split over several devices, with one device's answer.

    The first four parameters are those of `nn.DataParallel`. Any method may be called, with any arguments. The first
    tensor argument sets the batch size B, and every tensor with B rows on `dim` is split. The model sees whole-batch
    shapes, so a wrong guess costs time and never changes the answer.

    Under torchrun each rank takes one of the devices, and every rank must build the wrapper and make the same calls.

    Args:
        module: The model, which is moved to the first device and otherwise left as it is. If it is a `ModelParallel`,
            each rank is one replica, on the devices that it gives to that wrapper.
        device_ids: Ints, strings or devices, which may repeat. By default, every device of the accelerator.
        output_device: Where results go. By default, the first device.
        dim: The batch axis of the arguments.
        dims: The batch axis of particular arguments, by name, or None for one that is not to be split. With
            `batch="local"`, give "samples" (or 0) for a list with an entry for each sample, to have it joined.
        gather: If False, results stay split, so that the loss is split too.
        shard: If True, each parameter, and so its gradient and optimizer state, lives on one of the devices.
            Under torchrun this is FSDP2.
        batch: Under torchrun, whether each rank passes the "whole" batch or its "local" rows.
        pad: With `batch="local"`, the value to pad with, by the name of a parameter or of a key inside one. Those
            tensors are padded at their ends to the ranks' longest, and results are trimmed to the rank's own length.
        ddp_options: `find_unused_parameters`, `broadcast_buffers`, `static_graph`, `gradient_as_bucket_view` and
            `bucket_cap_mb` may stay from DistributedDataParallel. They have no effect.
    """

    _reserved = ("module", "device_ids", "output_device", "dim", "no_sync")

    def __init__(
        self,
        module: nn.Module,
        device_ids: Iterable[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        *,
        dims: Mapping[str, int | str | None] | None = None,
        gather: bool = True,
        shard: bool = False,
        batch: str = "whole",
        pad: Mapping[str, float] | None = None,
        **ddp_options: Any,
    ) -> None:
        _check_ddp_options(ddp_options)
        stages = module if isinstance(module, ModelParallel) else None
        super().__init__(module if stages is None else stages.module)
        devices = as_devices(device_ids)
        output = None if output_device is None else as_device(output_device)
        if type(dim) is not int:
            raise TypeError(f"dim is the batch axis, an int, but got {dim!r}. For an axis per argument, use dims=.")
        check_batch(batch)
        self._own(dim=dim, _dims=check_dims(dims, self._wrapped), _gather=gather, _shard=shard, _batch=batch)
        self._own(_pad=check_pad(pad))
        if stages is not None:
            self._own(_stages=stages, _has_output_device=output is not None)
            devices = [first_device(stages, device_ids, shard=shard)]
        are_named = device_ids is not None or stages is not None
        devices, output = own_devices(self._wrapped, devices, output, are_named=are_named, shard=shard)
        self._own(device_ids=devices, output_device=output or devices[0])
        self._place()
        self._join()

    device_ids: list[torch.device]
    output_device: torch.device
    dim: int
    _ranks: Ranks | None = None
    #: The ModelParallel that was wrapped, if any. It places the model.
    _stages: ModelParallel | None = None
    _has_output_device = True
    _pad: Mapping[str, float] = MappingProxyType({})  # For a pickle from an earlier release.

    def _join(self) -> Ranks | None:
        """What the wrapper keeps under torchrun. A copy of the wrapper makes its own, at its first call."""
        if self._ranks is None and (group := group_for(self.device_ids)) is not None and group.size > 1:
            if self.device_ids != [group.home]:
                self._own(device_ids=[group.home], output_device=group.home)
                self._place()
            kind = Ranks if self._stages is None else RanksOfStages
            local = self._batch == "local"
            self._own(_ranks=kind(group, self._wrapped, local=local, shard=self._shard, pad=dict(self._pad)))
        return self._ranks

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks is not None and self._shard:
            refuse("copying or pickling the model. Save its state with torch.distributed.checkpoint")
        return {name: value for name, value in super().__getstate__().items() if name != "_ranks"}

    def no_sync(self) -> AbstractContextManager[None]:
        """A context in which backward adds to this rank's gradients and leaves the averaging to a later one.

        In one process it does nothing.
        """
        return nullcontext() if (ranks := self._join()) is None else ranks.no_sync()

    def extra_repr(self) -> str:
        return f"device_ids={[str(device) for device in self.device_ids]}"

    def _target_devices(self) -> Sequence[torch.device]:
        return self.device_ids

    def _where(self) -> Where:
        if self._stages is not None:
            return self._stages._where()
        return homes(self._wrapped, self.device_ids, shard=self._shard)

    def _place(self) -> None:
        if self._stages is not None:
            return self._stages._place()
        return place(self._wrapped, self.device_ids, shard=self._shard)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> DataParallel:
        if self._stages is None:
            super()._apply(fn, recurse)
        else:
            self._unhook_cuts()
            self._own(_moved_to=self._stages._apply(fn, recurse)._moved_to)
        if self._shard and self._ranks is not None and self._ranks.fsdp is not None:
            self._ranks.fsdp.follow_moves()
        return self

    def _unhook_cuts(self) -> bool:
        """Whether there are cut weights. The ranks' hooks on their parts would pass for the user's, if those go."""
        cut = [p for p in self._wrapped.parameters() if isinstance(p, Shell)]
        if cut and self._ranks is not None and isinstance(self._ranks.reducer, Reducer):
            self._ranks.reducer.unhook(flatten(cut)[0])
        return bool(cut)

    def _read(self, path: Path, module: nn.Module, name: str) -> Any:
        if self._stages is not None and not path and name in self._stages._reserved:
            return getattr(self._stages, name)
        if name in _OF_DDP and not path and not hasattr(module, name):
            raise AttributeError(f"abreast's DataParallel has no {name}. {_OF_DDP[name]}.")
        return super()._read(path, module, name)

    def _write(self, path: Path, module: nn.Module, name: str, value: Any) -> None:
        if self._stages is not None and not path and name in self._stages._reserved:
            if name == "plan":
                self._unhook_cuts()
            setattr(self._stages, name, value)
            return
        super()._write(path, module, name, value)
        if self._ranks is not None and isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self._ranks.assigned[".".join((*path, name))] = value
        if self._stages is None and (isinstance(value, (nn.Module, nn.Parameter)) or name in module._buffers):
            adopt(module, [self._moved_to] if self._moved_to else self.device_ids, shard=self._shard)

    @needs_values
    def _invoke(self, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stages is not None:
            return self._invoke_stages(self._stages, path, method, args, kwargs)
        call = self._call_of(path, method, self._moved_to or self.output_device, (args, kwargs))
        if self._moved_to is None and (ranks := self._join()) is not None:
            return ranks.run((*path, "forward" if method == "__call__" else method), call)
        group = group_of(tuple(self.device_ids) if self._moved_to is None else (self._moved_to,))
        return call.run(SplitTransform(group, call.arguments.batch, self.dim, self._shard))

    def _call_of(self, path: Path, method: str, output: torch.device, given: tuple[Any, Any]) -> Call:
        module = descend(self._wrapped, path)
        function = method_of(module, method)
        arguments = Arguments(module.forward if method == "__call__" else function, *given, self.dim, self._dims)
        return Call(module, function, arguments, output, self._gather)

    def _invoke_stages(self, stages: ModelParallel, path: Path, method: str, args: Any, kwargs: Any) -> Any:
        """Unless `output_device` was given, results return to the first argument's device, as ModelParallel's do."""
        output = self.output_device if self._has_output_device else None
        joins_weights = method in _NEED_WHOLE_WEIGHTS and self._unhook_cuts()
        if self._moved_to is not None or joins_weights or not isinstance(ranks := self._join(), RanksOfStages):
            result = stages._invoke(path, method, args, kwargs)
            return result if output is None else map_tree(partial(sent, device=self._moved_to or output), result)
        if stages._statistics == "microbatch" and stages.microbatches > 1:
            raise ValueError(
                "With statistics='microbatch' each micro-batch is a batch of its own, which the ranks cannot share. "
                "Leave it out, or use DistributedDataParallel."
            )
        op = Op(method_of(descend(self._wrapped, path), method), args, kwargs)
        output = output or next((x.device for x in leaves((args, kwargs))), self.output_device)
        make_call = partial(self._call_of, path, method, output)
        return ranks.call(stages._placer, ".".join([*path, method]), op, stages.microbatches, output, make_call)
