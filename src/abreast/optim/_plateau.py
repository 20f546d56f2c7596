"""A scheduler that watches a loss for each member."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from abreast._explain.report import warn_once
from abreast.optim._population import Population
from abreast.optim._schedulers import BY_MEMBER, unwrapped


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """`torch.optim.lr_scheduler.ReduceLROnPlateau` with a metric, a patience and a rate for each member.

    The optimizer is one of `abreast.optim`, and the other arguments are torch's. `best`, `num_bad_epochs` and
    `cooldown_counter` are lists of N. They follow `select_members`, and `load_member` starts a member's afresh.
    """

    _all: ClassVar[weakref.WeakSet[ReduceLROnPlateau]] = weakref.WeakSet()

    def __init__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if not isinstance(optimizer := unwrapped(optimizer), Population):
            raise TypeError(
                f"This {type(optimizer).__name__} is not abreast's, so it has one learning rate for all members. Use "
                "abreast.optim.SGD, Adam, AdamW or PerMember, or torch's own ReduceLROnPlateau."
            )
        is_split = isinstance(rates := kwargs.get("min_lr"), (list, tuple)) and len(rates) > len(optimizer.param_groups)
        if not is_split:  # The arguments are checked before the groups change, and the lists then follow those.
            super().__init__(optimizer, *args, **kwargs)
        members = optimizer._groups_by_member(apart=True)
        if is_split:
            super().__init__(optimizer, *args, **kwargs)
        vars(self).update({name: [getattr(self, name)] * len(members) for name in BY_MEMBER})
        self._all.add(self)
        watched = {id(group) for own in members for group in own.values()}
        others = [x for group in optimizer.param_groups if id(group) not in watched for x in group["params"]]
        if trained := [x for x in others if x.requires_grad]:
            warn_once(
                f"A parameter of shape {list(trained[0].shape)} is no single member's, so ReduceLROnPlateau has no "
                "metric for it and never lowers its rate. Give it an optimizer of its own, and torch's scheduler.",
                category=UserWarning,
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch. State that is not for these members is refused, and the scheduler stays as it was."""
        self._check(state_dict.get("best"))
        super().load_state_dict(state_dict)

    def _check(self, best: Any) -> None:
        count = len(self.optimizer._groups_by_member())  # type: ignore[attr-defined]
        if not isinstance(best, list) or len(best) != count:
            raise ValueError(
                f"The scheduler's state must have a best metric for each of the optimizer's {count} members, but has "
                f"{best!r}. Load both from the same checkpoint, or make a new scheduler."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._all.add(self)

    @property
    def in_cooldown(self) -> list[bool]:
        return [count > 0 for count in vars(self)["cooldown_counter"]]

    def step(self, metrics: Sequence[float] | Tensor) -> None:  # type: ignore[override]
        """Take each member's metric, as a list or a tensor [N]."""
        self._check(self.best)
        members, groups = self.optimizer._groups_by_member(apart=True), self.optimizer.param_groups  # type: ignore[attr-defined]
        values = metrics.tolist() if hasattr(metrics, "tolist") else metrics
        if not isinstance(values, Sequence) or len(values) != len(members) or isinstance(values[0], Sequence):
            raise ValueError(
                f"step takes one metric for each of the {len(members)} members, but got {metrics!r}. To watch one "
                "number for all, use torch.optim.lr_scheduler.ReduceLROnPlateau."
            )
        values, state = list(map(float, values)), vars(self)
        if len(self.min_lrs) != len(groups):  # A group has been added.
            self.min_lrs = [self.default_min_lr] * len(groups) if self.default_min_lr is not None else self.min_lrs
        floors = dict(zip(map(id, groups), self.min_lrs, strict=True))
        columns = []
        for member, own in enumerate(members):
            alone = object.__new__(lr_scheduler.ReduceLROnPlateau)
            vars(alone).update(state, **{name: state[name][member] for name in BY_MEMBER})
            vars(alone)["optimizer"] = SimpleNamespace(param_groups=list(own.values()))
            alone.min_lrs = [floors[id(group)] for group in own.values()]
            alone.step(values[member])
            columns.append(vars(alone))
        state.update({name: [column[name] for column in columns] for name in BY_MEMBER})
        self.last_epoch += 1
        self._last_lr = [group["lr"] for group in groups]

    def _select(self, indices: Sequence[int]) -> None:
        vars(self).update({name: [vars(self)[name][index] for index in indices] for name in BY_MEMBER})

    def _restart(self, member: int) -> None:
        for name, value in zip(BY_MEMBER, (self.mode_worse, 0, 0), strict=True):
            vars(self)[name] = [value if i == member else x for i, x in enumerate(vars(self)[name])]
