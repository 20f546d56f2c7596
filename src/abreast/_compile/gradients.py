"""A program whose results the caller differentiates. Its backward pass is recorded too, as a second graph."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from abreast import _torch
from abreast._autograd import graph
from abreast._autograd.parts import PART_OF, original_of
from abreast._compile.backends import Runner
from abreast._compile.program import Given, Program, Rerun
from abreast._compile.reruns import Call


def upstream_among(tensors: dict[int, Tensor]) -> dict[int, list[int]]:
    """For each that was computed from others, as the loss is from the logits, the keys of those. They come first."""
    marks = {key: original_of(x) or graph.edges_of([x])[0] for key, x in tensors.items()}
    found = {}
    for key, x in tensors.items():
        nodes = list(graph.walk([x.grad_fn]))
        met = {edge for node in nodes for edge in graph.inputs(node).values()}
        met.update(original for node in nodes for original in node.metadata.get(PART_OF, ()))
        found[key] = [other for other, mark in marks.items() if other != key and mark in met]
    found = {key: [x for x in others if x < key or key not in found[x]] for key, others in found.items()}
    return {key: found[key] for key in TopologicalSorter(found).static_order() if found[key]}


def is_spent(tensor: Tensor) -> bool:
    """Whether a backward pass from `tensor` would raise, as one has freed its graph or a step has changed a weight."""
    for node in graph.walk([tensor.grad_fn]):
        try:
            with _torch.no_dispatch_modes():
                _torch.read_saved_tensors(node)
        except RuntimeError:
            return True
    return False


@dataclass
class Backward:
    """The second graph. Its inputs are the first one's `saved` outputs, tensors of the pool, and the `seeds`."""

    graph: GraphModule
    #: Positions among the result's tensors: of all that have a graph, and of those that the recording started from.
    tracked: list[int]
    used: list[int]
    #: See `upstream_among`.
    upstream: dict[int, list[int]]
    #: For each input, its position among the first graph's outputs, then the pool, then the seeds.
    sources: list[int]
    #: Positions in the pool: of all tensors that the results depend on, and of those that the graph gives gradients of.
    targets: list[int]
    reached: list[int]
    #: What the dry run started from, and what it got.
    seeds: list[Tensor]
    expected: list[Tensor]
    #: Positions in the pool of what the function writes and may also read, and of the arguments that it only reads.
    state: list[int]
    arguments: list[int]
    draws: bool
    run: Runner = field(init=False)
    #: Set to the `used` that a backward pass has needed, if that was another, or to how it was unlike any recording.
    wanted: list[int] | str | None = None
    #: Whether one has been the recorded one.
    is_confirmed: bool = False


class DifferentiableProgram(Program):
    backward: Backward

    def use(self, backend: Callable[[GraphModule], Runner]) -> None:
        self.run, self.backward.run = backend(self.graph), backend(self.backward.graph)

    def trusted(self) -> Program:
        self.backward.expected, self.backward.is_confirmed = [], False
        return self

    def __call__(self, given: Given, pool: list[Tensor], rerun: Rerun) -> Any:
        backward, sources = self.backward, list[Tensor]()
        self.begin(given)
        # The first backward pass may well be another than was recorded, and the caller may write to an argument first.
        copied = [] if backward.is_confirmed else [pool[position] for position in backward.arguments]
        call = Call(self, pool, rerun, backward.state, copied, backward.draws)
        targets = [pool[position] for position in backward.targets]
        results = dict(zip(backward.tracked, _Replay.apply((self, call, sources), *targets), strict=True))
        for position, earlier in backward.upstream.items():
            _torch.reroute_backward(_noting_inputs)
            link = backward, call, position
            results[position] = _Link.apply(link, results[position], *map(results.get, earlier), *targets)
        for position, tensor in results.items():
            sources[self.results[position]] = tensor
        return self.finish(given, sources)


class _Replay(torch.autograd.Function):
    """Autograd does not look inside the first argument. Its list is filled with the graph's outputs and the pool."""

    @staticmethod
    def forward(ctx: Any, context: tuple[DifferentiableProgram, Call, list[Tensor]], *targets: Tensor) -> Any:
        program, call, sources = context
        pool, backward = call.pool, program.backward
        ctx.set_materialize_grads(False)
        ctx.recorded, ctx.call, ctx.is_freed = backward, call, False
        sources += [*program.outputs_for(pool), *pool]
        known = [*sources[: -len(pool) or None], *program.uncounting(pool)]
        ctx.save_for_backward(*(known[source] for source in backward.sources if source < len(known)))
        ctx.first_seed = len(known)
        # A view that a Function returns could not be written to.
        return tuple(sources[program.results[position]].detach() for position in backward.tracked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        backward = ctx.recorded
        given = {position: grad for position, grad in zip(backward.tracked, grads, strict=True) if grad is not None}
        is_later, ctx.is_freed = ctx.is_freed, ctx.is_freed or not _torch.keeps_graph()
        if not given:
            return (None,) * (1 + len(backward.targets))
        if is_later or list(given) != backward.used or torch.is_grad_enabled() or _torch.in_func_transform():
            # Results that share no part of their graph, as an actor's and a critic's, may each have a pass.
            how = "with create_graph=True" if torch.is_grad_enabled() else "in several passes" if is_later else None
            backward.wanted = how or (backward.wanted if isinstance(backward.wanted, str) else list(given))
            return None, *ctx.call.gradients(given, backward.targets)
        saved, seeds = iter(ctx.saved_tensors), list(map(_laid_out, given.values(), backward.seeds))
        inputs = [next(saved) if at < ctx.first_seed else seeds[at - ctx.first_seed] for at in backward.sources]
        with _torch.no_autocast():
            found = dict(zip(backward.reached, backward.run(*inputs), strict=True))
        backward.is_confirmed = True
        if ctx.is_freed:
            ctx.call.release()
        return None, *map(found.get, backward.targets)


class _Link(torch.autograd.Function):
    """Has a result depend on the results that it was computed from, as the loss does on the logits beside it.

    The recorded pass goes from a result straight to the weights. That will do unless someone asks for the gradient of
    one of those others, by a hook, `retain_grad` or `inputs`.
    """

    @staticmethod
    def forward(ctx: Any, link: tuple[Backward, Call, int], result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.link, earlier = link, inputs[: len(link[0].upstream[link[2]])]
        for x in earlier:  # A hook outlives its tensor, so the table is kept.
            if _torch.hook_table(x) is None:
                _torch.set_hook_table(x, OrderedDict())
                _torch.attach_hook_table(x)
        ctx.earlier = [(weakref.ref(x), _torch.hook_table(x)) for x in earlier]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        backward, call, position = ctx.link
        if grad is None or not any(hooks or _is_asked_for(x()) for x, hooks in ctx.earlier):
            return None, grad, *[None] * (len(ctx.earlier) + len(backward.targets))
        backward.wanted = "and asks for the gradient of one that another was computed from"
        return None, None, *call.gradients({position: grad}, backward.targets, backward.upstream[position])


#: The `inputs` of the backward passes that are running.
_inputs: dict[int, Sequence[Any]] = {}


def _noting_inputs(run: Callable[..., Any], request: _torch.Backward) -> Any:
    try:
        _inputs[id(request)] = request.inputs
        return run(request)
    finally:
        _inputs.pop(id(request), None)


def _is_asked_for(x: Tensor | None) -> bool:
    """An input that is a GradientEdge may be anyone's."""
    is_input = any(each is x or not isinstance(each, Tensor) for each in chain(*_inputs.values()))
    return is_input or (x is not None and x.retains_grad)


def _laid_out(grad: Tensor, like: Tensor) -> Tensor:
    if grad.stride() == like.stride():
        return grad
    return torch.empty_strided(like.shape, like.stride(), dtype=grad.dtype, device=grad.device).copy_(grad)
