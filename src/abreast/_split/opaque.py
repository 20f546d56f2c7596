"""`per_device`: code that abreast cannot see into gets whole tensors, unless this marks it as fit for pieces."""

from __future__ import annotations

import itertools
import operator
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import made_current
from abreast._dispatch.stack import SPLIT, no_modes, suspended
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.fallback import fallback
from abreast._split.group import Group
from abreast._split.later import is_queued, so_far
from abreast._split.pieces import PieceRunner
from abreast._split.replicas import Assigned, MarkedCall, assign_all
from abreast._split.tensor import Split, is_scattered
from abreast._split.writes import wrote
from abreast._state.seeds import own_draws
from abreast._state.tree import TreeMap, leaves

T = TypeVar("T")
_MARK = "_abreast_per_device"


def per_device(code: T) -> T:
    """Promise that `code` treats each row of the batch by itself, so that it can run on each device's own rows.

    Use it for custom kernels, and for compiled or scripted blocks. Split arguments arrive as plain chunks, and other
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

    @wraps(code)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return _call_marked(Op(code, args, kwargs), getattr(code, "__name__", repr(code)), None)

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
        return _call_marked(Op(self.__wrapped__, args, kwargs), type(self.module).__name__, self.module)


def _unmarked(module: nn.Module, mark: _Forward | None = None) -> Callable[..., Any]:
    """The `forward` that a marked module, or its shadow, would have without the mark."""
    if isinstance(module, torch.jit.ScriptModule):
        return _torch.script_method(module, "forward")
    mark = mark or vars(module).get("forward")
    return (isinstance(mark, _Forward) and mark.own) or type(module).forward.__get__(module)


def _call_marked(op: Op, name: str, module: nn.Module | None) -> Any:
    if torch.compiler.is_compiling() or not any(isinstance(x, Split) for x in leaves((op.args, op.kwargs))):
        return op.run()
    op.transform = Split.transform()
    with no_modes(SPLIT):
        return run_marked(op, name, module)


def is_per_device(owner: Any) -> bool:
    return getattr(owner, _MARK, False)


def run_marked(op: Op, name: str, module: nn.Module | None, *, is_function: bool = False) -> Any:
    """Run marked code that has a split argument: on each slot's pieces, or else on whole tensors.

    An autograd Function has only its arguments to go by, so a pipeline may run it later. Other code reads Python state.
    """
    operands: list[Any] = leaves((op.args, op.kwargs))
    marked = MarkedCall(op, name, module, [x for x in operands if isinstance(x, Split)])
    for path, child in () if module is None else module.named_modules():
        if isinstance(child, _torch.BatchNorm) and (child.training or child.running_mean is None):
            marked.refuse(
                f"its BatchNorm {path!r} mixes the rows of the batch. Mark only the parts of it before and after "
                "that layer."
            )
    lead = next(filter(is_scattered, marked.splits), None)
    # A plain tensor of the batch's length may or may not have a row for each sample. A guess could change the answer.
    unclear = lead is not None and any(
        x.partition.total != lead.partition.total
        if is_scattered(x)
        else lead.partition.total in x.shape[lead.axis :][:1]
        for x in operands
        if not isinstance(x, nn.Parameter)
    )
    if lead is None or unclear or lead.group.has_empty_piece(lead.partition):
        return fallback(op.like(partial(_on_whole, marked)), name=name, opaque=True)
    runner = PieceRunner(op, lead.group, lead.partition)
    columns = {id(x): runner.cut(x, x.axis) if is_scattered(x) else runner.replicate(x, opaque=True) for x in operands}
    versions = {key: list(map(_torch.version, so_far(column))) for key, column in columns.items()}
    assigned: list[Assigned] = [{} for _ in runner.slots]

    def on_slot(index: int, slot: int) -> Any:
        args, kwargs = TreeMap(lambda x: columns[id(x)][index])((op.args, op.kwargs))
        return _on_slot(marked, op.like(args=args, kwargs=kwargs), lead.group, slot, assigned[index])

    if is_function and lead.group.staged and lead.group.is_one_process and len(leaves(op.tensors())) == len(operands):
        results = runner.run(op.mapped(lambda x: columns[id(x)]).like(partial(_in_pipeline, op.func)))
    else:
        results = list(itertools.starmap(on_slot, enumerate(runner.slots)))
    for x in operands:
        if not all(map(operator.eq, versions[id(x)], map(_torch.version, so_far(columns[id(x)])))):
            if not isinstance(x, Split) or columns[id(x)][0] is not x.pieces[0]:
                marked.refuse(
                    f"wrote to an argument of shape {tuple(x.shape)} that each device has a copy of. Return the new "
                    "value instead."
                )
            wrote(op.transform, x)
    if is_queued(results) and _has_rows(results[0], lead.axis, runner.rows()[0]):
        return runner.join(results, lead.axis or 0, marked.splits)
    result = marked.join_results(runner, lead, list(results))
    assign_all(assigned, partial(marked.join_attribute, runner, lead))
    return op.transform.without_copies(result)


def _has_rows(result: Any, axis: Any, rows: int) -> bool:
    outputs = result if type(result) is tuple else [result]
    return all(isinstance(y, Tensor) and rows in y.shape[axis:][:1] for y in outputs)


def _in_pipeline(apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with suspended(SPLIT), ExitStack() as stack:
        with _torch.no_interception():  # Taking the seed is no draw of the Function's.
            stack.enter_context(own_draws(tensors_in((args, kwargs))[0].device, maybe_unused=True))
        return apply(*args, **kwargs)


def _on_slot(marked: MarkedCall, op: Op, group: Group, slot: int, assigned: Assigned) -> Any:
    weights = () if marked.module is None else marked.module.parameters()
    device, transform = group.device_near(slot, [*leaves((op.args, op.kwargs)), *weights]), op.transform
    state = marked.shadow(lambda x: transform.replica(group.shared(x, transform), device), group, assigned)
    is_elsewhere = group.is_one_process and device != group.devices[slot]  # On a later stage of a pipeline.
    draws = own_draws(device, maybe_unused=True) if is_elsewhere else group.draws(slot, maybe_unused=True)
    with state as shadow, made_current(device), draws:
        try:
            return group.run_piece(op if shadow is None else op.like(_unmarked(shadow)), transform.on_pieces)
        except RuntimeError as error:
            elsewhere = {x.device for x in _closed_over(error) if x.numel()} & (set(group.devices) - {device})
            if not elsewhere or type(error) is not RuntimeError:
                raise
            raise transform.refusal(
                f"{marked.name} is marked per_device, and failed on {device} with a tensor from "
                f"{min(map(str, elsewhere))} at hand. abreast copies its arguments to each device, but not the weights "
                f"that it closes over. Pass those as arguments, or mark the module that holds them. The error was: "
                f"{error}"
            ) from error


def _on_whole(marked: MarkedCall, /, *args: Any, **kwargs: Any) -> Any:
    device, assigned = leaves((args, kwargs))[0].device, Assigned()
    replica = partial(Split.idle().replica, device=device)  # The fallback has suspended the call's transform.
    with marked.shadow(replica, marked.splits[0].group, assigned) as shadow, made_current(device):
        result = (marked.op.func if shadow is None else _unmarked(shadow))(*args, **kwargs)
    assign_all([assigned], lambda _, values: values[0])
    return result


def _closed_over(error: BaseException) -> list[Tensor]:
    """The plain tensors that the failed code could name, and those of the modules that it could."""
    found: list[Any] = []
    for stack_frame, _ in traceback.walk_tb(error.__traceback__):
        names = stack_frame.f_globals
        if names.get("__name__", "").partition(".")[0] != "abreast":
            for value in (*stack_frame.f_locals.values(), *map(names.get, stack_frame.f_code.co_names)):
                found += (*value.parameters(), *value.buffers()) if isinstance(value, nn.Module) else [value]
    return [x for x in found if isinstance(x, Tensor) and not isinstance(x, Split)]
