"""Gives a copy the gradient of the tensor that the user's code takes it for.

A gathered result is a copy of some parts, and the model may have used those parts too:

    parts --> copy --> loss
        \\---> y -----/

Autograd gives the copy only what comes from its own uses. So as a backward pass begins, abreast checks whether anyone
asks about a copy, by `inputs`, a hook or `retain_grad`. If the pass also reaches the parts by another way, it answers
with the parts' gradients. A hook on a split tensor that was used already is served likewise, with no copy.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.passes import Edge, Pass, Whole, current_pass, running
from abreast._devices import send

# Keys of `node.metadata`.
_COPY_OF, _PART_OF, _HOOKED = "abreast.copy_of", "abreast.part_of", "abreast.hooked"

_alive: weakref.WeakValueDictionary[int, Original] = weakref.WeakValueDictionary()


class Original(Whole):
    """A tensor that the graph holds as `parts`. It refers to no node, as nodes refer to it."""

    #: Whether the parts come from one node, which calls the hooks unless the pass ends there.
    has_a_node = False

    def __init__(self, parts: Sequence[Tensor], join: Callable[..., Any], cut: Callable[..., Any]) -> None:
        super().__init__(parts, join, cut)
        _install()
        _alive[id(self)] = self
        for index, part in enumerate(parts):
            if part.requires_grad:
                node, output = _torch.edge_of(part)
                marks = _notes(node).setdefault(_PART_OF, weakref.WeakKeyDictionary())
                marks.setdefault(self, []).append((index, output))

    def outlive(self, nodes: Sequence[Any]) -> None:
        """Last as long as the parts, which `nodes` are or lead to. A hook fires though its tensor is long gone."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if self in _notes(node).get(_PART_OF, ()):
                _notes(node).setdefault(_HOOKED, set()).add(self)
            else:
                waiting += [parent for parent, _ in node.next_functions if parent is not None]


def _notes(node: Any) -> dict[str, Any]:
    return node.metadata


def stands_for(
    copy: Tensor,
    parts: Sequence[Tensor],
    join: Callable[..., Any],
    cut: Callable[..., Any],
    by_way_of: Sequence[Any] = (),
) -> Tensor:
    """Return `copy`, which is new and made from `parts` alone. See `Whole` for `join` and `cut`.

    `by_way_of` are nodes between the parts and the copy that a pass may also reach from elsewhere.
    """
    if copy.grad_fn is not None and not _torch.in_func_transform():
        original = _notes(copy.grad_fn)[_COPY_OF] = Original(parts, join, cut)
        original.copy = weakref.ref(copy)
        for node in by_way_of:
            _notes(node)[_COPY_OF] = original
        _torch.set_hook_table(copy, _Hooks(copy))
    return copy


def taken_for(copy: Tensor, tensor: Tensor) -> Tensor:
    """`stands_for`, for a copy of one tensor."""
    there, here = tensor.device, copy.device
    return stands_for(copy, [tensor], lambda grads: send(grads[0], here), lambda _, grad: [send(grad, there)])


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`send`, for a copy that the user's code takes for `tensor` itself."""
    return tensor if tensor.device == device else taken_for(send(tensor, device), tensor)


def _original_of(tensor: Any) -> Original | None:
    node = tensor.grad_fn if isinstance(tensor, Tensor) else None
    return None if node is None else _notes(node).get(_COPY_OF)


class _Hooks(OrderedDict[int, Any]):
    """A copy's table of hooks. Torch would make one at the first `register_hook`, and abreast would not hear of it."""

    def __init__(self, copy: Tensor) -> None:
        super().__init__()
        self._unattached: weakref.ref[Tensor] | None = weakref.ref(copy)
        self._original: weakref.ref[Original] | None = None

    def __setitem__(self, key: int, hook: Callable[..., Any]) -> None:
        if self._unattached is not None and (copy := self._unattached()) is not None:
            self._unattached = None
            _torch.attach_hook_table(copy)
            if (original := _original_of(copy)) is not None:  # It is not, if the copy has been written to.
                original.outlive([copy.grad_fn])
                original.hooks, self._original = self, weakref.ref(original)
        super().__setitem__(key, _Hook(hook, self._original))


class _Hook:
    """Autograd calls it with the copy's own gradient. It keeps still in a pass that calls `for_the_parts` instead."""

    def __init__(self, hook: Callable[..., Any], original: weakref.ref[Original] | None) -> None:
        self.for_the_parts, self._original = hook, original
        self.__name__ = getattr(hook, "__name__", "hook")  # For torch's errors.

    def __call__(self, grad: Tensor) -> Any:
        now, original = current_pass(), None if self._original is None else self._original()
        return None if now is not None and now.serves(original) else self.for_the_parts(grad)


def _find(
    roots: Sequence[Edge], watched: set[Original], inputs: Sequence[Any]
) -> tuple[dict[Original, dict[int, Edge]], dict[Edge, list[tuple[Any, int]]]]:
    """Those of `watched` that autograd alone would not serve in this pass, with their parts; and who uses each part."""
    parts: dict[Original, dict[int, Edge]] = {}
    users: dict[Edge, list[tuple[Any, int]]] = {}
    bypassed, seen = set(), {node for node, _ in roots}
    waiting: list[tuple[Any, Original | None]] = [(node, None) for node in seen]
    while waiting:
        node, through = waiting.pop()
        through = _notes(node).get(_COPY_OF, through)
        for position, edge in enumerate(node.next_functions):
            parent, output = edge
            if parent is None:
                continue
            if marks := _notes(parent).get(_PART_OF):
                users.setdefault(edge, []).append((node, position))
                for original, places in list(marks.items()):
                    if found := {index: edge for index, place in places if place == output}:
                        parts.setdefault(original, {}).update(found)
                        bypassed |= set() if original is through else {original}
            if parent not in seen:
                seen.add(parent)
                waiting.append((parent, through))
    asked = {original for x in inputs if (original := _original_of(x)) in parts}
    ends = {_torch.edge_of(x) for x in inputs if isinstance(x, GradientEdge) or x.requires_grad}
    ends.update(edge for original in asked for edge in parts[original].values())
    served = {each for each in watched & bypassed if not each.has_a_node or not ends.isdisjoint(parts[each].values())}
    # Autograd reaches a copy before its parts, but hooks that were set on those come first.
    present = watched & parts.keys()
    served.update(each for each in present if each.copy is not None and each.hooks_of_parts())
    sharers: dict[Edge, set[Original]] = {}
    for each in present:
        for edge in parts[each].values():
            sharers.setdefault(edge, set()).add(each)
    served.update(*(group for group in sharers.values() if len(group) > 1 and any(each.hooks for each in group)))
    return {each: parts[each] for each in sorted(served, key=Whole.age)}, users


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    roots, inputs = request.roots, request.inputs
    asked = [_original_of(x) for x in inputs]
    for x, original in zip(inputs, asked, strict=True):
        if original is not None and request.accumulates:
            x.retain_grad()
    watched = {each for reference in _alive.valuerefs() if (each := reference()) is not None and _is_watched(each)}
    watched.update(filter(None, asked))
    if any(inputs or not each.has_a_node for each in watched) and not _torch.in_func_transform():
        with recording():  # So that a root that is a part has a node that uses it.
            starts = [x.clone() if isinstance(x, Tensor) and x.requires_grad else x for x in roots]
        edges = [_torch.edge_of(x) for x in starts if isinstance(x, GradientEdge) or x.requires_grad]
        parts, users = _find(edges, watched, inputs)
        if parts:
            return Pass(parts, users).run(run, request._replace(roots=tuple(starts)), asked)
    with running(None):
        return run(request)


def _is_watched(original: Original) -> bool:
    copy = original.retaining()
    if copy is not None and _original_of(copy) is not original:
        original.copy = None  # It has been written to, and retains the gradient of its new value.
    if original.has_a_node and any((part := each()) is not None and part.retains_grad for each in original.parts):
        original.has_a_node = False  # It would call the hooks only after the parts have retained their gradients.
    return bool(original.hooks) or original.retaining() is not None


@cache
def _install() -> None:
    _torch.reroute_backward(_backward)
