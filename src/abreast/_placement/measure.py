"""Measures a training step: by a dry run if the model allows one, and otherwise on small real batches."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.devices import CPU, default_devices
from abreast._core.report import is_library
from abreast._core.tree import leaves, map_tree
from abreast._placement import ambient
from abreast._placement.batches import Arguments, first_rows, rows_of
from abreast._placement.ledger import nbytes_of
from abreast._placement.optimizers import MakeOptimizer, add_optimizer
from abreast._placement.phantom import NeedsData
from abreast._placement.profile import CALLER, NEVER, Block, Loan, Profile, rescaled
from abreast._placement.sandbox import has_user_hooks, sandbox, standing_in
from abreast._placement.scopes import watching
from abreast._placement.tracer import Tracer

# Two, because BatchNorm refuses one.
_SMALL_BATCHES = 2, 4


@dataclass(frozen=True)
class Step:
    """What to measure: `function`, which runs `model`, on `device`, which this machine may lack."""

    model: nn.Module
    function: Callable[..., Any]
    arguments: Arguments
    device: torch.device
    optimizer: MakeOptimizer | None
    #: Measure in training mode, although the model is in evaluation mode now.
    switch_to_training: bool = False

    def with_rows(self, rows: int) -> Step:
        """The same step on the first rows of the batch."""
        return replace(self, arguments=first_rows(self.arguments, rows))

    def has_data(self) -> bool:
        """Whether the step could really be run."""
        return not any(x.is_meta for x in (*self.model.parameters(), *self.model.buffers(), *leaves(self.arguments)))


def _return_results(tracer: Tracer, results: list[Tensor], trained: list[Tensor]) -> None:
    """Charge the caller for copies of the results, and for a loss."""
    ledger, profile = tracer.ledger, tracer.profile
    for result in results:
        if (block := ledger.block_of(result)) is not None:
            profile.loans.append(
                Loan(block, CALLER, ledger.new_tensor_number(), nbytes_of(result), ledger.now, keeps=True)
            )
    ledger.now += 1
    # The user's loss is not known. Cross entropy holds three tensors of the result's size as backward starts.
    profile.blocks += [Block(CALLER, 3 * nbytes_of(y), ledger.now, ledger.now + 1, origin="loss") for y in trained]


def _trace(step: Step, device: torch.device, *, dry: bool, hooks: bool) -> Profile:
    model, on_accelerator = step.model, step.device != CPU
    tracer = Tracer(model, device, dry=dry, for_accelerator=on_accelerator and device == CPU)
    ledger, profile = tracer.ledger, tracer.profile

    def enter(tensor: Tensor) -> Tensor:
        stand_in = ledger.stand_in(tensor, device)
        if ledger.block_of(stand_in) is None:
            block = ledger.add(stand_in, CALLER, origin="input")
            profile.loans.append(Loan(block, 0, ledger.new_tensor_number(), nbytes_of(tensor), 0, keeps=True))
        if tensor.is_leaf:
            return stand_in
        with ledger.unrecorded():
            return ledger.same_block(stand_in.clone(), stand_in)  # The model may write to it, as to no leaf.

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(sandbox(model, step.arguments, device, hooks=hooks))
        if step.switch_to_training:
            for module in model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = True
        with ledger, standing_in(model, lambda x: ledger.stand_in(x, device)), watching(model.modules()):
            tracer.groups.enter_weights()
            args, kwargs = map_tree(enter, step.arguments)
            with ambient.cpu_casting_as(step.device.type) if device == CPU else nullcontext(), tracer.active():
                result = step.function(*args, **kwargs)
            torch.clear_autocast_cache()  # As when the user's own block ends, before backward.
            tracer.end_call()
            results = leaves(result)
            trained = [y for y in results if y.requires_grad]
            trained = [y for y in trained if y.ndim == 0] or trained  # If the model gives its own loss, use that.
            _return_results(tracer, results, trained)
            ledger.first_gradient = len(profile.blocks)
            if trained:
                profile.has_backward = True
                with ambient.casting_as(tuple((k, False, t) for k, _, t in ambient.autocast_of({device.type, "cpu"}))):
                    # Through a mean, so that the gradients of the results are freed as a loss's would be.
                    sum(y.real.mean() if y.is_complex() else y.mean() for y in trained).backward()  # type: ignore[union-attr]
            tracer.groups.seat_the_unused()
            trainable = {block: p for block, p in tracer.groups.parameters.items() if p.requires_grad}
            _keep_gradients(tracer, trainable)
            ledger.close()
        if step.optimizer is not None:
            add_optimizer(profile, trainable, step.optimizer, ledger.now + 1, device, on_accelerator)
    return profile


def _keep_gradients(tracer: Tracer, trainable: dict[int, Tensor]) -> None:
    ledger, blocks = tracer.ledger, tracer.profile.blocks
    for block, parameter in trainable.items():
        gradient = None if parameter.grad is None else ledger.block_of(parameter.grad)
        if gradient is None or parameter.grad is None:  # Other data, or another method, may well train it.
            blocks.append(Block(blocks[block].unit, nbytes_of(parameter), ledger.now, kind="state"))
        else:
            blocks[gradient].kind = "state"
            ledger.pass_gradient(parameter.grad, blocks[block].unit, NEVER)


def _real(step: Step, device: torch.device, hooks: bool) -> Profile:
    rows = rows_of(step.arguments)
    if rows is None or rows <= _SMALL_BATCHES[1]:
        return _trace(step, device, dry=False, hooks=hooks)
    small, large = ((few, _trace(step.with_rows(few), device, dry=False, hooks=hooks)) for few in _SMALL_BATCHES)
    return rescaled(small, large, rows)


def _attempts(step: Step, device: torch.device) -> Iterator[Callable[[], Profile]]:
    """Ways to measure, the cheapest and least intrusive first."""
    for hooks in (False, True) if has_user_hooks(step.model) else (False,):
        yield partial(_trace, step, device, dry=True, hooks=hooks)
        for place in dict.fromkeys([device, CPU]) if step.has_data() else ():
            yield partial(_real, step, place, hooks)


def measure(step: Step) -> Profile:
    """The profile of `step`. The model, the arguments and all random state are left as they were."""
    device = step.device if step.device in default_devices() else CPU
    as_it_is = replace(step, switch_to_training=False)
    lines, failure = [], None
    with private.no_modes():
        for each in (step, as_it_is) if step.switch_to_training else (step,):
            for attempt in _attempts(each, device):
                try:
                    return attempt()
                except Exception as error:
                    lines.append(None if isinstance(error, NeedsData) else _line_of(error))
                    traceback.clear_frames(error.__traceback__)  # They hold the attempt's memory.
                    failure = error
        assert failure is not None
        if isinstance(failure, NeedsData):
            raise ValueError(
                f"The model cannot be measured while it or its arguments are on 'meta': {failure}. "
                "Load its weights on the CPU and pass real arguments, or write the plan by hand."
            ) from failure
        # A line that fails on the whole batch, and on a small one too, is the model's own fault.
        if len(set(lines)) == 1 or not step.has_data() or (rows_of(step.arguments) or 0) <= _SMALL_BATCHES[1]:
            raise failure
        return _trace(as_it_is, CPU, dry=False, hooks=True)


def _line_of(error: Exception) -> tuple[str, int | None]:
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if not is_library(frame.filename)), frames[0])
    return last.filename, last.lineno
