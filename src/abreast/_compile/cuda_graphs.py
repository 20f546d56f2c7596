"""Runs a program's graph as a CUDA graph, which launches all its kernels at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from abreast import _torch
from abreast._compile import capture
from abreast._compile.backends import Runner
from abreast._compile.program import Program
from abreast._compile.undo import Undo
from abreast._devices import CPU, made_current

# The graph keeps its memory, and eager calls need theirs beside it: the trial's, for one. They may take a few times as
# much as compiled code. A step that leaves no room for that is too large to gain from a CUDA graph.
_ROOM = 4


def suits(program: Program) -> bool:
    """A CUDA graph is on one device. It reuses its memory, so it cannot keep tensors for a backward pass."""
    devices = program.devices - {CPU}
    if len(devices) != 1 or type(program) is not Program:
        return False
    return hasattr(torch.get_device_module(devices.pop()), "CUDAGraph")


def captured(program: Program, pool: list[Tensor], undo: Undo) -> Runner:
    """`program.run` as a CUDA graph, or as it is if the device has no room for one."""
    (device,) = program.devices - {CPU}
    tensors = program.uncounting(pool)
    inputs = [tensors[position] for position in program.inputs]
    _check_devices(program, device, inputs)
    _check_arguments(program, inputs)
    graph, module = CapturedGraph(program, device, inputs), torch.get_device_module(device)
    with made_current(device), _torch.no_autocast():
        with undo:  # Kernels are compiled and tuned at their first run, which a capture does not allow.
            program.run(*graph.loaded(inputs))
        module.empty_cache()
        reserved = module.memory_reserved(device)
        with undo:
            outputs = program.run(*graph.loaded(inputs))
            needed = module.memory_reserved(device) - reserved
            del outputs
        if _ROOM * needed > module.mem_get_info(device)[0] + needed:
            return program.run
        with undo:
            graph.capture(inputs)
    return graph


def _check_devices(program: Program, device: torch.device, inputs: list[Tensor]) -> None:
    """Work on the CPU would run once, during the capture, and every replay would repeat its result.

    That is right only for a constant, such as the one in `x[0] = 1`, unless a copy goes on reading its address.
    """
    nodes = [node for node in program.graph.graph.nodes if node.op == "call_function"]
    on_cpu = [(position, x) for position, x in zip(program.inputs, inputs, strict=True) if x.is_cpu]
    may_freeze = not any(map(_copies_without_waiting, nodes))
    is_frozen = all(may_freeze and position >= program.first_constant and not x.ndim for position, x in on_cpu)
    if not is_frozen or any(_leaves(node, device) for node in nodes):
        raise ValueError(
            f"the step uses a tensor that is not on {device}. Make its tensors there, and move batches and results "
            "outside the compiled function"
        )
    for node in nodes:
        if torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ()):
            raise ValueError(f"{node.target} says that it cannot be captured")


def _copies_without_waiting(node: Node) -> bool:
    return bool(node.kwargs.get("non_blocking") or (node.target is torch.ops.aten.copy_.default and any(node.args[2:])))


def _leaves(node: Node, device: torch.device) -> bool:
    """Whether `node` makes a tensor elsewhere than on `device`, where its operands are."""
    if not node.users and node.target is torch.ops.aten.empty.memory_format:  # A checkpoint makes one.
        return False
    if not isinstance(target := node.kwargs.get("device"), torch.device):
        return not node.all_input_nodes
    index = torch.accelerator.current_device_index() if target.index is None else target.index
    return (target.type, index) != (device.type, device.index)


def _check_arguments(program: Program, inputs: list[Tensor]) -> None:
    """The graph is given a copy of each argument, which shares no memory and begins a storage of its own."""
    storages = _torch.storage_ids(inputs)
    for position, tensor, storage in zip(program.inputs, inputs, storages, strict=True):
        if position in program.changing:
            if position in program.written and storages.count(storage) > 1:
                raise ValueError("the step writes to an argument or a gradient that shares memory with another tensor")
            if program.uses_offsets and not _fills_storage(tensor):
                raise ValueError("the step uses as_strided, and an argument is a view. Pass argument.clone()")


def _fills_storage(tensor: Tensor) -> bool:
    """Whether a clone has the same layout, and all of the storage."""
    is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return is_dense and tensor.untyped_storage().nbytes() == tensor.nbytes


def _copy(target: Tensor, source: Tensor) -> None:
    """Also for two tensors that are expanded alike, which `copy_` refuses."""
    if 0 in (strides := target.stride()):
        first = tuple(slice(None if stride else 1) for stride in strides)
        target, source = target[first], source[first]
    target.copy_(source)


class CapturedGraph:
    """A `Runner`. A CUDA graph reads and writes fixed addresses, so what changes between calls is copied in and out."""

    def __init__(self, program: Program, device: torch.device, inputs: list[Tensor]) -> None:
        self._run, self._pool = program.run, capture.pool_on(device)
        self._module: Any = torch.get_device_module(device)
        changing, written = set(program.changing), set(program.written)
        self._fixed = [index for index, position in enumerate(program.inputs) if position not in changing]
        self._written = [index for index, position in enumerate(program.inputs) if position in written]
        self._static = {
            index: x.new_empty_strided(x.shape, x.stride())
            for index, (x, position) in enumerate(zip(inputs, program.inputs, strict=True))
            if position in changing
        }
        self._written_static = [(index, self._static[index]) for index in self._written if index in self._static]
        self._addresses = self._last_addresses = [inputs[index].data_ptr() for index in self._fixed]
        #: How many calls in a row have found the weights at the same other addresses, as after `weight.data = new`.
        self.misses = 0

    def loaded(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What the graph reads in place of `inputs`."""
        with torch.no_grad():
            for index, static in self._static.items():
                _copy(static, inputs[index])
        return [self._static.get(index, x).detach() for index, x in enumerate(inputs)]

    def capture(self, inputs: Sequence[Tensor]) -> None:
        static = self.loaded(inputs)
        self._graph, outputs = self._pool.capture(lambda: self._run(*static))
        self._copied = _Outputs(outputs, static)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        addresses = [inputs[index].data_ptr() for index in self._fixed]
        if addresses != self._addresses:
            self.misses, self._last_addresses = self.misses + 1 if addresses == self._last_addresses else 1, addresses
            return self._run(*inputs)
        self.misses = 0
        if self._module.is_current_stream_capturing():  # The caller's own capture cannot hold a replay.
            return self._run(*inputs)
        with self._pool.lock, torch.no_grad():
            self._pool.follow_last_replay()
            for index, static in self._static.items():
                _copy(static, inputs[index])
            self._graph.replay()
            for index, static in self._written_static:
                _copy(inputs[index], static)
            torch.autograd.graph.increment_version([inputs[index] for index in self._written])
            return self._copied(inputs)


class _Outputs:
    """Copies of a graph's `outputs`, which share memory with each other and with the `inputs` as those do."""

    def __init__(self, outputs: Sequence[Tensor], inputs: list[Tensor]) -> None:
        self._owned: list[Tensor] = []
        # For each output: the position of its base among the inputs and then the owned, and its layout in that.
        self._views: list[tuple[int, Any]] = []
        positions = {storage: position for position, storage in enumerate(_torch.storage_ids(inputs))}
        for x in outputs:
            if (storage := _torch.storage_id(x)) not in positions:
                positions[storage], size = len(inputs) + len(self._owned), x.untyped_storage().nbytes() // x.itemsize
                self._owned.append(x if _fills_storage(x) else x.as_strided((size,), (1,), 0))
            base = [*inputs, *self._owned][positions[storage]]
            if (x.dtype, x.is_conj(), x.is_neg()) != (base.dtype, base.is_conj(), base.is_neg()):
                raise ValueError("the step returns a view with another dtype than its base. Return its clone()")
            layout = None if x is base else (x.shape, x.stride(), x.storage_offset() - base.storage_offset())
            self._views.append((positions[storage], layout))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        bases = [*inputs, *map(Tensor.clone, self._owned)]
        return [bases[at] if layout is None else _view(bases[at], *layout) for at, layout in self._views]


def _view(base: Tensor, shape: Sequence[int], strides: Sequence[int], distance: int) -> Tensor:
    return base.detach().as_strided(shape, strides, base.storage_offset() + distance)
