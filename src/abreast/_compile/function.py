"""`CompiledFunction`: finds the case that a call is in, or else observes the call to make one."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from abreast import _torch
from abreast._compile import observer
from abreast._compile.arguments import Arguments
from abreast._compile.backends import Compiler
from abreast._compile.branches import MOST_BRANCHES, Branches, OtherBranch
from abreast._compile.case import Args, Case, Kwargs
from abreast._compile.changes import Changes
from abreast._compile.guards import Guards
from abreast._compile.heads import END, Heads
from abreast._compile.observer import Observer
from abreast._compile.obstacles import Obstacle
from abreast._compile.tables import Place
from abreast._dispatch.stack import thread
from abreast._explain.meter import Meter
from abreast._explain.report import is_library, note_fallback, warn_once
from abreast._state.contents import Closed

#: How many cases are remembered.
MOST_CASES = 32
# After this many calls in a row that had to be observed, as many are not. That pause doubles each time.
_PATIENCE = 8
# A recording takes as long as a hundred calls. After twice `MOST_CASES`, there is one for each so many calls.
_CALLS_PER_RECORDING = 1000
# Torch's recorder patches nn.Module for as long as it runs.
_recording = threading.Lock()


class CompiledFunction(Closed):
    """Calls `function`, or replays it. Unless it `compiles`, a graph runs operator by operator."""

    __name__: str

    def __init__(self, function: Callable[..., Any], compiles: bool, name: str | None = None) -> None:
        self.__wrapped__ = function
        if isinstance(function, (FunctionType, MethodType)):
            functools.update_wrapper(self, function, updated=())
        self.__name__ = name or getattr(function, "__name__", type(function).__name__)
        self._function: Any = function.__func__ if isinstance(function, MethodType) else function
        self._first = (function.__self__,) if isinstance(function, MethodType) else ()
        is_users = isinstance(self._function, FunctionType) and not is_library(self._function.__code__.co_filename)
        self._code = self._function.__code__ if is_users else None
        self.compiles, self._compiler = compiles, Compiler(self.__name__) if compiles else None
        self._cases: list[Case] = []  # The one that was used last comes first.
        self._heads = Heads(self._function, self._code)
        self._obstacle: Obstacle | None = None  # That of the last call, if it was observed.
        self._change = Place("an argument", None)  # Why that call had no case.
        self._changes, self._other_branches, self._recordings = Changes(self._code), 0, 0
        self._observed, self._pause, self._next_pause, self._has_warned = 0, 0, _PATIENCE, False

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None or self._first else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is found by its name. Recordings are neither copied nor pickled."""
        named = getattr(sys.modules.get(self.__module__), self.__name__, None)
        return self.__name__ if named is self else (type(self), (self.__wrapped__, self.compiles))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_outside_dynamo(*args, **kwargs)
        args = self._first + args
        if thread.stack or observer.thread.before_step is not None or not _torch.is_eager():
            return self._function(*args, **kwargs)  # It is a part of another call, which sees all that it does.
        self._changes.calls += 1
        functions, dispatches = _torch.mode_stacks()
        if dispatches or functions:
            return self._call_under_modes(functions, dispatches, args, kwargs)
        case, given = self._find(args, kwargs)
        if case is not None and (program := case.program) is not None and not case.is_outdated():
            if (pool := program.pool_for(given)) is not None:
                self._observed = 0
                return case.replay(program, given, pool, args, kwargs)
            self._drop(case)
            case = None
        return self._call_eagerly(case, args, kwargs)

    @_torch.never_compiled
    def _call_outside_dynamo(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*self._first, *args, **kwargs) if torch.compiler.is_exporting() else self(*args, **kwargs)

    def _call_under_modes(self, functions: list[Any], dispatches: list[Any], args: Args, kwargs: Kwargs) -> Any:
        """A mode must see every operator. The exception is the one behind `torch.set_default_device`."""
        if any(type(mode) not in (Meter, _torch.DeviceContext) for mode in (*functions, *dispatches)):
            self._note(Obstacle("it is called under a mode of torch, which must see each operator", "mode"))
            return self._function(*args, **kwargs)
        with _torch.no_dispatch_modes():
            case, given = self._find(args, kwargs)
        if case is None or case.program is None or case.is_outdated():
            return self._call_eagerly(case, args, kwargs)
        if dispatches or (pool := case.program.pool_for(given)) is None:
            self._report(case)
            return self._function(*args, **kwargs)
        return case.replay(case.program, given, pool, args, kwargs)

    def _find(self, args: Args, kwargs: Kwargs) -> tuple[Case | None, Any]:
        arguments, unused, change, unsure = None, None, None, None
        for case in (cases := self._cases):
            if arguments is None or case.unused != unused:
                arguments, unused = Arguments(args, kwargs, case.unused), case.unused
            if not case.signature.fits(arguments):
                continue
            if (found := case.guards.change()) is None:
                if (given := case.given(arguments)) is not None and case.outcomes and case.program is None:
                    unsure = unsure or (case, given)
                elif given is not None:
                    if case is not cases[0]:
                        self._cases = [case, *(other for other in self._cases if other is not case)]
                    return case, given
            elif found.is_lasting:  # The case would keep the old objects alive, such as an optimizer's state.
                self._drop(case)
            change = change or found
        self._change = change.place if change else Place("the shape or the value of an argument", None)
        if change and not unsure:
            self._changes.note(change)
        return unsure or (None, None)

    def _drop(self, case: Case) -> None:
        """The list is replaced, and never changed, as another thread may be going through it."""
        self._cases = [other for other in self._cases if other is not case]

    def _call_eagerly(self, case: Case | None, args: Args, kwargs: Kwargs) -> Any:
        """Each such call brings the function a step nearer to being replayed, if it can be."""
        if case is None and self._pause:
            self._pause -= 1
            self._note(self._obstacle)
        elif case is None and self._recordings >= 2 * MOST_CASES + self._changes.calls // _CALLS_PER_RECORDING:
            self._warn(self._changing("keeps changing"))
        elif case is not None and case.is_eager:
            self._observed = 0
            self._report(case)
        elif _torch.saved_tensor_hooks():  # The hooks must be given the very tensors that the eager call saves.
            self._warn(Obstacle("it is called inside a checkpoint, or other hooks on saved tensors", "saving"))
        elif sys.getprofile() is None and _recording.acquire(blocking=False):  # A profiler could not be put back.
            try:
                if case is None:
                    return self._observe(args, kwargs)
                return self._prepare(case, args, kwargs)
            finally:
                _recording.release()
        return self._function(*args, **kwargs)

    def _prepare(self, case: Case, args: Args, kwargs: Kwargs) -> Any:
        self._recordings += 1
        try:
            result = case.prepare(self._compiler, args, kwargs)
        except BaseException as error:  # One bad batch says nothing about the others.
            self._drop(case)
            if not isinstance(error, OtherBranch):
                raise
            self._other_branches += 1
        else:
            self._report(case)
            return result
        return self._observe(args, kwargs)

    def _case_for(self, cut: int, args: Args, kwargs: Kwargs) -> tuple[Case, Arguments]:
        """The case as the call begins, should it be cut at `cut` and run only code that has run before."""
        heads, on_death = self._heads, functools.partial(_bury, weakref.ref(self))
        arguments = Arguments(args, kwargs, unused := heads.unused(cut, args, kwargs))
        guards = Guards(heads.reach(heads.by_cut[cut], arguments))
        return Case(self._function, guards, arguments, unused, on_death), arguments

    def _observe(self, args: Args, kwargs: Kwargs) -> Any:
        heads, changes = self._heads, self._changes
        with _torch.no_dispatch_modes():
            cases = {cut: self._case_for(cut, args, kwargs) for cut in heads.by_cut}
        whole, arguments = cases[END]
        branches = Branches(MOST_BRANCHES if self._other_branches < _PATIENCE else 0)
        seen = Observer(self._code, whole.guards, arguments, branches)
        result = seen.run(functools.partial(self._function, *args, **kwargs))
        whole.points = [*seen.points, seen.point()]
        if seen.obstacle is not None:
            whole.cut_before(seen.obstacle, END)
        changes.note_arguments(args, kwargs)
        with _torch.no_dispatch_modes():
            restless = (
                None if whole.is_eager else heads.cut_before_restless(whole, seen, changes.restless, args, kwargs)
            )
        head = heads.until(whole.point, seen)
        is_known = heads.learn(whole.cut, head) & heads.learn(END, heads.until(whole.points[-1], seen))
        case, arguments = cases.get(whole.cut, cases[END])
        with _torch.no_dispatch_modes():
            if is_known and case.guards.change(rebinding=False) is None:  # Leave out what only other calls have read.
                case.narrow(Guards(heads.reach(head, arguments)))
        case.points, case.outcomes = whole.points, branches.outcomes
        if obstacle := restless or seen.obstacle:
            case.cut_before(obstacle, whole.cut if restless else END)
        if is_known and case.guards.obstacle is not None and not case.is_eager:
            case.cut_before(obstacle := case.guards.obstacle, 0)
        if is_known:
            self._cases = [case, *self._cases[: MOST_CASES - 1]]
        # A first step may do more than the others, such as fill a cache. So an obstacle counts once it is met again.
        if obstacle and self._obstacle and obstacle.is_like(self._obstacle):
            self._report(case)
        self._obstacle = obstacle
        self._count_observation()
        return result

    def _count_observation(self) -> None:
        self._observed += 1
        if self._observed >= _PATIENCE:
            self._observed, self._pause, self._next_pause = 0, self._next_pause, 2 * self._next_pause
            if self._obstacle is None or not self._has_warned:
                self._obstacle = self._changing("is different at every call")
                self._warn(self._obstacle)

    def _changing(self, how: str) -> Obstacle:
        name, where = self._change
        if where is None:  # Then it is an argument, if any is restless.
            name, where = next(iter(self._changes.restless.values()), self._change)
        return Obstacle(f"{name} {how}", "changing", where)

    def _report(self, case: Case) -> None:
        if case.obstacle is not None and case.is_slow:
            self._warn(case.obstacle, "" if case.is_eager else "the last lines of ")

    def _note(self, obstacle: Obstacle | None) -> None:
        if obstacle is not None:
            note_fallback(self.__name__, f"was not replayed, {obstacle.explanation}", obstacle.where)

    def _warn(self, obstacle: Obstacle, part: str = "") -> None:
        self._note(obstacle)
        if not self._has_warned:
            self._has_warned = True
            message = f"abreast.compile runs {part}{self.__name__} eagerly, which is right but no faster, "
            warn_once(message + obstacle.explanation, obstacle.where)


def _bury(reference: weakref.ref[CompiledFunction], _: Any) -> None:
    """Drop the cases of an argument that has been freed, as they keep its tensors."""
    if (function := reference()) is not None:
        function._cases = [case for case in function._cases if not case.signature.is_dead()]
