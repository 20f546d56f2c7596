"""A backward pass that collects the gradients of a tensor's parts, and shows them to the user's code as one.

The engine gets a single thread, on which it runs the newest nodes first. So every node that uses a part has run before
any node that made one, and there is a moment at which a hook can see the whole gradient and still change it.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.shell import flatten

#: A node of the graph, and the number of one of its outputs.
Edge = tuple[Any, int]

TOO_LATE = (
    "abreast cannot let this hook change the gradient, as a part of it has gone on to a leaf already. Inside the "
    "model, or on a result with gather=False, write `x = x.clone(); x.register_hook(...)` and use that x from there on."
)


class Whole:
    """A tensor in `parts`. `join(grads)` makes its gradient from theirs, and `cut(grads, gradient)` undoes it."""

    _ages = itertools.count()

    def __init__(self, parts: Sequence[Tensor], join: Callable[..., Any], cut: Callable[..., Any]) -> None:
        self.parts, self.join, self.cut, self._age = list(map(weakref.ref, parts)), join, cut, next(self._ages)
        self.hooks: Mapping[int, Callable[..., Any]] = {}
        self.copy: weakref.ref[Tensor] | None = None
        tables = enumerate(map(_torch.hook_table, parts))
        self._tables = {index: weakref.ref(table) for index, table in tables if isinstance(table, OrderedDict)}

    def hooks_of_parts(self) -> dict[int, OrderedDict[int, Any]]:
        """The hooks that parts had before they became a whole, by part. They come before the whole's own."""
        tables = {index: table for index, reference in self._tables.items() if (table := reference())}
        return {index: table for index, table in tables.items() if not any(map(_torch.is_fsdp_hook, table.values()))}

    def age(self) -> int:
        return self._age

    def retaining(self) -> Tensor | None:
        """The copy, if it retains its gradient."""
        copy = None if self.copy is None else self.copy()
        return copy if copy is not None and copy.retains_grad else None


class _Thread(threading.local):
    now: Pass | None = None


_thread = _Thread()


def current_pass() -> Pass | None:
    return _thread.now


@contextmanager
def running(now: Pass | None) -> Iterator[None]:
    """A hook may run another pass over the same nodes, which is no concern of the outer one."""
    outer = _thread.now
    try:
        _thread.now = now
        yield
    finally:
        _thread.now = outer


def call_hooks(hooks: Sequence[Callable[..., Any]], gradient: Tensor) -> tuple[Tensor, bool]:
    """What `hooks` make of a gradient, and whether they have changed it."""
    given, versions = gradient, list(map(_torch.version, flatten([gradient])[0]))
    for hook in hooks:
        gradient = gradient if (result := hook(gradient)) is None else result
    return gradient, gradient is not given or versions != list(map(_torch.version, flatten([given])[0]))


@contextmanager
def _wrapped(table: OrderedDict[int, Any], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have `wrapper(hook, grad)` called for each hook in `table`. A hook may remove itself meanwhile."""
    hooks = dict(table)
    try:
        for key, hook in hooks.items():
            wrapped: Any = partial(wrapper, hook)
            wrapped.__name__ = getattr(hook, "__name__", "hook")  # For torch's errors.
            wrapped.for_the_parts = getattr(hook, "for_the_parts", hook)
            OrderedDict.__setitem__(table, key, wrapped)
        yield
    finally:
        for key in hooks.keys() & table.keys():
            OrderedDict.__setitem__(table, key, hooks[key])


def _retain(tensor: Tensor, before: Tensor | None, gradient: Tensor) -> None:
    tensor.grad = gradient.clone() if before is None else before + gradient


class Pass:
    """Serves each of `parts`, given the nodes that use each part and which of their inputs it is."""

    def __init__(self, parts: Mapping[Any, dict[int, Edge]], users: dict[Edge, list[tuple[Any, int]]]) -> None:
        self._parts = parts
        self._uses: dict[Any, dict[int, Edge]] = {}
        self._waiting: dict[Whole, set[Any]] = {}
        for whole, edges in parts.items():
            for edge in edges.values():
                for node, position in users[edge]:
                    self._uses.setdefault(node, {})[position] = edge
                    self._waiting.setdefault(whole, set()).add(node)
        self._retained = {whole: (copy, copy.grad) for whole in parts if (copy := whole.retaining()) is not None}
        self._sums: dict[Edge, Tensor] = {}
        self._gradients: dict[Whole | None, Tensor] = {}
        self._asked: set[Edge] = set()
        self._changed: set[Edge] = set()
        self._started: set[Any] = set()
        #: The hooks of single parts, and the parts for which this pass has called them.
        self._own: dict[Edge, OrderedDict[int, Any]] = {}
        self._called: set[Edge] = set()
        for whole, edges in parts.items():
            self._own |= {edges[index]: table for index, table in whole.hooks_of_parts().items() if index in edges}
        #: Nodes that the engine runs though it would not on one device.
        self.needless: set[Any] = set()

    def serves(self, whole: Whole | None) -> bool:
        return whole in self._parts

    def calls(self, hooks: Any) -> bool:
        return any(whole.hooks is hooks for whole in self._parts)

    def run(self, run: Callable[..., Any], request: _torch.Backward, wholes: Sequence[Any]) -> Any:
        """The engine's result. `wholes` has, for each of its inputs, what it is a copy of."""
        others = [x for x, whole in zip(request.inputs, wholes, strict=True) if not self.serves(whole)]
        parts = [edge for whole in wholes if self.serves(whole) for edge in self._parts[whole].values()]
        self._asked = {*parts, *map(_torch.edge_of, others)}
        parts += self._left_out() if request.inputs else []
        living = [part for whole in self._parts for reference in whole.parts if (part := reference()) is not None]
        retained = [(part, part.grad) for part in living if part.retains_grad]
        with ExitStack() as hooks, running(self), torch.autograd.set_multithreading_enabled(False):
            for node, edges in self._uses.items():
                hooks.enter_context(node.register_hook(partial(self._collect, node, edges)))
            for node in {node for edges in self._parts.values() for node, _ in edges.values()}:
                hooks.enter_context(node.register_prehook(partial(self._hand_on, node)))
            for edge, table in self._own.items():
                hooks.enter_context(_wrapped(table, partial(self._unless_called, edge)))
            grads = run(request._replace(inputs=(*others, *itertools.starmap(GradientEdge, parts))))
        for part, before in retained:
            if (edge := _torch.edge_of(part)) in self._changed:
                _retain(part, before, self._sums[edge])
        if not grads:
            return grads
        # As in torch, a gradient that is asked for has been through its hooks only if the pass ends there.
        went_on = self._started - self.needless
        arrived = dict(zip(parts, grads[len(others) :], strict=True))
        for whole in filter(self.serves, wholes):
            if whole in self._gradients and any(node in went_on for node, _ in self._parts[whole].values()):
                with recording():
                    self._gradients[whole] = whole.join(self._by_part(whole, arrived))
        hooked = {edge for edge in self._changed if edge[0] not in went_on}
        pairs = zip(map(_torch.edge_of, others), grads, strict=False)
        found = (self._sums[edge] if edge in hooked else grad for edge, grad in pairs)
        return tuple(self._gradients.get(whole) if self.serves(whole) else next(found) for whole in wholes)

    def _left_out(self) -> list[Edge]:
        """Parts that lead to no input, though others of their whole do. Its hooks and `.grad` need their rows too."""
        leads = dict.fromkeys((node for node, _ in self._asked), True)
        waiting = [node for edges in self._parts.values() for node, _ in edges.values()]
        while waiting:
            parents = (
                [] if waiting[-1] in leads else [each for each, _ in waiting[-1].next_functions if each is not None]
            )
            if unknown := [parent for parent in parents if parent not in leads]:
                waiting += unknown
            else:
                leads.setdefault(waiting.pop(), any(leads[parent] for parent in parents))
        wanted = [edges.values() for edges in self._parts.values() if any(leads[node] for node, _ in edges.values())]
        return list({edge: None for edges in wanted for edge in edges if not leads[edge[0]]})

    def _by_part(self, whole: Whole, grads: Mapping[Edge, Tensor]) -> list[Tensor | None]:
        edges = self._parts[whole]
        return [grads.get(edges[index]) if index in edges else None for index in range(len(whole.parts))]

    def _collect(self, user: Any, edges: dict[int, Edge], grads: Sequence[Tensor | None], _: Any) -> None:
        if _thread.now is not self:
            return
        for position, edge in edges.items():
            if (grad := grads[position]) is not None:
                self._sums[edge] = self._sums[edge] + grad if edge in self._sums else grad
        for whole in [whole for whole, nodes in self._waiting.items() if user in nodes]:
            self._waiting[whole].remove(user)
            if not self._waiting[whole]:
                del self._waiting[whole]
                self._show(whole)
                self._release(whole)

    def _show(self, whole: Whole) -> None:
        edges = self._parts[whole]
        grads = self._by_part(whole, self._sums)
        runs = [node for node, _ in edges.values() if node not in self.needless and _torch.will_run(node)]
        is_wanted = runs or not self._asked.isdisjoint(edges.values())
        if not is_wanted or all(grad is None for grad in grads):
            return
        for edge in edges.values():
            self._call_own_hooks(edge)
        grads = self._by_part(whole, self._sums)
        hooks = [getattr(hook, "for_the_parts", hook) for hook in whole.hooks.values()]
        gradient, changed = call_hooks(hooks, whole.join(grads))
        if changed:
            if any(node in self._started for node, _ in edges.values()):
                raise RuntimeError(TOO_LATE)
            new = whole.cut(grads, gradient)
            self._sums.update({edge: new[index] for index, edge in edges.items()})
            self._changed.update(edges.values())
        if self._asked.issuperset(edges.values()):
            self._gradients[whole] = gradient
        if whole in self._retained:
            _retain(*self._retained[whole], gradient)

    def _call_own_hooks(self, edge: Edge) -> None:
        """The engine would call a part's hooks only after the whole has been shown."""
        if edge in self._own and edge in self._sums and edge not in self._called and edge[0] not in self._started:
            self._sums[edge], changed = call_hooks(list(self._own[edge].values()), self._sums[edge])
            self._called.add(edge)
            self._changed |= {edge} if changed else set()

    def _unless_called(self, edge: Edge, hook: Callable[..., Any], grad: Tensor) -> Any:
        return None if _thread.now is self and edge in self._called else hook(grad)

    def _release(self, whole: Whole) -> None:
        """Gradients are as large as activations, and must not pile up until the pass ends."""
        needed = self._changed.union(*(self._parts[other].values() for other in self._waiting))
        for edge in set(self._parts[whole].values()) - needed:
            self._sums.pop(edge, None)

    def _hand_on(self, node: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...] | None:
        if _thread.now is not self:
            return None
        self._started.add(node)
        for i, grad in enumerate(grads):  # A part whose node runs before the whole is shown has been through its hooks.
            if grad is not None and (edge := (node, i)) in self._own and edge not in self._called | self._changed:
                self._sums.update({edge: grad} if edge in self._sums else {})
        return tuple(self._sums[node, i] if (node, i) in self._changed else grad for i, grad in enumerate(grads))
