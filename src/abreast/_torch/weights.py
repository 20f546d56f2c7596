"""Weights whose memory comes and goes: loading them, and what autograd has saved of them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

# Torch 2.11 shows a saved tensor only by unpacking it, which for a checkpoint means recomputing.
_SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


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


def saved_by(node: Any, *, may_be_packed: bool) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each tensor that a node has saved and no hooks have packed, after the object that has its `register_hooks`."""
    for name in _saved_names(type(node)) if _SHOWS_SAVED or not may_be_packed else ():  # type: ignore[arg-type]
        try:
            slots = _listed(getattr(node, name))
            if _SHOWS_SAVED:
                tensors = [None if slot is None or slot.unpack_hook else slot.data for slot in slots]
            else:
                prefix = "_raw_" if hasattr(node, "_forward_cls") else "_raw"  # A Function has `saved_tensors`.
                tensors = _listed(getattr(node, name.removeprefix(prefix)))
        except (RuntimeError, AttributeError):  # They have been freed or written to, or torch cannot show them.
            continue
        yield from ((slot, tensor) for slot, tensor in zip(slots, tensors, strict=False) if tensor is not None)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple) else [value]
