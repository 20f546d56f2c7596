"""CUDA graphs for the simulated devices, which have them only inside :func:`installed`.

What they have in common with CUDA's:

* A capture changes no tensor and no generator, and leaves its outputs full of junk.
* A replay reads and writes the captured memory, whatever ``.data`` has become. It draws afresh and counts no write.
* Operators on the CPU, or on another stream, run during the capture and never again. A CPU scalar is frozen.
* An operator that waits for the device raises, and the capture then cannot end. As in torch 2.11, that leaves the
  capture's stream current and the device in :data:`stuck`, where every draw would raise, until a capture ends well.
* A replay overwrites the outputs of the other graphs in its pool. A pool cannot be used once its graphs have gone.
* The default stream for captures is on the device that was current at the first one.

An operator is the unit here, so a custom one runs its Python at each replay. A graph keeps its memory alive.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import simdevices

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
_handles = itertools.count(1)
_pools: dict[int, weakref.WeakSet[CUDAGraph]] = {}
_capturing: list[torch.Stream] = []
#: The devices whose generators take a capture to be under way.
stuck: set[torch.device] = set()


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def _memory(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _pinned_down(value: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.clone() if x.is_cpu and not x.ndim else x.data, value)


def _waits(func: Any, args: Any, kwargs: Any) -> bool:
    name = func._schema.name
    if name in _INDEXING:
        return any(x.dtype == torch.bool or x.is_cpu for x in _tensors(args[1]))
    if name == "aten::_to_copy":
        return (kwargs.get("device") or args[0].device).type != args[0].device.type and not kwargs.get("non_blocking")
    if name == "aten::copy_":
        return args[0].device.type != args[1].device.type and not any(args[2:])
    return name == "aten::_linalg_check_errors" or not _WAITING.isdisjoint(func.tags)


class _Capture(TorchDispatchMode):
    """Runs each kernel to learn what it returns, and notes what it takes to undo that."""

    def __init__(self, stream: torch.Stream) -> None:
        super().__init__()
        self.stream, self.is_spoilt = stream, False
        self.kernels: list[tuple[Any, Any, Any, list[Tensor | None]]] = []
        #: By address: the memory, and what it held before the capture unless that has made it.
        self.memory: dict[int, tuple[Tensor, Tensor | None]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        places = [*(x.device for x in _tensors((args, kwargs))), kwargs.get("device") or torch.device("cpu")]
        device = next((place for place in places if place.type == "sim"), None)
        is_kernel = device is not None and not func.is_view and torch.Tag.inplace_view not in func.tags
        if not is_kernel or simdevices.current_stream(device) != self.stream:
            return func(*args, **kwargs)
        if _waits(func, args, kwargs):
            self.is_spoilt = True
            raise RuntimeError("sim error: operation not permitted when stream is capturing")
        operands = {x.untyped_storage().data_ptr(): _memory(x) for x in _tensors((args, kwargs)) if not x.is_cpu}
        self.memory |= {at: (x, x.clone()) for at, x in operands.items() if at not in self.memory}
        fixed = _pinned_down((args, kwargs))
        result = func(*args, **kwargs)
        made = [None if x.untyped_storage().data_ptr() in operands else _memory(x) for x in _tensors(result)]
        self.memory |= {x.data_ptr(): (x, None) for x in made if x is not None}
        self.kernels.append((func, *fixed, made))
        return result


class CUDAGraph:
    def capture_begin(self, pool: int | None = None, capture_error_mode: str = "global") -> None:
        stream = simdevices.current_stream()
        if stream.stream_id == 0:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if pool in _pools and not _pools[pool]:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED")
        self._pool, self._generator = pool or graph_pool_handle(), simdevices.get_rng_state()
        _pools.setdefault(self._pool, weakref.WeakSet()).add(self)
        stuck.add(stream.device)
        self._capture = _Capture(stream)
        self._capture.__enter__()
        _capturing.append(stream)

    def capture_end(self) -> None:
        _capturing.remove(self._capture.stream)
        self._capture.__exit__(None, None, None)
        simdevices.set_rng_state(self._generator, self._capture.stream.device)
        for memory, before in self._capture.memory.values():
            if before is not None:
                memory.copy_(before)
        self._spoil_outputs()
        if self._capture.is_spoilt:
            raise RuntimeError("sim error: operation failed due to a previous error during capture")
        stuck.discard(self._capture.stream.device)

    def _spoil_outputs(self) -> None:
        for memory, before in self._capture.memory.values():
            if before is None:
                memory.fill_(255)

    def pool(self) -> int:
        return self._pool

    def replay(self) -> None:
        if self._capture.is_spoilt or is_current_stream_capturing():
            raise RuntimeError("A graph can be replayed only after its own capture, and outside any other.")
        device = self._capture.stream.device
        with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast(), torch.inference_mode():
            for graph in _pools[self._pool]:
                graph._spoil_outputs()
            for func, args, kwargs, made in self._capture.kernels:
                with simdevices.device(device):
                    results = _tensors(func(*args, **kwargs))
                for target, result in zip(made, results, strict=True):
                    if target is not None:
                        target.copy_(_memory(result))


class graph:
    default_capture_stream: torch.Stream | None = None

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: int | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        if stream is None:
            stream = graph.default_capture_stream = graph.default_capture_stream or torch.Stream()
        self._graph, self._stream, self._options = cuda_graph, stream, (pool, capture_error_mode)

    def __enter__(self) -> None:
        self._device, self._before = simdevices.current_device(), simdevices.current_stream(self._stream.device)
        simdevices.set_stream(self._stream)
        self._graph.capture_begin(*self._options)

    def __exit__(self, *exception: object) -> None:
        self._graph.capture_end()
        simdevices.set_stream(self._before)
        simdevices.set_device(self._device)


def graph_pool_handle() -> int:
    return next(_handles)


def is_current_stream_capturing() -> bool:
    return simdevices.current_stream() in _capturing


@contextmanager
def installed() -> Iterator[None]:
    """Give ``torch.sim`` graphs for the length of a ``with`` block."""
    names = {each.__name__: each for each in (CUDAGraph, graph, graph_pool_handle, is_current_stream_capturing)}
    with mock.patch.multiple(simdevices, create=True, **names):
        yield
