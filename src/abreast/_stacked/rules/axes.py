"""Operations along named axes. Each runs on the stack, with its axes moved up by one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.rules import Decline, require
from abreast._ops.op import Op
from abreast._ops.signatures import dim_parameters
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
    require(len(op.tensors()) == 1 and type(x) is Stacked)
    result = op.run_on(x.stack)
    return rewrap(result, x) if isinstance(result, Tensor) else wrap_all(result)


@RULES.family("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp F.normalize glu roll")
@RULES.family("sort argsort mode topk kthvalue repeat_interleave select narrow Tensor.unfold diagonal unflatten")
@RULES.family("unbind split split_with_sizes chunk tensor_split unsafe_chunk transpose swapdims movedim moveaxis")
def along(op: Op) -> Any:
    ndim = op.args[0].ndim
    dims = {name: shifted(op[name], ndim) for name in dim_parameters(op.func)}
    require(dims and () not in dims.values())  # That may mean every axis, and so the members' too.
    return _on_stack(op.replace(**dims))


@RULES.family("unsqueeze")
def unsqueeze(op: Op) -> Any:
    x = op.args[0]
    return wrap(x.stack.unsqueeze(shifted(op["dim"], x.ndim + 1)))


@RULES.family("diag_embed")
def diag_embed(op: Op) -> Any:
    ndim = op.args[0].ndim
    require(ndim)
    return _on_stack(op.replace(dim1=shifted(op["dim1"], ndim + 1), dim2=shifted(op["dim2"], ndim + 1)))


@RULES.family("permute flip")
def reorder(op: Op) -> Any:
    x = op.args[0]
    axes = shifted(op.listed("dims"), x.ndim)
    return wrap(x.stack.permute(0, *axes) if op.name == "permute" else x.stack.flip(axes))


@RULES.family("Tensor.t torch.t Tensor.T Tensor.mT Tensor.H Tensor.mH")
def transposed(op: Op) -> Any:
    x = op.args[0]
    require(x.ndim == 2 or (x.ndim > 2 and op.name in ("mT", "mH")))
    return wrap(x.stack.mH if op.name in ("H", "mH") else x.stack.mT)


@RULES.family("tril triu")
def triangle(op: Op) -> Any:
    require(op.args[0].ndim >= 2)
    return _on_stack(op)


@RULES.family("Tensor.squeeze torch.squeeze")
def squeeze(op: Op) -> Any:
    x = op.args[0]
    named = len(op.args) > 1 or op.kwargs
    return wrap(x.stack.squeeze(shifted(op.listed("dim") if named else list(range(x.ndim)), x.ndim)))


@RULES.family("sum mean nansum nanmean amax amin logsumexp var std var_mean std_mean any all count_nonzero")
@RULES.family("linalg.vector_norm")
def reduction(op: Op) -> Any:
    x, dim = op.args[0], op["dim"]
    dims = shifted(list(range(x.ndim)) if dim is None else dim, x.ndim)
    require(dims != ())
    return _on_stack(op.replace(dim=dims))


@RULES.family("torch._is_all_true")
def all_true(op: Op) -> Any:
    """How `torch.distributions` validates."""
    return reduction(op.like(torch.all, op.args, {})) if op.args[0].ndim else op.args[0]


@RULES.family("max min argmax argmin prod median")
def reduction_of_one_axis(op: Op) -> Any:
    x, dim = op.args[0], op["dim"]
    if isinstance(dim, Tensor):
        return op.transform.run_rule(op.like(torch.maximum if op.name == "max" else torch.minimum))
    if dim is not None:
        return _on_stack(op.replace(dim=shifted(dim, x.ndim)))
    require(not op.kwargs and len(op.args) == 1 and op.name != "median")
    # Over a whole tensor, max and min share their gradient among ties, as amax and amin do.
    name = {"max": "amax", "min": "amin"}.get(op.name, op.name)
    return wrap(getattr(x.stack.reshape(x.stack.shape[0], x.numel()), name)(1))


@RULES.family("cat concat concatenate torch.stack")
def join(op: Op) -> Any:
    tensors, extra = op.args[0], op.name == "stack"
    count, ndim = count_of(*tensors), tensors[0].ndim
    if any(x.ndim != ndim for x in tensors):
        tensors = [x for x in tensors if x.shape != (0,)]  # cat skips these, whatever the others' shapes.
        require(not extra and all(x.dtype == tensors[0].dtype for x in op.args[0]))
    dim = shifted(op["dim"], tensors[0].ndim + extra)
    return wrap(op.func([stack_of(x, count) for x in tensors], dim))


@RULES.family("gather scatter scatter_add scatter_reduce")
def by_index(op: Op) -> Any:
    count = count_of(*op.tensors())
    require(all(x.ndim == op.args[0].ndim for x in op.tensors()))
    op = op.replace(dim=shifted(op["dim"], op.args[0].ndim))
    return rewrap(op.run(lambda x: stack_of(x, count)), op.args[0])


@RULES.family("take_along_dim")
def take_along_dim(op: Op) -> Any:
    x, indices, dim = op.args[0], op["indices"], op["dim"]
    count = count_of(x, indices)
    if dim is None:
        x, indices, dim = x.flatten(), indices.flatten(), 0
    return wrap(torch.take_along_dim(stack_of(x, count), stack_of(indices, count), shifted(dim, x.ndim)))


@RULES.family("index_select")
def index_select(op: Op) -> Any:
    x, index = op.args[0], op["index"]
    require(type(index) is not Stacked)
    return wrap(x.stack.index_select(shifted(op["dim"], x.ndim), index))
