"""A call on shadows, and its plainest kind: one member's turn in a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.shell import LEVELS
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._stacked.binding import Binding
from abreast._stacked.dispatch import StackedRules
from abreast._stacked.rows import is_row
from abreast._stacked.tensor import Stacked


class BoundTransform(StackedRules):
    """A call that runs on shadows. So must code that it leaves to backward, such as a checkpoint or a hook."""

    #: Once a member has called an Ensemble inside it, stacked tensors of that one's may turn up, or be left behind.
    meets_other_counts = may_keep_other_counts = False

    def __init__(self, binding: Binding) -> None:
        self.binding = binding

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        return self._resumed

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        with self.binding.resumed(), self.active():
            yield

    def check_watched(self, op: Op) -> None:
        for x in op.tensors():
            if id(x) in self.binding.watched:
                self.binding.on_watched(op.name, id(x))

    def finish(self, result: Any) -> None:
        """The function has returned `result`."""
        if self.meets_other_counts:
            self.check_counts(self.binding.stacked_in(result, and_attributes=self.may_keep_other_counts))

    def check_counts(self, tensors: Iterable[Any]) -> None:
        """Raise if one of `tensors` is stacked, but not for these members."""
        if any(type(x) is Stacked for x in tensors):
            raise RuntimeError(
                "A member returns or keeps an object from an Ensemble inside it, whose tensors still stand for each of "
                "that one's members. Pass the object through abreast.gather first."
            )


class OneMember(BoundTransform):
    """One member's turn in a loop. All its tensors are plain."""

    def listening(self) -> AbstractContextManager[Any]:
        return super().listening() if torch.is_grad_enabled() else nullcontext()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Nearly all calls pass straight through, and making an `Op` of each would slow a small member by a tenth."""
        if func is Tensor.register_hook or self.binding.watched or not LEVELS.keys().isdisjoint(types):
            return super().__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs) if kwargs else func(*args)

    def plain(self, op: Op) -> Any:
        if self.binding.watched:
            self.check_watched(op)
        if op.func is Tensor.register_hook:
            tensor, hook = op.args
            if self.binding.is_reached_from(hook):
                hook = partial(_resuming, self.binding, hook)
            op = op.replace(hook=partial(_unless_none, hook) if is_row(tensor) else hook)
        return op.run()

    def opaque(self, op: Op, owner: Any) -> Any:
        """A Function's backward may run the module again, as home-made checkpoints and reversible layers do."""
        result = super().opaque(op, owner)
        if self.binding.is_reached_from((op.args, op.kwargs)):
            for node in {tensor.grad_fn for tensor in tensors_in(result)}:
                _torch.wrap_backward(node, owner, self.binding.resumed)
        return result


def _unless_none(hook: Callable[[Tensor], Any], grad: Tensor | None) -> Any:
    return None if grad is None else hook(grad)


def _resuming(binding: Binding, hook: Callable[[Tensor], Any], grad: Tensor) -> Any:
    with binding.resumed():
        return hook(grad)
