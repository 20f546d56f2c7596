"""Compares a program with the eager call, on the user's own tensors, before it is trusted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._compile.gradients import DifferentiableProgram
from abreast._compile.guards import is_same
from abreast._compile.program import Given, Program, Rerun
from abreast._compile.results import Result
from abreast._compile.undo import Undo, values_of
from abreast._state.seeds import generators_of

# A program may differ from the eager call by this many times what rounding alone changes.
_MARGIN = 16


class Outcome(NamedTuple):
    """Copies of all that a call has left: its result, the gradients, the tensors that it wrote, and the generators."""

    tensors: list[Tensor | None]
    constants: list[Any]


class Trial:
    """`take_apart` gives the `Result` of a value."""

    def __init__(self, program: Program, given: Given, pool: list[Tensor], take_apart: Callable[[Any], Result]) -> None:
        self._program, self._given, self._pool, self._take_apart = program, given, pool, take_apart
        self.undo = Undo(given.leaves, program.devices)
        for position in program.written:
            self.undo.guard(pool[position])
        self._unwritten = [tensor for position, tensor in enumerate(pool) if position not in program.written]

    def outcome(self, result: Result, gradients: Sequence[Tensor]) -> Outcome:
        """Of a call that has just given `result`."""
        written = [tensor for tensor, _ in self.undo.saved.values()]
        generators = generators_of({torch.device("cpu"), *self._program.devices}).values()
        tensors = [*written, *result.tensors, *(leaf.grad for leaf in self._given.leaves), *gradients, *generators]
        versions = list(map(_torch.version, self._unwritten))
        return Outcome([x if x is None else values_of(x) for x in tensors], [*result.constants, *versions])

    def run(self, rerun: Rerun, *, nudged: bool = False) -> Outcome:
        """Run the program, and undo that. If `nudged`, each number in its inputs is first moved by a rounding error."""
        program, pool, nudges = self._program, self._pool, Undo([], [])
        with self.undo, nudges:
            for tensor in (pool[position] for position in program.inputs if nudged):
                if tensor.is_floating_point() and tensor.is_contiguous():
                    nudges.guard(tensor)
                    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
                    with torch.inference_mode():
                        tensor.data.mul_((1 + noise.double() * torch.finfo(tensor.dtype).eps).to(tensor))
            value, gradients = program(self._given, pool, rerun), []
            if isinstance(program, DifferentiableProgram):
                backward, tensors = program.backward, self._take_apart(value).tensors
                roots, targets = [tensors[i] for i in backward.used], [pool[i] for i in backward.reached]
                gradients = list(torch.autograd.grad(roots, targets, backward.seeds))
            return self.outcome(self._take_apart(value), gradients)

    def agree(self, expected: Outcome, actual: Outcome, noise: tuple[Outcome, Outcome] | None) -> bool:
        """`noise` are two outcomes that differ by rounding alone.

        Without them, a gradient that is truly zero, as for a bias before BatchNorm, would never agree.
        """
        sizes = [(len(each.tensors), len(each.constants)) for each in (expected, actual)]
        if sizes[0] != sizes[1] or not all(map(is_same, expected.constants, actual.constants)):
            return False
        eps = max((torch.finfo(dtype).eps for dtype in self._program.dtypes), default=0.0)
        starts = [values for _, values in self.undo.saved.values()]
        for position, (wanted, got) in enumerate(zip(expected.tensors, actual.tensors, strict=True)):
            if wanted is None or got is None or (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
                if wanted is None and got is None:
                    continue
                return False
            allowed = 0.0
            if wanted.is_floating_point() or wanted.is_complex():
                # A step changes a weight by little, so its error is measured against that change.
                size = _distance(wanted, torch.zeros_like(wanted), finite=True)
                change = _distance(wanted, starts[position], finite=True) if position < len(starts) else size
                allowed = eps ** (1 / 3) * change + 4 * torch.finfo(wanted.dtype).eps * size
            if noise is not None:
                allowed += _MARGIN * _distance(*(each.tensors[position] for each in noise), finite=True)
            if not _distance(wanted, got) <= allowed:
                return False
        return True


def _distance(first: Any, second: Any, *, finite: bool = False) -> float:
    """It is not finite if only one has a NaN or an infinity somewhere, unless `finite` leaves those places out."""
    same = (first == second) | (first.isnan() & second.isnan())
    dtype = torch.complex128 if first.is_complex() else torch.float64
    difference = (first.to(dtype) - second.to(dtype)).masked_fill(same, 0).abs()
    return float(torch.linalg.vector_norm(difference.nan_to_num(0, 0, 0) if finite else difference))
