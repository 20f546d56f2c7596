"""What `select_members` and `load_member` do to optimizers. Each function checks, and returns the edits to make."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast._members import training
from abreast._members.selection import Edit, rows_of
from abreast._split.parameters import Dealt, locate
from abreast.optim import _groups, _schedulers
from abreast.optim._base import MemberOptimizer
from abreast.optim._dealt import fill_state, note_even
from abreast.optim._left_behind import check_not_left_behind, leave_behind
from abreast.optim._per_member import PerMember
from abreast.optim._plateau import ReduceLROnPlateau
from abreast.optim._rows import counts_of, drop_gradient
from abreast.optim._state import Group, member_groups, stacks_of

#: An ensemble's tensors that have a member axis, by id.
Stacks = Mapping[int, Tensor]
# For torch's optimizers whose step may not depend on its count: the settings that must be 0 for that, and the setting
# that each tensor of the state starts from, where that is not 0.
_WITHOUT_COUNT: dict[type, tuple[tuple[str, ...], dict[str, str]]] = {
    torch.optim.SGD: (("dampening",), {}),
    torch.optim.RMSprop: ((), {}),
    torch.optim.Adadelta: ((), {}),
    torch.optim.Adagrad: (("lr_decay",), {"sum": "initial_accumulator_value"}),
    torch.optim.Rprop: ((), {"step_size": "lr"}),
}


def sort_out(given: Iterable[Any], stacks: Stacks, method: str) -> tuple[list[Optimizer], list[Any]]:
    """The optimizers and the schedulers that the user has passed, each once."""
    flat = [x for each in given for x in (each if isinstance(each, (list, tuple)) else [each]) if x is not None]
    schedulers, optimizers = list(filter(_schedulers.is_scheduler, flat)), {}
    for each in flat:
        optimizer = _schedulers.unwrapped(getattr(each, "optimizer", None) if _schedulers.is_scheduler(each) else each)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{method} takes an optimizer, or a list of them, but got a {type(each).__name__}.")
        if not any(id(p) in stacks for group in optimizer.param_groups for p in group["params"]):
            raise ValueError(
                f"{method} got a {type(optimizer).__name__} that holds none of this ensemble's parameters. Pass the "
                "optimizer that trains it."
            )
        check_not_left_behind(optimizer)
        optimizers[id(optimizer)] = optimizer
    return list(optimizers.values()), schedulers


def _states(optimizer: Optimizer, stacks: Stacks) -> Iterator[tuple[Group, Tensor, dict[str, Any]]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if id(parameter) in stacks and optimizer.state.get(parameter):
                yield group, parameter, optimizer.state[parameter]


def _has_rows(optimizer: Optimizer, parameter: Tensor, name: str, value: Any) -> bool:
    """Whether a value of the state has a row for each member. Otherwise it is a count or the like, common to all."""
    if isinstance(value, Tensor) and value.ndim:
        is_ours = isinstance(optimizer, MemberOptimizer) and value.shape[0] == len(parameter)
        if is_ours or value.shape == parameter.shape:
            return True
    elif value is None or isinstance(value, (Tensor, int, float, str)):
        return False
    raise TypeError(
        f"The state of {type(optimizer).__name__} has no row for each member: its {name!r} is not shaped like the "
        "parameter. Use abreast.optim.PerMember, which gives each member an optimizer of its own."
    )


def selected(optimizer: Optimizer, given: list[Any], stacks: Stacks, indices: Sequence[int]) -> list[Edit]:
    """The edits by which new member j gets the state and the hyperparameters of old member `indices[j]`."""
    if isinstance(optimizer, PerMember):
        edits, sources = optimizer._selected(indices)
    else:
        edits, sources = _selected_groups(optimizer, stacks, indices)
        for dealer in {x.group for x in stacks.values() if isinstance(x, Dealt)}:
            dealer.agree("moves an optimizer's state", [list(state) for *_, state in _states(optimizer, stacks)])
        for _, parameter, state in _states(optimizer, stacks):
            for name, value in state.items():
                if _has_rows(optimizer, parameter, name, value):
                    edits.append(partial(_set_rows, state, name, rows_of(value, indices)))
    edits.append(partial(vars(optimizer).pop, "_overflows", None))
    if sources is not None:
        schedulers, size = _schedulers.schedulers_of(optimizer, given), len(optimizer.param_groups)
        _schedulers.warn_of_unknown_lists(schedulers, size)
        edits.append(partial(_schedulers.follow, schedulers, size, sources))
        for plateau in (x for x in schedulers if isinstance(x, ReduceLROnPlateau)):
            held = (p for group in optimizer.param_groups if "members" in group for p in stacks_of(group))
            if any(id(parameter) not in stacks for parameter in held):
                raise ValueError(
                    "This optimizer's ReduceLROnPlateau has one state for the members of this ensemble and of another. "
                    "Give each ensemble an optimizer of its own, or make one Ensemble whose members have both parts."
                )
            edits.append(partial(plateau._select, indices))
    return edits


def _set_rows(state: dict[str, Any], name: str, rows: Tensor) -> None:
    if name == "step" and isinstance(rows, Dealt):
        note_even(rows)
        if vars(rows)["even"] == vars(state[name]).get("even") and rows.shape == state[name].shape:
            state[name].copy_(rows)
        else:
            state[name] = rows
    elif name == "step" and rows.ndim == 1 and bool((rows == rows[0]).all()):  # The fused kernels take one count.
        state[name] = rows[0].clone()
    elif state[name].shape == rows.shape and state[name].is_contiguous() and not state[name].is_inference():
        state[name].copy_(rows)
    else:
        state[name] = rows


def _selected_groups(optimizer: Optimizer, stacks: Stacks, indices: Sequence[int]) -> tuple[list[Edit], Any]:
    """Also returns the old position of each new group, or None if all members have the same groups."""
    if not isinstance(optimizer, MemberOptimizer):
        return [], None
    edits: list[Edit] = []
    groups: list[Group] = []
    sources: list[int] = []
    position, has_moved = 0, False
    for own in member_groups(optimizer.param_groups):
        first, rows = own[0], list(range(len(own)))
        new = [dict(group) for group in own]
        if ("members" in first or first.get("frozen")) and _is_ours(first, stacks, optimizer.param_groups):
            if "members" in first:
                new, rows, has_moved = _groups.for_each_member(first, [own[i] for i in indices]), list(indices), True
            if "frozen" in first:
                new[0]["frozen"] = [j for j, index in enumerate(indices) if index in first["frozen"]]
        # The dicts stay the same objects, which the user and a compiled step may hold.
        edits += [partial(_refill, old, values) for old, values in zip(own, new, strict=False)]
        groups += [*own[: len(new)], *new[len(own) :]]
        sources += [position + row for row in rows]
        position += len(own)
    return [*edits, partial(optimizer.param_groups.__setitem__, slice(None), groups)], sources if has_moved else None


def _is_ours(first: Group, stacks: Stacks, param_groups: list[Group]) -> bool:
    """Whether this group's members are the ensemble's. All of an optimizer's groups have one list of frozen members."""
    others = [parameter for group in param_groups for parameter in stacks_of(group) if id(parameter) not in stacks]
    held = {id(parameter) in stacks for parameter in stacks_of(first)}
    if len(held) > 1 or (others and first.get("frozen")):
        raise ValueError(
            f"This optimizer has {'frozen members' if first.get('frozen') else 'values for each member'}, which also "
            f"apply to a parameter of shape {list(others[0].shape)} that is not this ensemble's. Give that an "
            "optimizer of its own, or make it a part of the members."
        )
    return held != {False}


def _refill(group: Group, values: Group) -> None:
    for key in group.keys() - values.keys():
        del group[key]
    group.update({key: x for key, x in values.items() if key not in group or not _is_same(group[key], x)})


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) is list and list(map(id, old)) == list(map(id, new)))


def left_behind(passed: list[Optimizer], stacks: Stacks) -> list[Edit]:
    """Optimizers that were not passed may be done with. If one steps again, it must raise."""

    def remembers(optimizer: Optimizer) -> bool:
        held = [group for group in optimizer.param_groups if any(id(p) in stacks for p in group["params"])]
        has_values = any(isinstance(optimizer, PerMember) or "members" in x or x.get("frozen") for x in held)
        return has_values or any(_states(optimizer, stacks))

    others = [x for x in list(training.optimizers) if not any(x is each for each in passed)]
    return [partial(leave_behind, optimizer) for optimizer in others if remembers(optimizer)]


def restarted(optimizer: Optimizer, stacks: Stacks, row: int) -> list[Edit]:
    """The edits by which one member gets the state of a new optimizer, and loses its gradient."""
    edits = [partial(drop_gradient, p, row) for g in optimizer.param_groups for p in g["params"] if id(p) in stacks]
    edits += [partial(x._restart, row) for x in list(ReduceLROnPlateau._all) if _schedulers.schedules(x, optimizer)]
    if isinstance(optimizer, PerMember):
        return [*edits, *optimizer._restarted(row)]
    for group, parameter, state in _states(optimizer, stacks):
        starts = {} if isinstance(optimizer, MemberOptimizer) else _starts(optimizer, group)
        for name, value in state.items():
            if name != "step" and _has_rows(optimizer, parameter, name, value):
                edits.append(partial(_fill_row, value, row, starts.get(name, 0)))
        if isinstance(optimizer, MemberOptimizer):
            edits.append(partial(_restart_count, state, parameter, row))
    return edits  # type: ignore[return-value]


def _starts(optimizer: Optimizer, group: Group) -> dict[str, Any]:
    zeros, starts = _WITHOUT_COUNT.get(type(optimizer), (None, {}))
    if zeros is None or any(group[name] for name in zeros):
        raise TypeError(
            f"This {type(optimizer).__name__} has one count of steps for all members, so one of them cannot start "
            "afresh. Use abreast.optim.SGD, Adam, AdamW or PerMember."
        )
    return {name: group[setting] for name, setting in starts.items()}


def _restart_count(state: dict[str, Any], parameter: Tensor, row: int) -> None:
    if not isinstance(parameter, Dealt):
        counts_of(state, state.get("step", 1), parameter)[row] = 0
        return
    fill_state(parameter, state, ())
    if "step" in state:
        _fill_row(state["step"], row, 0)
        state["step"] = state["step"].with_parts(state["step"].pieces)  # Its blocks are no longer known to be even.


def _fill_row(stack: Tensor, member: int, value: float) -> None:
    if (found := locate(stack, member)) is not None:
        found[0][found[1]].fill_(value)
