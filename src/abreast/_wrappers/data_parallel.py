"""`DataParallel`: one batch over several devices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.fingerprints import watch_result
from abreast._autograd.originals import sent
from abreast._devices import Device, as_device, as_devices, move
from abreast._dispatch.encoder import padding_zeroed
from abreast._dispatch.gates import for_the_callers_checkpoint
from abreast._distributed.fsdp import refuse
from abreast._distributed.local_rows import own_rows
from abreast._distributed.ranks import Ranks, check_batch, check_model, group_for
from abreast._distributed.transform import RankTransform
from abreast._explain.report import note_fallback, warn_once
from abreast._split.arguments import Arguments, check_dims
from abreast._split.buckets import Buckets
from abreast._split.group import group_of
from abreast._split.results import Gathering, kept_results
from abreast._split.shards import shard_plan
from abreast._split.tensor import Split
from abreast._split.transform import SplitTransform
from abreast._state.modules import is_wrapper
from abreast._state.tree import leaves, map_tree
from abreast._wrappers.base import Path, descend, method_of
from abreast._wrappers.multi_device import MultiDeviceWrapper


class DataParallel(MultiDeviceWrapper):
    """Runs each call of `module` once, on tensors that are split over several devices, with one device's answer.

    The first four parameters are those of `nn.DataParallel`. Any method may be called, with any arguments. The first
    tensor argument sets the batch size B, and every tensor with B rows on `dim` is split. The model sees whole-batch
    shapes, so a wrong guess costs time and never changes the answer.

    Under torchrun each rank takes one of the devices, and every rank must build the wrapper and make the same calls.

    Args:
        module: The model, which is moved to the first device and otherwise left as it is.
        device_ids: Ints, strings or devices, which may repeat. By default, every device of the accelerator.
        output_device: Where results go. By default, the first device.
        dim: The batch axis of the arguments.
        dims: The batch axis of particular arguments, by name, or None for one that is not to be split.
        gather: If False, results stay split, so that the loss is spread too.
        shard: If True, each parameter, and so its gradient and optimizer state, lives on one of the devices.
            Under torchrun this is FSDP2.
        batch: Under torchrun, whether each rank passes the "whole" batch or its "local" rows.
    """

    _reserved = ("module", "device_ids", "output_device", "dim", "no_sync")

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
        output = None if output_device is None else as_device(output_device)
        if type(dim) is not int:
            raise TypeError(f"dim is the batch axis, an int, but got {dim!r}. For an axis per argument, use dims=.")
        check_batch(batch)
        self._own(dim=dim, _dims=check_dims(dims, self._wrapped), _gather=gather, _shard=shard, _batch=batch)
        group = group_for(None if device_ids is None else devices)
        if group is not None and group.size > 1:
            check_model(self._wrapped, shard=shard)
        if group is not None and (group.size > 1 or device_ids is None):
            output = group.home if output in devices else output
            devices = [group.home]
        self._own(device_ids=devices, output_device=output or devices[0])
        self._place()
        self._join()

    device_ids: list[torch.device]
    output_device: torch.device
    dim: int
    _ranks: Ranks | None = None

    def _join(self) -> Ranks | None:
        """What the wrapper keeps under torchrun. A copy of the wrapper makes its own, at its first call."""
        if self._ranks is None and (group := group_for(self.device_ids)) is not None and group.size > 1:
            if self.device_ids != [group.home]:
                self._own(device_ids=[group.home], output_device=group.home)
                self._place()
            self._own(_ranks=Ranks(group, self._wrapped, local=self._batch == "local", shard=self._shard))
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

    def _place(self) -> None:
        home = self.device_ids[0]
        owners = shard_plan(self._wrapped, self.device_ids) if self._shard else {}
        move(self._wrapped, lambda tensor: owners.get(id(tensor), home))

    def _write(self, path: Path, module: nn.Module, name: str, value: Any) -> None:
        super()._write(path, module, name, value)
        if self._ranks is not None and isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self._ranks.assigned[".".join((*path, name))] = value
        if isinstance(value, (nn.Module, nn.Parameter)) or name in module._buffers:
            home = self._moved_to or self.device_ids[0]
            keep = {home} if self._moved_to or not self._shard else set(self.device_ids)
            move(module, lambda tensor: tensor.device if tensor.device in keep else home)

    def _invoke(self, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = descend(self._wrapped, path)
        function = method_of(module, method)
        arguments = Arguments(module.forward if method == "__call__" else function, args, kwargs, self.dim, self._dims)
        run = partial(self._run, module, function, arguments)
        if self._moved_to is None and (ranks := self._join()) is not None:
            name = "".join(f".{name}" for name in (*path, "forward" if method == "__call__" else method))
            return ranks.run(name, arguments, run)
        group = group_of(tuple(self.device_ids) if self._moved_to is None else (self._moved_to,))
        return run(SplitTransform(group, arguments.batch, self.dim, self._shard))

    def _run(self, module: nn.Module, function: Callable[..., Any], arguments: Arguments, call: SplitTransform) -> Any:
        group, output = call.group, self._moved_to or self.output_device
        modules = list(module.modules()) if group.size > 1 else []
        if reason := _why_not_to_split(modules):
            _run_whole(call, *reason)
        args, kwargs = arguments.placed(call)
        if group.size == 1:
            result = function(*args, **kwargs)
        else:
            call.buckets = Buckets(partial(_bucketed_tensors, modules), group.devices[: call.batch], lazily=self._shard)
            in_turn = for_the_callers_checkpoint() if group.is_local else nullcontext()
            try:
                with padding_zeroed(modules), in_turn, call.running():
                    result = function(*args, **kwargs)
            finally:
                _settle_buffers(modules)

        gathers = self._gather or _torch.in_func_transform()  # A transform unwraps only plain results.
        gather = _gathering(result if self._gather else None, output, modules, arguments, call)

        def deliver(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Split):
                return gather(tensor) if gathers else gather.without_copying(tensor)
            with recording(_torch.has_history(tensor)):
                copy = sent(tensor, output) if tensor.device in group.devices else tensor
            if copy is not tensor and output == group.home and isinstance(_torch.view_base(tensor), nn.Parameter):
                watch_result(copy)
            return copy

        member_axes = self._wrapped._member_axes if is_wrapper(self._wrapped) else 0

        def finish(tensor: Tensor) -> Tensor:
            if isinstance(call, RankTransform) and self._batch == "local" and self._gather:
                is_shared_argument = arguments.ready.get(id(tensor)) is tensor
                tensor = tensor if is_shared_argument else own_rows(call, tensor, member_axes)
            return deliver(tensor)

        return map_tree(deliver, arguments.hand_back(result, finish, gathers))


def _gathering(
    result: Any, output: torch.device, modules: Sequence[nn.Module], arguments: Arguments, call: SplitTransform
) -> Gathering:
    """Gathers `result`, which goes on sharing memory with the arguments, buffers and attributes that it did."""
    if (isinstance(call, RankTransform) and call.rows is not None) or _torch.in_func_transform():
        return Gathering([], output, [])
    results = leaves(result)
    kept = kept_results(modules, results) if output == call.group.home else []
    buffers = [(x.source, x.copy) for x in call.mirrors.values() if isinstance(x.source, Split) and x.copy is not None]
    given = Gathering([], call.group.home, arguments.splits())
    for x, buffer in buffers:
        if not buffer.requires_grad and (alias := given.without_copying(x)) is not x:
            buffer.data = alias.detach()
    gather = Gathering([*results, *(x for _, _, x in kept)], output, [*arguments.splits(), *buffers])
    for table, name, x in kept:
        table[name] = gather(x)
    for table, name, x in (
        kept_results(modules, [x for x, _ in arguments.splits()]) if output == call.group.home else []
    ):
        table[name] = gather.without_copying(x)
    return gather


def _why_not_to_split(modules: Sequence[nn.Module]) -> tuple[str, str] | None:
    """What keeps a call from running on split tensors, and the repair."""
    if any(map(_torch.has_old_backward_hooks, modules)):
        return "register_backward_hook", "Use register_full_backward_hook."
    if modules and _torch.in_transform_other_than_jvp():
        return "torch.func", "Differentiate with torch.autograd, or use abreast.call_each for a weight per sample."
    return None


def _run_whole(call: SplitTransform, cause: str, repair: str) -> None:
    if not call.group.is_local:
        warn_once(f"{cause} sees only this rank's part of the batch. {repair}", category=UserWarning)
        return
    call.splits = False
    note_fallback(cause, f"the whole call ran on {call.group.home}")
    warn_once(
        f"{cause} cannot work on split tensors, so abreast runs the call on {call.group.home} alone. The answer is "
        f"right, but slower. {repair}"
    )


def _bucketed_tensors(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The parameters and buffers that go to the other devices in buckets."""
    found: dict[int, Tensor] = {}
    for module in modules:
        if getattr(module, "sparse", False) is True:  # A bucket's gradient is dense.
            continue
        if isinstance(module, _torch.BatchNorm) and module.training:  # The home device applies these.
            continue
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                continue
            # Backward runs all that lies behind a bucket: hooks would fire with None, and old graphs be run again.
            if tensor.is_leaf and not _torch.has_hooks(tensor):
                found[id(tensor)] = tensor
    return list(found.values())


def _settle_buffers(modules: Sequence[nn.Module]) -> None:
    """Gather a split tensor that the model has put straight into its table of buffers, where no hook sees it."""
    for module in modules:
        for name, buffer in module._buffers.items():
            if isinstance(buffer, Split):
                module._buffers[name] = buffer.full_tensor()
