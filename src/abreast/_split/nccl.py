"""NCCL between the devices of one process. It picks the best links, and needs one launch where copies need dozens."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import link_works

# Autograd has a thread for each device, and a communicator serves one thread at a time.
_lock = threading.Lock()


def broadcast(vectors: Sequence[Tensor]) -> None:
    """Copy the first to the others, on the current streams. Torch ignores any other root."""
    with _lock:
        torch.get_device_module(vectors[0].device).nccl.broadcast([vector.view(torch.uint8) for vector in vectors])


def reduce(vectors: Sequence[Tensor]) -> None:
    """Add the others to the first, on the current streams."""
    with _lock:
        real = [torch.view_as_real(vector) if vector.is_complex() else vector for vector in vectors]
        torch.get_device_module(vectors[0].device).nccl.reduce(real)


def _fault(devices: Sequence[torch.device]) -> str | None:
    vectors = [torch.full((4096,), index + 1.0, device=device) for index, device in enumerate(devices)]
    try:
        reduce(vectors)
        broadcast(vectors)
    except RuntimeError as error:
        return str(error)
    total = sum(range(len(devices) + 1))
    return None if all((vector.cpu() == total).all() for vector in vectors) else "a sum was wrong"


@cache
def works(devices: tuple[torch.device, ...]) -> bool:
    """Whether NCCL serves these devices. Each list of them gets a communicator, which keeps memory for good."""
    library = getattr(torch.get_device_module(devices[0]), "nccl", None)
    # Over a link that damages data, NCCL would hang.
    if library is None or not all(link_works(*pair) for pair in combinations(devices, 2)):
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
