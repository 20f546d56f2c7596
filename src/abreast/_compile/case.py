"""`Case`: one state of the program and one kind of arguments, and how the function runs in it."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor

from abreast import _torch
from abreast._compile import backends, cuda_graphs
from abreast._compile.arguments import Arguments, Signature
from abreast._compile.backends import Compiler
from abreast._compile.bytecode import Tail, run_head
from abreast._compile.dry_run import DryRun
from abreast._compile.gradients import DifferentiableProgram
from abreast._compile.guards import Guards
from abreast._compile.observer import Point
from abreast._compile.obstacles import Obstacle
from abreast._compile.program import Given, Program
from abreast._compile.reruns import changed_since_the_call
from abreast._compile.results import Result
from abreast._compile.trial import Trial
from abreast._explain.report import warn_once
from abreast._state.tree import map_tree

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_WAYS = {"capture": "captured CUDA graph", "compile": "compiled graph", "replay": "recorded graph"}


class Case:
    """The function has been seen to run from these `guards` and `arguments`, of which it does not read the `unused`.

    It runs eagerly until `prepare` has set `program`. If `cut` has an obstacle and no `tail`, it always does.
    """

    def __init__(
        self, function: Any, guards: Guards, arguments: Arguments, unused: Container[Any], on_death: Callable[..., None]
    ) -> None:
        self._function, self.guards, self.unused = function, guards, unused
        self.signature = Signature(arguments, guards.objects, on_death)
        given = Given(guards, arguments)
        self._has_grads = list(map(type, given.grads))
        self.program: Program | None = None
        #: What keeps all of the function from being replayed, or else its tail.
        self.obstacle: Obstacle | None = None
        self.is_eager = False
        #: The statements at which it could be cut, and the function's end.
        self.points: list[Point] = []
        #: Those of its branches on data. Until there is a program, nothing tells whether a call will have the same.
        self.outcomes: list[bool] = []
        self._cut = 0
        self._tail: Tail | None = None
        # The ways that have yet to be tried, each twice.
        self._trials: list[tuple[str, bool]] | None = None
        self._used: list[int] | None = None
        self._changes_of_use = 0
        # A CUDA graph is captured again once it has been out of use for this many calls.
        self._patience = 8

    def narrow(self, guards: Guards) -> None:
        """Take `guards`, which are of the same state but of less code."""
        old = self.guards.leaves
        by_leaf, own = dict(zip(map(id, old), self._has_grads, strict=False)), self._has_grads[len(old) :]
        self.guards, self._has_grads = guards, [by_leaf.get(id(leaf), type(None)) for leaf in guards.leaves] + own

    def cut_before(self, obstacle: Obstacle, offset: int) -> None:
        """Replay only what comes before `offset`, if that is most of the work, and else nothing."""
        point = next((point for point in reversed(self.points[:-1]) if point.offset <= offset), None)
        self.obstacle, self.is_eager, self._tail = obstacle, True, None
        if point is not None and self.can_be_cut_at(point):
            self.is_eager, self._cut, self._tail = False, point.offset, Tail(self._function, point.offset)

    def can_be_cut_at(self, point: Point) -> bool:
        end = self.points[-1]
        # An optimizer that is not recorded runs many operators, which are cheap beside the model's.
        is_mostly_head = 2 * point.operators > end.operators or point.backward_passes > 0
        return is_mostly_head and point.backward_passes == end.backward_passes and point.operators > 0

    @property
    def cut(self) -> int:
        """The offset at which the tail begins, or the function ends."""
        return self.points[-1].offset if self._tail is None else self._cut

    @property
    def point(self) -> Point:
        return next(point for point in self.points if point.offset == self.cut)

    @property
    def is_slow(self) -> bool:
        """Whether the user should hear of the obstacle: it keeps a step or more from being replayed."""
        return self.is_eager or self.point.optimizers < self.points[-1].optimizers

    def given(self, arguments: Arguments) -> Given | None:
        """None unless the same tensors have a gradient as had when the function was seen, and the branches are its."""
        given = Given(self.guards, arguments)
        if list(map(type, given.grads)) != self._has_grads:
            return None
        return given if self.program is None or self.program.takes_its_branches(given) else None

    def replay(self, program: Program, given: Given, pool: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
        program.drop_old_grads(given, pool)
        result = program(given, pool, partial(self._rerun, args, kwargs))
        return result if self._tail is None else self._tail.run(result, args, kwargs)

    def is_outdated(self) -> bool:
        """Whether weights have left a CUDA graph's addresses, or backward passes start from other results than the
        recorded one did. The program is then dropped."""
        if self.program is not None and getattr(self.program.run, "misses", 0) >= self._patience:
            self.program, self._trials, self._patience = None, None, 4 * self._patience
            return True
        if not isinstance(self.program, DifferentiableProgram) or (wanted := self.program.backward.wanted) is None:
            return False
        self.program, self._trials, self._used = None, None, None if isinstance(wanted, str) else wanted
        self._changes_of_use += 1
        if isinstance(wanted, str) or self._changes_of_use > 2:
            how = wanted if isinstance(wanted, str) else "in changing ways"
            self.cut_before(Obstacle(f"the caller differentiates its results {how}", "step"), 0)
        return True

    def _head(self, args: Args, kwargs: Kwargs) -> Any:
        """Run eagerly what a program stands for. If there is a tail, the result is the locals that it needs."""
        if self._tail is None:
            return self._function(*args, **kwargs)
        has_reached_cut, found = run_head(partial(self._function, *args, **kwargs), self._function.__code__, self._cut)
        if not has_reached_cut:
            raise _Returned(found)
        return {name: found[name] for name in self._tail.names if name in found}

    def _rerun(self, args: Args, kwargs: Kwargs, others: dict[int, Tensor]) -> list[Tensor]:
        """For a backward pass that was not recorded."""
        with self.guards.settings():
            if change := self.guards.change_in_state(rebinding=False):
                raise changed_since_the_call(change.place.name)
            args, kwargs = map_tree(lambda x: others.get(id(x), x), (args, kwargs))
            return self._result(Arguments(args, kwargs, self.unused), self._head(args, kwargs)).tensors

    def _result(self, arguments: Arguments, value: Any) -> Result:
        return Result(value, arguments.values, self.guards.objects)

    def prepare(self, compiler: Compiler | None, args: Args, kwargs: Kwargs) -> Any:
        """Record and try a program, then make the call eagerly. If the two agree, the program is kept."""
        arguments = Arguments(args, kwargs, self.unused)
        with _torch.no_dispatch_modes():
            tried = self._try(compiler, args, kwargs, arguments)
        if tried is None:
            return self._function(*args, **kwargs)
        try:
            value = self._head(args, kwargs)
        except _Returned as returned:
            return returned.args[0]
        with _torch.no_dispatch_modes():
            tried(value)
        return value if self._tail is None else self._tail.run(value, args, kwargs)

    def _try(self, compiler: Compiler | None, args: Args, kwargs: Kwargs, arguments: Arguments) -> Any:
        """Returns the function that is to be given the eager result, or None if there is nothing to compare it with."""
        leaves = {id(x): x.detach().requires_grad_() for x in arguments.tensors if x.grad_fn is not None}
        args, kwargs = map_tree(lambda x: leaves.get(id(x), x), (args, kwargs)) if leaves else (args, kwargs)
        given = Given(self.guards, Arguments(args, kwargs, self.unused))
        code = self._function.__code__ if isinstance(self._function, FunctionType) else None
        dry_run = DryRun(self.guards, given, code, self._used, self.outcomes[: self.point.branches])
        try:
            with backends.at_work("recording a step"):
                program = dry_run.record(partial(self._head, args, kwargs))
            if program.assigns_grad_of([i for i, x in enumerate(given.leaves) if any(x is y for y in leaves.values())]):
                raise Obstacle("its backward pass goes on into the graph of an argument")
        except Exception as error:  # If the error is the user's own, the eager call raises it again.
            obstacle = dry_run.recorder.obstacle or error
            if not isinstance(obstacle, Obstacle):
                obstacle = Obstacle(f"recording it raised {type(error).__name__}: {_first_line(error)}")
            self.cut_before(obstacle.with_traceback(None), min(dry_run.recorder.offset, self.cut - 1))
            return None
        if self._trials is None:
            can_compile = compiler is not None and backends.can_compile(program.devices)
            ways = ["capture"] * cuda_graphs.suits(program) + ["compile"] * can_compile + ["replay"]
            ways = ["replay"] if backends.seeds_its_draws(program.graph) else ways
            self._trials = [(way, is_last) for way in ways for is_last in (False, True)]
            self._compiles = can_compile
        way, is_last = self._trials.pop(0)
        measures = is_last or way != "replay"  # A replay runs the eager kernels, so it seldom differs by rounding.
        pool = program.pool_for(given)
        assert pool is not None
        trial = Trial(program, given, pool, partial(self._result, given.arguments))
        rerun = partial(self._rerun, args, kwargs)
        try:
            program.use(backends.replayed)
            noise = (trial.run(rerun), trial.run(rerun, nudged=True)) if measures else None
            if way != "replay" and self._compiles and compiler is not None:
                program.use(compiler.runner)
            if way == "capture":
                program.run = cuda_graphs.captured(program, pool, trial.undo)
            actual = trial.run(rerun)
        except Obstacle as obstacle:
            self.cut_before(obstacle.with_traceback(None), 0)
            return None
        except Exception as error:
            self._give_up(way, f"raised {type(error).__name__}: {_first_line(error)}")
            return None

        def compare(value: Any) -> None:
            gradients = program.backward.expected if isinstance(program, DifferentiableProgram) else []
            if trial.agree(trial.outcome(self._result(arguments, value), gradients), actual, noise):
                self.program = program.trusted()
            elif is_last:
                self._give_up(way, "gave another result than the eager call")

        return compare

    def _give_up(self, way: str, what: str) -> None:
        self._trials = [trial for trial in self._trials or () if trial[0] != way]
        if self._trials:
            warn_once(f"abreast.compile will not use its {_WAYS[way]}, which {what}. The step is right, but slower.")
        else:
            self.cut_before(Obstacle(f"its {_WAYS[way]} {what}"), 0)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


class _Returned(Exception):
    """The function has returned before its cut, which only state that no guard sees can bring about."""
