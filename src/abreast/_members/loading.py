"""Loading single members' weights into the stacks."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from abreast._explain.report import warn_once
from abreast._members.objects import Merger
from abreast._members.trunks import shared_tensors
from abreast._split.parameters import locate
from abreast._stacked.overlaps import same_values


def load_row(root: nn.Module, row: int, member: nn.Module, source: nn.Module | Mapping[str, Any]) -> None:
    """Overwrite one row of each stack. `member`, a copy, loads first, so a source that does not fit changes nothing."""
    state, trunk = source.state_dict() if isinstance(source, nn.Module) else source, shared_tensors(root)
    if trunk:  # A checkpoint of a head or an adapter need not hold it.
        state = copy.copy(state) if isinstance(state, dict) else dict(state)
        state.update({name: x for name, x in member.state_dict().items() if name in trunk and name not in state})
    member.load_state_dict(state)
    unsaved = dict(source.named_buffers()) if isinstance(source, nn.Module) else {}
    values = {**dict(member.named_buffers()), **unsaved, **dict(member.named_parameters())}
    for name in trunk.keys() & values.keys():
        own, given = trunk[name].detach(), values[name].detach()
        if own.shape != given.shape or not same_values(own, given.to(own)):
            raise ValueError(
                f"The members share {name!r}, but the source has other values for it, which would change all of them. "
                "Pass a state dict without the shared keys, or load those with ensemble.load_state_dict."
            )
    stacks = [(name, x) for name, x in (*root.named_parameters(), *root.named_buffers()) if name not in trunk]
    for name, stack in stacks:
        if values[name].shape != stack.shape[1:]:  # Some layers resize their buffers as they load them.
            raise RuntimeError(
                f"The source's {name!r} has shape {list(values[name].shape)}, but each member's has "
                f"{list(stack.shape[1:])}. If the first call resizes it, call both models once, and then load."
            )
    if isinstance(source, nn.Module):
        _warn_of_numbers(member, source)
    with torch.no_grad():
        for name, stack in stacks:
            if (found := locate(stack, row)) is not None:
                found[0][found[1]] = values[name]


def _is_floats(value: Any, *others: type) -> bool:
    items = list(value.values()) if type(value) is dict else [value]
    return bool(items) and all(isinstance(x, (float, *others)) for x in items)


def _warn_of_numbers(member: nn.Module, source: nn.Module) -> None:
    """A sweep's new trial may differ in a dropout rate or a scale, which no state dict holds."""
    modules = dict(source.named_modules())
    for path, module in member.named_modules():
        for name, new in vars(modules.get(path, module)).items():
            if _is_floats(new) and _is_floats(old := vars(module).get(name), int) and old != new:
                warn_once(
                    f"load_member copies parameters and buffers, so the member keeps {old} for "
                    f"{f'{path}.{name}'.lstrip('.')!r}, where the source has {new}. To change that, first set the "
                    "attribute on the ensemble, to abreast.each([...]) with a value for each member.",
                    category=UserWarning,
                )


def stack_numbered_keys(root: nn.Module, count: int, state: dict[str, Any], prefix: str) -> bool:
    """Turn the `0.`, `1.` keys that a ModuleList saves into those of `root`, in place. Says if there were any."""
    own = root.state_dict(keep_vars=True)
    columns: dict[str, list[str]] = {name: [] for name in own}
    for name, keys in columns.items():
        while f"{prefix}{len(keys)}.{name}" in state:
            keys.append(f"{prefix}{len(keys)}.{name}")
    # A Sequential's own keys begin with numbers too.
    if all(key.removeprefix(prefix) in own for keys in columns.values() for key in keys):
        return False
    for keys in columns.values():
        if keys and len(keys) != count:
            raise RuntimeError(
                f"The checkpoint holds {len(keys)} members, but this ensemble has {count}. Build one of that size, or "
                "load members one by one with load_member."
            )
    values = {name: [state.pop(key) for key in keys] for name, keys in columns.items() if keys}
    for name, column in values.items():
        state[prefix + name] = torch.stack(column) if isinstance(column[0], Tensor) else Merger(by_leaf=True)(column)
    return True
