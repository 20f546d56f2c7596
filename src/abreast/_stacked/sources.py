"""Lets the Functions that each use some rows of one parameter give it a single gradient between them.

Autograd would add up a tensor of all N rows from each, and the sum could not be told from any other use's gradient.
"""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import Any

from torch import Tensor

from abreast import _torch

# By a parameter's id.
_by_parameter: dict[int, Sources] = {}
_lock = threading.Lock()


class Sources:
    """The living nodes of such Functions, for one parameter."""

    def __init__(self) -> None:
        self._nodes: list[weakref.ref[Any]] = []
        # For each running backward pass: the ids of the nodes that have yet to run, and what the others have brought.
        self._passes: dict[int, tuple[set[int], list[Any]]] = {}

    def collect(self, node: Any, share: Any) -> list[Any]:
        """In the backward of `node`. The last of the pass gets all the shares that are not None, and the rest none."""
        shares = [] if share is None else [share]
        if len(self._nodes) == 1 and not self._passes:
            return shares
        with _lock:
            if (task := _torch.backward_task()) not in self._passes:
                nodes = [other for reference in self._nodes if (other := reference()) is not None]
                if not (waiting := {id(other) for other in nodes if other is not node and _torch.will_run(other)}):
                    return shares
                self._passes[task] = waiting, []
                _torch.after_backward(_End(self._passes, task))
            waiting, brought = self._passes[task]
            waiting.discard(id(node))
            brought += shares
            return [] if waiting else self._passes.pop(task)[1]


class _End:
    """Autograd calls it at the end of a pass, and drops it also if the pass fails."""

    def __init__(self, passes: dict[int, Any], task: int) -> None:
        self._pop = weakref.finalize(self, partial(passes.pop, task, None))

    def __call__(self) -> None:
        if self._pop() is not None:
            raise RuntimeError("Some members' gradients did not reach their parameter. This is a bug in abreast.")


def _is_alive(reference: weakref.ref[Any]) -> bool:
    return reference() is not None


def join(node: Any, parameter: Tensor) -> Sources:
    """In the forward of `node`, whose backward must then call `collect`, even if it has no gradient."""
    with _lock:
        if (sources := _by_parameter.get(id(parameter))) is None:
            sources = _by_parameter[id(parameter)] = Sources()
            weakref.finalize(parameter, _by_parameter.pop, id(parameter), None).atexit = False
        sources._nodes = [*filter(_is_alive, sources._nodes), weakref.ref(node)]
    return sources


def forget(parameter: Tensor) -> None:
    """Later nodes lead to another node of the parameter's, and so cannot share a gradient with those until now."""
    if id(parameter) in _by_parameter:
        _by_parameter[id(parameter)] = Sources()
