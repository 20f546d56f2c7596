"""What the optimizers share: a parameter group for each member, and members that sit a step out."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._distributed.fsdp import for_member_optimizer
from abreast._explain.report import user_depth
from abreast._stacked.absence import ABSENT, anyone_absent, present, set_present
from abreast._stacked.constants import constant, is_capturing
from abreast.optim._state import Group, check_group_count, check_loaded, check_step, member_groups
from abreast.optim._values import Operand, as_operand, broadcast, check_count, member_count, warn_if_plain

# Under GradScaler, a member is reported if its gradient has overflowed in this many steps in a row.
_MOST_SKIPS = 8


class Update(NamedTuple):
    """One parameter's step. `active` is [N], which members take it, or None if all do."""

    parameter: Tensor
    grad: Tensor
    state: dict[str, Any]
    active: Tensor | None


class MemberOptimizer(torch.optim.Optimizer):
    """A group with a value for each member becomes N groups: the first holds the parameters, and group i holds
    member i's values as plain floats. Stock schedulers then treat each member as they would treat it alone.
    """

    # GradScaler then leaves it to `step` to skip, which it does for each member by itself.
    _step_supports_amp_scaling = True
    # Other optimizers get a warning when they step an ensemble in a way that may mix its members.
    _keeps_members_apart = True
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here, as unpickling does, and has changed nothing yet."""
        check_loaded(state["param_groups"], state["state"], self._numbers, self._buffers)
        super().__setstate__(state)
        for group, flag in itertools.product(self.param_groups, self._flags):  # An older torch saved fewer.
            group.setdefault(flag, self.defaults[flag])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch. State that does not fit the parameters is refused, and the optimizer stays as it was."""
        try:
            super().load_state_dict(state_dict)
        except ValueError as error:  # Not checked beforehand, because a hook may yet adapt the state.
            check_group_count(state_dict.get("param_groups", self.param_groups), self.param_groups, error)
            raise

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. Each numeric hyperparameter is one value, or one for each member.

        `"stacked": True` says that parameters which are not an Ensemble's have a row for each member all the same.
        """
        values = self._parse({**self.defaults, **param_group})
        super().add_param_group({**param_group, **values})
        first = self.param_groups.pop()
        lists = {name: value for name, value in values.items() if isinstance(value, list)}
        for name, value in lists.items():
            check_count(name, len(value), first["params"])
        oldest = self.param_groups[0] if self.param_groups else {}
        if oldest.get("frozen") and member_count([*oldest["params"], *first["params"]]):
            first["frozen"] = oldest["frozen"]
        if lists or first.get("frozen"):
            _warn_if_plain(f"A list for {next(iter(lists))}" if lists else "freeze", [first])
        if not lists:
            self.param_groups.append(first)
            return
        empty: Group = {key: [] for key in ("params", "param_names") if key in first}
        members = list(zip(*lists.values(), strict=True))
        for member, own in enumerate(members):
            group = {**first, **dict(zip(lists, own, strict=True)), "member": member, "members": len(members)}
            self.param_groups.append({**group, **{key: [] for key in empty}} if member else group)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def freeze(self, indices: Iterable[int] | Tensor) -> None:
        """Stop these members for good: their weights and optimizer state stay as they are. `state_dict` records it.

        Args:
            indices: Members' numbers, or a mask [N] of bools.
        """
        parameters = self._parameters()
        count = len(parameters[0]) if parameters[0].ndim else 0
        check_count("freeze", count, parameters)
        chosen = indices.tolist() if hasattr(indices, "tolist") else indices
        if not isinstance(chosen, Iterable):
            raise TypeError(f"freeze takes a list of members, but got {chosen!r}. Write freeze([{chosen!r}]).")
        chosen = list(chosen)
        if len(chosen) == count and all(isinstance(flag, bool) for flag in chosen):
            chosen = [index for index, flag in enumerate(chosen) if flag]
        for index in chosen:
            if isinstance(index, bool) or not -count <= operator.index(index) < count:
                raise IndexError(f"There is no member {index}: this optimizer has members 0 to {count - 1}.")
        if chosen:
            _warn_if_plain("freeze", self.param_groups)
        for first, *_ in member_groups(self.param_groups):
            first["frozen"] = sorted({*first.get("frozen", ()), *(operator.index(index) % count for index in chosen)})

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. Either way, a member that then takes no part in a backward pass is left alone."""
        for parameter in self._parameters():
            if parameter.grad is not None:
                parameter.grad = None if set_to_none else parameter.grad.detach().fill_(ABSENT)
                set_present(parameter, ())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each member that has a gradient and is not frozen."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        check_step(self.param_groups, self.state, self._buffers, self._needs_one_dtype)
        with torch.no_grad(), for_member_optimizer(self._parameters()):
            finite = self._unscale() if hasattr(self, "found_inf") else None
            for groups in member_groups(self.param_groups):
                self._step_groups(groups, finite)
        return loss

    def _step_groups(self, groups: list[Group], finite: Tensor | None) -> None:
        first = groups[0]
        needs_mask = finite is not None or first.get("frozen") or anyone_absent()
        batches: dict[tuple[torch.device, torch.dtype], list[Update]] = {}
        for parameter in first["params"]:
            if (grad := parameter.grad) is None:
                continue
            state, grad = self.state[parameter], grad.to_dense() if grad.is_sparse else grad
            data, active = parameter, None
            if grad.is_complex():
                data, grad = torch.view_as_real(parameter), torch.view_as_real(grad.resolve_conj())
            for mask in (present(parameter, grad), _unfrozen(first, parameter), finite) if needs_mask else ():
                if mask is not None:
                    active = send(mask, grad.device) if active is None else active & send(mask, grad.device)
            batches.setdefault((grad.device, grad.dtype), []).append(Update(data, grad, state, active))
        for (device, _), work in batches.items():
            self._update(work, first, functools.partial(self._operand, groups, device))

    def _operand(self, groups: list[Group], device: torch.device, name: str) -> Operand:
        """A hyperparameter of the members' `groups`, or a pair of them for betas."""
        values = tuple(map(operator.itemgetter(name), groups))
        if name != "betas":
            return as_operand(values, device)
        alike = values.count(values[0]) == len(values)
        return tuple(as_operand(betas, device) for betas in zip(*(values[:1] if alike else values), strict=True))

    def _unscale(self) -> Tensor | None:
        """Under GradScaler: take its scale out of the gradients, and return which members' are finite."""
        self._zero_frozen_gradients()
        grads = [parameter.grad for parameter in self._parameters() if parameter.grad is not None]
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for grad in grads:
                grad.div_(send(scale, grad.device))
        count = member_count(grads)
        checks = [send(grad.isfinite().reshape(count or 1, -1).all(1), grads[0].device) for grad in grads]
        finite = torch.stack(checks).all(0) if checks else None
        if count and finite is not None:
            _warn_if_plain("Under GradScaler, this optimizer", self.param_groups)
            self._warn_of_overflows(finite)
        return finite if count or finite is None else finite[0]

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
        if not vars(self).get("_zeroes_frozen") and self.param_groups[0].get("frozen"):
            vars(self)["_zeroes_frozen"] = True
            for parameter in self._parameters():
                if parameter.requires_grad:
                    handle = parameter.register_hook(functools.partial(_zero_frozen, weakref.ref(self)))
                    weakref.finalize(self, handle.remove)


def _warn_if_plain(name: str, groups: list[Group]) -> None:
    parameters = [parameter for group in groups if not group.get("stacked") for parameter in group["params"]]
    warn_if_plain(name, parameters, 'add "stacked": True to its parameter group')


def _unfrozen(first: Group, like: Tensor) -> Tensor | None:
    """[N]: which members are not frozen. None if none is."""
    if not first.get("frozen"):
        return None
    frozen = set(first["frozen"])
    return constant(tuple(index not in frozen for index in range(len(like))), like.device, torch.bool)


def _zero_frozen(reference: weakref.ref[MemberOptimizer], grad: Tensor) -> Tensor:
    unfrozen = None if (optimizer := reference()) is None else _unfrozen(optimizer.param_groups[0], grad)
    return grad if unfrozen is None else torch.where(broadcast(unfrozen, grad), grad, ABSENT)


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
