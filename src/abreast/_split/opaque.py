"""Code that abreast cannot see into. It gets whole tensors, unless `per_device` vouches that rows don't interact."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.op import Op
from abreast._core.shell import flatten
from abreast._core.tree import TreeMap, leaves
from abreast._split import fallback
from abreast._split.group import Group
from abreast._split.pieces import Frame
from abreast._split.scope import current_scope
from abreast._split.tensor import Split, aliased, is_spread, spread, wrote

T = TypeVar("T")
_MARK = "_abreast_per_device"


def per_device(code: T) -> T:
    """Promise that `code` treats each row of the batch by itself, so that it may run on each device's plain piece.

    Use it for custom kernels, and for compiled or scripted blocks. Split arguments arrive as pieces, and other
    tensors whole; every tensor that it returns must have a row for each row that it was given. On plain tensors it
    runs as before.

    Args:
        code: A module, a `torch.autograd.Function` class, or a function. The first two are marked and returned. For
            a function, use the result.
    """
    if isinstance(code, type) and issubclass(code, torch.autograd.Function):
        setattr(code, _MARK, True)
        return code
    if isinstance(code, nn.Module):
        if not isinstance(vars(code).get("forward"), _Forward):
            vars(code)["forward"] = _Forward(code)
        return code
    if isinstance(code, type) or not callable(code):
        raise TypeError(f"per_device takes a module, a function or an autograd Function class, but got {code!r}.")

    @functools.wraps(code)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return _run_marked(Op(code, args, kwargs), getattr(code, "__name__", repr(code)), None)

    return marked  # type: ignore[return-value]


class _Forward:
    """Takes the place of a marked module's `forward`. Unlike a closure, it is copied and pickled with the module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own = None if isinstance(module, torch.jit.ScriptModule) else vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if isinstance(self.module, torch.jit.ScriptModule):
            return private.script_method(self.module, "forward")
        return self.own or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run_marked(Op(self.__wrapped__, args, kwargs), type(self.module).__name__, self.module)


def _run_marked(op: Op, name: str, module: nn.Module | None) -> Any:
    if torch.compiler.is_compiling() or not any(isinstance(x, Split) for x in leaves((op.args, op.kwargs))):
        return op.run()
    with private.no_modes():
        return _on_pieces(op, name, module)


def is_per_device(owner: Any) -> bool:
    return getattr(owner, _MARK, False)


def run_opaque(op: Op, owner: Any) -> Any:
    name = getattr(owner, "__name__", None) or getattr(owner, "name", "script")
    if private.is_sharding_hook(owner):  # It returns all arguments but the first, and only needs their gradients.
        parts, rebuild = flatten(op.args[1:])
        results = rebuild(op.func(op.args[0], *parts))
        pairs = zip(results, op.args[1:], strict=True)
        return tuple(y.viewing(x, x._meta) if isinstance(x, Split) else y for y, x in pairs)
    if is_per_device(owner):
        return _on_pieces(op, name, None)
    if isinstance(owner, torch.ScriptMethod) and not any(map(is_spread, op.tensors())):
        op = Op(op.func, *TreeMap(lambda x: x.whole() if isinstance(x, Split) else x)((op.args, op.kwargs)))
        return op.run()  # Its module's weights are on the home device.
    return fallback.fallback(op, name=name, opaque=True, owner=owner)


@contextmanager
def _state_on(module: nn.Module, device: torch.device, name: str, group: Group | None = None) -> Iterator[None]:
    """Put replicas in the place of the module's parameters and buffers, for pieces of `group` if it is given."""
    scope = current_scope()
    tables: list[Any] = [table for child in module.modules() for table in (child._parameters, child._buffers)]
    state = [(table, key, tensor) for table in tables for key, tensor in table.items() if tensor is not None]
    replicas = [scope.replica(tensor if group is None else group.shared(tensor), device) for _, _, tensor in state]
    versions = list(map(private.version, replicas))
    try:
        for (table, key, _), replica in zip(state, replicas, strict=True):
            table[key] = replica
        yield
        for (table, key, _), replica, version in zip(state, replicas, versions, strict=True):
            if table[key] is not replica or private.version(replica) != version:
                raise RuntimeError(
                    f"{name} is marked per_device but changed its {key}, which each device would do from its own rows. "
                    "Mark only the parts of it that keep no state."
                )
    finally:
        for table, key, tensor in state:
            table[key] = tensor


def _on_pieces(op: Op, name: str, module: nn.Module | None) -> Any:
    operands = leaves((op.args, op.kwargs))
    lead = next((x for x in operands if isinstance(x, Split) and x.axis is not None), None)
    if module is not None:
        for path, child in module.named_modules():
            if isinstance(child, private.BatchNorm) and (child.training or child.running_mean is None):
                raise RuntimeError(
                    f"{name} is marked per_device, but its BatchNorm {path!r} mixes the rows of the batch. "
                    "Mark only the parts of it before and after that layer."
                )
    # Another tensor of the batch's length may or may not have a row for each, and a guess could change the answer.
    unclear = lead is not None and any(
        x.partition.total != lead.partition.total if is_spread(x) else lead.partition.total in x.shape[lead.axis :][:1]  # type: ignore[attr-defined]
        for x in operands
        if not isinstance(x, nn.Parameter)
    )
    if lead is None or unclear or lead.group.has_empty_piece(lead.partition):
        return fallback.fallback(
            Op(functools.partial(_with_state, op.func, module, name), op.args, op.kwargs), name=name, opaque=True
        )
    frame = Frame(Op(op.func, (), {}), lead.group, lead.partition)
    columns = {id(x): frame.cut(x, x.axis) if is_spread(x) else frame.whole(x, opaque=True) for x in operands}  # type: ignore[attr-defined]
    versions = {key: list(map(private.version, column)) for key, column in columns.items()}
    results = []
    for index, slot in enumerate(frame.slots):
        device = lead.group.devices[slot]
        args, kwargs = TreeMap(lambda x, index=index: columns[id(x)][index])((op.args, op.kwargs))  # type: ignore[misc]
        state = nullcontext() if module is None else _state_on(module, device, name, lead.group)
        with state, _current(device), lead.group.draws(slot, perhaps=True):
            results.append(lead.group.run_piece(Op(op.func, args, kwargs), current_scope().on_pieces))
    for x in operands:
        if versions[id(x)] != list(map(private.version, columns[id(x)])):
            if not isinstance(x, Split) or columns[id(x)][0] is not x.pieces[0]:
                raise RuntimeError(
                    f"{name} is marked per_device but wrote to an argument of shape {tuple(x.shape)} that each device "
                    "has a copy of. Return the new value instead."
                )
            wrote(x)
    return _join(results, frame, lead, [x for x in operands if isinstance(x, Split)], name)


def _current(device: torch.device) -> Any:
    """Custom kernels launch on the current device."""
    return torch.accelerator.device_index(None if device.type == "cpu" else device.index)


def _with_state(func: Callable[..., Any], module: nn.Module | None, name: str, /, *args: Any, **kwargs: Any) -> Any:
    device = leaves((args, kwargs))[0].device
    with nullcontext() if module is None else _state_on(module, device, name), _current(device):
        return func(*args, **kwargs)


def _join(results: list[Any], frame: Frame, lead: Split, splits: list[Split], name: str) -> Any:
    for numbers in zip(*(each if isinstance(each, (tuple, list)) else [each] for each in results), strict=False):
        if isinstance(numbers[0], (int, float)) and len(set(map(repr, numbers))) > 1:
            raise RuntimeError(
                f"{name} is marked per_device, but returned a number that differs between devices: {list(numbers)}. "
                "Work it out outside the marked code."
            )
    columns = iter(zip(*map(leaves, results), strict=True))

    def join(first: Tensor) -> Tensor:
        pieces = next(columns)
        axes = [axis for axis in range(first.ndim) if [piece.shape[axis] for piece in pieces] == frame.rows()]
        if not lead.group.is_local:  # One piece's shape cannot show that the rows have moved to another axis.
            axes = [axis for axis in axes if axis == lead.axis]
        if lead.axis not in axes and len(axes) != 1:
            raise RuntimeError(
                f"{name} is marked per_device, but from {frame.rows()} rows it returned shapes "
                f"{[tuple(piece.shape) for piece in pieces]}. Each result must keep a row for each row of the batch; "
                "reduce outside the marked code."
            )
        base = next((x for x in splits if aliased(first, x.pieces[0])), None)
        if base is not None and first is base.pieces[0]:
            return base
        result = spread(lead.group, lead.axis if lead.axis in axes else axes[0], lead.partition, pieces)
        return result if base is None else result.viewing(base)

    return TreeMap(join)(results[0])
