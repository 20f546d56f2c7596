"""A step to measure, and one run of it."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU
from abreast._ops.op import Op
from abreast._placement.measure import layer_drop
from abreast._placement.measure.allocations import Ledger, nbytes_of
from abreast._placement.measure.dry_tensor import Phantom, Phantoms
from abreast._placement.measure.optimizers import MakeOptimizer, add_optimizer
from abreast._placement.measure.sandbox import sandbox, standing_in
from abreast._placement.measure.tracer import Tracer
from abreast._placement.plan.profile import CALLER, NEVER, Block, Loan, Profile
from abreast._placement.run import ambient
from abreast._placement.run.batches import Arguments, first_rows
from abreast._placement.run.crossing import Crossing
from abreast._placement.run.scopes import ending_with, watching
from abreast._state.snapshot import Snapshot
from abreast._state.tree import leaves


@dataclass(frozen=True)
class Step:
    """What to measure: `method` of `model`, a dotted name, on `device`, which this machine may lack."""

    model: nn.Module
    method: str
    arguments: Arguments
    device: torch.device
    optimizer: MakeOptimizer | None
    #: Measure in training mode, although the model is in evaluation mode now.
    switch_to_training: bool = False
    #: Measure without gradients, and budget for no training.
    is_inference: bool = False
    #: Collects the names of what runs of the step have changed for good, such as a global.
    marks: set[str] = field(default_factory=set)

    def with_rows(self, rows: int) -> Step:
        """The same step on the first rows of the batch."""
        return replace(self, arguments=first_rows(self.arguments, rows))

    def has_data(self) -> bool:
        """Whether the step could really be run."""
        return not any(x.is_meta for x in (*self.model.parameters(), *self.model.buffers(), *leaves(self.arguments)))


@dataclass(frozen=True)
class Way:
    """How to run a step."""

    device: torch.device
    #: Makes tensors that take no memory on the device. Without it, the step really runs there.
    phantoms: Callable[[], Phantoms] | None
    hooks: bool
    #: Run the model's own modules, for code that tells them from their shadows. Operations still get stand-ins.
    is_live: bool = False
    luck: layer_drop.Luck | None = None


class _Thread(threading.local):
    #: For each model that this thread is measuring, the way to run a call of its wrapper as part of the step.
    runners: tuple[tuple[nn.Module, Callable[[Op], Any]], ...] = ()


_thread = _Thread()


def runner_for(model: nn.Module) -> Callable[[Op], Any] | None:
    """If this thread is measuring `model`, what runs a method of it. The model, or a hook, may call its wrapper."""
    return next((run for measured, run in _thread.runners if measured is model), None)


def trace(step: Step, way: Way) -> Profile:
    """Run the step once."""
    device, on_accelerator, outer = way.device, step.device != CPU, _thread.runners
    ledger = Ledger(device, way.phantoms and way.phantoms())

    def is_leftover(tensor: Tensor) -> bool:
        return isinstance(tensor, Phantom) or ledger.block_of(tensor) is not None

    snapshot = Snapshot([step.model, step.arguments], step.method.rpartition(".")[2], is_leftover)
    with ExitStack() as stack:
        stack.callback(ledger.forget)
        stack.callback(lambda: step.marks.update(snapshot.missed(logs=True)))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(not step.is_inference))
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(sandbox(snapshot, device))
        stack.enter_context(ending_with(partial(setattr, _thread, "runners", outer)))
        with ledger, standing_in(step.model, partial(ledger.stand_in, device=device), hooks=way.hooks) as shadows:
            model, inward = (step.model, lambda x: x) if way.is_live else (shadows.root, shadows.inward)
            for module in shadows.root.modules() if step.switch_to_training else ():
                module.training = True
            tracer = Tracer(
                step.model, ledger, shadows, for_accelerator=on_accelerator and device == CPU, luck=way.luck
            )
            tracer.doubts_errors = way.phantoms is not None and step.has_data()
            stack.callback(tracer.forget)

            def run(op: Op) -> Any:
                with tracer.active():
                    return inward(op.func)(*op.args, **op.kwargs)

            _thread.runners = ((step.model, run), *outer)
            with watching(model.modules()):
                trainable = _run(step, way, tracer, operator.attrgetter(step.method)(model), inward)
        if step.optimizer is not None:
            add_optimizer(ledger.profile, trainable, step.optimizer, ledger.now + 1, device, on_accelerator)
    return ledger.profile


def _run(step: Step, way: Way, tracer: Tracer, function: Any, inward: Callable[[Any], Any]) -> dict[int, Tensor]:
    """Forward and backward. Returns the parameters that are trained, by block."""
    ledger, profile, device = tracer.ledger, tracer.profile, way.device
    tracer.groups.enter_weights()
    parameters = {} if step.is_inference else tracer.groups.parameters
    trainable = {block: parameter for block, parameter in parameters.items() if parameter.requires_grad}
    gradients = _Gradients(ledger, trainable)
    crossing = Crossing(step.model, step.arguments, step.method.endswith("__call__"))
    args, kwargs = inward(crossing.enter(partial(_enter, ledger)))
    if way.luck is not None:
        layer_drop.steer_host(way.luck)
    generators = layer_drop.host_state()
    with ambient.cpu_casting_as(step.device.type) if device == CPU else nullcontext(), tracer.active():
        result = function(*args, **kwargs)
    torch.clear_autocast_cache()  # As when the user's own block ends, before backward.
    profile.is_random |= layer_drop.host_state() != generators
    tracer.end_call()
    results = crossing.results_in(result)
    trained = [y for y in results if y.requires_grad and not step.is_inference]
    trained = [y for y in trained if y.ndim == 0] or trained  # If the model gives its own loss, use that.
    _return_results(ledger, results, trained)
    ledger.first_gradient = len(profile.blocks)
    if trained:
        profile.has_backward = True
        with ambient.casting_as(tuple((k, False, t) for k, _, t in ambient.autocast_of({device.type, "cpu"}))):
            # Through a mean, so that the gradients of the results are freed as a loss's would be.
            values = (y if y.layout == torch.strided else y.to_dense() for y in trained)
            loss: Any = sum(y.real.mean() if y.is_complex() else y.mean() for y in values)
            try:
                loss.backward()
            except RuntimeError:
                if not tracer.freed_a_graph:  # Else the call was a whole step, and returned its loss only to be read.
                    raise
    profile.unused = tracer.groups.seat_the_unused()
    gradients.keep()
    ledger.close()
    return trainable


def _enter(ledger: Ledger, tensor: Tensor) -> Tensor:
    stand_in = ledger.stand_in(tensor, ledger.device)
    if ledger.block_of(stand_in) is None:
        block = ledger.add(stand_in, CALLER, origin="input")
        ledger.profile.loans.append(Loan(block, 0, ledger.new_tensor_number(), nbytes_of(stand_in), 0, keeps=True))
    if tensor.is_leaf or not stand_in.requires_grad:
        return stand_in
    with ledger.unrecorded():
        return ledger.same_block(stand_in.clone(), stand_in)  # The model may write to it, as to no leaf.


def _return_results(ledger: Ledger, results: list[Tensor], trained: list[Tensor]) -> None:
    """Charge the caller for copies of the results, and for a loss."""
    profile = ledger.profile
    for result in results:
        if (block := ledger.block_of(result)) is not None:
            profile.loans.append(
                Loan(block, CALLER, ledger.new_tensor_number(), nbytes_of(result), ledger.now, keeps=True)
            )
    ledger.now += 1
    # The user's loss is not known. Cross entropy holds three tensors of the result's size as backward starts.
    profile.blocks += [Block(CALLER, 3 * nbytes_of(y), ledger.now, ledger.now + 1, origin="loss") for y in trained]


class _Gradients:
    """Budgets a step as one that accumulates: every `.grad` is there from the start, and a new one is added to it."""

    def __init__(self, ledger: Ledger, trainable: dict[int, Tensor]) -> None:
        self._ledger, self._trainable = ledger, trainable
        self._arrivals: dict[int, tuple[int, int]] = {}  # By the parameter's block: the gradient's block, and the time.
        for block, parameter in trainable.items():
            parameter.register_post_accumulate_grad_hook(partial(_arrived, ledger, self._arrivals, block))

    def keep(self) -> None:
        blocks = self._ledger.profile.blocks
        for block, parameter in self._trainable.items():
            if block in self._arrivals:
                gradient, time = self._arrivals[block]
                blocks[gradient].kind, blocks[gradient].end = "state", min(blocks[gradient].end, time)
            # Other data, or another method, may well train one that got no gradient.
            size = nbytes_of(parameter if parameter.grad is None else parameter.grad)
            blocks.append(Block(blocks[block].unit, size, 0, NEVER, kind="state"))


def _arrived(ledger: Ledger, arrivals: dict[int, tuple[int, int]], block: int, parameter: Tensor) -> None:
    with _torch.no_interception():
        if (
            block not in arrivals
            and parameter.grad is not None
            and (new := ledger.block_of(parameter.grad)) is not None
        ):
            arrivals[block] = new, ledger.now + 1
            ledger.pass_gradient(parameter.grad, ledger.profile.blocks[block].unit, ledger.now + 1)
