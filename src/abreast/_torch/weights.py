"""Weights whose memory comes and goes: loading them, and what autograd has saved of them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch


def has_own_loading(module: torch.nn.Module) -> bool:
    """Whether code that is not torch's may change a state dict's entries as the module loads them."""
    return bool(module._load_state_dict_pre_hooks) or not module._load_from_state_dict.__module__.startswith("torch.")


def attach_leaf_hooks(tensor: Any) -> None:
    """Have autograd call a leaf's hooks again, after `swap_contents`."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (table := getattr(tensor, name)) is not None:
            setattr(tensor, name, table)


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each tensor that a node has saved and no hooks have packed, after the object that has its `register_hooks`."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            found = getattr(node, name)
        except RuntimeError:  # A backward pass has freed them.
            continue
        for slot in found if isinstance(found, tuple) else [found]:
            if slot is not None and slot.unpack_hook is None and (tensor := slot.data) is not None:
                yield slot, tensor
