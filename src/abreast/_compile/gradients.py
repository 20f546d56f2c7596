"""A program whose results the caller differentiates. Its backward pass is recorded too, as a second graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from abreast import _torch
from abreast._autograd import graph
from abreast._compile.backends import Runner
from abreast._compile.program import Given, Program, Rerun
from abreast._compile.undo import Undo
from abreast._devices import CPU
from abreast._state.seeds import drawing_from, generators_of


def last_among(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of those from which no other was computed: the loss, and not the logits beside it."""
    upstream = set(graph.walk(parent for x in tensors if x.grad_fn for parent in graph.parents(x.grad_fn)))
    return [position for position, x in enumerate(tensors) if x.grad_fn is not None and x.grad_fn not in upstream]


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
    #: For each input, its position among the first graph's outputs, then the pool, then the seeds.
    sources: list[int]
    #: Positions in the pool: of all tensors that the results depend on, and of those that the graph gives gradients of.
    targets: list[int]
    reached: list[int]
    #: What the dry run started from, and what it got.
    seeds: list[Tensor]
    expected: list[Tensor]
    #: Positions in the pool of what the function writes and may also read.
    state: list[int]
    draws: bool
    run: Runner = field(init=False)
    #: Set to the `used` that a backward pass has needed, if that was another.
    wanted: list[int] | None = None


class DifferentiableProgram(Program):
    backward: Backward

    def use(self, backend: Callable[[GraphModule], Runner]) -> None:
        self.run, self.backward.run = backend(self.graph), backend(self.backward.graph)

    def trusted(self) -> Program:
        self.backward.expected = []
        return self

    def __call__(self, given: Given, pool: list[Tensor], rerun: Rerun) -> Any:
        sources: list[Tensor] = []
        targets = [pool[position] for position in self.backward.targets]
        tracked = _Replay.apply(_Call(self, pool, sources, rerun), *targets)
        for position, tensor in zip(self.backward.tracked, tracked, strict=True):
            sources[self.results[position]] = tensor
        return self.finish(given, sources)


@dataclass
class _Call:
    """Autograd does not look inside. `sources` is filled with the graph's outputs and the pool."""

    program: DifferentiableProgram
    pool: list[Tensor]
    sources: list[Tensor]
    rerun: Rerun


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *targets: Tensor) -> tuple[Tensor, ...]:
        program, pool, backward = call.program, call.pool, call.program.backward
        ctx.set_materialize_grads(False)
        ctx.program, ctx.rerun, ctx.pool = program, call.rerun, pool
        ctx.state = [pool[position].clone() for position in backward.state]
        ctx.generators = generators_of({CPU, *program.devices} if backward.draws else ())
        call.sources += [*program.outputs_for(pool), *pool]
        known = [*call.sources[: -len(pool) or None], *program.uncounting(pool)]
        ctx.save_for_backward(*(known[source] for source in backward.sources if source < len(known)))
        ctx.first_seed = len(known)
        # A view that a Function returns could not be written to.
        return tuple(call.sources[program.results[position]].detach() for position in backward.tracked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        backward, saved = ctx.program.backward, iter(ctx.saved_tensors)
        given = {position: grad for position, grad in zip(backward.tracked, grads, strict=True) if grad is not None}
        if not given:
            return (None,) * (1 + len(backward.targets))
        if list(given) != backward.used or torch.is_grad_enabled() or _torch.in_func_transform():
            backward.wanted = [] if torch.is_grad_enabled() else list(given)
            return None, *_eager_gradients(ctx, given)
        seeds = [_laid_out(given[position], like) for position, like in zip(backward.used, backward.seeds, strict=True)]
        inputs = [next(saved) if at < ctx.first_seed else seeds[at - ctx.first_seed] for at in backward.sources]
        with _torch.no_autocast():
            found = dict(zip(backward.reached, backward.run(*inputs), strict=True))
        return None, *map(found.get, backward.targets)


def _laid_out(grad: Tensor, like: Tensor) -> Tensor:
    if grad.stride() == like.stride():
        return grad
    return torch.empty_strided(like.shape, like.stride(), dtype=grad.dtype, device=grad.device).copy_(grad)


def _eager_gradients(ctx: Any, given: dict[int, Tensor]) -> Sequence[Tensor | None]:
    """For a pass that was not recorded, as with `create_graph`: run the function again, as a checkpoint does."""
    program, pool, backward = ctx.program, ctx.pool, ctx.program.backward
    is_differentiated, undo = torch.is_grad_enabled(), Undo([], [])
    for position in program.written:
        undo.guard(pool[position])
    with undo, torch.enable_grad():
        for position, values in zip(backward.state, ctx.state, strict=True):
            pool[position].data.copy_(values)
        views = {id(x): x.view_as(x) for x in (pool[position] for position in backward.targets) if x.grad_fn}
        with drawing_from(ctx.generators):
            results = ctx.rerun(views)
        # An argument may itself come from the same weights. The caller's pass follows that way, so this one must not.
        stops = [view.grad_fn.register_prehook(lambda grads: (None,)) for view in views.values()]
        targets = [views.get(id(pool[position]), pool[position]) for position in backward.targets]
        try:
            outputs, seeds = [results[position] for position in given], list(given.values())
            return torch.autograd.grad(outputs, targets, seeds, True, is_differentiated, allow_unused=True)
        finally:
            for stop in stops:
                stop.remove()
