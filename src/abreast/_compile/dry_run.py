"""Records one call as a `Program`, and leaves everything as it was."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from abreast import _torch
from abreast._autograd import graph as autograd_graph
from abreast._compile import gradients, graphs
from abreast._compile.backward_code import only_plain_backward_code
from abreast._compile.branches import condition_at
from abreast._compile.gradients import Backward, DifferentiableProgram
from abreast._compile.guards import Guards
from abreast._compile.obstacles import Obstacle
from abreast._compile.program import Given, Program
from abreast._compile.recorder import Recorder
from abreast._compile.results import Result
from abreast._compile.undo import Undo
from abreast._stacked import absence


class DryRun:
    """`given` must have no tensor with a graph among its arguments, or the recorded backward pass would go on into it.

    `used` are the positions of the results that the caller's backward pass is expected to start from, if that is known.
    `outcomes` are those of the branches that the function was seen to take.
    """

    def __init__(
        self, guards: Guards, given: Given, code: CodeType | None, used: list[int] | None, outcomes: list[bool]
    ) -> None:
        self._guards, self._given, self._used, self._outcomes = guards, given, used, outcomes
        self._undo = Undo(given.leaves, {tensor.device for tensor in given.tensors})
        self.recorder = Recorder(given.tensors, self._undo, code, outcomes)
        self._tracked: list[int] = []

    def record(self, head: Callable[[], Any]) -> Program:
        """Raises an `Obstacle` if `head` cannot be replayed."""
        recorder, given = self.recorder, self._given
        versions = list(map(_torch.version, given.tensors))
        untracked = [i for i, leaf in enumerate(given.leaves) if not leaf.requires_grad]
        with self._undo, self._guards.undoing_a_failure():
            recorded = recorder.record(lambda: self._outputs(head()) + recorder.conditions)
            uncounted = {i for i in recorder.written if _torch.version(given.tensors[i]) == versions[i]}
            program = (DifferentiableProgram if self._tracked else Program)(recorder, self._guards, given)
            program.note_outputs(self._result, self._first, given, recorder.positions)
            program.marked = [i for i in untracked if given.leaves[i].requires_grad]
        if change := self._guards.change(rebinding=False):
            raise Obstacle(f"it changes {change.place.name}", "effect", change.place.where)
        for node in reversed(recorded.graph.nodes):  # Such a view would have the backward pass save a tensor in vain.
            if node.op == "call_function" and not node.users and graphs.is_view(node):
                recorded.graph.erase_node(node)
        nodes: list[Node] = list(recorded.graph.nodes)
        outputs: list[Node] = list(cast(Any, nodes[-1].args[0]))
        held = {node: operator.attrgetter(str(node.target))(recorded) for node in nodes if node.op == "get_attr"}
        position_of = {node: recorder.positions[id(tensor)] for node, tensor in held.items()}.__getitem__
        for name in {str(node.target) for node in held}:  # A graph is a cycle, which would keep the batch for long.
            delattr(recorded, name)
        count, end = len(self._first), len(outputs) - len(self._outcomes)
        program.conditions = [condition_at(*x, position_of) for x in zip(outputs[end:], self._outcomes, strict=True)]
        del outputs[end:]
        if isinstance(program, DifferentiableProgram):
            middle = nodes.index(outputs[count])
            second, sources = graphs.extract(nodes[middle + 1 :], outputs[count + 1 :], position_of)
            nodes, outputs = nodes[:middle], outputs[:count] + [x for x in sources if isinstance(x, Node)]
            program.backward = self._backward(second, sources, outputs)
        first, inputs = graphs.extract(nodes, outputs, position_of)
        program.take(first, inputs, recorder.pool, given, uncounted)  # type: ignore[arg-type]
        return program

    def _outputs(self, value: Any) -> list[Tensor]:
        """The tensors of the result and the new gradients. If the caller can differentiate, a mark and those follow."""
        given, recorder = self._given, self.recorder
        self._result = Result(value, given.arguments.values, self._guards.objects)
        made = [*self._result.tensors, *(leaf.grad for leaf in given.leaves if leaf.grad is not None)]
        self._first = list({id(x): x for x in made if id(x) not in recorder.positions}.values())
        tensors = self._result.tensors
        self._tracked = [i for i, x in enumerate(tensors) if x.grad_fn and not gradients.is_spent(x)]
        if any(x.requires_grad and (x.is_leaf or not any(x is y for y in tensors)) for x in self._first):
            raise Obstacle("it makes a leaf or a gradient that requires a gradient itself, and keeps or returns it")
        return self._first + (self._differentiate(tensors) if self._tracked else [])

    def _differentiate(self, tensors: list[Tensor]) -> list[Tensor]:
        recorder, tracked = self.recorder, [tensors[position] for position in self._tracked]
        leaves = list(autograd_graph.leaves(x.grad_fn for x in tracked))
        targets = [leaf for leaf in leaves if id(leaf) in recorder.positions]
        if not set(_torch.storage_ids(tracked)).isdisjoint(_torch.storage_ids(recorder.pool)):
            raise Obstacle("it returns a view of a weight or of an argument, with a gradient")
        if len(set(_torch.storage_ids(tracked))) < len(tracked):
            raise Obstacle("it returns two views of one tensor, with gradients")
        if not targets or any(map(_torch.has_hooks, targets)):
            raise Obstacle("its results lead to a gradient hook, to a subset of members, or to no weight or argument")
        self._upstream = gradients.upstream_among(dict(zip(self._tracked, tracked, strict=True)))
        self._used = self._used or [i for i in self._tracked if not any(i in x for x in self._upstream.values())]
        roots, generator = [tensors[position] for position in self._used], torch.Generator().manual_seed(0)
        with _torch.no_dispatch_modes(), _torch.no_interception():
            noise = [torch.randn(x.shape, generator=generator, device="cpu") for x in roots]
            self._seeds = [torch.empty_like(x).copy_(values) for x, values in zip(roots, noise, strict=True)]
        self._first_seed = len(recorder.pool)
        for seed in self._seeds:
            recorder.add(seed)
        mark = torch.empty(0, device="cpu")
        recorder.begin_gradients()
        with _torch.no_autocast(), only_plain_backward_code(self._guards.codes):
            found = torch.autograd.grad(roots, targets, self._seeds, allow_unused=True)
        if any(absence.recorded_members(leaf) is not None for leaf in targets):
            raise Obstacle("the caller differentiates a subset of the members")
        self._targets = [recorder.positions[id(leaf)] for leaf in targets]
        self._grads = {position: grad for position, grad in zip(self._targets, found, strict=True) if grad is not None}
        return [mark, *self._grads.values()]

    def _backward(self, graph: GraphModule, inputs: Sequence[int | Node], outputs: list[Node]) -> Backward:
        recorder, first_seed = self.recorder, self._first_seed
        saved = {node: position for position, node in enumerate(outputs)}
        arguments = {recorder.positions[id(x)] for x in self._given.arguments.tensors}

        def source(x: int | Node) -> int:
            if isinstance(x, Node):
                return saved[x]
            is_seed = first_seed <= x < first_seed + len(self._seeds)
            return len(outputs) + (len(recorder.pool) + x - first_seed if is_seed else x)

        return Backward(
            graph,
            self._tracked,
            self._used or [],
            self._upstream,
            list(map(source, inputs)),
            self._targets,
            list(self._grads),
            self._seeds,
            list(self._grads.values()),
            sorted(recorder.written - recorder.statistics),
            [at for at in arguments if at >= len(self._guards.tensors) and at not in recorder.written],
            recorder.draws,
        )
