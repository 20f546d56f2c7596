"""Finding and replacing the tensors among an operator's arguments. `_state` does that for the user's own objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ATOMS = frozenset({int, float, bool, str, type(None), slice, torch.Size, torch.dtype, torch.device})


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results, at any depth of lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Tensor):
                found.append(item)
            elif type(item) not in ATOMS:
                found += tensors_in(item)
    return found


def map_operands(function: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or results, with `function` applied to each tensor. Made for speed."""
    if isinstance(value, Tensor):
        return function(value)
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([item if type(item) in ATOMS else map_operands(function, item) for item in value])
    if kind is dict:
        return {key: item if type(item) in ATOMS else map_operands(function, item) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and kind not in ATOMS:
        return rebuild(value, [map_operands(function, item) for item in value])
    return value


def rebuild(like: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of the type of `like`."""
    return like._make(items) if hasattr(like, "_make") else type(like)(items)
