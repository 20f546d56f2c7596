"""One call of a DataParallel: split the arguments, run the model, and gather the results."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.fingerprints import watch_result
from abreast._autograd.originals import sent
from abreast._devices import made_current
from abreast._dispatch.encoder import padding_zeroed
from abreast._dispatch.gates import for_the_callers_checkpoint
from abreast._explain.report import note_fallback, warn_once
from abreast._split.arguments import Arguments
from abreast._split.buckets import Buckets
from abreast._split.fetching import Fetcher
from abreast._split.results import Gatherer, gatherer_for
from abreast._split.shards import size_of
from abreast._split.tensor import Split
from abreast._split.transform import SplitTransform
from abreast._split.writes import as_buffer
from abreast._state.tree import Pair, map_tree


class OwnPart(Protocol):
    """Takes this rank's part of the results, under `batch="local"`."""

    def rows(self, tensor: Tensor) -> Tensor: ...

    def lists(self, values: dict[str, Any], given: Container[int]) -> list[Pair]: ...


@dataclass
class Call:
    """`function` is `module` or one of its methods. Results go to `output`, and stay split unless `gather`."""

    module: nn.Module
    function: Callable[..., Any]
    arguments: Arguments
    output: torch.device
    gather: bool

    def run(self, transform: SplitTransform, own: OwnPart | None = None) -> Any:
        group, arguments, output = transform.group, self.arguments, self.output
        modules = list(self.module.modules()) if group.size > 1 else []
        _check_splittable(transform, modules)
        args, kwargs = arguments.placed(transform)
        if group.size == 1:
            with made_current(group.home):
                result = self.function(*args, **kwargs)
        else:
            devices = group.devices[: transform.batch]
            if transform.sharded:
                transform.fetcher = Fetcher(size_of(modules), devices, transform.copies)
            fetched = transform.fetcher.serves if transform.fetcher else None
            transform.buckets = Buckets(modules, devices, lazily=transform.sharded, leaves_out=fetched)
            checkpoint_lock = for_the_callers_checkpoint() if group.is_one_process else nullcontext()
            try:
                with padding_zeroed(modules), checkpoint_lock, transform.running():
                    result = self.function(*args, **kwargs)
            finally:
                _gather_buffers(transform, modules)

        in_func_transform = _torch.in_func_transform()
        gathers = self.gather or in_func_transform  # `torch.func` can unwrap only plain results.
        if transform.has_local_rows or in_func_transform:
            gather = Gatherer([], output, [])
        else:
            gather = gatherer_for(result if self.gather else None, output, modules, arguments.splits(), transform)

        def deliver(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Split):
                return gather(tensor) if gathers else gather.without_copying(tensor)
            with recording(tensor.requires_grad):  # Even a view of a parameter that was taken under `no_grad` does.
                copy = sent(tensor, output) if tensor.device in group.devices else tensor
            if copy is not tensor and output == group.home and isinstance(_torch.view_base(tensor), nn.Parameter):
                watch_result(copy)
            return copy

        def finish(tensor: Tensor) -> Tensor:
            if own is not None and arguments.ready.get(id(tensor)) is not tensor:  # Not a shared argument.
                tensor = own.rows(tensor)
            return deliver(tensor)

        values = {"result": result, "args": dict(enumerate(args)), "kwargs": kwargs}
        lists = () if own is None else own.lists(values, arguments.given())
        return map_tree(deliver, arguments.hand_back(result, finish, gathers, lists))


def _check_splittable(transform: SplitTransform, modules: Sequence[nn.Module]) -> None:
    """Warn of what cannot work on split tensors. In one process, the call then runs on the home device alone."""
    if any(map(_torch.has_old_backward_hooks, modules)):
        cause, repair = "register_backward_hook", "Use register_full_backward_hook."
    elif modules and _torch.in_transform_other_than_jvp():
        cause = "torch.func"
        repair = "Differentiate with torch.autograd, or use abreast.call_each for a weight per sample."
    else:
        return
    if not transform.group.is_one_process:
        warn_once(f"{cause} sees only this rank's part of the batch. {repair}", category=UserWarning)
        return
    transform.splits, home = False, transform.group.home
    note_fallback(cause, f"the whole call ran on {home}")
    warn_once(
        f"{cause} cannot work on split tensors, so abreast runs the call on {home} alone. The answer is right, but "
        f"slower. {repair}"
    )


def _gather_buffers(transform: SplitTransform, modules: Sequence[nn.Module]) -> None:
    """Gather each split tensor that was put straight into `_buffers`, as an Ensemble does. `plain_buffer` misses it."""
    for module in modules:
        for name, buffer in module._buffers.items():
            if isinstance(buffer, Split):
                module._buffers[name] = as_buffer(transform, buffer)
