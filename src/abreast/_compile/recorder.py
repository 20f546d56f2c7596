"""A dry run of a function under torch's recorder. It finds which tensors the graph reads and which it writes."""

from __future__ import annotations

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._compile import graphs, observer
from abreast._compile.branches import Branches, OtherBranch
from abreast._compile.obstacles import Obstacle
from abreast._compile.operators import draws, obstacle_in_function, obstacle_in_operator
from abreast._compile.optimizers import Hyperparameters
from abreast._compile.undo import Undo
from abreast._dispatch.shell import Shell
from abreast._members.dealt.replicas import as_plain_parameters
from abreast._ops.op import Op, updates_statistics
from abreast._ops.operands import tensors_in
from abreast._stacked.constants import is_constant


class Recorder(_torch.WatchingMode):
    """Sits above torch's recorder, which takes any tensor that it has not seen for a constant. This one makes sure
    that each such tensor is among the `given`, which a replay is given too, and tells `undo` before one is written.

    `code` is the function's own. `offset` tells how far that had got at the `obstacle`. Its branches must have the
    `outcomes`.
    """

    def __init__(self, given: Sequence[Tensor], undo: Undo, code: CodeType | None, outcomes: list[bool]) -> None:
        super().__init__()
        self._undo, self._code, self._outcomes, self._branches = undo, code, outcomes, Branches(len(outcomes))
        #: The condition of each branch.
        self.conditions: list[Tensor] = []
        #: The given tensors, and then the constants that the run has come across.
        self.pool = list(given)
        self.hyperparameters = Hyperparameters()
        #: Positions in the pool: of the tensors that were written, and of those that only BatchNorm wrote.
        self.written: set[int] = set()
        self._not_statistics: set[int] = set()
        self.obstacle: Obstacle | None = None
        self.offset = 0
        #: Whether it has drawn random numbers, and whether it has used a given tensor's offset in its storage.
        self.draws = self.uses_offsets = False
        #: The floating-point dtypes that it has computed in.
        self.dtypes: set[torch.dtype] = set()
        self.positions = {id(x): position for position, x in reversed(list(enumerate(given)))}
        self._sharers: dict[int, list[int]] = defaultdict(list)
        # The storage of each tensor that torch's recorder knows. `x.data = y` changes it behind the recorder's back.
        self._known = WeakIdKeyDictionary()
        for position in self.positions.values():
            self._known[given[position]] = storage = _torch.storage_id(given[position])
            self._sharers[storage].append(position)
        self._made_for_gradients: set[int] | None = None

    @property
    def statistics(self) -> set[int]:
        return self.written - self._not_statistics

    def record(self, run: Callable[[], Sequence[Tensor]]) -> torch.fx.GraphModule:
        """The graph of `run`, which returns its outputs."""

        def watched() -> Sequence[Tensor]:
            try:
                observer.thread.before_step = self.hyperparameters.step
                with torch.autograd.set_multithreading_enabled(False), self, _Functions(self):
                    outputs = list(map(self._for_the_graph, run()))
            finally:
                observer.thread.before_step = None
            if self.obstacle is not None:
                raise self.obstacle
            return outputs

        return _torch.record_graph(watched)

    def meet(self, obstacle: Obstacle | None) -> None:
        """The run goes on, so that the function leaves its own state as it always does."""
        if obstacle is not None and self.obstacle is None:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is self._code]
            self.obstacle, self.offset = obstacle, frames[-1].f_lasti if frames else 0

    def add(self, constant: Tensor) -> None:
        self.positions[id(constant)], self._known[constant] = len(self.pool), _torch.storage_id(constant)
        self.pool.append(constant)

    def begin_gradients(self) -> None:
        """What follows is a graph of its own, which may run twice. So it may write only to what it makes."""
        self._made_for_gradients = set()

    def _for_the_graph(self, tensor: Tensor) -> Tensor:
        """`tensor`, or a twin of it that torch's recorder knows."""
        storage = _torch.storage_id(tensor)
        if self._known.get(tensor) == storage:
            if id(tensor) in self.positions and tensor.grad_fn is not None:
                self.meet(Obstacle("it uses a tensor that has a graph from before the call, and is not an argument"))
            return tensor
        if is_constant(tensor) or any(tensor is each for each in self.hyperparameters.tensors):
            self.add(tensor)
            return tensor
        twins = (x for x, own in self._known.items() if own == storage == _torch.storage_id(x))
        if (twin := next((x for x in twins if _layout(x) == _layout(tensor)), None)) is not None:
            return twin
        self.meet(Obstacle("it uses a tensor that is not from torch's operators, nor found by any name in its code"))
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Shell) for kind in types):
            return NotImplemented
        profile = sys.getprofile()
        sys.setprofile(None)  # Torch's recorder is none of the user's code.
        try:
            with as_plain_parameters((op := Op(func, args, kwargs or {})).tensors()):
                return self._record(op, func)
        finally:
            sys.setprofile(profile)

    def _record(self, op: Op, func: Any) -> Any:
        if self.obstacle is not None and _torch.backward_task() != -1:  # It could reach a graph of the caller's.
            raise self.obstacle
        with _torch.no_interception():
            if func.namespace == "profiler":
                with _torch.no_dispatch():
                    return op.run()
            if func is _torch.LIFT_FRESH:  # The tensor may share its memory with an array.
                with _torch.no_dispatch():
                    op = op.mapped(Tensor.clone)
                self.add(op.args[0])
            if self.obstacle is None and self._branches.is_condition(op):
                return self._branch(op)
            self.meet(obstacle_in_operator(op))
            op = (op if self.obstacle else graphs.without_example(op)).mapped(self._for_the_graph)
            self._before(op)
            try:
                result = op.run()
            except Exception:  # If the function catches it, other values may not raise.
                self.meet(Obstacle(f"{_torch.kernel_name(func)} raised an error"))
                raise
            if "_foreach_" in op.name:  # Under a dispatch mode, torch forgets to count their writes.
                torch.autograd.graph.increment_version(op.written())
            if func is torch.ops.aten.cat.default and result.is_contiguous() and _is_one_tensor(op.args[0]):
                result = result.clone(memory_format=torch.contiguous_format)
            if self._outcomes:
                self._branches.note(op, result)
            for tensor in tensors_in(result):
                self._known[tensor] = _torch.storage_id(tensor)
                self.dtypes.update([tensor.dtype] if tensor.is_floating_point() else [])
                if self._made_for_gradients is not None and _torch.makes_new_tensors(func):
                    self._made_for_gradients.add(_torch.storage_id(tensor))
            return result

    def _branch(self, op: Op) -> bool:
        first, *other = map(self._for_the_graph, op.args)
        self.conditions.append(condition := first.eq(*other).all() if other else first.clone())
        self._known[condition] = _torch.storage_id(condition)
        with _torch.no_dispatch_modes():
            self._branches.outcomes.append(outcome := op.run())
        if outcome is not self._outcomes[len(self.conditions) - 1]:
            raise OtherBranch
        return outcome

    def _before(self, op: Op) -> None:
        self.draws |= draws(op)
        if _torch.kernel_name(op.func) in ("aten::as_strided", "aten::as_strided_"):
            self.uses_offsets |= _torch.storage_id(op.args[0]) in self._sharers
        for tensor in op.written():
            storage = _torch.storage_id(tensor)
            if self._made_for_gradients is not None and storage not in self._made_for_gradients:
                self.meet(Obstacle("its backward pass writes to a tensor from the forward pass"))
            if tensor not in self._known:
                self._undo.guard(tensor)
            for position in self._sharers.get(storage, ()):
                self._undo.guard(self.pool[position])
                self.written.add(position)
                self._not_statistics.update([] if updates_statistics(op.func) else [position])


def _is_one_tensor(parts: Sequence[Tensor]) -> bool:
    """Inductor gives the `cat` of these, as in an empty cache of keys, that tensor's strides. A `view` then fails."""
    return sum(x.numel() > 0 for x in parts) == 1


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj()


class _Functions(TorchFunctionMode):
    """Sees what never reaches the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = Op(func, args, kwargs or {})
        self._recorder.meet(obstacle_in_function(op))
        if func is F.one_hot and op["num_classes"] > 0 and not isinstance(ids := op["input"], Shell):
            # Torch's own reads the ids, only to check their range. `scatter` checks that too.
            return ids.new_zeros(*ids.shape, op["num_classes"]).scatter(-1, ids.unsqueeze(-1), 1)
        return op.run()
