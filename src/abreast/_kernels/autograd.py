"""The dispatcher operator behind every per-sample convolution, with its derivatives and its batching rule.

The sum of `output * convolution(input, weight)` is linear in each of its three tensors, and a role is its derivative
by one of them. So the gradient of any role is another role, with the incoming gradient in the empty place: one operator
serves every order of derivative.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._explain.report import note_fallback, note_kernel
from abreast._kernels import choice, compositions, methods
from abreast._kernels.checks import check_dtypes, check_memory, check_problem, check_tensors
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
    compiling = torch.compiler.is_compiling()
    stock = _torch.needs_stock_operators() or (not compiling and _torch.is_jit_tracing())
    if stock or problem.operands[0].dtype not in KERNEL_DTYPES:
        if not compiling:
            note_kernel(problem.name, "grouped")
        return compositions.differentiable(problem)
    if compiling:
        return _dispatched(problem, request)
    tensors = problem[:4]
    if _torch.in_func_transform():
        return _Transformable.apply(*tensors, _Settings(problem, request))
    if _needs_graph(problem):
        return _Eager.apply(*tensors, _Settings(problem, request))
    return _untracked(problem, request)


def _dispatched(problem: Problem, request: str) -> Tensor:
    return _operator(*problem, request)


def _needs_graph(problem: Problem) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in problem[:4])


def _untracked(problem: Problem, request: str) -> Tensor:
    """The dispatcher costs as much as a small convolution, so only tensors that need it go through it."""
    for tensor in problem[:4]:
        if tensor is not None and not _torch.is_bare(tensor):
            return _dispatched(problem, request)
    return _run(problem, request)


def _run(problem: Problem, request: str) -> Tensor:
    # Backward may run inside autocast, or under a function mode. Neither must change a method's own steps.
    with _torch.no_autocast(), _torch.no_interception():
        check_memory(problem)
        first, second = problem.operands
        if first.numel() == 0 or second.numel() == 0:
            check_problem(problem)
            return problem.empty().zero_()
        name = choice.choose(problem, request)
        note_kernel(problem.name, name)
        result = methods.run(name, problem)
        if problem.input is None and methods.METHODS[name].device == "cpu":
            _redo_nonfinite(problem, result)
        return result


def _redo_nonfinite(problem: Problem, result: Tensor) -> None:
    """Redo by the loop each transposed convolution whose weight is not finite.

    The CPU kernels multiply the weight by zeros beyond the border, where torch's multiply nothing. They use every tap
    for every pixel of a phase, so such a weight shows in the first pixels, and looking at those costs next to nothing.
    """
    count, _, channels, *size = problem.shape
    corner = result.as_strided((count, 1, channels, *map(min, size, problem.stride)), result.stride())
    if math.isfinite(corner.sum(dtype=compositions.summing_dtype(result.dtype)).item()):
        return
    finite = problem.operands[0].isfinite().flatten(1).all(1).tolist()
    for rows, part in () if all(finite) else compositions.in_parts(problem, 1):
        if not finite[rows.start]:
            note_fallback(problem.name, "ran as 'loop' for a weight that is not finite")
            result[rows] = compositions.loop(part)


def _save(ctx: Any, problem: Problem, request: str) -> None:
    tensors = problem[:3]
    wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    # An operand is needed only for the other one's gradient.
    ctx.save_for_backward(*(each if sum(wanted) > own else None for each, own in zip(tensors, wanted, strict=True)))
    ctx.role, ctx.shapes, ctx.geometry, ctx.request = ROLES.index(problem.role), problem.shapes, problem[6:], request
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


def _batched(run: Callable[[Problem, str], Tensor], info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
    """Under vmap, the mapped axis joins the weights."""
    problem, request = _parse(*arguments)
    size, (count, *shape) = info.batch_size, problem.shape
    input, weight, output, bias = (
        None
        if tensor is None
        else (tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)).flatten(0, 1)
        for tensor, dim in zip(problem[:4], in_dims, strict=False)
    )
    problem = Problem(input, weight, output, bias, (size * count, *shape), *problem[5:])
    return run(problem, request).unflatten(0, (size, count)), 0


class _Settings:
    """The arguments that are not tensors, as one leaf for torch.func to walk over."""

    def __init__(self, problem: Problem, request: str) -> None:
        self.rest, self.request = problem[4:], request


def _parse(*arguments: Any) -> tuple[Problem, str]:
    """The problem and the request, from the arguments of the operator or of a Function."""
    if len(arguments) == 5:
        return Problem._make(arguments[:4] + arguments[4].rest), arguments[4].request
    if sum(tensor is None for tensor in arguments[:3]) != 1:
        raise ValueError("abreast::convolve: exactly one of input, weight and output must be None")
    return Problem._make(tuple(field) if isinstance(field, list) else field for field in arguments[:-1]), arguments[-1]


class _Eager(torch.autograd.Function):
    """The operator in eager code. A Function with `setup_context`, or from `register_autograd`, costs twice as much."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        problem, request = _parse(*arguments)
        _save(ctx, problem, request)
        return _untracked(problem, request)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return (*_gradients(ctx, *gradients), None)


class _Transformable(_Eager):
    """The operator under torch.func, which takes only this kind of Function."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _untracked(*_parse(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _save(ctx, *_parse(*inputs))

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        return _batched(convolve, info, in_dims, *arguments)


def _differentiated(*arguments: Any) -> Tensor:
    """The operator's kernel for autograd. That of `register_autograd` would silently drop forward-mode tangents."""
    problem, request = _parse(*arguments)
    if _torch.in_func_transform() or _torch.in_forward_mode():
        check_problem(problem)
        return compositions.differentiable(problem)
    if _needs_graph(problem):
        return _Eager.apply(*problem[:4], _Settings(problem, request))
    with _torch.below_autograd():
        return _operator(*arguments)


def _fake(*arguments: Any) -> Tensor:
    """One operand on `meta` sends a call here, and the result would be uninitialised memory on the other's device."""
    problem, _ = _parse(*arguments)
    check_tensors(problem.name, *problem.operands, problem.bias)
    check_dtypes(problem.name, *problem.operands, problem.bias)
    return problem.empty()


_kernel = _torch.keeps_its_errors(lambda *arguments: _run(*_parse(*arguments)))
_library.impl("convolve", _kernel, "CompositeExplicitAutograd")
_library.impl("convolve", _differentiated, "Autograd")
torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_vmap(_operator, functools.partial(_batched, _dispatched), lib=_library)
_torch.OWN_FLOPS[_operator] = lambda *arguments: _parse(*arguments)[0].flops
