"""Code that abreast cannot see into. It gets whole tensors, unless `per_device` vouches that rows don't interact."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.stack import SPLIT, no_modes
from abreast._ops.op import Op
from abreast._split import fallback
from abreast._split.group import Group
from abreast._split.memory import wrote
from abreast._split.outcomes import join_attribute, join_results
from abreast._split.pieces import Frame
from abreast._split.replicas import Assigned, assign_all, replica_of
from abreast._split.tensor import Split, is_spread
from abreast._state.tree import TreeMap, leaves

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
        return _unmarked(self.module, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run_marked(Op(self.__wrapped__, args, kwargs), type(self.module).__name__, self.module)


def _unmarked(module: nn.Module, mark: _Forward | None = None) -> Callable[..., Any]:
    """The `forward` that a marked module, or its shadow, would have without the mark."""
    if isinstance(module, torch.jit.ScriptModule):
        return _torch.script_method(module, "forward")
    mark = mark or vars(module).get("forward")
    return (isinstance(mark, _Forward) and mark.own) or type(module).forward.__get__(module)


def _run_marked(op: Op, name: str, module: nn.Module | None) -> Any:
    if torch.compiler.is_compiling() or not any(isinstance(x, Split) for x in leaves((op.args, op.kwargs))):
        return op.run()
    op.transform = Split.transform()
    with no_modes(SPLIT):
        return _on_pieces(op, name, module)


def is_per_device(owner: Any) -> bool:
    return getattr(owner, _MARK, False)


def run_opaque(op: Op, owner: Any, watched: Op) -> Any:
    """Run `owner`, a Function or scripted code, on split arguments. `watched` is `op` as it runs on gathered ones."""
    name = getattr(owner, "__name__", None) or getattr(owner, "name", "script")
    if is_per_device(owner):
        return _on_pieces(op, name, None)
    if isinstance(owner, torch.ScriptMethod) and not any(map(is_spread, op.tensors())):
        return op.run(lambda x: x.full_tensor() if isinstance(x, Split) else x)  # Its weights are on the home device.
    return fallback.fallback(watched, name=name, opaque=True)


def _on_pieces(op: Op, name: str, module: nn.Module | None) -> Any:
    operands = leaves((op.args, op.kwargs))
    lead = next((x for x in operands if isinstance(x, Split) and x.axis is not None), None)
    if module is not None:
        for path, child in module.named_modules():
            if isinstance(child, _torch.BatchNorm) and (child.training or child.running_mean is None):
                raise op.transform.refusal(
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
        group = next(x.group for x in operands if isinstance(x, Split))
        whole = functools.partial(_on_whole, op.func, module, name, group)
        return fallback.fallback(op.like(whole), name=name, opaque=True)
    frame = Frame(op.like(op.func, (), {}), lead.group, lead.partition)
    columns = {id(x): frame.cut(x, x.axis) if is_spread(x) else frame.replicate(x, opaque=True) for x in operands}  # type: ignore[attr-defined]
    versions = {key: list(map(_torch.version, column)) for key, column in columns.items()}
    results: list[Any] = []
    assigned: list[Assigned] = [{} for _ in frame.slots]
    for index, slot in enumerate(frame.slots):
        device = lead.group.devices[slot]
        args, kwargs = TreeMap(lambda x, index=index: columns[id(x)][index])((op.args, op.kwargs))  # type: ignore[misc]
        state = module is not None and replica_of(module, device, name, lead.group, assigned[index], for_pieces=True)
        with state or nullcontext() as shadow, _current(device), lead.group.draws(slot, maybe_unused=True):
            func = op.func if shadow is None else _unmarked(shadow)
            results.append(_run_there(op.like(func, args, kwargs), name, device, lead.group))
    for x in operands:
        if versions[id(x)] != list(map(_torch.version, columns[id(x)])):
            if not isinstance(x, Split) or columns[id(x)][0] is not x.pieces[0]:
                raise op.transform.refusal(
                    f"{name} is marked per_device but wrote to an argument of shape {tuple(x.shape)} that each device "
                    "has a copy of. Return the new value instead."
                )
            wrote(x)
    splits = [x for x in operands if isinstance(x, Split)]
    result = join_results(results, frame, lead, splits, name)
    assign_all(assigned, functools.partial(join_attribute, frame, lead, splits, name))
    return result


def _run_there(op: Op, name: str, device: torch.device, group: Group) -> Any:
    try:
        return group.run_piece(op, op.transform.on_pieces)
    except RuntimeError as error:
        strays = {
            str(x.device) for x in _closed_over(error) if x.device in group.devices and x.device != device and x.numel()
        }
        if not strays or type(error) is not RuntimeError:
            raise
        raise op.transform.refusal(
            f"{name} is marked per_device, and failed on {device} with a tensor from {min(strays)} at hand. abreast "
            "copies its arguments to each device, but not the weights that it closes over. Pass those as arguments, "
            f"or mark the module that holds them. The error was: {error}"
        ) from error


def _closed_over(error: BaseException) -> list[Tensor]:
    """The plain tensors that the failed code had at hand, with those of its modules."""
    found: list[Any] = []
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        if not frame.f_globals.get("__name__", "").startswith("abreast."):
            named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
            for value in (*frame.f_locals.values(), *named):
                found += (*value.parameters(), *value.buffers()) if isinstance(value, nn.Module) else [value]
    return [x for x in found if isinstance(x, Tensor) and not isinstance(x, Split)]


def _current(device: torch.device) -> Any:
    """Custom kernels launch on the current device."""
    return torch.accelerator.device_index(None if device.type == "cpu" else device.index)


def _on_whole(
    func: Callable[..., Any], module: nn.Module | None, name: str, group: Group, /, *args: Any, **kwargs: Any
) -> Any:
    device, assigned = leaves((args, kwargs))[0].device, Assigned()
    state = module is not None and replica_of(module, device, name, group, assigned, for_pieces=False)
    with state or nullcontext() as shadow, _current(device):
        result = (func if shadow is None else _unmarked(shadow))(*args, **kwargs)
    assign_all([assigned], lambda _, values: values[0])
    return result
