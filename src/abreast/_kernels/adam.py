"""Adam with a learning rate for each member, on the CPU. torch's own kernel has one rate, and needs two more passes."""

from __future__ import annotations

import array
import struct
from collections.abc import Sequence
from itertools import chain
from operator import add

import torch
from torch import Tensor

from abreast import _torch
from abreast._kernels import native
from abreast._kernels.memory import PLAIN

# With fewer elements than this, waking other threads takes longer than the step. It is torch's own figure.
_GRAIN = 32768


def step(columns: Sequence[Sequence[Tensor]], rates: Tensor, betas: tuple[float, float], eps: float) -> bool:
    """Step the parameters, gradients, counts of steps and moments in `columns`, or return False if the kernel cannot.

    The caller checks what torch's kernel needs too: the counts are float32 scalars, and the others are contiguous,
    [N, *shape], all float32 or all float64, on the device of `rates` [N], and have their memory.
    """
    parameters, grads, steps, *moments = columns
    tensors, count = [*steps, *parameters, *grads, *chain.from_iterable(moments)], len(parameters)
    if (
        torch.compiler.is_compiling()
        or not (rates.is_cpu and rates.dtype is torch.float64 and _torch.is_bare(rates))
        or not PLAIN.issuperset(map(type, tensors))
        or any(map(Tensor.is_neg, tensors))
        or not all(sizes := list(map(Tensor.numel, parameters)))
        or not all(addresses := list(map(Tensor.data_ptr, tensors)))
        or (kernels := native.library_if_any()) is None
    ):
        return False
    members = rates.shape[0]
    threads = torch.get_num_threads() if sum(sizes) >= _GRAIN else 1
    head = rates.data_ptr(), kernels.parallel_for, members, parameters[0].itemsize, count, threads, len(moments) > 2
    call = struct.pack(f"3d{len(head) + count + len(addresses)}q", *betas, eps, *head, *sizes, *addresses)
    if not kernels.functions.abreast_adam(call, kernels.vector_bytes):  # `Adam` of csrc/call.h.
        raise RuntimeError("torch's thread pool could not run the Adam kernel")
    torch.autograd.graph.increment_version(parameters)
    return True


def can_step(tensors: Sequence[Tensor]) -> bool:
    """Whether `step_rows` can read these. They must also be as `step` needs them."""
    is_plain = PLAIN.issuperset(map(type, tensors)) and not any(map(Tensor.is_neg, tensors))
    return is_plain and all(map(Tensor.numel, tensors)) and native.library_if_any() is not None


def step_rows(columns: Sequence[Sequence[Tensor]], rows: Sequence[int], settings: Sequence[Sequence[float]]) -> None:
    """`step` for the members `rows`, each with its own rate, betas and eps in `settings`, and its own count.

    The counts are [N], and the gradients have just these rows, in this order.
    """
    parameters, grads, steps, *moments = columns
    kernels, count = native.library_if_any(), len(parameters)
    assert kernels is not None
    sizes = [x.numel() // x.shape[0] for x in parameters]
    widths = [size * x.itemsize for size, x in zip(sizes, parameters, strict=True)]
    starts = list(map(Tensor.data_ptr, chain(steps, parameters, grads, *moments)))
    strides = [*(x.stride(0) * x.itemsize for x in steps), *widths * (2 + len(moments))]
    rates = array.array("d", [rate for rate, *_ in settings])
    threads = torch.get_num_threads() if sum(sizes) >= _GRAIN else 1
    head = kernels.parallel_for, 1, parameters[0].itemsize, count, threads, len(moments) > 2, *sizes
    pack = struct.Struct(f"3d{1 + len(head) + len(starts)}q").pack
    for place, (row, (_, *numbers)) in enumerate(zip(rows, settings, strict=True)):
        offsets = [stride * row for stride in strides]
        offsets[2 * count : 3 * count] = [width * place for width in widths]
        call = pack(*numbers, rates.buffer_info()[0] + place * rates.itemsize, *head, *map(add, starts, offsets))
        if not kernels.functions.abreast_adam(call, kernels.vector_bytes):
            raise RuntimeError("torch's thread pool could not run the Adam kernel")
    torch.autograd.graph.increment_version(parameters)
