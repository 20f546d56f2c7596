"""Runs a program's graph as a CUDA graph, which launches all its kernels at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._compile.backends import Runner
from abreast._compile.program import Program
from abreast._compile.undo import Undo


def suits(program: Program) -> bool:
    """A CUDA graph is on one device. It reuses its memory, so it cannot keep tensors for a backward pass."""
    if len(program.devices) != 1 or type(program) is not Program:
        return False
    return hasattr(torch.get_device_module(next(iter(program.devices))), "CUDAGraph")


def captured(program: Program, pool: list[Tensor], undo: Undo) -> Runner:
    """`program.run` as a CUDA graph. That reads and writes fixed addresses, so what changes is copied in and out."""
    (device,), run = program.devices, program.run
    module: Any = torch.get_device_module(device)
    changing = [index for index, position in enumerate(program.inputs) if position in program.changing]
    written = [index for index in changing if program.inputs[index] in program.written]
    static = [program.uncounting(pool)[position].detach() for position in program.inputs]
    for index in changing:
        static[index] = torch.empty_like(static[index]).copy_(static[index])
        if static[index].stride() != pool[program.inputs[index]].stride():
            raise ValueError("an argument is not dense in memory; pass argument.contiguous()")
    fixed = [index for index in range(len(static)) if index not in changing]
    addresses, graph = [static[index].data_ptr() for index in fixed], module.CUDAGraph()
    with torch.accelerator.device_index(device.index):
        with undo:  # Kernels are compiled and tuned at their first run, which a capture does not allow.
            run(*static)
        with undo, module.graph(graph):
            outputs = run(*static)
    if any(x.untyped_storage().nbytes() != x.nbytes for x in outputs) or not _are_apart([*outputs], static):
        raise ValueError("a result or a gradient is a view")
    counted = [index for index, position in enumerate(program.inputs) if position in program.written]

    def replay(*inputs: Tensor) -> Sequence[Tensor]:
        if [inputs[index].data_ptr() for index in fixed] != addresses:
            return run(*inputs)
        with torch.no_grad(), torch.accelerator.device_index(device.index):
            for index in changing:
                static[index].copy_(inputs[index])
            graph.replay()
            for index in written:
                inputs[index].copy_(static[index])
            torch.autograd.graph.increment_version([inputs[index] for index in counted])
            return [output.clone() for output in outputs]  # The next run overwrites the graph's own.

    return replay


def _are_apart(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    memory = [x.untyped_storage().data_ptr() for x in outputs if x.numel()]
    return len(set(memory)) == len(memory) and set(memory).isdisjoint(x.untyped_storage().data_ptr() for x in inputs)
