"""Runs a function eagerly, and notes which code runs, what cannot be replayed, and where to cut."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Collection
from itertools import takewhile
from types import BuiltinFunctionType, ClassMethodDescriptorType, CodeType, FrameType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from torch.optim import Optimizer

from abreast import _torch
from abreast._compile import optimizers
from abreast._compile.arguments import Arguments
from abreast._compile.branches import Branches
from abreast._compile.bytecode import at_each_cut, catches
from abreast._compile.guards import Guards
from abreast._compile.obstacles import Obstacle
from abreast._compile.operators import UNSEEN, draws, is_plain, obstacle_in_operator
from abreast._compile.reads import Line, Ran, author_of, profiled
from abreast._dispatch.shell import Shell
from abreast._ops.op import Op
from abreast._state import flat_weights
from abreast._state.contents import has_changed, package_of_class
from abreast._state.generators import PythonStates

# The C functions of these packages depend only on their arguments, and change nothing that guards do not see.
_PURE = frozenset(
    """
    builtins math cmath _operator operator itertools _functools functools _collections collections _abc _weakref
    _thread _contextvars _warnings re _sre _struct _typing _heapq _bisect _string unicodedata sys types numpy torch
    """.split()
)
_IMPURE = frozenset("print input open eval exec locals globals breakpoint start_new_thread".split())

# A class may override such a method in Python, and call it by `super()`.
_C_METHODS = (MethodDescriptorType, ClassMethodDescriptorType, BuiltinFunctionType)


class _Thread(threading.local):
    #: What is told of each optimizer's step.
    before_step: Callable[..., Any] | None = None


thread = _Thread()


def _before_step(*args: Any) -> Any:
    return None if torch.compiler.is_compiling() or thread.before_step is None else thread.before_step(*args)


class Point(NamedTuple):
    """A statement that the function could be cut at, and how much of each kind had run before it."""

    offset: int
    codes: int
    optimizers: int
    operators: int
    backward_passes: int
    branches: int


class Observer(_torch.WatchingMode):
    """`code` is the function's own. `before` guards the state, and `branches` is given the outcomes of those on data.

    After `run`, `obstacle` is the first, and `points` are the statements before it at which the state was as `before`.
    """

    def __init__(self, code: CodeType | None, before: Guards, arguments: Arguments, branches: Branches) -> None:
        super().__init__()
        self._code, self._before, self._branches = code, before, branches
        self._containers = arguments.containers()
        self._arguments = [(x, _header(x), x.requires_grad) for x in arguments.tensors if is_plain(x)]
        self._python = PythonStates(before.generators)
        self.ran: dict[int, Ran] = {}
        #: By the id of each optimizer that has stepped: its numeric hyperparameters.
        self.stepped: dict[int, Collection[str]] = {}
        self.obstacle: Obstacle | None = None
        self.points: list[Point] = []
        self._skipped: dict[int, CodeType] = {}
        self._line: Line | None = None
        self._operators = self._passes = 0
        self._draws = self._sets_generator = self._in_one_hot = False

    def point(self, offset: int = sys.maxsize) -> Point:
        """How much has run so far."""
        branches = len(self._branches.outcomes)
        return Point(offset, len(self.ran), len(self.stepped), self._operators, self._passes, branches)

    def run(self, call: Callable[[], Any]) -> Any:
        _torch.before_optimizer_step(_before_step)
        flat_weights.install()
        try:
            thread.before_step = self._before_step
            # Hooks and Functions must run backward on this thread, to be seen.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, self, at_each_cut(self._code, self._reach), profiled(self._profile):
                result = call()
        finally:
            thread.before_step = None
        self.obstacle = self.obstacle or self._effect()
        return result

    def _meet(self, obstacle: Obstacle | None) -> None:
        self.obstacle = self.obstacle or obstacle

    def _reach(self, frame: FrameType) -> None:
        """An effect may be undone by a later statement, as `eval()` is by `train()`."""
        if self.obstacle is None and self._effect() is None:
            self.points.append(self.point(frame.f_lasti))
            self._line = frame.f_code.co_filename, frame.f_lineno

    def _effect(self) -> Obstacle | None:
        where = self._line
        with _torch.no_dispatch_modes():
            if change := self._before.change(rebinding=False):
                return Obstacle(f"it changes {change.place.name}", "effect", change.place.where or where)
        if any(has_changed(*pair) for pair in self._containers):
            return Obstacle("it changes a list or a dict among its arguments", "effect", where)
        if any(_header(x) != header or x.requires_grad < tracked for x, header, tracked in self._arguments):
            return Obstacle("it changes the shape, the .data, the hooks or the graph of an argument", "argument", where)
        if self._python.moved():
            return Obstacle("it draws from the generator of Python or NumPy", "random", where)
        return None

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if (numbers := optimizers.numbers_of(optimizer)) is not None:
            self.stepped[id(optimizer)] = numbers
            optimizers.keep_counts_on_devices(optimizer)
        else:
            self._meet(Obstacle(f"the step of {type(optimizer).__name__} always runs eagerly", "optimizer"))

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            code = frame.f_code
            self._passes += code is _torch.BACKWARD_PASS
            if code.co_name in ("manual_seed", "seed") and author_of(frame) == "torch":
                self._meet(Obstacle(*UNSEEN[code.co_name]))
            if id(code) not in self.ran and id(code) not in self._skipped:
                author = author_of(frame)
                if author == "abreast":
                    self._skipped[id(code)] = code
                elif author != "stdlib" or author_of(_caller_of(frame)) == "user":
                    self.ran[id(code)] = Ran(code, frame.f_globals, author)
        elif function is F.one_hot:
            self._in_one_hot = event == "c_call"
        elif event == "c_call" and self.obstacle is None:
            self._check_builtin(frame, function)

    def _check_builtin(self, frame: FrameType, function: Any) -> None:
        name, package = function.__name__, _package_of(function)
        if package in _PURE and name not in _IMPURE and name not in UNSEEN and name != "set_state":
            return
        caller = _caller_of(frame)
        if package == "torch":
            self._sets_generator |= name == "set_state"
            self._meet(Obstacle(*UNSEEN[name]) if name in UNSEEN else self._repeats_draws())
        elif (package not in _PURE or name in _IMPURE) and author_of(caller) != "abreast":
            where = (caller.f_code.co_filename, caller.f_lineno) if author_of(caller) == "user" else None
            kind = "random" if package == "_random" else "call"
            self._meet(Obstacle(f"it calls {function.__qualname__}, which is not an operator of torch", kind, where))

    def _repeats_draws(self) -> Obstacle | None:
        if self._draws and self._sets_generator:
            return Obstacle("it sets the state of a generator, as a checkpoint of code with dropout does", "random")
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Shell) for kind in types):
            return NotImplemented
        profile = sys.getprofile()
        sys.setprofile(None)  # What an operator does inside is replayed with it.
        try:
            op = Op(func, args, kwargs or {})
            self._operators += 1
            matters = self.obstacle is None and not (func is _torch.ITEM and (self._in_one_hot or _in_stock_step()))
            is_condition = matters and self._branches.is_condition(op)
            if matters and not is_condition:
                self._draws |= draws(op)
                self._meet(obstacle_in_operator(op) or self._repeats_draws() or _caught_error(func))
            with _torch.as_without_modes(func, bool(types)):
                result = op.run()
            if is_condition:
                self._branches.outcomes.append(result)
            elif self.obstacle is None:
                with _torch.no_interception():
                    self._branches.note(op, result)
            return result
        finally:
            sys.setprofile(profile)


def _header(x: torch.Tensor) -> tuple[Any, ...]:
    """What a replay would not change in an argument. A view's `grad_fn` is made anew after any write to its base."""
    with _torch.no_interception():
        history = x.is_leaf or _torch.version(x)
        return x.shape, x.stride(), x.data_ptr(), x.is_leaf, history, len(_torch.hooks_of(x))


def _caught_error(func: Any) -> Obstacle | None:
    """A factorisation fails for some values, and the function may then try another way."""
    if func is _torch.CHECK_LINALG:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = takewhile(lambda frame: frame.f_code is not Observer.run.__code__, frames)
        if any(author_of(frame) == "user" and catches(frame.f_code) for frame in inside):
            return Obstacle("it may catch an error from torch.linalg", "linalg")
    return None


def _in_stock_step() -> bool:
    """Whether one of torch's optimizers is running whose step a recording replaces, as it does `one_hot`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    last = next((f for f in frames if id(f.f_code) in optimizers.STOCK_STEPS or author_of(f) == "user"), None)
    return last is not None and id(last.f_code) in optimizers.STOCK_STEPS


def _caller_of(frame: FrameType) -> FrameType:
    """`frame`, or the nearest caller that is not the standard library's."""
    while author_of(frame) == "stdlib" and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _package_of(function: Any) -> str:
    """The package that defines a C function or a C method."""
    owner = function.__self__
    if isinstance(function.__module__, str) or owner is None or isinstance(owner, ModuleType):
        return (function.__module__ or getattr(owner, "__name__", "builtins")).partition(".")[0]
    classes = (*(owner.__mro__ if issubclass(type(owner), type) else ()), *type(owner).__mro__)
    makers = (kind for kind in classes if isinstance(vars(kind).get(function.__name__), _C_METHODS))
    return package_of_class(next(makers, type(owner)))
