"""The hooks around an optimizer's `state_dict` and `load_state_dict`, for one that cannot use torch's methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

State = dict[str, Any]


def saved_with_hooks(optimizer: Optimizer, save: Callable[[], State]) -> State:
    for hook in optimizer._optimizer_state_dict_pre_hooks.values():
        hook(optimizer)
    return _through(optimizer._optimizer_state_dict_post_hooks, optimizer, save())


def load_with_hooks(optimizer: Optimizer, state: State, load: Callable[[State], None]) -> None:
    load(_through(optimizer._optimizer_load_state_dict_pre_hooks, optimizer, dict(state)))
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


def _through(hooks: dict[int, Any], optimizer: Optimizer, state: State) -> State:
    for hook in hooks.values():
        state = state if (new := hook(optimizer, state)) is None else new
    return state
