"""Adam with a learning rate for each member, on the CPU. torch's own kernel has one rate, and needs two more passes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor

from abreast import _torch
from abreast._kernels import native
from abreast._kernels.memory import PLAIN, lacks_memory

# With fewer elements than this, waking other threads takes longer than the step. It is torch's own figure.
_GRAIN = 32768
_is_cpu, _dtype, _shape, _layout = map(attrgetter, ("is_cpu", "dtype", "shape", "layout"))


def _is_walkable(tensors: list[Tensor]) -> bool:
    """Whether each tensor has elements, and they lie one after another in the CPU's memory."""
    return (
        PLAIN.issuperset(map(type, tensors))
        and all(map(_is_cpu, tensors))
        and set(map(_layout, tensors)) == {torch.strided}
        and all(map(Tensor.numel, tensors))
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not any(map(lacks_memory, tensors))
    )


def step(columns: Sequence[Sequence[Tensor]], rates: Tensor, betas: tuple[float, float], eps: float) -> bool:
    """Step the parameters, gradients, counts of steps and moments in `columns`, or return False if the kernel cannot.

    It needs all but the counts contiguous, [N, *shape], and all float32 or all float64, and `rates` [N] in float64.
    A small ensemble's step is mostly this Python, so the checks are written to loop in C.
    """
    parameters, grads, steps, *moments = columns
    tensors, count = [*parameters, *grads, *chain.from_iterable(moments)], len(parameters)
    if torch.compiler.is_compiling() or not _torch.is_bare(rates) or not _is_walkable([rates, *steps, *tensors]):
        return False
    shapes = list(map(_shape, tensors))
    if (
        len(moments) not in (2, 3)
        or set(map(len, columns)) != {count}
        or shapes != shapes[:count] * (2 + len(moments))
        or {shape[:1] for shape in shapes[:count]} != {rates.shape}
        or set(map(_dtype, tensors)) not in ({torch.float32}, {torch.float64})
        or set(map(_dtype, steps)) != {torch.float32}
        or set(map(Tensor.numel, steps)) != {1}
        or (rates.ndim, rates.dtype) != (1, torch.float64)
        or not all(addresses := list(map(Tensor.data_ptr, [*steps, *tensors])))
        or (kernels := native.library_if_any()) is None
    ):
        return False
    sizes, members = list(map(Tensor.numel, parameters)), rates.shape[0]
    threads = torch.get_num_threads() if sum(sizes) >= _GRAIN else 1
    head = rates.data_ptr(), kernels.parallel_for, members, parameters[0].itemsize, count, threads, len(moments) > 2
    call = struct.pack(f"3d{len(head) + count + len(addresses)}q", *betas, eps, *head, *sizes, *addresses)
    if not kernels.functions.abreast_adam(call, kernels.vector_bytes):  # `Adam` of csrc/call.h.
        raise RuntimeError("torch's thread pool could not run the Adam kernel")
    torch.autograd.graph.increment_version(parameters)
    return True
