"""Cuts graphs that take all their tensors as inputs out of a recorded one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from abreast import _torch
from abreast._compile.operators import draws
from abreast._ops.op import Op, updates_statistics

_aten = torch.ops.aten
_FACTORIES = {
    _aten.empty_like.default: _aten.empty_strided.default,  # As for a dropout mask.
    _aten.new_ones.default: _aten.ones.default,
    _aten.new_zeros.default: _aten.zeros.default,
}


def without_example(op: Op) -> Op:
    """A factory that takes only the kind of a tensor, without that tensor. It need then not wait for it."""
    if op.func not in _FACTORIES:
        return op
    with _torch.no_dispatch():
        like = op.run()
    sizes = op.args[1:] or (like.shape, like.stride())
    return op.like(_FACTORIES[op.func], sizes, {"dtype": like.dtype, "device": like.device})


def is_view(node: Node) -> bool:
    target = node.args[0].target if node.target is operator.getitem else node.target  # type: ignore[union-attr]
    return getattr(target, "is_view", False)


def is_draw(node: Node) -> bool:
    func: Any = node.target
    return _torch.is_dispatcher_op(func) and draws(Op(func, node.args, dict(node.kwargs)))


def size_of(graph: GraphModule) -> int:
    """How many of its operators compute something."""
    return sum(
        x.op == "call_function" and x.target is not operator.getitem and not is_view(x) for x in graph.graph.nodes
    )


def _must_run(node: Node) -> bool:
    """Whether a node does more than give its result."""
    func: Any = node.target
    if node.op != "call_function" or func is operator.getitem:
        return node.op != "call_function"
    is_check, is_random = not _torch.schemas_of(func)[0].returns, torch.Tag.nondeterministic_seeded in func.tags
    return is_check or func.namespace != "aten" or updates_statistics(func) or is_random or node.is_impure()


def extract(
    nodes: Iterable[Node],
    outputs: Sequence[Node],
    position_of: Callable[[Node], Any] = lambda node: node,
    retakes: Callable[[Node], bool] = is_view,
) -> tuple[GraphModule, list[int | Node]]:
    """A graph of `nodes`, and what each of its inputs is: a position in the pool, or one of the other nodes.

    A view of another node is taken again if it `retakes` that, so that no two inputs are one memory.
    """
    graph, copies, inputs = Graph(), dict[Any, Node](), list[int | Node]()
    first = graph.placeholder("unused")

    def copy_of(node: Node) -> Node:
        key = position_of(node) if node.op == "get_attr" else node
        if key not in copies and key is node and retakes(node):
            add(node)
        elif key not in copies:
            with graph.inserting_before(first):
                copies[key] = graph.placeholder(f"input_{len(inputs)}")
            inputs.append(key)
        return copies[key]

    def add(node: Node) -> None:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copy_of)
        target: Any = _aten.clone.default if node.target is _aten.lift_fresh_copy.default else node.target
        copies[node] = graph.call_function(target, args, kwargs)
        if _torch.LABEL in node.meta:
            copies[node].meta[_torch.LABEL] = node.meta[_torch.LABEL]

    for node in nodes:
        if node.op == "call_function":
            add(node)
    graph.output(tuple(map(copy_of, outputs)))
    graph.erase_node(first)
    graph.eliminate_dead_code(_must_run)
    unused = [key for key in inputs if not copies[key].users]  # A backward pass must not save what it does not read.
    for key in unused:
        graph.erase_node(copies.pop(key))
    return GraphModule(torch.nn.Module(), graph), [key for key in inputs if key in copies]
