"""Takes back a run of a model's code that was only a try."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import no_modes
from abreast._state import seeds
from abreast._state.snapshot import Snapshot
from abreast._state.tree import leaves


def saved_state(model: nn.Module, method: str, arguments: Any, devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that puts back the Python state, the buffers, the arguments' values and the random generators."""
    with no_modes(), torch.no_grad():
        snapshot, generators = Snapshot([model, arguments], method, lambda _: True), seeds.generators_of(devices)
        tensors = [x for x in (*model.buffers(), *leaves(arguments)) if not isinstance(x, Shell)]
        copies = [(x, x.clone()) for x in tensors if x.layout == torch.strided and not nn.parameter.is_lazy(x)]

    def restore() -> None:
        snapshot.restore()
        seeds.set_generators(generators)
        with no_modes(), torch.no_grad():
            for x, copy in copies:
                if not torch.allclose(x, copy, 0, 0, equal_nan=True):  # Many tensors cannot be written to.
                    x.data.copy_(copy)
        torch.clear_autocast_cache()

    return restore
