"""Has backward take a pipeline's micro-batches strictly in turn.

Autograd has a thread for each device. That of the last stage would send back the gradients of all micro-batches before
the stage before had begun on one, and a copy makes both devices wait. A single thread runs the newest node first, which
is forward's order reversed. So it also returns the gradients of the replicas' weights last, as those were sent first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd import graph

_KEY = "abreast.pipeline"  # A key of `node.metadata`.


class _Mark:
    """Lives as long as a pipeline's graph."""


_marks = weakref.WeakSet[_Mark]()


def backward_in_order(results: Iterable[Tensor]) -> None:
    """Run every backward pass that reaches one of `results` on a single thread."""
    _torch.reroute_backward(_backward)
    _marks.add(mark := _Mark())
    for result in results:
        node: graph.Node = result.grad_fn if _torch.has_history(result) else None
        if node is not None:
            node.metadata[_KEY] = mark


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    is_wanted = _marks and not _torch.in_func_transform()
    if not is_wanted or not any(_KEY in node.metadata for node in graph.walk(graph.nodes_of(request.roots))):
        return run(request)
    with torch.autograd.set_multithreading_enabled(False):
        return run(request)
