"""The patch of `torch.autograd.Function.apply`. It also reaches an alias, `f = Fn.apply`, that was taken earlier."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch

from abreast._torch.modes import no_interception
from abreast._torch.transforms import in_func_transform, no_transforms, skip_compiling

_module: Any = torch.autograd.function


def reroute(gate: Callable[..., Any]) -> None:
    """Send every `Function.apply` to `gate(function, apply, args, kwargs)`."""
    base = _module._SingleLevelFunction
    # In torch 2.11, this is how a non-reentrant checkpoint keeps its inputs. It does no work, and torch needs its node.
    input_saver = getattr(importlib.import_module("torch.utils.checkpoint"), "_NoopSaveInputs", None)

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is input_saver:
            with no_interception():
                # The first input is a dummy that asks for the node. Torch made it under our mode, so it may be a shell.
                return super(base, cls).apply(torch.empty(0, requires_grad=True), *args[1:])
        return gate(cls, super(base, cls).apply, args, kwargs)

    stock = vars(torch.autograd.Function)["apply"]
    if isinstance(stock, classmethod):  # Up to torch 2.13 it is Python, and ends in `super().apply`.
        base.apply = classmethod(apply)
    else:
        _reroute_native(stock, gate)


class _Thread(threading.local):
    #: Whether the `apply` that C++ is about to run has been through the gate.
    is_gated = False


_thread = _Thread()


def _reroute_native(stock: Any, gate: Callable[..., Any]) -> None:
    """In torch 2.14 `Function.apply` is C++. Under a `torch.func` transform, it goes on to the base class's `apply`."""

    @wraps(stock)
    def run(cls: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            _thread.is_gated = True
            return stock(cls, *args, **kwargs)
        finally:
            _thread.is_gated = False

    def base_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return gate(cls, MethodType(run, cls), args, kwargs)

    @wraps(stock)
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return run(cls, *args, **kwargs) if in_func_transform() else gate(cls, MethodType(run, cls), args, kwargs)

    skip_compiling(run, recursive=False)  # The compiler must not run while `is_gated` is set.
    _module._SingleLevelFunction.apply, _module.Function.apply = classmethod(base_apply), classmethod(apply)
    _divert_aliases(stock, base_apply)


def _divert_aliases(stock: Any, apply: Callable[..., Any]) -> None:
    """Have the C++ `apply` hand over to the Python `apply`, unless the call has been through the gate.

    An earlier alias is bound straight to C++, which begins with these steps:

        1. It looks up `Fn.setup_context`, and compares it to the default, which it has cached.
        2. If they differ, it calls the Python function `_bind_default_args`.
        3. If a `torch.func` transform is active, it returns what the Python `_call_custom_function_call` returns.

    So step 1 is shown another object, step 2 sets the flag that says that a transform is active, and step 3
    clears the flag and calls `apply`. C++ never gets as far as making a node, so the graph is that of `Fn.apply(x)`.
    """
    default, bind = _module._SingleLevelFunction.setup_context, _module._bind_default_args
    call = _module._call_custom_function_call
    flag_type, key = torch._C._IncludeDispatchKeyGuard, torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode

    class SetupContext:
        def __get__(self, *_: Any) -> Any:
            if _thread.is_gated or in_func_transform():
                _thread.is_gated = False
                return default
            return self

        __call__ = staticmethod(default)

    def bind_default_args(forward: Any, args: Any, kwargs: Any) -> Any:
        if _thread.is_gated or in_func_transform():
            _thread.is_gated = False
            return bind(forward, args, kwargs)
        flag = flag_type(key)
        flag.__enter__()
        return (flag, *args), kwargs or {}

    def call_custom_function_call(cls: Any, args: Any, kwargs: Any) -> Any:
        if not args or type(args[0]) is not flag_type:
            return call(cls, args, kwargs)
        args[0].__exit__(None, None, None)
        return apply(cls, *args[1:], **(kwargs or {}))

    with no_transforms():  # C++ caches the default at its first call, which must find the real one.
        stock(_Nothing)
    for step in (SetupContext.__get__, bind_default_args, call_custom_function_call):
        skip_compiling(step, recursive=False)  # The compiler must not run while the flag is set.
    _module._call_custom_function_call, _module._bind_default_args = call_custom_function_call, bind_default_args
    _module._SingleLevelFunction.setup_context = SetupContext()


class _Nothing(torch.autograd.Function):
    forward = staticmethod(lambda ctx: None)
