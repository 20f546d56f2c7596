"""Rules for operations inside a call that have no split argument."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._dispatch.rules import Rules
from abreast._ops import families
from abreast._ops.op import Op
from abreast._split.backward import returning_plain
from abreast._split.memory import Mirror, moved
from abreast._split.rules.autograd import differentiating
from abreast._split.rules.conversions import convert
from abreast._split.tensor import Split

rules = Rules()


@rules.family("torch.arange")
def _arange(op: Op) -> Any:
    result = op.run()
    counts_from_zero = len(op.args) == 1 or (list(op.args[:1]) == [0] and op.arg(2, "step", 1) == 1)
    if (
        counts_from_zero
        and not op.kwargs.keys() & {"start", "step", "out"}
        and (len(op.args) > 1 or "end" not in op.kwargs)
    ):
        op.transform.aranges[_torch.storage_id(result)] = result
    for tensor in op.written():
        op.transform.wrote(tensor)
    return result


@rules.family("Tensor.to Tensor.cpu Tensor.cuda Tensor.xpu Tensor.type_as")
def _move(op: Op) -> Any:
    x, result, scope = op.args[0], convert(op), op.transform
    if (x.device.type == "cpu") != (result.device.type == "cpu") and not op.kwargs.get("non_blocking"):
        scope.waited = True
    if x.device != result.device and x.dtype == result.dtype == torch.int64 and x.ndim == 1 and scope.is_arange(x):
        scope.aranges[_torch.storage_id(result)] = result
    return result


@rules.family(families.TO_PYTHON)
def _wait(op: Op) -> Any:
    op.transform.waited |= op.args[0].device.type != "cpu"
    return NotImplemented


@rules.family("Tensor.backward autograd.backward autograd.grad Tensor.data= Tensor.grad=")
def _look_again(op: Op) -> Any:
    """Torch looks for overrides among only some of the arguments of these."""
    if any(isinstance(tensor, Split) for tensor in op.tensors()):
        return op.transform.run_rule(op)
    if op.name.endswith("="):
        return _set_on_its_shard(op) if isinstance(op.args[0], torch.nn.Parameter) else _set_for_the_caller(op)
    with differentiating(op, op.name == "grad" or bool(op.kwargs.get("inputs"))):
        return op.run()


def _set_on_its_shard(op: Op) -> Any:
    """A sharded parameter that is given `.data` or `.grad` stays with its gradient and its optimizer state."""
    (x, value), scope = op.args, op.transform
    if value is None or not {x.device, value.device} <= set(scope.shards):
        return NotImplemented
    op.func(x, copy := moved(value, x.device))
    if op.name == "data=":
        scope.wrote(x, rebound=True)
        if copy is not value:
            Mirror(value, x).watch(scope)
    return None


def _set_for_the_caller(op: Op) -> Any:
    (x, value), scope = op.args, op.transform
    if (mirror := _mirror_of_a_leaf(op)) is None:
        return NotImplemented
    op.func(mirror.source, value if value is None else send(value, mirror.source.device))
    if op.name == "data=":
        op.run()
        scope.copies.drop(x, rebound=True)
        Mirror(mirror.source, x).watch(scope)
    return None


def _mirror_of_a_leaf(op: Op) -> Any:
    """The Mirror of the first operand, an argument that was moved, if the caller's tensor is a leaf."""
    mirror = op.transform.mirrors.get(_torch.storage_id(x := op.args[0]))
    if mirror is None or mirror.copy is not x or isinstance(mirror.source, Split):
        return None
    return mirror if mirror.source.is_leaf else None


@rules.family("Tensor.register_hook")
def _hook(op: Op) -> Any:
    return op.replace(1, "hook", returning_plain(op.arg(1, "hook"), op.transform.shards)).run()


@rules.family("Tensor.requires_grad_ Tensor.requires_grad= Tensor.grad Tensor.is_leaf")
def _ask_the_caller(op: Op) -> Any:
    """An argument that was moved has the flag and the gradient of the caller's tensor."""
    x, scope = op.args[0], op.transform
    if (mirror := _mirror_of_a_leaf(op)) is None:
        return op.run()
    if x.is_leaf and op.name.startswith("requires_grad"):
        result = op.run()
        mirror.track()
        return result
    result = op.replace(0, "input", mirror.source).run()
    if result is not mirror.source and isinstance(result, Tensor):
        Mirror(result, copy := moved(result, x.device)).watch(scope)
        return copy
    return x if result is mirror.source else result


@rules.family("VF._pack_padded_sequence")
def _pack(op: Op) -> Any:
    return op.replace(1, "lengths", op.args[1].cpu()).run()
