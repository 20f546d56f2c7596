"""Short descriptions of values, by which ranks compare them."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.stack import no_modes
from abreast._distributed.collectives import as_bytes
from abreast._ops.operands import ATOMS
from abreast._state.contents import container_parts, first_items, parts_of

# A prime, so that moving rows, columns or pixels almost always moves elements to other columns of a checksum.
_COLUMNS = 1021
# A sum first converts its input to int64, so it gets this many rows at a time, which is 32 MB.
_ROWS = 4096
# How far to look for tensors in an object of an unknown class, which may lead to anything.
_DEPTH, _WIDTH = 3, 32


def digest(value: Any) -> int:
    """A number below 2**62 that depends on `repr(value)`, and is the same in every process."""
    data = value if isinstance(value, bytes) else repr(value).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 2


@cache
def _multipliers(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([digest(column) | 1 for column in range(_COLUMNS)], device=device)


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """A number for each tensor that depends on its values and their order. The host waits once for each device."""
    sums = [_checksum(tensor.detach()) for tensor in tensors]
    if len({each.device for each in sums}) > 1:
        sums = [each.cpu() for each in sums]
    return torch.stack(sums).tolist() if sums else []


def _checksum(tensor: Tensor) -> Tensor:
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return torch.zeros((), dtype=torch.int64, device="cpu")
    words = as_bytes(tensor.to_dense())
    if tensor.itemsize % 4 == 0 and words.numel():
        words = words.view(torch.int32)
    rows, rest = divmod(len(words), _COLUMNS)
    first, *others = words[rest:].view(rows, _COLUMNS).split(_ROWS)
    columns = first.sum(0, dtype=torch.int64)
    for chunk in others:
        columns += chunk.sum(0, dtype=torch.int64)
    columns[:rest] += words[:rest]
    return (columns * _multipliers(words.device)).sum()


def digest_of_contents(value: Any) -> int:
    """A number for `value`, with the shapes and values of its tensors."""
    with no_modes():
        return digest(outline(value, lambda x: f"{x.shape}{checksums([x])}"))


def is_array(value: Any) -> bool:
    """Whether `value` is one of NumPy's. An image of Pillow has their interface, but none of their attributes."""
    return hasattr(type(value), "__array_interface__") and hasattr(value, "dtype")


def _held(value: Any, depth: int = _DEPTH) -> list[Tensor]:
    """The tensors near the top of an object that is passed on as it is, such as a batch of the user's own class."""
    if isinstance(value, (Tensor, torch.Generator)):
        return [value if isinstance(value, Tensor) else value.get_state()]
    return [tensor for item in first_items(value, _WIDTH if depth else 0) for tensor in _held(item, depth - 1)]


def outline(value: Any, tensor: Callable[[Tensor], str], seen: tuple[int, ...] = ()) -> str:
    """`value` as text, with `tensor` to describe each tensor. Other objects show their class and tensors only."""
    if isinstance(value, Tensor):
        return tensor(value)
    if isinstance(value, torch.device):  # Each rank has its own.
        return value.type
    if type(value) in ATOMS or isinstance(value, (int, float, complex, str, bytes, range, enum.Enum)):
        return repr(value)
    if hasattr(type(value), "__array_interface__") and hasattr(value, "tobytes"):
        return f"array({value.shape if is_array(value) and value.dtype == object else digest(value.tobytes())})"
    if isinstance(value, (set, frozenset)):
        return f"set({', '.join(sorted(outline(item, tensor, seen) for item in value))})"
    if id(value) in seen:
        return "..."
    parts = parts_of(value) if isinstance(value, tuple) else container_parts(value)
    inside = (
        f"{'' if type(key) is int else f'{outline(key, tensor)}: '}{outline(item, tensor, (*seen, id(value)))}"
        for key, item in (parts.items() if parts else enumerate(_held(value)))
    )
    return f"{type(value).__name__}({', '.join(inside)})"
