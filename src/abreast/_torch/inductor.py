"""Repairs of Inductor."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_thread = threading.local()


def keeps_its_errors(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator's kernel in Python. Inductor's C++ turns all that it raises into a RuntimeError, even Ctrl-C."""

    @functools.wraps(kernel)
    def run(*args: Any) -> Any:
        try:
            return kernel(*args)
        except BaseException as error:
            getattr(_thread, "errors", []).append(error)
            raise

    return run


def with_kept_errors(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, raising what such a kernel has raised."""

    def run(*inputs: Any) -> Any:
        _thread.errors = []
        try:
            return compiled(*inputs)
        except RuntimeError:
            if _thread.errors:
                raise _thread.errors.pop() from None
            raise
        finally:
            del _thread.errors

    return run


@contextmanager
def writes_after_reads() -> Iterator[None]:
    """In torch 2.11, a CPU loop that is reshaped for a fusion forgets which readers its write must wait for.

    An optimizer then steps a weight before the backward pass has read it. At a small rate, no trial would notice.
    """
    if torch.__version__ >= "2.13":
        yield
        return
    from torch._inductor import dependencies, scheduler

    kind: Any = scheduler.SchedulerNode
    stock = kind.recompute_size_and_body

    def reshape(node: Any, *args: Any, **kwargs: Any) -> None:
        order = [dep for dep in node.read_writes.reads if isinstance(dep, (dependencies.WeakDep, dependencies.StarDep))]
        stock(node, *args, **kwargs)
        for dep in order:
            node.add_fake_dep(dep)
        node.update_mutated_names(node.mutation_renames)

    kind.recompute_size_and_body = reshape
    try:
        yield
    finally:
        kind.recompute_size_and_body = stock
