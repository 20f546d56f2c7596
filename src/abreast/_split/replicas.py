"""A module that is marked `per_device`, on one device: a shadow of it that holds that device's copies of its state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.shell import Shell
from abreast._split.group import Group
from abreast._split.tensor import Split
from abreast._state.modules import assign, differing
from abreast._state.shadows import Shadows
from abreast._state.variables import Missing

#: The attributes that a run has assigned, by module and name.
Assigned = dict[tuple[nn.Module, str], Any]


def _state(module: nn.Module) -> dict[str, Any]:
    return dict(chain.from_iterable(table.items() for table in _torch.own_tensors(module)))


@contextmanager
def replica_of(
    module: nn.Module, device: torch.device, name: str, group: Group, assigned: Assigned, *, for_pieces: bool
) -> Iterator[nn.Module]:
    """Yields the shadow. The attributes that the block assigns are put in `assigned`, and not in the module."""
    scope = Split.transform()

    def replica(tensor: Tensor) -> Tensor:
        return scope.replica(group.shared(tensor) if for_pieces else tensor, device)

    shadows = Shadows.holding(module, replica)
    pairs = [(real, shadows.of(real)) for real in shadows.modules]
    state = [
        (shadow, key, x, _torch.version(x)) for _, shadow in pairs for key, x in _state(shadow).items() if x is not None
    ]
    pairs = [(real, vars(shadow)) for real, shadow in pairs if not isinstance(real, torch.jit.ScriptModule)]
    for _, own in pairs:  # Such as a cached mask, or a weight that a hook has worked out.
        loose = {key: x for key, x in own.items() if isinstance(x, Tensor) and not isinstance(x, Shell)}
        own.update({key: replica(x) for key, x in loose.items() if x.device in group.devices})
    before = [dict(own) for _, own in pairs]
    try:
        yield shadows.root
        for shadow, key, tensor, version in state:
            if _torch.version(tensor) != version or _state(shadow).get(key) is not tensor:
                raise scope.refusal(
                    f"{name} is marked per_device but changed its {key}, which each device would do from its own rows. "
                    "Mark only the parts of it that keep no state."
                )
        changed = [differing(old, own) for (_, own), old in zip(pairs, before, strict=True)]
    finally:
        shadows.release()
    for (real, own), names in zip(pairs, changed, strict=True):
        assigned.update({(real, key): shadows.outward(own.get(key, Missing)) for key in names})


def assign_all(runs: Sequence[Assigned], join: Callable[[str, list[Any]], Any]) -> None:
    """Give the modules what the runs on the devices have assigned, made one by `join(name, values)`."""
    for module, key in dict.fromkeys(chain.from_iterable(runs)):
        values = [run[module, key] for run in runs if (module, key) in run]
        assign(vars(module), key, Missing if values[0] is Missing else join(key, values))
