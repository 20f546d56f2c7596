"""What a fused attempt at a call has done to the world, so that it can be undone."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from abreast._core import private


def generator_states(device: torch.device) -> list[Tensor]:
    """The state of the CPU's generator, and of `device`'s. A graph that is being captured cannot be rerun anyway."""
    if device.type in ("cpu", "meta") or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def set_generator_states(states: Sequence[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.get_device_module(device).set_rng_state(state, device)


class Journal:
    """Guards `lasting`, the stacks that were there before the call, and the state of the random generators."""

    def __init__(self, lasting: Sequence[Tensor], device: torch.device) -> None:
        self.lasting, self.device = lasting, device
        self._written: set[int] = set()
        self._undo: list[Callable[[], Any]] = []
        self.generators = generator_states(device)
        self._python = _python_states()

    @cached_property
    def by_memory(self) -> dict[int, list[Tensor]]:
        found: dict[int, list[Tensor]] = {}
        for stack in self.lasting:
            found.setdefault(private.storage_id(stack), []).append(stack)
        return found

    def holds_parameter(self, stack: Tensor) -> bool:
        return any(isinstance(x, torch.nn.Parameter) for x in self.by_memory.get(private.storage_id(stack), ()))

    def was_written(self, stack: Tensor) -> bool:
        """Whether one of the lasting stacks has been written to, or given other memory."""
        memory = private.storage_id(stack)
        return bool(self._written) and (memory in self._written or memory not in self.by_memory)

    def before_write(self, stack: Tensor) -> None:
        memory = private.storage_id(stack)
        if memory in self.by_memory and memory not in self._written:
            self._written.add(memory)
            self._undo += [_restorer(lasting) for lasting in self.by_memory[memory]]

    def before_gradient(self, leaf: Tensor) -> None:
        grad = leaf.grad
        self._undo.append(lambda: setattr(leaf, "grad", grad))
        if grad is not None:
            self._undo.append(_restorer(grad))

    def python_drew(self) -> bool:
        """Whether the global generator of Python or NumPy has moved."""
        now = _python_states()
        return now[0] != self._python[0] or any(
            a[2:] != b[2:] or a[1][0] != b[1][0] for a, b in zip(now[1:], self._python[1:], strict=False)
        )

    def close(self) -> None:
        """Let go of the saved copies. A checkpointed region keeps its call, and so the journal, until backward."""
        self._undo.clear()

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        set_generator_states(self.generators, self.device)
        if self.python_drew():
            random.setstate(self._python[0])
            for state in self._python[1:]:
                sys.modules["numpy.random"].set_state(state)


def _python_states() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    return [random.getstate(), numpy.get_state()] if numpy else [random.getstate()]


def _restorer(stack: Tensor) -> Callable[[], None]:
    """What puts back the values of `stack`, its memory and its place in the graph."""
    memory, requires_grad, history = stack.data, stack.requires_grad, stack.grad_fn
    saved = stack.clone() if history is not None else memory.clone()

    def restore() -> None:
        if history is not None and stack.grad_fn is not history:
            stack.copy_(saved)
            return
        memory.copy_(saved.detach())
        if history is None:
            stack.data = memory
            if stack.grad_fn is None:
                stack.requires_grad_(requires_grad)
            elif not private.is_view(stack):
                stack.detach_()

    return restore
