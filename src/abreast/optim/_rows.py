"""A step for which the host knows the members that take it, so that it need not touch the others' rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._split.parameters import locate
from abreast._stacked import absence
from abreast._stacked.few_rows import Memory, Rows, index_of, put_rows, runs_as_written


class Update(NamedTuple):
    """One parameter's step. `active` is [N], which members take it, or None if all do."""

    parameter: Tensor
    grad: Tensor
    state: dict[str, Any]
    active: Tensor | None
    #: What keeps the gradient, if that is known to be filled in just the rows that step.
    memory: Memory | None = None

    def gradient_of(self, rows: Rows) -> Tensor:
        """A copy of these rows of the gradient, which must not be written."""
        if self.memory is not None:
            return self.memory.read(self.grad)
        return self.grad.index_select(0, index_of(rows, self.grad.device))


def with_gradient(parameter: Tensor, grad: Tensor) -> Collection[int] | Tensor | None:
    """The members that have a gradient. A mask [N] if only the device knows, and None if all have."""
    if not torch.compiler.is_compiling() and (known := absence.sealed(parameter)) is not None:
        return known[1]
    mask = absence.present(parameter, grad)
    if mask is None or torch.compiler.is_compiling() or not (mask.is_cpu and runs_as_written(mask)):
        return mask
    return mask.nonzero().flatten().tolist()


@contextmanager
def only_rows(work: list[Update], rows: Rows, buffers: Sequence[str]) -> Iterator[list[Update]]:
    """Yields `work` with copies of just these rows, and writes those back. `buffers` name the state's tensors."""
    index = index_of(rows, work[0].grad.device)
    parts = []
    for item in work:
        parameter, grad, state = item[:3]
        own = {name: state[name].index_select(0, index) for name in buffers if state.get(name) is not None}
        step = state.get("step", 1 if "momentum_buffer" in own else None)  # Torch's SGD keeps no count.
        if step is not None:
            own["step"] = counts_of(state, step, grad).index_select(0, index)
        parts.append(Update(parameter.index_select(0, index), item.gradient_of(rows), own, None))
    yield parts
    for (parameter, grad, state, *_), part in zip(work, parts, strict=True):
        put_rows(parameter, rows, part.parameter)
        for name, value in part.state.items():
            if name == "step":
                counts_of(state, state.get(name, 0), grad).index_copy_(0, index, value.expand(len(rows)))
                continue
            if state.get(name) is None:
                state[name] = torch.zeros_like(parameter)
            put_rows(state[name], rows, value)


def counts_of(state: dict[str, Any], step: Any, like: Tensor) -> Tensor:
    """Has `state` hold `step` as a count for each member, and returns that."""
    if not isinstance(step, Tensor):
        step = like.new_full((len(like),), step or 0, dtype=torch.float32)
    elif not step.ndim or step.device != like.device or step.dtype is not torch.float32:
        step = step.to(like.device, torch.float32).expand(len(like)).clone()
    state["step"] = step
    return step


def drop_gradient(stack: Tensor, member: int) -> None:
    if (found := locate(stack, member)) is None:
        return
    parameter, row = found
    if (grad := parameter.grad) is not None:
        mask = absence.present(parameter, grad)
        members = set(range(len(grad)) if mask is None else mask.nonzero().flatten().tolist()) - {row}
        (torch.view_as_real(grad) if grad.is_complex() else grad)[row] = absence.ABSENT
        absence.set_present(parameter, members)
        if not members:
            parameter.grad = None
