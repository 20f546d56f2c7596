"""`DataParallel`: one batch over several devices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.devices import Device, as_device, as_devices, send
from abreast._core.encoder import padding_zeroed
from abreast._core.tree import map_tree
from abreast._split.arguments import Arguments, check_dims
from abreast._split.buckets import Buckets
from abreast._split.call import SplitCall
from abreast._split.group import Group, group_of
from abreast._split.shards import shard_plan
from abreast._split.tensor import Split
from abreast._wrappers.base import Path, descend
from abreast._wrappers.spread import Spread, move


class DataParallel(Spread):
    """Runs each call of `module` once, on tensors that are split over several devices, with one device's answer.

    The first four parameters are those of `nn.DataParallel`. Any method may be called, with any arguments. The first
    tensor argument sets the batch size B, and every tensor with B rows on `dim` is split. The model sees whole-batch
    shapes, so a wrong guess costs time and never changes the answer.

    Args:
        module: The model, which is moved to the first device and otherwise left as it is.
        device_ids: Ints, strings or devices, which may repeat. By default, every device of the accelerator.
        output_device: Where results go. By default, the first device.
        dim: The batch axis of the arguments.
        dims: The batch axis of particular arguments, by name, or None for one that is not to be split.
        gather: If False, results stay split, so that the loss is spread too.
        shard: If True, each parameter, and so its gradient and optimizer state, lives on one of the devices.
        batch: Under torchrun, whether each rank passes the "whole" batch or its "local" rows.
    """

    _reserved = ("module", "device_ids", "output_device", "dim")

    def __init__(
        self,
        module: nn.Module,
        device_ids: Iterable[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        *,
        dims: Mapping[str, int | None] | None = None,
        gather: bool = True,
        shard: bool = False,
        batch: str = "whole",
    ) -> None:
        super().__init__(module)
        devices = as_devices(device_ids)
        output = devices[0] if output_device is None else as_device(output_device)
        if type(dim) is not int:
            raise TypeError(f"dim is the batch axis, an int, but got {dim!r}. For an axis per argument, use dims=.")
        if batch not in ("whole", "local"):
            raise ValueError(f"batch must be 'whole' or 'local', but got {batch!r}.")
        self._own(device_ids=devices, output_device=output, dim=dim)
        self._own(_dims=check_dims(dims, self._wrapped), _gather=gather, _shard=shard)
        self._place()

    device_ids: list[torch.device]
    output_device: torch.device
    dim: int

    def extra_repr(self) -> str:
        return f"device_ids={[str(device) for device in self.device_ids]}"

    def _spread_over(self) -> Sequence[torch.device]:
        return self.device_ids

    def _place(self) -> None:
        home = self.device_ids[0]
        owners = shard_plan(self._wrapped, self.device_ids) if self._shard else {}
        move(self._wrapped, lambda tensor: owners.get(id(tensor), home))

    def _write(self, path: Path, module: nn.Module, name: str, value: Any) -> None:
        super()._write(path, module, name, value)
        if isinstance(value, (nn.Module, nn.Parameter)) or name in module._buffers:
            home = self._moved_to or self.device_ids[0]
            keep = {home} if self._moved_to or not self._shard else set(self.device_ids)
            move(module, lambda tensor: tensor.device if tensor.device in keep else home)

    def _invoke(self, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = descend(self._wrapped, path)
        function = getattr(module, method)
        group = group_of(tuple(self.device_ids) if self._moved_to is None else (self._moved_to,))
        call = SplitCall(group, dim=self.dim, sharded=self._shard)
        arguments = Arguments(call, module.forward if method == "__call__" else function, args, kwargs, self._dims)
        if group.size == 1:
            result = function(*arguments.args, **arguments.kwargs)
        else:
            modules = list(module.modules())
            call.buckets = Buckets(partial(_travellers, modules), group.devices[: call.batch], lazily=self._shard)
            with padding_zeroed(modules), call.running():
                result = function(*arguments.args, **arguments.kwargs)
            _settle_buffers(modules)
        return self._results(arguments, result, group)

    def _results(self, arguments: Arguments, result: Any, group: Group) -> Any:
        output = self._moved_to or self.output_device

        def finish(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Split):
                return tensor.whole(output) if self._gather else tensor
            return send(tensor, output) if tensor.device in group.devices else tensor

        return map_tree(finish, arguments.hand_back(result, finish))


def _travellers(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The parameters and buffers that go to the other devices in buckets."""
    found: dict[int, Tensor] = {}
    for module in modules:
        if getattr(module, "sparse", False) is True:  # A bucket's gradient is dense.
            continue
        if isinstance(module, private.BatchNorm) and module.training:  # The home device applies these.
            continue
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                continue
            if not private.has_hooks(tensor):  # In a bucket, they would fire with None if the tensor went unused.
                found[id(tensor)] = tensor
    return list(found.values())


def _settle_buffers(modules: Sequence[nn.Module]) -> None:
    """A buffer that the call replaced with a split tensor becomes plain, as checkpoints expect."""
    for module in modules:
        for name, buffer in module._buffers.items():
            if isinstance(buffer, Split):
                module._buffers[name] = buffer.whole()
