"""Reads many tensors' version counters at once."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

from abreast._torch.tensors import version

_version = attrgetter("_version")


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """`version` of each. It usually loops in C."""
    return list(map(version if any(map(Tensor.is_inference, tensors)) else _version, tensors))
