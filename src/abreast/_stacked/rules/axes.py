"""Operations along named axes. Each runs on the stack, with its axes moved up by one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import Decline
from abreast._ops.op import Op
from abreast._stacked.tensor import RULES, Stacked, count_of, rewrap, stack_of, wrap, wrap_all


def shifted(dim: Any, ndim: int) -> Any:
    """An axis, or axes, of a member with `ndim` of them, as the stack counts. Never the member axis."""
    if isinstance(dim, (tuple, list)):
        return tuple(shifted(each, ndim) for each in dim)
    if type(dim) is not int or not -ndim <= dim < ndim:
        raise Decline
    return dim % ndim + 1


def _on_stack(op: Op) -> Any:
    x = op.args[0]
    if len(op.tensors()) > 1:
        return NotImplemented
    result = op.func(x.stack, *op.args[1:], **op.kwargs)
    return rewrap(result, x) if isinstance(result, Tensor) else wrap_all(result)


def _along(names: str, *axes: tuple[int, str, int | None], extra: int = 0) -> None:
    """Register `names`, whose axis arguments are (position, keyword, default). The result has `extra` more axes."""

    @RULES.family(names)
    def along(op: Op) -> Any:
        if type(op.args[0]) is not Stacked:
            return NotImplemented
        for position, keyword, default in axes:
            dim = shifted(op.arg(position, keyword, default), op.args[0].ndim + extra)
            if dim == ():  # It may mean every axis, and so the members' too.
                return NotImplemented
            op = op.replace(position, keyword, dim)
        return _on_stack(op)


_along("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp", (1, "dim", None))
_along("select narrow Tensor.unfold torch.unflatten", (1, "dim", None))
_along("glu sort argsort mode", (1, "dim", -1))
_along("topk kthvalue", (2, "dim", -1))
_along("unbind", (1, "dim", 0))
_along("split split_with_sizes chunk tensor_split unsafe_chunk", (2, "dim", 0))
_along("F.normalize", (2, "dim", 1))
_along("roll", (2, "dims", None))
_along("repeat_interleave", (2, "dim", None))
_along("transpose swapdims", (1, "dim0", None), (2, "dim1", None))
_along("movedim moveaxis", (1, "source", None), (2, "destination", None))
_along("diagonal", (2, "dim1", 0), (3, "dim2", 1))
_along("unsqueeze", (1, "dim", None), extra=1)


@RULES.family("Tensor.unflatten")
def unflatten(op: Op) -> Any:
    return op.transform.run_rule(op.like(torch.unflatten))


def listed(op: Op, keyword: str) -> Sequence[int]:
    """Sizes or axes that come one by one or as one sequence."""
    if len(op.args) < 2 and keyword not in op.kwargs:
        raise Decline
    values = op.args[1:] or (op.kwargs[keyword],)
    return values[0] if isinstance(values[0], (tuple, list)) else values


@RULES.family("permute flip")
def reorder(op: Op) -> Any:
    x = op.args[0]
    axes = shifted(listed(op, "dims"), x.ndim)
    return wrap(x.stack.permute(0, *axes) if op.name == "permute" else x.stack.flip(axes))


@RULES.family("Tensor.t torch.t Tensor.T Tensor.mT Tensor.H Tensor.mH")
def transposed(op: Op) -> Any:
    x = op.args[0]
    if x.ndim < 2 or (x.ndim > 2 and op.name[0] != "m"):
        return NotImplemented
    return wrap(x.stack.mH if op.name[-1] == "H" else x.stack.mT)


@RULES.family("tril triu")
def triangle(op: Op) -> Any:
    return _on_stack(op) if op.args[0].ndim >= 2 else NotImplemented


@RULES.family("Tensor.squeeze torch.squeeze")
def squeeze(op: Op) -> Any:
    x = op.args[0]
    named = len(op.args) > 1 or op.kwargs
    return wrap(x.stack.squeeze(shifted(listed(op, "dim") if named else list(range(x.ndim)), x.ndim)))


@RULES.family("sum mean nansum nanmean amax amin logsumexp var std var_mean std_mean any all count_nonzero")
def reduction(op: Op) -> Any:
    return _reduce(op, 1)


@RULES.family("torch._is_all_true")
def all_true(op: Op) -> Any:
    """How `torch.distributions` validates."""
    return reduction(op.like(torch.all, op.args, {})) if op.args[0].ndim else op.args[0]


@RULES.family("linalg.vector_norm")
def vector_norm(op: Op) -> Any:
    return _reduce(op, 2)


def _reduce(op: Op, position: int) -> Any:
    x, dim = op.args[0], op.arg(position, "dim")
    if x.ndim == 0 or (isinstance(dim, (tuple, list)) and not dim):
        return NotImplemented
    return _on_stack(op.replace(position, "dim", shifted(list(range(x.ndim)) if dim is None else dim, x.ndim)))


@RULES.family("max min argmax argmin prod median")
def reduction_of_one_axis(op: Op) -> Any:
    x, dim = op.args[0], op.arg(1, "dim")
    if isinstance(dim, Tensor):
        return op.transform.run_rule(op.like(getattr(torch, f"{op.name}imum")))
    if dim is not None:
        return _on_stack(op.replace(1, "dim", shifted(dim, x.ndim)))
    if op.kwargs or len(op.args) > 1 or op.name == "median":
        return NotImplemented
    # Over a whole tensor, max and min share their gradient among ties, as amax and amin do.
    name = f"a{op.name}" if op.name in ("max", "min") else op.name
    return wrap(getattr(x.stack.reshape(len(x.stack), x.numel()), name)(1))


@RULES.family("cat concat concatenate torch.stack")
def join(op: Op) -> Any:
    tensors, extra = op.args[0], op.name == "stack"
    count, ndim = count_of(*tensors), tensors[0].ndim
    if any(x.ndim != ndim for x in tensors):
        tensors = [x for x in tensors if x.shape != (0,)]  # cat skips these, whatever the others' shapes.
        if extra or any(x.dtype != tensors[0].dtype for x in op.args[0]):
            return NotImplemented
    dim = shifted(op.arg(1, "dim", 0), tensors[0].ndim + extra)
    return wrap(op.func([stack_of(x, count) for x in tensors], dim))


@RULES.family("gather scatter scatter_add scatter_reduce")
def by_index(op: Op) -> Any:
    count = count_of(*op.tensors())
    if any(x.ndim != op.args[0].ndim for x in op.tensors()):
        return NotImplemented
    op = op.replace(1, "dim", shifted(op.arg(1, "dim"), op.args[0].ndim))
    return rewrap(op.run(lambda x: stack_of(x, count)), op.args[0])


@RULES.family("take_along_dim")
def take_along_dim(op: Op) -> Any:
    x, indices, dim = op.args[0], op.arg(1, "indices"), op.arg(2, "dim")
    count = count_of(x, indices)
    if dim is None:
        x, indices, dim = x.flatten(), indices.flatten(), 0
    return wrap(torch.take_along_dim(stack_of(x, count), stack_of(indices, count), shifted(dim, x.ndim)))


@RULES.family("index_select")
def index_select(op: Op) -> Any:
    x, index = op.args[0], op.arg(2, "index")
    if type(index) is Stacked:
        return NotImplemented
    return wrap(x.stack.index_select(shifted(op.arg(1, "dim"), x.ndim), index))
