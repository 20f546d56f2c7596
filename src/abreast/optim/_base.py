"""What the optimizers share: a parameter group for each member, and members that sit a step out."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._distributed.sharded import for_member_optimizer
from abreast._members import training
from abreast._members.axes import shared_among
from abreast._split.parameters import Dealt
from abreast._stacked.absence import anyone_absent, sealed
from abreast._stacked.constants import constant
from abreast._stacked.few_rows import Memory, Rows
from abreast.optim import _groups, _schedulers
from abreast.optim._dealt import Block, blocks_in, fill_state, has_dealt, note_even
from abreast.optim._population import Population, mask_of, warn_of_plain_groups
from abreast.optim._rows import Update as Update
from abreast.optim._rows import only_rows, with_gradient
from abreast.optim._state import Group, check_group_count, check_loaded, check_step, member_groups, stacks_of
from abreast.optim._values import Operand, as_operand, check_count, member_count


class MemberOptimizer(Population):
    """A group with a value for each member becomes N groups: the first holds the parameters, and group i holds
    member i's values as plain floats. Stock schedulers then treat each member as they would treat it alone.
    """

    #: The hyperparameters that may have a value for each member, and those that all share.
    _numbers: ClassVar[tuple[str, ...]]
    _flags: ClassVar[tuple[str, ...]]
    #: The tensors of the state that have their parameter's shape.
    _buffers: ClassVar[tuple[str, ...]]
    #: Whether those must have their parameter's dtype too.
    _needs_one_dtype: ClassVar[bool] = False

    def _parse(self, group: Group) -> Group:
        """The numeric hyperparameters of `group`, checked. One that is a list has a value for each member."""
        raise NotImplementedError

    def _update(self, work: list[Update], flags: Group, value: Callable[..., Operand]) -> None:
        """Step parameters of one device and dtype. `value(name)` gives a hyperparameter, or a pair for betas."""
        raise NotImplementedError

    def _buffers_of(self, groups: list[Group]) -> tuple[str, ...]:
        """Those of `_buffers` that a step with these members' groups uses."""
        raise NotImplementedError

    def _update_in_place(self, work: list[Update], groups: list[Group], rows: Rows) -> bool:
        """Step only the members `rows`, with no copy of them. Returns False, with nothing done, if there is no way."""
        return False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here, as unpickling does, and has changed nothing yet."""
        check_loaded(state["param_groups"], state["state"], self._numbers, self._buffers)
        super().__setstate__(state)
        for group, flag in itertools.product(self.param_groups, self._flags):  # An older torch saved fewer.
            group.setdefault(flag, self.defaults[flag])
        for state in self.state.values():
            if isinstance(counts := state.get("step"), Dealt):
                note_even(counts)
        training.optimizers.add(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch. State that does not fit the parameters is refused, and the optimizer stays as it was."""
        before, saved = self.param_groups, list(state_dict.get("param_groups", self.param_groups))
        groups, sources = _groups.split_like(before, saved)
        expanded, origins = _groups.split_like(saved, before)
        schedulers = _schedulers.schedulers_of(self) if len(groups) > len(before) or len(expanded) > len(saved) else []
        if len(groups) == len(expanded) > len(saved) and _schedulers.can_join(schedulers, origins):
            firsts = list(map(origins.index, range(len(saved))))  # The schedulers' saved lists are for these groups.
            groups, sources = [groups[at] for at in firsts], [sources[at] for at in firsts]
        elif len(expanded) > len(saved):
            saved, state_dict = expanded, {**state_dict, "param_groups": expanded}
        try:
            self.param_groups = groups
            super().load_state_dict(state_dict)
        except BaseException as error:  # Not checked beforehand, because a hook may yet adapt the state.
            self.param_groups = before
            if isinstance(error, ValueError):
                check_group_count(saved, groups, error)
            raise
        _schedulers.follow(schedulers, len(before), sources)
        for old, new in zip(groups, self.param_groups, strict=True):  # Torch's optimizers save no such key.
            new.update({"shared": old["shared"]} if "shared" in old else {})

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. Each numeric hyperparameter is one value, or one for each member.

        `"stacked": True` says that parameters which are not an Ensemble's have a row for each member all the same.
        """
        values = self._parse({**self.defaults, **param_group})
        super().add_param_group({**param_group, **values})
        first = self.param_groups.pop()
        if shared := shared_among(first["params"]):
            first["shared"] = [place for place, parameter in enumerate(first["params"]) if id(parameter) in shared]
        lists = {name: value for name, value in values.items() if isinstance(value, list)}
        for name, value in lists.items():
            _groups.refuse_shared(first, f"{name} has a value for each member")
            check_count(name, len(value), stacks_of(first))
        oldest = self.param_groups[0] if self.param_groups else {}
        if oldest.get("frozen") and member_count([*stacks_of(oldest), *stacks_of(first)]):
            first["frozen"] = oldest["frozen"]
        if lists or first.get("frozen"):
            warn_of_plain_groups(f"A list for {next(iter(lists))}" if lists else "freeze", [first])
        members = [{**first, **dict(zip(lists, own, strict=True))} for own in zip(*lists.values(), strict=True)]
        self.param_groups += _groups.for_each_member(first, members) if lists else [first]
        training.optimizers.add(self)

    def _frozen(self) -> list[int]:
        return self.param_groups[0].get("frozen", [])

    def _set_frozen(self, members: list[int]) -> None:
        for first, *_ in member_groups(self.param_groups):
            if first.get("frozen") != members:
                first["frozen"] = list(members)

    def _groups_by_member(self, *, apart: bool = False) -> list[dict[int, Group]]:
        places, count = _groups.places_of_members(self.param_groups)
        sets, size = list(member_groups(self.param_groups)), len(self.param_groups)
        if apart and any("members" not in sets[place][0] for place in places):
            for place in places:
                _groups.refuse_shared(sets[place][0], "Each member is to have its own hyperparameters")
            schedulers = _schedulers.schedulers_of(self)
            _schedulers.warn_of_unknown_lists(schedulers, size)
            self.param_groups[:], sources = _groups.split(self.param_groups, places, count)
            _schedulers.follow(schedulers, size, sources)
            sets = list(member_groups(self.param_groups))
        return [{place: sets[place][member % len(sets[place])] for place in places} for member in range(count)]

    def _checked(self, group: Group, values: Group) -> Group:
        numbers = self._parse({**group, **values})
        for name in (name for name, value in numbers.items() if isinstance(value, list)):
            raise ValueError(f"One member has one {name}, but got {values.get(name, group[name])!r}.")
        return {name: numbers.get(name, value) for name, value in values.items()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each member that has a gradient and is not frozen."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        check_step(self.param_groups, self.state, self._buffers, self._needs_one_dtype)
        with torch.no_grad(), for_member_optimizer(self._parameters()), self._blocks() as blocks:
            finite = self._unscale() if hasattr(self, "found_inf") else (None, None)
            for block in blocks:
                self._step_block(block, *finite)
        return loss

    def _blocks(self) -> AbstractContextManager[list[Block]]:
        sets = list(member_groups(self.param_groups))
        if not any(has_dealt(groups[0]) for groups in sets):
            return nullcontext([Block(groups[0], groups, self.state, None) for groups in sets])
        return self._dealt_blocks(sets)

    @contextmanager
    def _dealt_blocks(self, sets: list[list[Group]]) -> Iterator[list[Block]]:
        self._fill_states()
        with ExitStack() as stack:
            found = [block for groups in sets for block in stack.enter_context(blocks_in(groups, self.state))]
            for first, groups, states, rows in found:
                if rows is not None:
                    check_step([first, *groups[1:]], states, self._buffers, self._needs_one_dtype)
            yield found

    def _fill_states(self) -> None:
        for groups in member_groups(self.param_groups):
            for parameter in groups[0]["params"] if has_dealt(groups[0]) else ():
                if isinstance(parameter, Dealt) and (parameter in self.state or _trains(parameter)):
                    fill_state(parameter, self.state[parameter], self._buffers_of(groups))

    def state_dict(self) -> dict[str, Any]:
        """As in torch. With `devices` the groups are a tuple, which torch.distributed.checkpoint loads whole."""
        self._fill_states()
        saved = super().state_dict()
        is_dealt = any(map(has_dealt, self.param_groups))
        return {**saved, "param_groups": tuple(saved["param_groups"])} if is_dealt else saved

    def _step_block(self, block: Block, finite: Tensor | None, shared_finite: Tensor | None) -> None:
        first, groups, states, own = block
        finite = finite if finite is None or own is None else finite[own.start : own.stop]
        shared, frozen = set(first.get("shared", ())), set(first.get("frozen", ()))
        needs_mask = finite is not None or frozen or anyone_absent()
        batches: dict[tuple[torch.device, torch.dtype, Rows | None], list[Update]] = {}
        for place, parameter in enumerate(first["params"]):
            if (grad := parameter.grad) is None:
                continue
            state, grad = states[parameter], grad.to_dense() if grad.is_sparse else grad
            data, rows, active, memory = parameter, None, None, None
            if grad.is_complex():
                data, grad = torch.view_as_real(parameter), torch.view_as_real(grad.resolve_conj())
            if place in shared:
                active = None if shared_finite is None else send(shared_finite, grad.device)
            elif needs_mask and finite is None and (memory := _memory_of(parameter, frozen)) is not None:
                rows = memory.rows
            elif needs_mask:
                rows, active = _taking_part(parameter, grad, frozen, finite)
            if rows is None and active is None and isinstance(step := state.get("step"), Tensor) and step.ndim:
                rows = tuple(range(len(grad)))
            batches.setdefault((grad.device, grad.dtype, rows), []).append(Update(data, grad, state, active, memory))
        for (device, _, rows), work in batches.items():
            if rows is None:
                self._update(work, first, functools.partial(self._operand, groups, device))
            elif rows:
                self._step_rows(work, groups, rows)

    def _step_rows(self, work: list[Update], groups: list[Group], rows: Rows) -> None:
        if self._update_in_place(work, groups, rows):
            return
        like = work[0].grad
        if 2 * len(rows) > len(like) or type(like) is not Tensor:  # Masks then cost less than copies.
            active = mask_of(rows, like) if len(rows) < len(like) else None
            work = [Update(*item[:3], active) for item in work]
            self._update(work, groups[0], functools.partial(self._operand, groups, like.device))
            return
        own = [groups[row] for row in rows] if len(groups) > 1 else groups
        with only_rows(work, rows, self._buffers) as parts:
            self._update(parts, groups[0], functools.partial(self._operand, own, like.device))

    def _operand(self, groups: list[Group], device: torch.device, name: str) -> Operand:
        """A hyperparameter of the members' `groups`, or a pair of them for betas."""
        values = tuple(map(operator.itemgetter(name), groups))
        if name != "betas":
            return as_operand(values, device)
        alike = values.count(values[0]) == len(values)
        return tuple(as_operand(betas, device) for betas in zip(*(values[:1] if alike else values), strict=True))


def _trains(parameter: Dealt) -> bool:
    return parameter.requires_grad or any(piece.grad is not None for piece in parameter.pieces)


def _memory_of(parameter: Tensor, frozen: set[int]) -> Memory | None:
    """That of its gradient, if the members that step are known to be just those whose rows are filled there."""
    if torch.compiler.is_compiling() or parameter.is_complex() or (known := sealed(parameter)) is None:
        return None
    memory, members = known
    return memory if len(memory.rows) == len(members) < parameter.shape[0] and frozen.isdisjoint(members) else None


def _taking_part(
    parameter: Tensor, grad: Tensor, frozen: set[int], finite: Tensor | None
) -> tuple[Rows | None, Tensor | None]:
    """The members that step: their rows if the host knows them, or else a mask. Neither if all do."""
    found = with_gradient(parameter, grad)
    masks = [mask for mask in (found, finite) if isinstance(mask, Tensor)]
    rows = None
    if frozen or not (found is None or isinstance(found, Tensor)):
        members = range(len(grad)) if found is None or isinstance(found, Tensor) else found
        rows = tuple(sorted(set(members) - frozen))
        rows = rows if len(rows) < len(grad) else None
    if not masks and not (rows and torch.compiler.is_compiling()):
        return rows, None
    masks += [] if rows is None else [mask_of(rows, grad)]
    return None, functools.reduce(operator.and_, [send(mask, grad.device) for mask in masks])


def count_step(work: list[Update]) -> list[Tensor]:
    """Count this step for each item. A count is one number while all members have the same, and [N] from then on."""
    device = work[0].grad.device
    one = constant((1.0,), device, torch.float32)[0]
    steps = []
    for item in work:
        step = item.state.get("step")
        # The fused kernels read a count as float32 on their own device, whatever it is.
        if not isinstance(step, Tensor):
            step = item.state["step"] = torch.full_like(one, step or 0)
        elif step.device != device or step.dtype is not torch.float32:
            step = item.state["step"] = send(step, device).float()
        if item.active is not None and item.active.ndim > step.ndim:
            step = item.state["step"] = step.expand(len(item.active)).clone()
        steps.append(step)
    _torch.add_all(steps, [one if item.active is None else item.active for item in work])
    return steps


def buffer(item: Update, name: str) -> Tensor:
    """A tensor of the state with the parameter's shape, which starts as zeros."""
    if (found := item.state.get(name)) is None:
        found = item.state[name] = torch.zeros_like(item.parameter)
    return torch.view_as_real(found) if found.is_complex() else found
