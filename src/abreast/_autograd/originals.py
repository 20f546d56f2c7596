"""Gives a copy the gradient of the tensor that the user's code takes it for.

A gathered result is a copy of some parts, and the model may have used those parts too:

    parts --> copy --> loss
        \\---> y -----/

Autograd gives the copy only what comes from its own uses. So as a backward pass begins, abreast checks whether anyone
asks about a copy, by `inputs`, a hook or `retain_grad`. If the pass also reaches the parts by another way, a `Pass`
answers with the parts' gradients. A hook on a split tensor that was used already is served likewise, with no copy.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd import graph
from abreast._autograd.copies import recording
from abreast._autograd.graph import Edge, Node
from abreast._autograd.parts import COPY_OF, PART_OF, Original, original_of, watched_originals
from abreast._autograd.passes import Pass, current_pass, running
from abreast._devices import send


def stands_for(copy: Tensor, parts: Sequence[Tensor], join: Callable[..., Any], cut: Callable[..., Any]) -> Tensor:
    """Return `copy`, which is new and made from `parts` alone. See `Original` for `join` and `cut`."""
    if copy.grad_fn is not None and not _torch.in_func_transform():
        _torch.reroute_backward(_backward)
        original = Original(parts, join, cut)
        original.copy = weakref.ref(copy)
        node: Node = copy.grad_fn
        node.metadata[COPY_OF] = original
        _torch.set_hook_table(copy, _HookTable(copy))
    return copy


def taken_for(copy: Tensor, tensor: Tensor) -> Tensor:
    """`stands_for`, for a copy of one tensor."""
    there, here = tensor.device, copy.device
    return stands_for(copy, [tensor], lambda grads: send(grads[0], here), lambda _, grad: [send(grad, there)])


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`send`, for a copy that the user's code takes for `tensor` itself."""
    return tensor if tensor.device == device else taken_for(send(tensor, device), tensor)


def hook_parts(
    parts: Sequence[Tensor], join: Callable[..., Any], cut: Callable[..., Any], hooks: Mapping[int, Any]
) -> Original:
    """Have each backward pass call `hooks`, a table that may still change, with the joined gradient of `parts`."""
    _torch.reroute_backward(_backward)
    original = Original(parts, join, cut)
    original.set_hooks(hooks, [part.grad_fn for part in parts])
    return original


class _HookTable(OrderedDict[int, Any]):
    """A copy's table of hooks. Torch would make one at the first `register_hook`, and abreast would not hear of it."""

    def __init__(self, copy: Tensor) -> None:
        super().__init__()
        self._unattached: weakref.ref[Tensor] | None = weakref.ref(copy)
        self._original: weakref.ref[Original] | None = None

    def __setitem__(self, key: int, hook: Callable[..., Any]) -> None:
        if self._unattached is not None and (copy := self._unattached()) is not None:
            self._unattached = None
            _torch.attach_hook_table(copy)
            if (original := original_of(copy)) is not None:
                original.set_hooks(self, [copy.grad_fn])
                self._original = weakref.ref(original)
        super().__setitem__(key, _CopyHook(hook, self._original))


class _CopyHook:
    """Autograd calls it with the copy's own gradient. It does nothing in a `Pass` that calls `user_hook` itself."""

    def __init__(self, hook: Callable[..., Any], original: weakref.ref[Original] | None) -> None:
        self.user_hook, self._original = hook, original
        self.__name__ = getattr(hook, "__name__", "hook")  # For torch's errors.

    def __call__(self, grad: Tensor) -> Any:
        now, original = current_pass(), None if self._original is None else self._original()
        return None if now is not None and original in now.parts else self.user_hook(grad)


class _Reached:
    """The Originals that a pass from `roots` reaches."""

    def __init__(self, roots: Sequence[Node]) -> None:
        #: The edge of each of their parts, by the part's index.
        self.parts: dict[Original, dict[int, Edge]] = {}
        #: The nodes that use each such edge, with its position among their inputs.
        self.users: dict[Edge, list[tuple[Node, int]]] = {}
        #: Those with a part that the pass reaches other than through their copy.
        self.bypassed: set[Original] = set()
        came_through: dict[Node, Original | None] = dict.fromkeys(roots)
        for node in graph.walk(roots):
            through = node.metadata.get(COPY_OF, came_through[node])
            for position, edge in graph.inputs(node).items():
                came_through.setdefault(edge[0], through)
                if marks := edge[0].metadata.get(PART_OF):
                    self.users.setdefault(edge, []).append((node, position))
                    for original, outputs in list(marks.items()):
                        if found := {index: edge for index, output in outputs if output == edge[1]}:
                            self.parts.setdefault(original, {}).update(found)
                            if original is not through:
                                self.bypassed.add(original)

    def needing_a_pass(self, watched: set[Original], inputs: Sequence[Any]) -> dict[Original, dict[int, Edge]]:
        """Those of `watched` that autograd alone would not serve, oldest first, with their parts."""
        parts, present = self.parts, watched & self.parts.keys()
        ends = set(graph.edges_of(inputs))
        ends.update(edge for x in inputs if (each := original_of(x)) in parts for edge in parts[each].values())
        needing = {
            each for each in present & self.bypassed if not each.has_a_node or not ends.isdisjoint(parts[each].values())
        }
        # Autograd reaches a copy before its parts, but hooks that were set on the parts must come first.
        needing.update(each for each in present if each.copy is not None and each.hooks_of_parts())
        # Two copies of one tensor must each see what the hooks of the other have done.
        sharing: dict[Edge, set[Original]] = defaultdict(set)
        for each in present:
            for edge in parts[each].values():
                sharing[edge].add(each)
        needing.update(*(group for group in sharing.values() if len(group) > 1 and any(x.hooks for x in group)))
        return {each: parts[each] for each in sorted(needing, key=lambda each: each.number)}


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    copies = [x for x in request.inputs if original_of(x) is not None]
    for copy in copies if request.accumulates else ():
        copy.retain_grad()
    watched = watched_originals().union(filter(None, map(original_of, copies)))
    if any(request.inputs or not each.has_a_node for each in watched) and not _torch.in_func_transform():
        with recording():  # So that a root that is a part has a node that uses it.
            roots = tuple(x.clone() if isinstance(x, Tensor) and x.requires_grad else x for x in request.roots)
        reached = _Reached(graph.nodes_of(roots))
        if parts := reached.needing_a_pass(watched, request.inputs):
            return Pass(parts, reached.users).run(run, request._replace(roots=roots))
    with running(None):
        return run(request)
