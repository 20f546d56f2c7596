"""Lets a model's Python run for measurement, and leave no mark."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private, seeds
from abreast._core.devices import CPU
from abreast._placement.snapshot import Snapshot


def _is_the_users(hook: Any) -> bool:
    """Torch's own hooks compute weights, as for spectral norm or pruning."""
    return not (getattr(hook, "__module__", None) or "").startswith("torch.nn.utils.")


def has_user_hooks(model: nn.Module) -> bool:
    """Whether `sandbox(hooks=False)` would silence anything."""
    tables = (table for module in model.modules() for table in private.hook_tables(module))
    return any(_is_the_users(hook) for table in tables for hook in table.values())


@contextmanager
def sandbox(model: nn.Module, arguments: Any, device: torch.device, *, hooks: bool) -> Iterator[None]:
    """Afterwards, the model's and the arguments' attributes and all random state are as before.

    Tensors are not protected: the block must work on stand-ins. Unless `hooks`, the user's hooks do not run.
    """
    snapshot = Snapshot([model, arguments])
    with ExitStack() as stack, seeds.drawing_from(seeds.generators_of({CPU, device})), warnings.catch_warnings():
        stack.callback(snapshot.restore)
        for generator in snapshot.torch_generators:
            stack.callback(generator.set_state, generator.get_state())
        warnings.simplefilter("ignore")  # The real call will give them.
        for module in model.modules():
            for table in () if hooks else private.hook_tables(module):
                for key in [key for key, hook in table.items() if _is_the_users(hook)]:
                    del table[key]
        yield


@contextmanager
def standing_in(model: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside a sandbox, replace each parameter and buffer."""
    tables = [table for module in model.modules() for table in private.own_tensors(module)]
    originals = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # It would read the stand-ins' addresses.
            vars(module)["flatten_parameters"] = lambda: None
    try:
        for table, name, tensor in originals:
            table[name] = stand_in(tensor)
        yield
    finally:
        for table, name, tensor in originals:  # A scripted module's tables are out of the sandbox's reach.
            table[name] = tensor
