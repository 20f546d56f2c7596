"""Adam with a learning rate for each member, on the CPU. torch's own kernel has one rate, and needs two more passes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._kernels import native

# With fewer elements than this, waking other threads takes longer than the step. It is torch's own figure.
_GRAIN = 32768
_PLAIN = {Tensor, nn.Parameter}
_is_cpu, _dtype = attrgetter("is_cpu"), attrgetter("dtype")


def step(columns: Sequence[Sequence[Tensor]], rates: Tensor, betas: tuple[float, float], eps: float) -> bool:
    """Step the parameters, gradients, counts of steps and moments in `columns`, or return False if the kernel cannot.

    All but the counts are contiguous, [N, *shape], and all float32 or all float64. `rates` is [N], in float64.
    A small ensemble's step is mostly this Python, so the checks are written to loop in C.
    """
    parameters, grads, steps, *moments = columns
    tensors, members = [*parameters, *grads, *chain.from_iterable(moments)], rates.shape[0]
    if torch.compiler.is_compiling() or not _PLAIN.issuperset(map(type, tensors)) or not private.is_bare(rates):
        return False
    sizes, count = list(map(Tensor.numel, tensors)), len(parameters)
    if (
        not all(map(_is_cpu, [rates, *tensors]))
        or sizes != sizes[:count] * (len(tensors) // count)
        or any(size % members for size in sizes[:count])
        or set(map(_dtype, steps)) != {torch.float32}
        or any(map(Tensor.is_neg, grads))
        or not all(addresses := list(map(Tensor.data_ptr, [*steps, *tensors])))
        or (kernels := native.library_if_any()) is None
    ):
        return False
    threads = torch.get_num_threads() if sum(sizes[:count]) >= _GRAIN else 1
    head = rates.data_ptr(), kernels.parallel_for, members, parameters[0].itemsize, count, threads, len(moments) > 2
    call = struct.pack(f"3d{len(head) + count + len(addresses)}q", *betas, eps, *head, *sizes[:count], *addresses)
    if not kernels.functions.abreast_adam(call, kernels.vector_bytes):  # `Adam` of csrc/call.h.
        raise RuntimeError("torch's thread pool could not run the Adam kernel")
    torch.autograd.graph.increment_version(parameters)
    return True
