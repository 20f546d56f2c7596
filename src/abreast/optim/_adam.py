"""Adam and AdamW."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from abreast import _torch
from abreast._devices import CPU
from abreast._kernels import adam
from abreast._stacked.constants import constant
from abreast._stacked.few_rows import Rows, index_of, runs_as_written
from abreast.optim._base import MemberOptimizer, Update, buffer, count_step
from abreast.optim._rows import counts_of
from abreast.optim._state import Group
from abreast.optim._values import (
    Operand,
    Values,
    add_scaled,
    as_operand,
    broadcast,
    check_kernel_choice,
    masked,
    parse,
    precise_dtype,
    where_active,
)

Betas = tuple[Values, Values] | Sequence[tuple[float, float]]

# How many elements of a step are held at once: few enough for a CPU's cache, and enough to fill a GPU.
_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 24}
# Calling the kernel for one member takes as long as the formula does for this many elements. Starting the formula's
# operators takes as long as this many calls. Both are for one core of an AMD EPYC.
_CALL_IN_ELEMENTS, _FORMULA_IN_CALLS = 2500, 40
_dtype = attrgetter("dtype")


class Adam(MemberOptimizer):
    """`torch.optim.Adam` for parameters [N, *shape], where each member follows the path that it would alone.

    `lr`, `eps`, `weight_decay` and each of `betas` are one value, or a list or tensor of N. `betas` may also be a list
    of N pairs. With any such list, `param_groups[i]` holds member i's values. A member that took no part in a step,
    or that `freeze` has stopped, keeps its weights and its state. `foreach` and `fused` are accepted and change
    nothing.
    """

    _numbers = ("lr", "eps", "weight_decay", "betas")
    _flags = ("amsgrad", "maximize", "decoupled_weight_decay")
    _buffers = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _needs_one_dtype = True

    def __init__(
        self,
        params: ParamsT,
        lr: Values = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Values = 1e-8,
        weight_decay: Values = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        check_kernel_choice(foreach, fused)
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        numbers = self._parse({"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        super().__init__(params, {**numbers, **flags})

    def _parse(self, group: Group) -> Group:
        numbers: Group = {name: parse(name, group[name]) for name in ("lr", "eps", "weight_decay")}
        return {**numbers, "betas": _parse_betas(group["betas"])}

    def _buffers_of(self, groups: list[Group]) -> tuple[str, ...]:
        return self._buffers[: 2 + groups[0]["amsgrad"]]

    def _update(self, work: list[Update], flags: Group, value: Callable[..., Operand]) -> None:
        lr, eps, decay, betas = map(value, self._numbers)
        names = list(self._buffers[: 2 + flags["amsgrad"]])  # torch.compile in 2.13 fails on the tuple.
        alike = not any(isinstance(each, Tensor) for each in (eps, *betas))
        decays = isinstance(decay, Tensor) or decay != 0
        fusable = []
        for item, step in zip(work, count_step(work), strict=True):
            parameter, grad, active = item.parameter, -item.grad if flags["maximize"] else item.grad, item.active
            moments = [buffer(item, name) for name in names]
            if decays and flags["decoupled_weight_decay"]:
                parameter.mul_(broadcast(where_active(active, 1 - lr * decay, 1), parameter))
            elif decays:
                grad = add_scaled(grad, parameter, decay)
            if alike and active is None and not step.ndim and _has_kernel(parameter, grad, *moments):
                fusable.append([parameter, grad, step, *moments])
            else:
                _step_by_formula(parameter, masked(active, grad), moments, step, active, lr, betas, eps)
        if fusable:
            _step_by_kernel(fusable, lr, betas, eps)

    def _update_in_place(self, work: list[Update], groups: list[Group], rows: Rows) -> bool:
        flags, like = groups[0], work[0].grad
        if torch.compiler.is_compiling() or not (like.is_cpu and runs_as_written(like)):
            return False
        if (len(rows) - _FORMULA_IN_CALLS) * _CALL_IN_ELEMENTS > sum(item.grad.numel() for item in work):
            return False
        own = [groups[row % len(groups)] for row in rows]
        try:
            settings = [(float(g["lr"]), float(g["betas"][0]), float(g["betas"][1]), float(g["eps"])) for g in own]
            decays = tuple(float(group["weight_decay"]) for group in own)
        except TypeError:  # The general way says what is wrong with them.
            return False
        parameters = [item.parameter for item in work]
        moments = [[buffer(item, name) for item in work] for name in self._buffers[: 2 + flags["amsgrad"]]]
        if not all(map(_has_kernel, parameters, [item.grad for item in work], *moments)):
            return False
        if not adam.can_step([*parameters, *(item.grad for item in work), *chain(*moments)]):
            return False
        is_all = len(rows) == len(like)
        grads = [item.grad if is_all else item.gradient_of(rows) for item in work]
        grads = [-grad for grad in grads] if flags["maximize"] else grads
        if any(decays) and not flags["decoupled_weight_decay"]:
            index, decay = index_of(rows, like.device), as_operand(decays, like.device)
            weights = parameters if is_all else [x.index_select(0, index) for x in parameters]
            grads = [add_scaled(grad, weight, decay) for grad, weight in zip(grads, weights, strict=True)]
        elif any(decays):
            rates = tuple(-lr * decay for (lr, *_), decay in zip(settings, decays, strict=True))
            _shrink(parameters, rows, rates)
        steps = [counts_of(item.state, item.state.get("step"), like) for item in work]
        _torch.add_all(steps, [_ones_at(rows, len(like))] * len(steps))
        adam.step_rows([parameters, grads, steps, *moments], rows, settings)
        return True


class AdamW(Adam):
    """`torch.optim.AdamW` for parameters [N, *shape]. The arguments are those of `abreast.optim.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Values = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Values = 1e-8,
        weight_decay: Values = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        check_kernel_choice(foreach, fused)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)


def _parse_betas(betas: Any) -> Any:
    """A pair, or a list of pairs. For two members, a list of two tuples is one pair each."""
    if isinstance(betas, list) and all(isinstance(pair, tuple) or len(betas) != 2 for pair in betas):
        betas = tuple(zip(*betas, strict=True))
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ValueError(f"betas must be a pair, or a list with one pair for each member, but got {betas!r}.")
    pair = [parse("betas", beta, below=1) for beta in betas]
    lengths = {len(beta) for beta in pair if isinstance(beta, list)}
    if len(lengths) > 1:
        raise ValueError(f"The two betas have {sorted(lengths)} values. Give each one value, or one for each member.")
    if not lengths:
        return tuple(pair)
    return list(zip(*(beta if isinstance(beta, list) else [beta] * max(lengths) for beta in pair), strict=True))


def _step_by_formula(
    parameter: Tensor,
    grad: Tensor,
    moments: list[Tensor],
    step: Tensor,
    active: Tensor | None,
    lr: Operand,
    betas: tuple[Operand, Operand],
    eps: Operand,
) -> None:
    mean, square, *maximum = moments
    first, second = (1 - beta ** step.to(precise_dtype(step.device)) for beta in betas)
    factors = [where_active(active, 1 - betas[0], 0), where_active(active, betas[1], 1), 1 - betas[1]]
    factors += [second.rsqrt(), eps, lr / first]
    # Inductor stores a stack, where it would work out each power again for every element.
    if _torch.is_recording() and all(isinstance(factor, Tensor) for factor in factors):
        factors = list(torch.stack([x.to(mean.dtype) for x in torch.broadcast_tensors(*factors)]).unbind())
    into_mean, of_square, into_square, unbias, eps, rate = (broadcast(factor, mean) for factor in factors)
    mean.lerp_(grad, into_mean)
    square.mul_(of_square).addcmul_(grad, grad * into_square)
    if maximum:
        square = torch.maximum(maximum[0], square, out=maximum[0])
    change = square.sqrt().mul_(unbias).add_(eps)
    parameter.sub_(masked(active, torch.div(mean, change, out=change).mul_(rate)))


@functools.lru_cache(maxsize=16)
def _ones_at(rows: Rows, count: int) -> Tensor:
    return constant(tuple(row in rows for row in range(count)), CPU, torch.float32)


def _shrink(parameters: list[Tensor], rows: Rows, rates: tuple[float, ...]) -> None:
    """Add to each of these rows its rate times itself."""
    if len(rows) == len(parameters[0]):
        factor = 1 + as_operand(rates, parameters[0].device)
        for parameter in parameters:
            parameter.mul_(broadcast(factor, parameter))
        return
    stacks = [parameter.data for parameter in parameters]
    for row, rate in zip(rows, rates, strict=True):
        own = [stack[row] for stack in stacks]
        _torch.add_all(own, own, alpha=rate)


def _has_kernel(*tensors: Tensor) -> bool:
    """torch's kernel walks memory, and is silently wrong unless all tensors have one layout.

    `check_step` has checked their shapes, devices and memory.
    """
    first = tensors[0]
    plain = (first.is_cpu or first.is_cuda) and first.dtype in (torch.float32, torch.float64) and first.ndim > 0
    return plain and all(map(Tensor.is_contiguous, tensors)) and len(set(map(_dtype, tensors))) == 1


def _step_by_kernel(work: list[list[Tensor]], lr: Operand, betas: tuple[float, float], eps: float) -> None:
    """Each item of `work` is a parameter, its gradient, its count of steps and its moments."""
    if not isinstance(lr, Tensor):
        _torch.fused_adam(*map(list, zip(*work, strict=True)), lr=lr, betas=betas, eps=eps)
        return
    if adam.step(list(zip(*work, strict=True)), lr, betas, eps):
        return
    # torch's kernel has one learning rate. So it steps zeros at a rate of 1, and that change is scaled for each member.
    rates = lr.to(work[0][0].dtype)
    shaped = {ndim: rates.view(-1, *[1] * (ndim - 1)) for ndim in {item[0].ndim for item in work}}
    for chunk in _chunks([[shaped[item[0].ndim], *item] for item in work], _CHUNK[lr.device.type]):
        factors, parameters, *rest = map(list, zip(*chunk, strict=True))
        changes = list(map(torch.zeros_like, parameters))
        _torch.fused_adam(changes, *rest, lr=1.0, betas=betas, eps=eps)
        _torch.addcmul_all(parameters, changes, factors)


def _chunks(work: list[list[Tensor]], limit: int) -> Iterator[list[list[Tensor]]]:
    """`work`, whose items begin with rates and parameter, in batches of at most `limit` elements or one member."""
    chunk: list[list[Tensor]] = []
    size = 0
    for item in work:
        for piece in [item] if item[1].numel() <= limit else _by_members(item, limit):
            if chunk and size + piece[1].numel() > limit:
                yield chunk
                chunk, size = [], 0
            chunk.append(piece)
            size += piece[1].numel()
    yield chunk


def _by_members(item: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    count = len(item[1])
    members = max(1, limit * count // item[1].numel())
    return ([x[start : start + members] if x.ndim else x for x in item] for start in range(0, count, members))
