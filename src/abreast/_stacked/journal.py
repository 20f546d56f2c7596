"""What a fused attempt at a call has done to the world, so that it can be undone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._devices import CPU, is_capturing
from abreast._dispatch.shell import memory_id, memory_ids
from abreast._state.generators import PythonStates
from abreast._state.seeds import Generators, generators_of, set_generators


def torch_states(device: torch.device) -> Generators:
    """The state of the CPU's generator, and of `device`'s. A graph that is being captured cannot be rerun anyway."""
    return generators_of([CPU] if device.type in ("cpu", "meta") or is_capturing(device) else [CPU, device])


class Journal:
    """Guards the `stacks` that were there before the call, and the state of the random generators."""

    #: For an Ensemble inside a member: the journal of the outer call, which does the undoing for both.
    outer: Journal | None = None

    def __init__(self, stacks: Sequence[Tensor], device: torch.device, generators: Sequence[Any] = ()) -> None:
        self.stacks, self.device = stacks, device
        #: The ids of the stacks' memory, and whether the call has written to any stack.
        self.memories = memory_ids(stacks)
        self.wrote = False
        self._written: set[int] = set()
        self._undo: list[Callable[[], Any]] = []
        self.generators = torch_states(device)
        self.python = PythonStates(generators)

    def _stacks_in(self, memory: int) -> list[Tensor]:
        return [stack for stack, own in zip(self.stacks, self.memories, strict=True) if own == memory]

    def holds_parameter(self, stack: Tensor) -> bool:
        return any(isinstance(x, torch.nn.Parameter) for x in self._stacks_in(memory_id(stack)))

    def was_written(self, stack: Tensor) -> bool:
        """Whether one of `stacks` has been written to, or given other memory."""
        memory = memory_id(stack)
        return bool(self._written) and (memory in self._written or memory not in self.memories)

    def before_write(self, stack: Tensor) -> None:
        memory, self.wrote = memory_id(stack), True
        if memory in self.memories and memory not in self._written:
            self._written.add(memory)
            self._undo += [_restorer(each) for each in self._stacks_in(memory) if self.outer is None]

    def before_gradient(self, leaf: Tensor) -> None:
        if self.outer is not None:
            return self.outer.before_gradient(leaf)
        grad = leaf.grad
        self._undo.append(lambda: setattr(leaf, "grad", grad))
        if grad is not None:
            self._undo.append(_restorer(grad))

    def close(self) -> None:
        """Let go of the saved copies. A checkpointed region keeps its call, and so the journal, until backward."""
        self._undo.clear()
        self.stacks, self.memories = [], []

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        set_generators(self.generators)
        self.python.restore()


def _restorer(stack: Tensor) -> Callable[[], None]:
    """What puts back the values of `stack`, its memory and its place in the graph."""
    memory, requires_grad, history = _torch.data_of(stack), stack.requires_grad, stack.grad_fn
    with recording():  # A view gets a new `grad_fn` even from a write under `no_grad`.
        saved = stack.clone() if history is not None else memory.clone()

    def restore() -> None:
        if history is not None and stack.grad_fn is not history:
            with recording():
                stack.copy_(saved)
            return
        memory.copy_(saved.detach())
        if history is None:
            if memory_id(stack) != memory_id(memory):
                stack.data = memory
            if stack.grad_fn is None:
                stack.requires_grad_(requires_grad)
            elif not _torch.is_view(stack):
                stack.detach_()

    return restore
