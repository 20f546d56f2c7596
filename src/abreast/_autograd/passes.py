"""A backward pass that collects the gradients of a tensor's parts, and shows them to the user's code as one.

The engine gets a single thread, on which it runs the newest nodes first. So every node that uses a part has run before
any node that made one, and there is a moment at which a hook can see the whole gradient and still change it.
"""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from abreast import _torch
from abreast._autograd import graph
from abreast._autograd.copies import recording
from abreast._autograd.graph import Edge, Node
from abreast._autograd.parts import Original, original_of
from abreast._dispatch.shell import flatten

TOO_LATE = (
    "abreast cannot let this hook change the gradient, as a part of it has gone on to a leaf already. Inside the "
    "model, or on a result with gather=False, write `x = x.clone(); x.register_hook(...)` and use that x from there on."
)


class _Thread(threading.local):
    now: Pass | None = None


_thread = _Thread()


def current_pass() -> Pass | None:
    return _thread.now


@contextmanager
def running(now: Pass | None) -> Iterator[None]:
    """Make `now` the `current_pass`. A hook may run another pass over the same nodes, which the outer one ignores."""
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
            wrapped.user_hook = getattr(hook, "user_hook", hook)
            OrderedDict.__setitem__(table, key, wrapped)
        yield
    finally:
        for key in hooks.keys() & table.keys():
            OrderedDict.__setitem__(table, key, hooks[key])


def _retain(tensor: Tensor, before: Tensor | None, gradient: Tensor) -> None:
    tensor.grad = gradient.clone() if before is None else before + gradient


class Pass:
    """Serves each Original of `parts`. `users` gives the nodes that use each part, and which of their inputs it is."""

    def __init__(self, parts: Mapping[Any, dict[int, Edge]], users: dict[Edge, list[tuple[Node, int]]]) -> None:
        self.parts = parts
        #: Nodes that the engine runs though it would not on one device.
        self.needless: set[Node] = set()
        # The parts that each node uses, by position; and for each Original, its users that have yet to run.
        self._uses: dict[Node, dict[int, Edge]] = defaultdict(dict)
        self._waiting: dict[Original, set[Node]] = defaultdict(set)
        # The hooks of single parts, and the parts for which this pass has called them.
        self._part_hooks: dict[Edge, OrderedDict[int, Any]] = {}
        self._called: set[Edge] = set()
        for original, edges in parts.items():
            self._part_hooks |= {edges[i]: table for i, table in original.hooks_of_parts().items() if i in edges}
            for edge in edges.values():
                for node, position in users[edge]:
                    self._uses[node][position] = edge
                    self._waiting[original].add(node)
        self._retained = {each: (copy, copy.grad) for each in parts if (copy := each.retaining_copy()) is not None}
        # The gradient of each part so far, and the parts whose gradient a hook has changed.
        self._sums: dict[Edge, Tensor] = {}
        self._changed: set[Edge] = set()
        # The edges at which the caller asks for a gradient, and the answer for each Original among them.
        self._asked: set[Edge] = set()
        self._answers: dict[Original | None, Tensor] = {}
        # The nodes that made a part, and have begun their own backward.
        self._started: set[Node] = set()

    def calls(self, hooks: Any) -> bool:
        """Whether this pass calls that table of hooks."""
        return any(original.hooks is hooks for original in self.parts)

    def run(self, run: Callable[..., Any], request: _torch.Backward) -> Any:
        """Run the engine, which is asked for the parts of each input that is a copy, and return the gradients."""
        originals = [each if (each := original_of(x)) in self.parts else None for x in request.inputs]
        others = [x for x, original in zip(request.inputs, originals, strict=True) if original is None]
        parts = [edge for original in filter(None, originals) for edge in self.parts[original].values()]
        self._asked = {*parts, *map(_torch.edge_of, others)}
        parts += self._left_out() if request.inputs else []
        retained = [(part, part.grad) for original in self.parts for part in original.retaining_parts()]
        with ExitStack() as hooks, running(self), torch.autograd.set_multithreading_enabled(False):
            for node in self._uses:
                hooks.enter_context(node.register_hook(partial(self._after_user, node)))
            for node in self._makers():
                hooks.enter_context(node.register_prehook(partial(self._before_maker, node)))
            for edge, table in self._part_hooks.items():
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
        for original in filter(None, originals):
            if original in self._answers and any(node in went_on for node, _ in self.parts[original].values()):
                with recording():
                    self._answers[original] = original.join(self._by_part(original, arrived))
        hooked = {edge for edge in self._changed if edge[0] not in went_on}
        pairs = zip(map(_torch.edge_of, others), grads, strict=False)
        found = (self._sums[edge] if edge in hooked else grad for edge, grad in pairs)
        return tuple(next(found) if original is None else self._answers.get(original) for original in originals)

    def _makers(self) -> set[Node]:
        return {node for edges in self.parts.values() for node, _ in edges.values()}

    def _left_out(self) -> list[Edge]:
        """Parts that lead to no input, though others of their Original do. Its hooks and `.grad` need all rows."""
        ends = {node for node, _ in self._asked}
        leading = graph.dependents(ends, graph.users(self._makers(), stop=ends.__contains__))
        wanted = [edges.values() for edges in self.parts.values() if any(node in leading for node, _ in edges.values())]
        return list({edge: None for edges in wanted for edge in edges if edge[0] not in leading})

    def _by_part(self, original: Original, grads: Mapping[Edge, Tensor]) -> list[Tensor | None]:
        edges = self.parts[original]
        return [grads.get(edges[index]) if index in edges else None for index in range(len(original.parts))]

    def _after_user(self, user: Node, grads: Sequence[Tensor | None], _: Any) -> None:
        """Add up what `user` gives to parts. Once the last user of an Original has run, its gradient is complete."""
        if _thread.now is not self:
            return
        for position, edge in self._uses[user].items():
            if (grad := grads[position]) is not None:
                self._sums[edge] = self._sums[edge] + grad if edge in self._sums else grad
        for original in [original for original, nodes in self._waiting.items() if user in nodes]:
            self._waiting[original].remove(user)
            if not self._waiting[original]:
                del self._waiting[original]
                self._complete(original)
                # Gradients are as large as activations, and must not pile up until the pass ends.
                needed = self._changed.union(*(self.parts[other].values() for other in self._waiting))
                for edge in set(self.parts[original].values()) - needed:
                    self._sums.pop(edge, None)

    def _complete(self, original: Original) -> None:
        """Call the hooks with the joined gradient, and keep it if it is asked for or retained."""
        edges = self.parts[original].values()
        goes_on = any(node not in self.needless and _torch.will_run(node) for node, _ in edges)
        if (not goes_on and self._asked.isdisjoint(edges)) or self._sums.keys().isdisjoint(edges):
            return
        for edge in edges:
            self._call_part_hooks(edge)
        grads = self._by_part(original, self._sums)
        hooks = [getattr(hook, "user_hook", hook) for hook in original.hooks.values()]
        gradient, changed = call_hooks(hooks, original.join(grads))
        if changed:
            if any(node in self._started for node, _ in edges):
                raise RuntimeError(TOO_LATE)
            new = original.cut(grads, gradient)
            self._sums.update({edge: new[index] for index, edge in self.parts[original].items()})
            self._changed.update(edges)
        if self._asked.issuperset(edges):
            self._answers[original] = gradient
        if original in self._retained:
            _retain(*self._retained[original], gradient)

    def _has_hooks_to_call(self, edge: Edge) -> bool:
        return edge in self._part_hooks and edge in self._sums and edge not in self._called

    def _call_part_hooks(self, edge: Edge) -> None:
        """The engine would call a part's hooks only after those of its Original."""
        if self._has_hooks_to_call(edge) and edge[0] not in self._started:
            self._sums[edge], changed = call_hooks(list(self._part_hooks[edge].values()), self._sums[edge])
            self._called.add(edge)
            if changed:
                self._changed.add(edge)

    def _unless_called(self, edge: Edge, hook: Callable[..., Any], grad: Tensor) -> Any:
        return None if _thread.now is self and edge in self._called else hook(grad)

    def _before_maker(self, node: Node, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...] | None:
        """Give a node that made parts the gradients that hooks have changed."""
        if _thread.now is not self:
            return None
        self._started.add(node)
        for i, grad in enumerate(grads):  # If the Original is not complete, the engine has called the part's hooks.
            if grad is not None and self._has_hooks_to_call((node, i)) and (node, i) not in self._changed:
                self._sums[node, i] = grad
        return tuple(self._sums[node, i] if (node, i) in self._changed else grad for i, grad in enumerate(grads))
