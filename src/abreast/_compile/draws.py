"""Takes random draws out of a graph for Inductor, which would change their order and their layout, and so the values.

A draw that needs only a layout, as dropout's does, is made by torch's own kernel before the graph runs.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from abreast import _torch
from abreast._compile.graphs import is_draw
from abreast._compile.operators import name_of

Draw = Callable[[], Tensor]
_aten = torch.ops.aten
_FILLING = "bernoulli_ normal_ uniform_ exponential_ random_ cauchy_ geometric_ log_normal_".split()
_MAKING = "rand randn randint randperm rand_like randn_like randint_like".split()


def _reads_no_values(node: Node) -> bool:
    if node.target is _aten.native_dropout.default:
        return node.args[2] is not False and node.args[1] not in (0, 1)
    is_known = name_of(node.target) in (*_FILLING, *_MAKING) or node.target is _aten.bernoulli.p
    return is_known and not any(isinstance(x, Node) for x in (*node.args[1:], *node.kwargs.values()))


class _Layouts(Interpreter):
    """Notes how to make a tensor like the result of each node."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self.like: dict[Node, Draw] = {}

    def run_node(self, node: Node) -> Any:
        if isinstance(x := super().run_node(node), Tensor):
            self.like[node] = partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return x


def _draw(func: Any, like: Draw | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    result = func(*args, **kwargs) if like is None else func(like(), *args[1:], **kwargs)
    return result[1] if func is _aten.native_dropout.default else result


def taken_out(graph: GraphModule, inputs: Sequence[Tensor]) -> tuple[GraphModule, list[Draw]]:
    """A graph that takes the results of the draws after its `inputs`. Those that follow any other draw stay inside."""
    if not any(map(is_draw, graph.graph.nodes)):
        return graph, []
    graph, found = GraphModule(torch.nn.Module(), copy.deepcopy(graph.graph)), list[Draw]()
    _torch.trace_graph((layouts := _Layouts(graph)).run, inputs)
    nodes, like = graph.graph, layouts.like
    first = next(node for node in nodes.nodes if node.op != "placeholder")
    with nodes.inserting_before(first):
        mark = nodes.placeholder("unused")
    for node in list(filter(is_draw, nodes.nodes)):
        if not _reads_no_values(node):
            break
        operand = next(iter(node.all_input_nodes), None)
        constants = [None if x is operand else x for x in node.args]
        found.append(partial(_draw, node.target, None if operand is None else like[operand], constants, node.kwargs))
        with nodes.inserting_before(mark):
            _use(node, nodes.placeholder(f"drawn_{len(found)}"))
    nodes.erase_node(mark)
    graph.recompile()
    return graph, found


def _use(node: Node, drawn: Node) -> None:
    """Have `node` give what it would if it had drawn these values."""
    args: Any = node.args
    node.kwargs = {}
    if node.target is _aten.native_dropout.default:
        node.target, node.args = _aten.mul.Tensor, (args[0], drawn)
        for item in list(node.users):  # They take the result and the mask from a pair.
            is_mask = item.args[1] == 1
            item.target = _aten.clone.default if is_mask else _aten.mul.Tensor
            item.args = (drawn,) if is_mask else (node, 1 / (1 - args[1]))
    elif name_of(node.target) in _FILLING:
        node.target, node.args = _aten.copy_.default, (args[0], drawn)
    else:
        node.target, node.args = _aten.clone.default, (drawn,)
