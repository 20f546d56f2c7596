"""Runs a replayed call again, as a checkpoint does, for a backward pass that was not recorded."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._compile.program import Program, Rerun
from abreast._compile.undo import Undo
from abreast._devices import CPU
from abreast._state.seeds import drawing_from, generators_of


def changed_since_the_call(what: str) -> RuntimeError:
    return RuntimeError(
        f"This backward pass needs the compiled call to run again, but {what} has changed since. Run backward before "
        "that change, or compile the whole step with abreast.compile."
    )


class Call:
    """What a call began with. It copies `arguments`, and the tensors at the positions `state` in the pool."""

    def __init__(
        self, program: Program, pool: list[Tensor], rerun: Rerun, state: list[int], arguments: list[Tensor], draws: bool
    ) -> None:
        self._program, self.pool, self._rerun = program, pool, rerun
        self._state = {position: pool[position].detach().clone() for position in state}
        self._copies = {id(x): x.clone() for x in arguments}
        self._versions = list(map(_torch.version, map(pool.__getitem__, program.inputs)))
        self._generators = generators_of({CPU, *program.devices} if draws else ())

    def release(self) -> None:
        """A loss that the caller keeps must not keep its batch, once the graph has been freed."""
        vars(self).clear()

    def gradients(self, given: dict[int, Tensor], targets: list[int], stops: Sequence[int] = ()) -> list[Any]:
        """From the gradients of the results at the positions in `given`: those of the results at `stops`, where the
        pass ends, and then those of the `targets` in the pool.
        """
        if not vars(self):
            raise RuntimeError(
                "Trying to backward through the graph a second time. All results of a compiled call share one graph, "
                "so pass retain_graph=True to the earlier pass."
            )
        program, pool, is_differentiated, undo = self._program, self.pool, torch.is_grad_enabled(), Undo([], [])
        versions = dict(zip(program.inputs, self._versions, strict=True))
        for position, version in versions.items():
            is_kept = position in program.written or id(pool[position]) in self._copies
            if not is_kept and _torch.version(pool[position]) != version:
                raise changed_since_the_call(f"a tensor of shape {list(pool[position].shape)} that it read")
        for position in program.written:
            undo.guard(pool[position])
        shares: dict[int, Tensor] = {}
        with undo, torch.enable_grad(), ExitStack() as stack:
            # Its writes must not count twice, as other graphs have saved those tensors.
            for position in versions.keys() & program.written:
                stack.enter_context(_torch.uncounted_writes(pool[position]))
                _torch.set_version(pool[position], versions[position])
            for position, values in self._state.items():
                pool[position].data.copy_(values)
            others = {id(x): x.clone() for x in map(pool.__getitem__, targets) if x.grad_fn} | self._copies
            with drawing_from(self._generators):
                results = self._rerun(others)
            # An argument may itself come from the same weights. The caller's pass follows that way, so this must not.
            for node in filter(None, (x.grad_fn for x in others.values())):
                stack.enter_context(node.register_prehook(lambda grads: (None,)))
            for position in stops:
                stack.enter_context(results[position].register_hook(_taking(shares, position)))
            inputs = [others.get(id(pool[position]), pool[position]) for position in targets]
            outputs, seeds = [results[position] for position in given], list(given.values())
            found = torch.autograd.grad(outputs, inputs, seeds, True, is_differentiated, allow_unused=True)
        return [*map(shares.get, stops), *found]


def _taking(shares: dict[int, Tensor], position: int) -> Any:
    def take(grad: Tensor | None) -> Tensor | None:
        if grad is not None:
            shares[position] = grad
        return None if grad is None else torch.zeros_like(grad)

    return take
