"""Captures CUDA graphs, all in one pool of memory on each device, and puts torch right after a capture has failed."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from abreast import _torch

T = TypeVar("T")

_pools: dict[torch.device, GraphPool] = {}
# After a capture that could not end, torch's allocator of pinned memory still points to the graph.
_unfinished: list[Any] = []


def pool_on(device: torch.device) -> GraphPool:
    return _pools.get(device) or _pools.setdefault(device, GraphPool(device))


class GraphPool:
    """Graphs that share their memory, so that many cases take no more than the largest.

    Each overwrites the others' outputs. So hold the `lock` from before `replay` until they have been copied.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.Lock()
        self._module: Any = torch.get_device_module(device)
        # Torch's default stream for captures is on the device that was captured first. Nothing but captures runs on
        # this one, so its cuBLAS workspace is in the pool too, and stays valid when torch 2.13 drops it with a graph.
        self._stream = self._module.Stream(device)
        self._last_stream = torch.accelerator.current_stream(device)
        self._graphs = weakref.WeakSet[Any]()

    def follow_last_replay(self) -> None:
        """Have the current stream wait for the one that the pool was last used on."""
        if (stream := torch.accelerator.current_stream(self.device)) != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def capture(self, run: Callable[[], T]) -> tuple[Any, T]:
        """The graph of `run`, and what that returns. The device must be the current one."""
        other = next(iter(self._graphs), None)  # A pool's handle is void once its last graph has gone.
        handle = self._module.graph_pool_handle() if other is None else other.pool()
        graph, collects = self._module.CUDAGraph(), gc.isenabled()
        gc.disable()  # Freeing another graph would spoil the capture.
        try:
            result = self._record(graph, run, handle, self._stream)
        except BaseException:
            self._recover(graph, handle)
            raise
        finally:
            if collects:
                gc.enable()
        self._graphs.add(graph)
        return graph, result

    def _record(self, graph: Any, run: Callable[[], T], handle: Any, stream: Any) -> T:
        # Torch stays on the capture's stream if that cannot end. In its default mode, a DataLoader's thread that pins
        # memory would spoil the capture, and raise.
        with self._module.stream(stream), self._module.graph(graph, handle, stream, "thread_local"):
            return run()

    def _recover(self, graph: Any, handle: Any) -> None:
        _pools.pop(self.device, None)
        if _torch.abandon_capture(self.device, handle):
            _unfinished.append(graph)
        # In torch 2.11 every later draw on the device would raise, until some capture has ended well.
        with suppress(RuntimeError):
            scratch, stream = torch.empty(1, device=self.device), self._module.Stream(self.device)
            self._record(self._module.CUDAGraph(), scratch.zero_, None, stream)
