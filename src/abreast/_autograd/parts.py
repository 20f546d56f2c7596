"""Marks the nodes of a tensor that the user's code sees as one, but that the autograd graph holds in parts."""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from abreast import _torch
from abreast._autograd import graph

#: Keys of `node.metadata`. They give the Original of which the node makes a copy; for each Original, the parts that the
#: node makes, as (index of the part, number of the output); and the Originals that the node keeps alive.
COPY_OF, PART_OF, _KEPT = "abreast.copy_of", "abreast.part_of", "abreast.kept"

_alive: weakref.WeakValueDictionary[int, Original] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Original:
    """A tensor in `parts`. `join(grads)` makes its gradient from theirs, and `cut(grads, gradient)` undoes that.

    Nodes refer to it, so it must not refer to them.
    """

    def __init__(self, parts: Sequence[Tensor], join: Callable[..., Any], cut: Callable[..., Any]) -> None:
        self.parts, self.join, self.cut, self.number = list(map(weakref.ref, parts)), join, cut, next(_numbers)
        self.hooks: Mapping[int, Callable[..., Any]] = {}
        #: The plain tensor that the user's code takes for this one, if there is one.
        self.copy: weakref.ref[Tensor] | None = None
        #: Whether all parts come from one node, which calls the hooks unless the pass ends there.
        self.has_a_node = False
        tables = enumerate(map(_torch.hook_table, parts))
        self._tables = {index: weakref.ref(table) for index, table in tables if isinstance(table, OrderedDict)}
        _alive[self.number] = self
        for index, part in enumerate(parts):
            if part.requires_grad and (part.grad_fn is not None or _torch.has_history(part)):
                node, output = _torch.edge_of(part)
                marks = node.metadata.setdefault(PART_OF, weakref.WeakKeyDictionary())
                marks.setdefault(self, []).append((index, output))

    def look_through_copies(self) -> None:
        """Where a part is itself a copy, such as the stack of a loop's rows, have that one's parts in its place."""
        for index, reference in enumerate(self.parts.copy()):
            part = reference()
            inner = original_of(part)
            if part is None or inner is None or inner.copy is None or inner.copy() is not part:
                continue
            node, output = _torch.edge_of(part)
            marks = node.metadata.get(PART_OF, {}).get(self, [])
            if (index, output) in marks and not (self.hooks or inner.hooks or part.retains_grad):
                marks.remove((index, output))
                self._replace(index, inner, node)

    def _replace(self, index: int, inner: Original, node: graph.Node) -> None:
        """Add the parts of `inner`, whose copy `node` makes, and make the gradient of part `index` from theirs."""
        start, join, cut, inner_join, inner_cut = len(self.parts), self.join, self.cut, inner.join, inner.cut

        def makes_a_part(node: graph.Node) -> bool:
            return inner in node.metadata.get(PART_OF, ())

        def outer(grads: Sequence[Any]) -> list[Any]:
            own = inner_join(grads[start:]) if any(grad is not None for grad in grads[start:]) else None
            return [*grads[:index], own, *grads[index + 1 : start]]

        def cut_both(grads: Sequence[Any], gradient: Tensor) -> list[Any]:
            new = cut(outer(grads), gradient)
            return [*new, *inner_cut(grads[start:], new[index])]

        for maker in filter(makes_a_part, graph.walk([node], stop=makes_a_part)):
            marks = maker.metadata[PART_OF]
            marks.setdefault(self, []).extend((start + place, output) for place, output in marks[inner])
        self.parts += inner.parts
        self._tables.pop(index, None)
        self._tables |= {start + place: table for place, table in inner._tables.items()}
        self.join, self.cut = lambda grads: join(outer(grads)), cut_both

    def set_hooks(self, hooks: Mapping[int, Callable[..., Any]], nodes: Iterable[graph.Node]) -> None:
        """`nodes` make the parts, or come from them. The parts keep this alive, as a hook outlives its tensor."""

        def makes_a_part(node: graph.Node) -> bool:
            return self in node.metadata.get(PART_OF, ())

        self.hooks = hooks
        for node in filter(makes_a_part, graph.walk(nodes, stop=makes_a_part)):
            node.metadata.setdefault(_KEPT, set()).add(self)

    def hooks_of_parts(self) -> dict[int, OrderedDict[int, Any]]:
        """The hooks that parts had before this was made, by part. They come before its own."""
        tables = {index: table for index, reference in self._tables.items() if (table := reference())}
        return {index: table for index, table in tables.items() if not any(map(_torch.is_fsdp_hook, table.values()))}

    def retaining_parts(self) -> list[Tensor]:
        """The parts on which `retain_grad` has been called."""
        return [part for reference in self.parts if (part := reference()) is not None and part.retains_grad]

    def retaining_copy(self) -> Tensor | None:
        """The copy, if `retain_grad` has been called on it. After a write, it retains the gradient of another value."""
        copy = None if self.copy is None else self.copy()
        if copy is None or not copy.retains_grad:
            return None
        if original_of(copy) is not self:
            self.copy = copy = None
        return copy


def original_of(tensor: Any) -> Original | None:
    """What `tensor` is a copy of. None once it has been written to."""
    node: graph.Node = tensor.grad_fn if isinstance(tensor, Tensor) else None
    return None if node is None else node.metadata.get(COPY_OF)


def watched_originals() -> set[Original]:
    """Those whose gradients the user's code looks at, by a hook or by `retain_grad`."""
    living = [each for reference in _alive.valuerefs() if (each := reference()) is not None]
    for each in living:
        if each.has_a_node and each.retaining_parts():
            each.has_a_node = False  # It would call the hooks only after the parts have retained their gradients.
    return {each for each in living if each.retaining_copy() is not None or each.hooks}
