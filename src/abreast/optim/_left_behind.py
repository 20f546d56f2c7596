"""An optimizer that `select_members` was not given has the state of other members. It raises until that is replaced."""

from __future__ import annotations

from typing import Any, NoReturn

from torch.optim import Optimizer

_HANDLE = "_abreast_left_behind"


def leave_behind(optimizer: Optimizer) -> None:
    if _HANDLE not in vars(optimizer):
        vars(optimizer)[_HANDLE] = optimizer.register_step_pre_hook(_refuse)
        optimizer.register_load_state_dict_post_hook(catch_up)


def catch_up(optimizer: Optimizer) -> None:
    """It has loaded other state."""
    if _HANDLE in vars(optimizer):
        vars(optimizer).pop(_HANDLE).remove()


def check_not_left_behind(optimizer: Optimizer) -> None:
    if _HANDLE in vars(optimizer):
        _refuse(optimizer)


def _refuse(optimizer: Optimizer, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"This {type(optimizer).__name__} was not passed to select_members, so its state and hyperparameters are those "
        "of the members as they were before. Write ensemble.select_members(indices, optimizer), with all the "
        "optimizers that you keep, or make a new one."
    )
