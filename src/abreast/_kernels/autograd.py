"""The dispatcher operator behind every per-sample convolution, with its derivatives and its batching rule.

The sum of `output * convolution(input, weight)` is linear in each of its three tensors, and a role is its derivative
by one of them. So the gradient of any role is another role, with the incoming gradient in the empty place: one operator
serves every order of derivative.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._core import private
from abreast._core.report import note_kernel
from abreast._kernels import choice, compositions, methods
from abreast._kernels.checks import check_problem
from abreast._kernels.problem import KERNEL_DTYPES, ROLES, Problem, is_channels_last

# Exported programs store this schema. The arguments are a Problem's fields, then the request for `choice.choose`.
_library = torch.library.Library("abreast", "FRAGMENT")
_library.define(
    "convolve(Tensor? input, Tensor? weight, Tensor? output, Tensor? bias, SymInt[] shape, str layout, int[] stride, "
    "int[] padding, int[] dilation, int groups, str request) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_operator = torch.ops.abreast.convolve.default


def convolve(problem: Problem, request: str) -> Tensor:
    """The problem's result, differentiable under any transform."""
    if problem.operands[0].dtype not in KERNEL_DTYPES or private.needs_stock_operators():
        if not torch.compiler.is_compiling():
            note_kernel(problem.name, "grouped")
        return compositions.differentiable(problem)
    if torch.compiler.is_compiling() or private.is_jit_tracing():
        return _operator(*problem, request)
    tracked = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in problem[:4])
    if tracked or private.in_func_transform():
        return _Convolve.apply(*problem[:4], _Settings(problem[4:], request))
    return _untracked(problem, request)


def _untracked(problem: Problem, request: str) -> Tensor:
    """The dispatcher costs as much as a small convolution, so only tensors that need it go through it."""
    if all(tensor is None or private.is_bare(tensor) for tensor in problem[:4]):
        with torch.no_grad():
            return _run(problem, request)
    return _operator(*problem, request)


def _run(problem: Problem, request: str) -> Tensor:
    # Backward may run inside autocast, or under a function mode. Neither has any business with a method's own steps.
    with private.no_autocast(), private.no_interception():
        check_problem(problem)
        if problem.operands[0].numel() == 0 or problem.operands[1].numel() == 0:
            return problem.empty().zero_()
        name = choice.choose(problem, request)
        note_kernel(problem.name, name)
        return methods.run(name, problem)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    problem = Problem(*inputs[:-1])
    tensors = problem[:3]
    wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    # An operand serves only the other one's gradient.
    ctx.save_for_backward(*(each if sum(wanted) > own else None for each, own in zip(tensors, wanted, strict=True)))
    ctx.role, ctx.shapes, ctx.geometry, ctx.request = ROLES.index(problem.role), problem.shapes, problem[6:], inputs[-1]
    # A gradient is laid out as its tensor is. The weight's is contiguous, as parameters are.
    last = "folded" if problem.layout == "folded" else "channels_last"
    ctx.layouts = [
        last if role != "weight" and tensor is not None and is_channels_last(tensor) else "contiguous"
        for role, tensor in zip(ROLES, tensors, strict=True)
    ]


def _gradients(ctx: Any, gradient: Tensor) -> list[Tensor | None]:
    tensors = list(ctx.saved_tensors)
    tensors[ctx.role] = gradient
    gradients: list[Tensor | None] = [None] * 4
    for place in range(3):
        if ctx.needs_input_grad[place]:
            input, weight, output = (None if other == place else tensors[other] for other in range(3))
            problem = Problem(input, weight, output, None, ctx.shapes[place], ctx.layouts[place], *ctx.geometry)
            gradients[place] = convolve(problem, ctx.request)
    if ctx.needs_input_grad[3]:
        gradients[3] = gradient.sum((1, *range(3, gradient.ndim)))
    return gradients


def _batched(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
    """Under vmap, the mapped axis joins the weights."""
    size, (count, *shape) = info.batch_size, arguments[4]
    input, weight, output, bias = (
        None
        if tensor is None
        else (tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)).flatten(0, 1)
        for tensor, dim in zip(arguments[:4], in_dims, strict=False)
    )
    problem = Problem(input, weight, output, bias, (size * count, *shape), *arguments[5:-1])
    return convolve(problem, arguments[-1]).unflatten(0, (size, count)), 0


class _Settings:
    """The arguments that are not tensors, as one leaf for torch.func to walk over."""

    def __init__(self, fields: tuple[Any, ...], request: str) -> None:
        self.fields, self.request = fields, request


class _Convolve(torch.autograd.Function):
    """The operator in eager code. It is quicker than the Function of `register_autograd`, which torch.func refuses."""

    @staticmethod
    def forward(input: Any, weight: Any, output: Any, bias: Any, settings: _Settings) -> Tensor:
        return _untracked(Problem(input, weight, output, bias, *settings.fields), settings.request)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _save(ctx, (*inputs[:4], *inputs[4].fields, inputs[4].request), output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return (*_gradients(ctx, *gradients), None)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, int]:
        return _batched(info, in_dims, *inputs[:4], *inputs[4].fields, inputs[4].request)


_library.impl("convolve", lambda *arguments: _run(Problem(*arguments[:-1]), arguments[-1]), "CompositeExplicitAutograd")
torch.library.register_fake(_operator, lambda *arguments: Problem(*arguments[:-1]).empty(), lib=_library)
torch.library.register_autograd(
    _operator, lambda ctx, gradient: (*_gradients(ctx, gradient), *[None] * 7), setup_context=_save, lib=_library
)
torch.library.register_vmap(_operator, _batched, lib=_library)
private.OWN_FLOPS[_operator] = lambda *arguments: Problem(*arguments[:-1]).flops
