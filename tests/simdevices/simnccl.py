"""`torch.cuda.nccl` for the simulated devices, as `torch.sim.nccl`. It refuses what the real one would.

Each call is one operator, which holds the current stream of every device. The log shows it as a ring's copies.
"""

from itertools import pairwise

import torch

_DTYPES = [getattr(torch, name) for name in "float64 float32 float16 bfloat16 int64 int32 int8 uint8 bool".split()]
#: The lists of devices that have a communicator.
communicators = set()


def is_available(tensors):
    is_dense = all(x.device.type == "sim" and x.layout == torch.strided and x.is_contiguous() for x in tensors)
    return is_dense and len({x.device for x in tensors}) == len(tensors)


def _run(operator, inputs):
    assert is_available(inputs) and len({(x.dtype, x.numel()) for x in inputs}) == 1 and inputs[0].dtype in _DTYPES
    communicators.add(tuple(x.device for x in inputs))
    operator(list(inputs))


def broadcast(inputs):
    _run(torch.ops.simdevices.nccl_broadcast, inputs)


def reduce(inputs):
    _run(torch.ops.simdevices.nccl_reduce, inputs)


def _broadcast(tensors):
    for source, target in pairwise(tensors):
        target.copy_(source)


def _reduce(tensors):
    total = tensors[-1]
    for tensor in reversed(tensors[1:-1]):
        total = total.to(tensor.device).add_(tensor)
    tensors[0].add_(total.to(tensors[0].device))


_library = torch.library.Library("simdevices", "FRAGMENT")
for _kernel in (_broadcast, _reduce):
    _library.define(f"nccl{_kernel.__name__}(Tensor(a!)[] tensors) -> ()")
    _library.impl(f"nccl{_kernel.__name__}", _kernel, "PrivateUse1")
