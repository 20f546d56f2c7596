"""`torch.export`, which runs Python on tensors that have no values, and whose sizes may be symbols."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils._pytree


def current_export() -> Any:
    """An object that lives as long as the export whose Python this thread is running. None outside one."""
    if not torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling():
        return None
    return torch._guards.TracingContext.try_get()


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, but for this thread alone, and not under `strict=True`."""
    return current_export() is not None


def is_exported(value: Any) -> bool:
    """Whether `value` is what an export has put in the place of a plain tensor."""
    return type(value) is torch._subclasses.FakeTensor and is_exporting()


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, which an export cannot follow."""
    return tensor.detach() if is_exporting() else tensor.data


def is_module_proxy(kind: type) -> bool:
    """Whether an export made this subclass of a module's class. Its instance has that module's `__dict__`.

    If any module of a model has two names, `self.child` gives such a proxy, so that the graph can say which was used.
    """
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and issubclass(kind, proxies._AttrProxy)


def behind_proxy(module: Any) -> Any:
    """The module that an export's proxy stands for, and any other value as it is."""
    return module.get_base() if is_exporting() and is_module_proxy(type(module)) else module


@contextmanager
def no_module_proxies() -> Iterator[None]:
    """Have a running export make no such proxies in the block."""
    tracer = getattr(torch.fx.experimental.proxy_tensor.get_proxy_mode(), "tracer", None)
    if not getattr(tracer, "enable_attr_proxy", False):
        yield
        return
    vars(tracer)["enable_attr_proxy"] = False
    try:
        yield
    finally:
        vars(tracer)["enable_attr_proxy"] = True


def register_list_class(kind: type[list[Any]], name: str) -> None:
    """Let a subclass of list be an argument of an exported program. Saved programs know it by `name`."""
    pytree = torch.utils._pytree
    pytree.register_pytree_node(
        kind,
        lambda value: (list(value), None),
        lambda items, _: kind(items),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda value: ([(pytree.SequenceKey(i), x) for i, x in enumerate(value)], None),
    )
