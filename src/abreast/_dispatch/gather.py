"""`gather`: from shells back to plain tensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from abreast._devices import Device, as_device, send
from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import no_modes
from abreast._state.objects import map_objects


def gather(tree: Any, device: Device | None = None) -> Any:
    """Replace each split tensor in `tree` with a plain copy, differentiably.

    Args:
        tree: A tensor, or lists, tuples, dicts and objects that hold tensors at any depth. Modules are left alone.
        device: Where every tensor of the result goes. By default, each stays on the device that it reports.
    """
    target = None if device is None else as_device(device)

    def plain(tensor: Tensor) -> Tensor:
        while isinstance(tensor, Shell):  # A stacked tensor may hold a split one.
            tensor = tensor.full_tensor(target)
        return tensor if target is None else send(tensor, target)

    with no_modes():
        return map_objects(plain, tree)
