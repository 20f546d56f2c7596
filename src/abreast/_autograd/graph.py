"""Walks over the autograd graph. A node's parents made its inputs, and its users have it as a parent."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from torch import Tensor
from torch.autograd.graph import GradientEdge

from abreast import _torch

Node: TypeAlias = Any
#: A node, and the number of one of its outputs.
Edge: TypeAlias = tuple[Node, int]


def edges_of(tensors: Iterable[Tensor | GradientEdge]) -> list[Edge]:
    """Where the gradient of each enters the graph. Those that require no gradient are left out."""
    return [_torch.edge_of(x) for x in tensors if isinstance(x, GradientEdge) or x.requires_grad]


def nodes_of(tensors: Iterable[Tensor | GradientEdge]) -> list[Node]:
    """The nodes of `edges_of`."""
    return [node for node, _ in edges_of(tensors)]


def inputs(node: Node) -> dict[int, Edge]:
    """Where each input that requires a gradient comes from, by its position among the node's gradients."""
    return {position: edge for position, edge in enumerate(node.next_functions) if edge[0] is not None}


def parents(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def reachable(starts: Iterable[Node | None], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """`starts` and all that `step` leads to from there, each once and the nearest first. It is lazy, and skips None."""
    waiting = deque(dict.fromkeys(node for node in starts if node is not None))
    seen = set(waiting)
    while waiting:
        yield (node := waiting.popleft())
        for each in step(node):
            if each not in seen:
                seen.add(each)
                waiting.append(each)


def walk(starts: Iterable[Node | None], stop: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """`starts` and their ancestors. A node for which `stop` holds is given, but its parents are not visited."""
    return reachable(starts, parents if stop is None else lambda node: () if stop(node) else parents(node))


def users(starts: Iterable[Node | None], stop: Callable[[Node], bool] | None = None) -> dict[Node, list[Edge]]:
    """For each node of `walk`: the nodes that use it, each with the number of the output that it uses."""
    found: dict[Node, list[Edge]] = {node: [] for node in walk(starts, stop)}
    for node in found:
        for parent, output in () if stop is not None and stop(node) else inputs(node).values():
            found[parent].append((node, output))
    return found


def dependents(nodes: Iterable[Node], users: dict[Node, list[Edge]]) -> set[Node]:
    """Those of `nodes` that are in `users`, and all that use them directly or through others."""
    return set(reachable(users.keys() & nodes, lambda node: (user for user, _ in users[node])))


def first_parents(node: Node) -> Iterator[Node]:
    """`node`, its first parent, and so on. From a view, that is the way to its base."""
    return reachable([node], lambda node: [edge[0] for edge in node.next_functions[:1] if edge[0] is not None])


def leaves(starts: Iterable[Node | None]) -> Iterator[Tensor]:
    """The tensors whose `.grad` a backward pass from `starts` adds to."""
    return (leaf for node in walk(starts) if (leaf := _torch.leaf_of(node)) is not None)
