"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from abreast.optim._base import MemberOptimizer, Work, advance, buffer
from abreast.optim._state import Group
from abreast.optim._values import Column, Values, add_scaled, masked, parse, rows, where_active


class SGD(MemberOptimizer):
    """`torch.optim.SGD` for parameters [N, *shape], where each member follows the path that it would alone.

    `lr`, `momentum`, `dampening` and `weight_decay` are one value, or a list or tensor of N. With any such list,
    `param_groups[i]` holds member i's values. A member that took no part in a step, or that `freeze` has stopped,
    keeps its weights and its state.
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
    ) -> None:
        numbers = self._parse(dict(zip(self._numbers, (lr, momentum, dampening, weight_decay), strict=True)))
        super().__init__(params, {**numbers, "nesterov": nesterov, "maximize": maximize})

    def _parse(self, group: Group) -> Group:
        numbers = {name: parse(name, group[name]) for name in self._numbers}
        if group.get("nesterov") and torch.tensor(numbers["dampening"]).any():
            raise ValueError(f"Nesterov momentum needs a dampening of 0, but got {numbers['dampening']}.")
        return numbers

    def _update(self, work: list[Work], flags: Group, value: Callable[..., Column]) -> None:
        lr, momentum, dampening, decay = map(value, self._numbers)
        for item in work:
            grad = add_scaled(-item.grad if flags["maximize"] else item.grad, item.parameter, decay)
            grad = masked(item.active, grad)
            if isinstance(momentum, Tensor) or momentum:
                velocity = _accelerate(item, grad, momentum, dampening)
                grad = masked(item.active, add_scaled(grad, velocity, momentum) if flags["nesterov"] else velocity)
            if isinstance(lr, Tensor):
                item.parameter.addcmul_(grad, rows(lr, grad), value=-1)
            else:
                item.parameter.add_(grad, alpha=-lr)


def _accelerate(work: Work, grad: Tensor, momentum: Column, dampening: Column) -> Tensor:
    if "step" not in work.state and work.state.get("momentum_buffer") is not None:  # From torch.optim.SGD.
        work.state["step"] = torch.ones((), dtype=torch.float32)
    (step,), velocity = advance([work]), buffer(work, "momentum_buffer")
    velocity.mul_(rows(where_active(work.active, momentum, 1), velocity))
    if isinstance(dampening, Tensor) or dampening:  # It spares a member's first step, and a member with no momentum.
        grad = grad * rows(where_active((step > 1) & (momentum != 0), 1 - dampening, 1), grad)
    return velocity.add_(grad)
