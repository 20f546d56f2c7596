"""`torch.cuda.nccl` for the simulated devices, as `torch.sim.nccl`. It raises where the real one would fail or hang.

Each call is one operator, which holds the current stream of every device. The log shows it as a ring's copies.
"""

import os
import threading
from itertools import pairwise

import torch

_DTYPES = [getattr(torch, name) for name in "float64 float32 float16 bfloat16 int64 int32 int8 uint8 bool".split()]
#: The lists of devices that have a communicator.
communicators = set()


def is_available(tensors):
    is_dense = all(x.device.type == "sim" and x.layout == torch.strided and x.is_contiguous() for x in tensors)
    return is_dense and len({x.device for x in tensors}) == len(tensors)


def broadcast(inputs):
    assert is_available(inputs) and len({(x.dtype, x.numel()) for x in inputs}) == 1 and inputs[0].dtype in _DTYPES
    assert os.environ.get("CUDA_LAUNCH_BLOCKING") != "1", "the first launch would wait for the second"
    is_alone = threading.current_thread() is threading.main_thread() and torch._C._current_graph_task_id() == -1
    assert is_alone, "another thread may free memory between the launches"
    communicators.add(tuple(x.device for x in inputs))
    torch.ops.simdevices.nccl_broadcast(list(inputs))


def _broadcast(tensors):
    for source, target in pairwise(tensors):
        target.copy_(source)


_library = torch.library.Library("simdevices", "FRAGMENT")
_library.define("nccl_broadcast(Tensor(a!)[] tensors) -> ()")
_library.impl("nccl_broadcast", _broadcast, "PrivateUse1")
