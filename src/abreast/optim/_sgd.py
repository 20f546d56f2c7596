"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from abreast.optim._base import MemberOptimizer, Update, buffer, count_step
from abreast.optim._state import Group
from abreast.optim._values import (
    Operand,
    Values,
    add_scaled,
    broadcast,
    check_kernel_choice,
    masked,
    parse,
    where_active,
)


class SGD(MemberOptimizer):
    """`torch.optim.SGD` for parameters [N, *shape], where each member follows the path that it would alone.

    `lr`, `momentum`, `dampening` and `weight_decay` are one value, or a list or tensor of N. With any such list,
    `param_groups[i]` holds member i's values. A member that took no part in a step, or that `freeze` has stopped,
    keeps its weights and its state. `foreach` and `fused` are accepted and change nothing.
    """

    _numbers = ("lr", "momentum", "dampening", "weight_decay")
    _flags = ("nesterov", "maximize")
    _buffers = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: Values = 1e-3,
        momentum: Values = 0,
        dampening: Values = 0,
        weight_decay: Values = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        check_kernel_choice(foreach, fused)
        numbers = self._parse(dict(zip(self._numbers, (lr, momentum, dampening, weight_decay), strict=True)))
        super().__init__(params, {**numbers, "nesterov": nesterov, "maximize": maximize})

    def _parse(self, group: Group) -> Group:
        numbers = {name: parse(name, group[name]) for name in self._numbers}
        if group.get("nesterov") and torch.tensor(numbers["dampening"]).any():
            raise ValueError(f"Nesterov momentum needs a dampening of 0, but got {numbers['dampening']}.")
        return numbers

    def _buffers_of(self, groups: list[Group]) -> tuple[str, ...]:
        return self._buffers if any(group["momentum"] for group in groups) else ()

    def _update(self, work: list[Update], flags: Group, value: Callable[..., Operand]) -> None:
        lr, momentum, dampening, decay = map(value, self._numbers)
        for item in work:
            grad = add_scaled(-item.grad if flags["maximize"] else item.grad, item.parameter, decay)
            grad = masked(item.active, grad)
            if isinstance(momentum, Tensor) or momentum:
                # As in torch, a member without momentum leaves its buffer alone, and may be given some later.
                has = momentum != 0 if isinstance(momentum, Tensor) else None
                velocity = _update_momentum(item, masked(has, grad), where_active(has, momentum, 1), dampening, has)
                velocity = velocity if has is None else torch.where(broadcast(has, grad), velocity, grad)
                grad = masked(item.active, add_scaled(grad, velocity, momentum) if flags["nesterov"] else velocity)
            if isinstance(lr, Tensor):
                item.parameter.addcmul_(grad, broadcast(lr, grad), value=-1)
            else:
                item.parameter.add_(grad, alpha=-lr)


def _update_momentum(item: Update, grad: Tensor, momentum: Operand, dampening: Operand, has: Tensor | None) -> Tensor:
    if "step" not in item.state and item.state.get("momentum_buffer") is not None:  # From torch.optim.SGD.
        item.state["step"] = torch.ones((), dtype=torch.float32)
    # A step without momentum does not count. Once one count serves all members, each has had its first.
    counted = item
    if has is not None and ("step" not in item.state or torch.as_tensor(item.state["step"]).ndim):
        counted = item._replace(active=has if item.active is None else item.active & has)
    (step,), velocity = count_step([counted]), buffer(item, "momentum_buffer")
    velocity.mul_(broadcast(where_active(item.active, momentum, 1), velocity))
    if isinstance(dampening, Tensor) or dampening:  # As in torch, not in a first step.
        grad = grad * broadcast(where_active(step > 1, 1 - dampening, 1), grad)
    return velocity.add_(grad)
