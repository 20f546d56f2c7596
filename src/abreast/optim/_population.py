"""What every optimizer of an ensemble offers: stopping members, their hyperparameters, and GradScaler."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from abreast._devices import is_capturing, send
from abreast._explain.report import user_depth
from abreast._members.axes import member_index, member_indices
from abreast._split.parameters import Dealt, blocks_of
from abreast._stacked import absence
from abreast._stacked.constants import constant
from abreast._stacked.few_rows import index_of
from abreast.optim._dealt import by_block, pieces_of
from abreast.optim._schedulers import copy_initial_rates
from abreast.optim._state import BOOKKEEPING, Group, stacks_of
from abreast.optim._values import broadcast, check_count, member_count, warn_if_plain

# Under GradScaler, a member is reported if its gradient has overflowed in this many steps in a row.
_MOST_SKIPS = 8
#: Each is told the name of a method that reads or changes what a compiled step's guards do not see.
listeners: list[Callable[[str], None]] = []


def never_replayed(method: str) -> None:
    for listener in listeners:
        listener(method)


class Population(torch.optim.Optimizer):
    """An optimizer whose groups hold stacks [N, *shape], and that treats each member by itself."""

    # GradScaler then leaves it to `step` to skip, which it does for each member by itself.
    _step_supports_amp_scaling = True
    # Other optimizers get a warning when they step an ensemble in a way that may mix its members.
    _keeps_members_apart = True

    def _frozen(self) -> list[int]:
        raise NotImplementedError

    def _set_frozen(self, members: list[int]) -> None:
        raise NotImplementedError

    def _groups_by_member(self, *, apart: bool = False) -> list[dict[int, Group]]:
        """For each member, its groups by their place in the user's list. With `apart`, no two members have one."""
        raise NotImplementedError

    def _checked(self, group: Group, values: Group) -> Group:
        """`values`, as one member's `group` is to hold them."""
        return values

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _stacks(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in stacks_of(group)]

    def _chosen(self, indices: Any, method: str) -> list[int]:
        stacks = self._stacks()
        count = len(stacks[0]) if stacks and stacks[0].ndim else 0
        check_count(method, count, stacks)
        return member_indices(indices, count, method, "optimizer")

    def freeze(self, indices: Iterable[int] | Tensor) -> None:
        """Stop these members: their weights and optimizer state stay as they are. `state_dict` records it.

        Args:
            indices: Members' numbers, or a mask [N] of bools.
        """
        if chosen := self._chosen(indices, "freeze"):
            warn_of_plain_groups("freeze", self.param_groups)
        self._set_frozen(sorted({*self._frozen(), *chosen}))

    def unfreeze(self, indices: Iterable[int] | Tensor) -> None:
        """Let these members train again, from the state that they had. `indices` are as for `freeze`."""
        self._set_frozen(sorted({*self._frozen()}.difference(self._chosen(indices, "unfreeze"))))

    def get_hyperparameters(self, index: int, group: int | None = None) -> dict[str, Any]:
        """One member's hyperparameters, by name.

        Args:
            index: The member.
            group: A place in the list of groups that the optimizer was made from. Without it, a value in which the
                groups differ, as `weight_decay` often does, is a list with one item for each.
        """
        never_replayed("get_hyperparameters")
        members = self._groups_by_member()
        own = _pick(members[member_index(index, len(members), "optimizer")], group)
        values = {name: [each[name] for each in own if name in each] for name in self._names(own)}
        return {name: x if len(x) > 1 and _groups_differ(members, name) else x[0] for name, x in values.items()}

    def set_hyperparameters(self, index: int, group: int | None = None, **values: Any) -> None:
        """Change one member's hyperparameters, as in `set_hyperparameters(3, lr=0.01)`.

        `group` is as for `get_hyperparameters`, and is needed for a value in which the groups differ. Setting
        `initial_lr` also changes the rate that the schedulers start from.
        """
        never_replayed("set_hyperparameters")
        members = self._groups_by_member()
        own = _pick(members[index := member_index(index, len(members), "optimizer")], group)
        for name in values:
            if name not in (names := self._names(own)):
                raise ValueError(f"A member has no hyperparameter {name!r} of its own. It has {', '.join(names)}.")
            if sum(name in each for each in own) > 1 and _groups_differ(members, name):
                raise ValueError(
                    f"The groups differ in {name}: member {index} has {self.get_hyperparameters(index)[name]}. Say "
                    f"which to change, as in set_hyperparameters({index}, group={min(members[index])}, {name}=...)."
                )
        checked = [self._checked(each, {name: x for name, x in values.items() if name in each}) for each in own]
        own = _pick(self._groups_by_member(apart=bool(values))[index], group)
        for each, new in zip(own, checked, strict=True):
            each.update(new)
        if "initial_lr" in values:
            copy_initial_rates(self, own)

    def _names(self, groups: list[Group]) -> list[str]:
        common = (*BOOKKEEPING, *getattr(self, "_flags", ()))
        return list({name: None for group in groups for name in group if name not in common})

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. Either way, a member that then takes no part in a backward pass is left alone."""
        for parameter in pieces_of(self._parameters()):
            if (grad := parameter.grad) is None:
                continue
            if set_to_none:
                parameter.grad = None
                continue
            if (known := absence.sealed(parameter)) is None:
                parameter.grad = grad.detach().fill_(absence.ABSENT)
            else:
                grad.index_fill_(0, index_of(known[0].rows, grad.device), absence.ABSENT)
                known[0].seal(())
            absence.set_present(parameter, ())

    def _unscale(self) -> tuple[Tensor | None, Tensor | None]:
        """Under GradScaler: take its scale out of the gradients. Which members' are finite, and are all the shared?"""
        self._zero_frozen_gradients()
        every = [parameter.grad for parameter in pieces_of(self._parameters()) if parameter.grad is not None]
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for grad in every:
                grad.div_(send(scale, grad.device))
        stacks = [x for x in self._stacks() if any(piece.grad is not None for piece in pieces_of([x]))]
        count, ids = member_count(stacks), {id(piece.grad) for piece in pieces_of(stacks)}
        finite = _finite_members(stacks, count)
        if count and finite is not None:
            warn_of_plain_groups("Under GradScaler, this optimizer", self.param_groups)
            self._warn_of_overflows(finite)
        return finite, _finite([grad for grad in every if id(grad) not in ids], None)

    def _warn_of_overflows(self, finite: Tensor) -> None:
        """Warn of a member that has diverged. It halves the shared scale at every step, until all gradients vanish."""
        steps, ever_finite = vars(self).get("_overflows", (0, finite))
        ever_finite = ever_finite | finite
        if steps + 1 < _MOST_SKIPS or is_capturing(finite.device):
            vars(self)["_overflows"] = steps + 1, ever_finite
            return
        del vars(self)["_overflows"]
        if 0 < len(stuck := (~ever_finite).nonzero().flatten().tolist()) < len(finite):
            warnings.warn(
                f"The gradients of members {stuck} have not been finite for {_MOST_SKIPS} steps. GradScaler lowers the "
                f"scale that all members share at each such step, which will harm the others. Call freeze({stuck}).",
                stacklevel=user_depth(),
            )

    def _zero_frozen_gradients(self) -> None:
        """Zero the frozen members' gradients from now on, so that their NaNs stop lowering the shared scale."""
        hooked = vars(self).setdefault("_zeroes_frozen", set())
        for parameter in self._stacks() if self._frozen() else ():
            for piece in (piece for piece in pieces_of([parameter]) if piece.requires_grad and id(piece) not in hooked):
                hooked.add(id(piece))
                handle = piece.register_hook(functools.partial(_zero_frozen, weakref.ref(self), id(piece)))
                weakref.finalize(self, handle.remove)


def _pick(groups: dict[int, Group], place: int | None) -> list[Group]:
    if place is None:
        return list(groups.values())
    if isinstance(place, bool) or not isinstance(place, int) or place not in groups:
        raise IndexError(f"There is no group {place!r}: the members' parameters are in groups {list(groups)}.")
    return [groups[place]]


def _groups_differ(members: list[dict[int, Group]], name: str) -> bool:
    """For any member, since one whose weight decay is 0 has a group that must never get any."""
    columns = ([group[name] for group in groups.values() if name in group] for groups in members)
    return any(value != column[0] for column in columns for value in column[1:])


def _finite(grads: list[Tensor], count: int | None) -> Tensor | None:
    """[count], or one flag for all. None if there is no gradient."""
    dense = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
    checks = [send(grad.isfinite().reshape(count or 1, -1).all(1), grads[0].device) for grad in dense]
    return torch.stack(checks).all(0).view([count] if count else []) if checks else None


def _finite_members(stacks: list[Tensor], count: int | None) -> Tensor | None:
    """`_finite` for the gradients of `stacks`. Another rank's members count as finite: that rank steps them."""
    if count is None or Dealt not in map(type, stacks):
        return _finite([piece.grad for piece in pieces_of(stacks) if piece.grad is not None], count)
    finite = torch.ones(count, dtype=torch.bool, device=stacks[0].device)
    for rows, own in by_block(stacks).items():
        if (flags := _finite([piece.grad for piece in own if piece.grad is not None], len(rows))) is not None:
            finite[rows.start : rows.stop] &= send(flags, finite.device)
    return finite


def warn_of_plain_groups(name: str, groups: list[Group]) -> None:
    parameters = [parameter for group in groups if not group.get("stacked") for parameter in stacks_of(group)]
    warn_if_plain(name, parameters, 'add "stacked": True to its parameter group')


def mask_of(members: Iterable[int], like: Tensor) -> Tensor:
    """[N]: which of the rows of `like` are these members'."""
    return constant(tuple(map(set(members).__contains__, range(len(like)))), like.device, torch.bool)


def _zero_frozen(reference: weakref.ref[Population], key: int, grad: Tensor | None) -> Tensor | None:
    if grad is None or (optimizer := reference()) is None or not (frozen := optimizer._frozen()):
        return grad
    start = next((rows.start for x in optimizer._stacks() for rows, own in blocks_of(x) if id(own) == key), 0)
    frozen = [member - start for member in frozen]
    return torch.where(broadcast(mask_of(frozen, grad), grad), absence.ABSENT, grad)
