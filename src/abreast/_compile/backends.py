"""The ways to run a recorded graph: compiled by Inductor, or operator by operator."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from abreast import _torch
from abreast._compile import draws, graphs, lowerings, ranges, segments
from abreast._compile.guards import sharing_of
from abreast._compile.obstacles import Obstacle
from abreast._devices import CPU
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._state import seeds

#: Takes a graph's inputs, and gives its outputs.
Runner = Callable[..., Sequence[Tensor]]

#: How many different graphs one function may have compiled.
MOST_GRAPHS = 16
#: In operators. A smaller graph is compiled whole. A smaller segment is replayed, as each compilation takes seconds.
LARGE_GRAPH, SMALL_SEGMENT = 600, 100
# In seconds.
_PATIENCE = 5.0
_INDUCTOR_DEVICES = frozenset({"cpu", "cuda", "xpu"})


@contextmanager
def at_work(task: str) -> Iterator[None]:
    """If the block takes long, say so."""
    timer = threading.Timer(_PATIENCE, logging.getLogger("abreast").warning, [f"abreast is {task}. Please wait."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def replayed(graph: GraphModule) -> Runner:
    """Runs the very kernels that the recording did."""

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        try:
            with torch.no_grad():
                return graph.forward(*inputs)
        except BaseException:
            seeds.end_all_draws()
            raise

    return run


def seeds_its_draws(graph: GraphModule) -> bool:
    """Whether it seeds devices from the CPU. A compiler would reorder that, and a CUDA graph would not repeat it."""
    return bool(graph.graph.find_nodes(op="call_function", target=seeds.BEGIN_DRAWS))


def can_compile(devices: set[torch.device]) -> bool:
    """Whether Inductor serves these devices here."""
    if not (kinds := {device.type for device in devices}) <= _INDUCTOR_DEVICES:
        return False
    if "cpu" in kinds and not _torch.has_cpp_compiler():
        warn_once(
            "abreast.compile found no C++ compiler, so it replays the recorded operators one by one, which is slower "
            "than compiled code. Install g++ or clang++, or set CXX."
        )
        return False
    return True


class _Rewriter(Interpreter):
    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self._checks = ranges.Checks()

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return lowerings.run(self._checks.before(Op(target, args, dict(kwargs))))


def _for_inductor(graph: GraphModule, inputs: Sequence[Tensor]) -> GraphModule:
    if not any(lowerings.covers(node.target) or ranges.covers(node.target) for node in graph.graph.nodes):
        return graph
    return _torch.trace_graph(_Rewriter(graph).run, inputs)


def _key_of(graph: GraphModule, inputs: Sequence[Tensor]) -> Any:
    owners = [owner for owner, _ in sharing_of(list(inputs))]
    return graph.code, *owners, *((x.shape, x.stride(), x.dtype, x.device) for x in inputs), torch.get_num_threads()


def _lazy(make: Callable[[Sequence[Tensor]], Runner]) -> Runner:
    found: list[Runner] = []

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        if not found:
            found.append(make(inputs))
        return found[0](*inputs)

    return run


class Compiler:
    """Compiles the graphs of the function `name`. One that is recorded again, as after loading state, is kept."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._compiled: dict[Any, Runner] = {}

    def runner(self, graph: GraphModule) -> Runner:
        """It compiles at its first call, when it has the inputs."""
        return _lazy(partial(self.compile, graph))

    def compile(self, graph: GraphModule, inputs: Sequence[Tensor]) -> Runner:
        if (key := _key_of(graph, inputs)) not in self._compiled:
            if len(self._compiled) >= MOST_GRAPHS:
                raise Obstacle(f"it has been compiled for {MOST_GRAPHS} other cases, which is the limit", "changing")
            self._compiled[key] = self._in_segments(graph, inputs) or self._by_inductor(graph, inputs)
        return self._compiled[key]

    def _in_segments(self, graph: GraphModule, inputs: Sequence[Tensor]) -> Runner | None:
        """None unless it is a large graph in which several slots do the same work."""
        if (size := graphs.size_of(graph)) < LARGE_GRAPH or not any(_torch.LABEL in x.meta for x in graph.graph.nodes):
            return None
        parts = segments.cut(graph, [owner for owner, _ in sharing_of(list(inputs))])
        if 3 * sum({each.graph.code: graphs.size_of(each.graph) for each in parts}.values()) > 2 * size:
            return None
        compiled: dict[Any, Runner] = {}

        def compile_once(segment: GraphModule, given: Sequence[Tensor]) -> Runner:
            if (key := _key_of(segment, given)) not in compiled:
                compiled[key] = self._by_inductor(segment, given)
            return compiled[key]

        def runner(segment: GraphModule) -> Runner:
            return (
                _lazy(partial(compile_once, segment)) if graphs.size_of(segment) >= SMALL_SEGMENT else replayed(segment)
            )

        return segments.joined(graph, parts, [runner(each.graph) for each in parts])

    def _by_inductor(self, graph: GraphModule, inputs: Sequence[Tensor]) -> Runner:
        options = {
            "fallback_random": True,  # Then the draws are the very ones of the eager step.
            "size_asserts": False,  # The guards have checked the inputs.
            "cpp_wrapper": all(x.is_cpu for x in inputs),  # On a GPU, a CUDA graph takes its place.
        }
        task = f"compiling {self._name}, a graph of {graphs.size_of(graph):,} operators"
        with at_work(task), torch.no_grad(), _torch.no_autocast():
            inputs = [x.detach() for x in inputs]
            graph, found = draws.taken_out(graph, inputs)
            with seeds.drawing_from(seeds.generators_of({CPU, *(x.device for x in inputs)})):
                inputs += [draw() for draw in found]
            run = _torch.compile_graph(_for_inductor(graph, inputs), inputs, **options)
        return (lambda *inputs: run(*inputs, *[draw() for draw in found])) if found else run
