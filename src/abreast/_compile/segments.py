"""Cuts the graph of a data-parallel step where its slots meet, so that the work that they all do is compiled once.

phase 0   whole     scatter the batch
phase 1   slots     forward, on each piece: the same graph for all
phase 2   whole     the loss, or BatchNorm's statistics
phase 3   slots     backward, on each piece
phase 4   whole     sum the gradients, and step
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from abreast import _torch
from abreast._compile import graphs
from abreast._ops.op import Op

_aten = torch.ops.aten
_WHOLE = -1
_SUMS = (_aten.add.Tensor, _aten.add_.Tensor)
# The views by which a slot gets its own part of a whole tensor. They differ between slots.
_PARTS = (operator.getitem, _aten.select.int, _aten.slice.Tensor)


class Segment(NamedTuple):
    """`graph` takes the values of `inputs` and gives those of `outputs`, which are nodes of the uncut graph."""

    graph: GraphModule
    inputs: list[Any]
    outputs: list[Node]


def cut(graph: GraphModule, owners: Sequence[int]) -> list[Segment]:
    """In the order in which they run. `owners` are equal for inputs that share memory."""
    nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
    slots = _slots(nodes)
    earlier = _earlier(nodes, dict(zip(graph.graph.find_nodes(op="placeholder"), owners, strict=True)))
    members: dict[tuple[int, int], list[Node]] = defaultdict(list)
    phases: dict[Node, int] = {}
    for node in nodes:
        phase = max((phases[x] + (slots[x] != slots[node]) for x in earlier[node] if x in phases), default=0)
        phases[node] = phase + (phase % 2 == (slots[node] == _WHOLE))
        members[phases[node], slots[node]].append(node)

    def retakes(node: Node) -> bool:
        return graphs.is_view(node) and not (slots[node] == _WHOLE and _is_part(node))

    # The last segment is made first, since its inputs tell what the earlier ones must give.
    needed, segments = set[Any](graph.graph.output_node().all_input_nodes), []
    for key in sorted(members, reverse=True):
        outputs = [node for node in members[key] if node in needed]
        segments.append(Segment(*graphs.extract(members[key], outputs, retakes=retakes), outputs))
        needed.update(segments[-1].inputs)
    return segments[::-1]


def joined(graph: GraphModule, segments: Sequence[Segment], runners: Sequence[Any]) -> Callable[..., Sequence[Tensor]]:
    """Stands for `graph`, and calls a runner for each of its segments. A tensor is freed after its last use."""
    whole = Graph()
    table = whole.placeholder("runners")
    values = {node: whole.placeholder(node.name) for node in graph.graph.find_nodes(op="placeholder")}
    for position, segment in enumerate(segments):
        runner = whole.call_function(operator.getitem, (table, position))
        call = whole.call_method("__call__", (runner, *map(values.__getitem__, segment.inputs)))
        values |= {node: whole.call_function(operator.getitem, (call, at)) for at, node in enumerate(segment.outputs)}
    whole.output(torch.fx.map_arg(graph.graph.output_node().args[0], values.__getitem__))
    return partial(GraphModule(torch.nn.Module(), whole).forward, runners)


def _is_part(node: Node) -> bool:
    return graphs.is_view(node) and node.target in _PARTS


def _on_stand_ins(node: Node) -> tuple[Op, dict[int, Node]]:
    """The node's operation on meaningless tensors, and by the id of each the node that it stands for."""
    tensors = {x: torch.empty(0, device="meta") for x in node.all_input_nodes}
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), tensors.__getitem__)
    return Op(cast(Any, node.target), args, dict(kwargs)), {id(tensor): x for x, tensor in tensors.items()}


def _slots(nodes: list[Node]) -> dict[Node, int]:
    """Whose work each node is. The pieces of split tensors are labelled, and the rest follows from them."""
    slots: dict[Node, int] = {}
    sums: set[Node] = set()
    for node in nodes:
        found = {slots.get(x, _WHOLE) for x in node.all_input_nodes} - {_WHOLE}
        # Autograd adds each slot's gradient to the sum of the others' so far.
        if node.target in _SUMS and (len(found) > 1 or not sums.isdisjoint(node.all_input_nodes)):
            sums.add(node)
        own = found.pop() if len(found) == 1 and node not in sums else _WHOLE
        slots[node] = own if _is_part(node) else node.meta.get(_torch.LABEL, own)
    for node in reversed(nodes):  # What one slot alone uses is its own work too, as is a weight's transpose.
        users = {slots.get(user, _WHOLE) for user in node.users}
        is_fixed = node in sums or _is_part(node) or graphs.is_draw(node) or node.target is operator.getitem
        if slots[node] == _WHOLE and len(users) == 1 and not is_fixed:
            slots[node] = users.pop()
    for node in nodes:
        if node.target is operator.getitem:  # A tuple cannot pass between segments.
            slots[node] = slots[cast(Node, node.args[0])]
    return slots


def _earlier(nodes: list[Node], owners: dict[Node, int]) -> dict[Node, list[Node]]:
    """What each node must follow: its inputs, the last write to their memory, and if it writes, the reads since."""
    memory: dict[Node, Any] = dict(owners)
    last_write: dict[Any, Node] = {}
    reads: dict[Any, list[Node]] = defaultdict(list)
    earlier = {}
    for node in nodes:
        op, sources = _on_stand_ins(node)
        written = [] if node.target is operator.getitem else [memory[sources[id(x)]] for x in op.written()]
        is_alias = graphs.is_view(node) or node.target is _aten._unsafe_view.default
        memory[node] = memory[cast(Node, node.args[0])] if is_alias else node
        if written and not _torch.makes_new_tensors(node.target):
            memory[node] = written[0]
        written += ["generator"] * graphs.is_draw(node)
        read = [] if is_alias else [memory[x] for x in node.all_input_nodes]
        earlier[node] = node.all_input_nodes + [last_write[each] for each in (*read, *written) if each in last_write]
        for each in read:
            reads[each].append(node)
        for each in written:
            earlier[node] += [reader for reader in reads.pop(each, ()) if reader is not node]
            last_write[each] = node
    return earlier
