"""NCCL between the devices of one process. It picks the best links, and needs one launch where copies need dozens.

One thread launches a kernel on each device in turn, and each kernel waits for all the others. So whatever waits for a
device between two of those launches waits for ever.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import link_works

# With these, each launch waits for its kernel.
_BLOCKING = "CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"


def is_safe_here() -> bool:
    """False in backward and on other threads than the main one, where several threads drive the devices at once.

    A thread waits for the devices as it frees their memory, as torch does when that is short and for cuDNN's benchmark.
    """
    return _torch.backward_task() == -1 and threading.get_ident() == threading.main_thread().ident


def broadcast(vectors: Sequence[Tensor]) -> None:
    """Copy the first to the others, on the current streams. Torch ignores any other root."""
    torch.get_device_module(vectors[0].device).nccl.broadcast([vector.view(torch.uint8) for vector in vectors])


def _fault(devices: Sequence[torch.device]) -> str | None:
    vectors = [torch.full((4096,), index + 1.0, device=device) for index, device in enumerate(devices)]
    try:
        broadcast(vectors)
    except RuntimeError as error:
        return str(error)
    return None if all((vector.cpu() == 1).all() for vector in vectors) else "a copy was wrong"


@cache
def works(devices: tuple[torch.device, ...]) -> bool:
    """Whether NCCL serves these devices. Each list of them gets a communicator, which keeps memory for good."""
    library = getattr(torch.get_device_module(devices[0]), "nccl", None)
    if library is None or any(os.environ.get(name, "0") not in ("", "0") for name in _BLOCKING):
        return False
    # Over a link that damages data, NCCL would hang.
    if not all(link_works(*pair) for pair in combinations(devices, 2)):
        return False
    with _torch.no_interception():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "PyTorch is not compiled with NCCL")
            if not library.is_available([torch.empty(1, device=device) for device in devices]):
                return False
        fault = _fault(devices)
    if fault is not None:
        warnings.warn(
            f"NCCL failed on {', '.join(map(str, devices))}: {fault}. abreast sends weights by plain copies instead, "
            "which may be slower. In a container, the usual cause is too little shared memory (--shm-size).",
            RuntimeWarning,
            stacklevel=2,
        )
    return fault is None
