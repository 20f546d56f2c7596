"""What a queued operation must keep of the moment at which the model asked for it, and which operations can wait."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.stack import thread
from abreast._ops.op import Op
from abreast._ops.operands import ATOMS
from abreast._placement.run import autocast
from abreast._placement.run.router import Router
from abreast._placement.run.routing import has_foreign_memory
from abreast._split.later import Later

_CONSTANTS = ATOMS | {complex, type(...), torch.memory_format, torch.layout, Later}
# Models catch the errors that these raise for some values. On a GPU, checking makes the host wait in any case.
_CHECKING = frozenset(
    f"{prefix}{name}" for prefix in ("", "linalg_") for name in "cholesky inv inverse solve eig eigh svd".split()
)


class Moment(NamedTuple):
    settings: _torch.Settings
    casts: autocast.Settings
    transforms: tuple[Any, ...]
    module: Any
    recording: Any

    @classmethod
    def of(cls, router: Router) -> Moment:
        casts = autocast.settings_of(router.placement.device_types)
        recording = None if router.tapes is None else router.tapes.region
        return cls(_torch.Settings.now(), casts, thread.stack, router.module_placement, recording)

    @contextmanager
    def restored(self, router: Router) -> Iterator[None]:
        def set_own(moment: Moment) -> None:
            thread.stack, router.module_placement = moment.transforms, moment.module
            if router.tapes is not None:
                router.tapes.region = moment.recording

        now = Moment.of(router)
        with ExitStack() as stack:
            if now != self:
                stack.callback(set_own, now)
                set_own(self)
                stack.enter_context(autocast.using(self.casts))
                stack.enter_context(self.settings.restored())
            yield


class Streams:
    """The current streams of some devices, as a call began. Only work on those is queued."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._indices = [device.index for device in devices if device != CPU]
        self._first = self._current()

    def _current(self) -> list[torch.Stream]:
        return list(map(torch.accelerator.current_stream, self._indices))

    def are_same(self) -> bool:
        return self._current() == self._first

    @contextmanager
    def first(self) -> Iterator[None]:
        """Run a block on those streams, and have the current ones wait for it. The current device stays as it is."""
        with ExitStack() as stack:
            if self._indices:
                stack.callback(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
            for now, first in zip(self._current(), self._first, strict=True):
                if now != first:
                    stack.callback(now.wait_stream, first)
                    stack.enter_context(first)
            yield


def can_wait(ops: Sequence[Op], result: Any) -> bool:
    """Whether the last of `ops`, one for each slot, would later give what the first has given, but for its rows."""
    if ops[0].name in _CHECKING or not all(isinstance(x, Tensor) or x is None for x in _leaves(result)):
        return False
    first, *others = (_leaves((op.args, list(op.kwargs.values()))) for op in ops)
    for value, *rest in zip(first, *others, strict=False):
        if not isinstance(value, Tensor):
            if type(value) not in _CONSTANTS:  # It may change, as an array or a generator does.
                return False
        elif has_foreign_memory(value) or any(map(value.requires_grad.__ne__, _flags(rest))):
            return False
    return True


def _flags(values: Sequence[Any]) -> list[bool]:
    tensors = [value.tensor if type(value) is Later else value for value in values]
    return [tensor.requires_grad for tensor in tensors if isinstance(tensor, Tensor)]


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, (tuple, list)) else [value]
