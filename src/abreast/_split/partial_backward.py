"""A backward pass for only some of the parameters in a bucket, as in `loss.backward(inputs=[head.weight])`.

A bucket is one node of the graph. Asked for the gradient of one of its parameters, autograd runs and frees every node
that leads to any of them. The nodes that one device would not run are called needless here. Such a pass keeps the
graph, and skips their Functions and hooks. Later calls give the parameters that it asked for buckets of their own.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._autograd import graph
from abreast._autograd.graph import Node
from abreast._autograd.passes import current_pass

_BUCKET = "abreast.bucket"  # A key of `node.metadata`.

_buckets: weakref.WeakValueDictionary[int, _Bucket] = weakref.WeakValueDictionary()
_labels = WeakIdKeyDictionary()
_retaining = WeakIdKeyDictionary()
#: For each running pass, its needless nodes, and those of them whose output it is asked for.
_passes: dict[int, tuple[set[Any], set[Any]]] = {}
_numbers = itertools.count(1)


class _Bucket:
    """The ids of a bucket's parameters. It lives as long as its node, which keeps those parameters alive."""

    def __init__(self, members: Sequence[Tensor]) -> None:
        self.members = list(map(id, members))


def bucket_label(tensor: Tensor) -> int:
    """A number that is equal for parameters whose gradients have always been asked for together."""
    return _labels.get(tensor, 0)


def note_bucket(node: Any, members: Sequence[Tensor]) -> None:
    """Output i of `node` is a copy of `members[i % len(members)]`."""
    _torch.reroute_backward(_backward, innermost=True)
    bucket = node.metadata[_BUCKET] = _Bucket(members)
    _buckets[id(bucket)] = bucket


def note_retaining(pieces: Sequence[Tensor]) -> None:
    """`retain_grad` has been called on these. A needless node must not add to their `.grad`."""
    _retaining.update(dict.fromkeys(pieces))


def is_needless(*, of_node: bool) -> bool:
    """In a hook of a node or of a tensor: whether it fires only because of a bucket."""
    node = _torch.running_node() if _passes else None
    return any(node in needless and (of_node or node not in ends) for needless, ends in list(_passes.values()))


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    leaves = [_torch.leaf_of(x.node) if isinstance(x, GradientEdge) else x for x in request.inputs]
    asked = {id(leaf): leaf for leaf in leaves if leaf is not None}
    buckets = [bucket for reference in _buckets.valuerefs() if (bucket := reference())] if asked else []
    mixed = [bucket for bucket in buckets if 0 < len(asked.keys() & bucket.members) < len(bucket.members)]
    if not mixed or _torch.in_func_transform():
        return run(request)
    for bucket in mixed:
        number = next(_numbers)
        for leaf in (asked[key] for key in asked.keys() & bucket.members):
            _labels[leaf] = number
    asked_nodes = set(graph.nodes_of(request.inputs))
    needless = _needless(graph.nodes_of(request.roots), asked_nodes, set(asked))
    if (now := current_pass()) is not None:
        now.needless = needless
    with ExitStack() as stack:
        _passes[id(needless)] = needless, asked_nodes
        stack.callback(_passes.pop, id(needless))
        ends = set(map(id, request.inputs))
        for piece in [piece for piece in list(_retaining) if piece.grad_fn in needless and id(piece) not in ends]:
            stack.callback(setattr, piece, "grad", piece.grad)
        for node in needless:
            if (function := _torch.function_of(node)) is not None and not _torch.is_backward_hook(function):
                stack.enter_context(_torch.passed_over(node))
        return run(request._replace(retain_graph=request.retain_graph or bool(needless)))


def _needless(roots: list[Node], ends: set[Node], asked: set[int]) -> set[Node]:
    """The nodes that lead to `ends`, the nodes of the leaves that are `asked` for, only because of a bucket."""
    users = graph.users(roots)

    def users_of_asked(node: Node) -> list[Node]:
        members = (bucket := node.metadata.get(_BUCKET)) and bucket.members
        return [user for user, i in users[node] if not members or members[i % len(members)] in asked]

    def leading_to_ends(step: Callable[[Node], list[Node]]) -> set[Node]:
        return set(graph.reachable([user for end in ends & users.keys() for user in step(end)], step))

    return leading_to_ends(lambda node: [user for user, _ in users[node]]) - leading_to_ends(users_of_asked)
