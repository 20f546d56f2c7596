"""Intercepts what ignores `__torch_function__`: autograd Functions, checkpoints, scripted and compiled code.

The gates are installed on first use, never on import. Outside a wrapped call they let plain tensors straight through.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.shell import Shell, flatten, shell_among
from abreast._dispatch.stack import listening_below, no_modes, thread
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._state import flat_weights, seeds

_installed = False

# Autograd has a thread per device, and each may ask for the same region. Recomputing also sets the global generators.
recomputing_alone = threading.RLock()


def install() -> None:
    global _installed
    if not _installed:
        _torch.reroute_function_apply(opaque)
        _torch.reroute_scripts(opaque)
        _torch.reroute_variable(_variable)
        _torch.reroute_checkpoint(_checkpoint)
        _torch.reroute_compiled_code(_is_in_call)
        flat_weights.install()
        _installed = True


def _is_in_call() -> bool:
    return bool(thread.stack)


def opaque(
    owner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], below: float = math.inf
) -> Any:
    """Give a call of `owner`, a Function or scripted code, to the highest transform under the level `below`."""
    if owner is CheckpointFunction:  # Its region may return shells though it is given none.
        return _reentrant_checkpoint(run, *args)
    op = Op(run, args, kwargs, listening_below(below))
    if (kind := shell_among(op.tensors())) is not None and (op.transform is None or op.transform.level < kind.level):
        op.transform = kind.transform()
    if op.transform is not None:
        with no_modes(op.transform.level):
            return op.transform.opaque(op, owner)
    result = run(*args, **kwargs)
    is_outside = below == math.inf and torch.is_grad_enabled()  # Otherwise the transform above looks at the result.
    if is_outside and shell_among(tensors_in(result)) and any(x.requires_grad for x in op.tensors()):
        raise RuntimeError(
            f"{getattr(owner, '__name__', owner)} returned a split or stacked tensor, whose gradient would be "
            "lost. Have it return abreast.gather(x)."
        )
    return result


def _variable(
    stock: Callable[..., Any], data: Any = None, requires_grad: bool = False, *args: Any, **kwargs: Any
) -> Any:
    """Torch would set the flag on the shell, which autograd never sees."""
    if isinstance(data, Shell):
        return data.detach().requires_grad_(requires_grad)
    return stock(data, requires_grad, *args, **kwargs)


def _recomputation() -> Callable[[], Any]:
    """The context that pushes the present transforms again, when backward recomputes a checkpointed region."""
    contexts = [transform.recomputing() for transform in thread.stack]

    @contextmanager
    def again() -> Iterator[None]:
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            yield

    return again


def _reentrant_checkpoint(apply: Callable[..., Any], function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
    """Checkpoint the parts, so that the region still sees shells and autograd does not."""
    inputs, rebuild_inputs = flatten(args)
    again = _recomputation()
    first_run: list[Any] = []
    # Torch would set the CPU's generator, which seeds all devices' draws, on each device's thread at once.
    devices = {x.device for x in tensors_in(inputs) if not (x.is_cpu or x.is_meta)} if preserve and thread.stack else ()
    states = seeds.generators_of({CPU, *devices}) if devices else {}

    @contextmanager
    def recomputing() -> Iterator[None]:
        with recomputing_alone if states else nullcontext(), seeds.drawing_from(states), again():
            yield

    def region(*inputs: Any) -> tuple[Any, ...]:
        with recomputing() if first_run else nullcontext():
            result = function(*rebuild_inputs(inputs))
        outputs, rebuild_outputs = flatten(result if isinstance(result, tuple) else [result])
        first_run[:] = rebuild_outputs, isinstance(result, tuple)
        return tuple(outputs)

    outputs = apply(region, preserve and not states, *inputs)
    rebuild_outputs, is_tuple = first_run
    return tuple(rebuild_outputs(outputs)) if is_tuple else rebuild_outputs(outputs)[0]


def _checkpoint(
    start: Callable[..., Iterator[None]], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[None]:
    """Have a non-reentrant checkpoint recompute once, and under the call that it first ran under."""
    if not torch.is_grad_enabled() or (not thread.stack and not shell_among(tensors_in((args, kwargs)))):
        yield from start(function, args, kwargs)
        return
    inputs, rebuild = flatten(args)
    again = _recomputation()

    def region(*inputs: Any, **kwargs: Any) -> None:
        with again():
            function(*rebuild(inputs), **kwargs)

    with closing(start(region, inputs, kwargs)) as stock:  # type: ignore[type-var]
        next(stock)
        with _unpacking_alone():
            yield
        next(stock, None)


def for_the_callers_checkpoint() -> AbstractContextManager[Any]:
    """A context for a call on several devices. Without it, a checkpoint around the call would recompute on each
    device's thread at once. A call in backward is that recomputation, and a transform allows no hooks.
    """
    return nullcontext() if _torch.backward_task() != -1 or _torch.in_func_transform() else _unpacking_alone()


def _unpacking_alone() -> AbstractContextManager[Any]:
    """A context in which the present saved-tensor hooks, if there are any, get to unpack on one thread at a time."""
    if not (hooks := _torch.saved_tensor_hooks()):
        return nullcontext()
    pack, unpack = hooks

    def unpack_alone(saved: Any) -> Any:
        with recomputing_alone:
            return unpack(saved)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack_alone)
