"""A step to measure, and one run of it."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.shell import Shell
from abreast._ops.op import Op
from abreast._placement.measure import layer_drop
from abreast._placement.measure.allocations import Recorder, nbytes_of
from abreast._placement.measure.dry_tensor import DryRun, DryTensor
from abreast._placement.measure.optimizers import MakeOptimizer, add_optimizer
from abreast._placement.measure.sandbox import sandbox, shadows_with_stand_ins
from abreast._placement.measure.tracer import Tracer
from abreast._placement.plan.profile import CALLER, Allocation, Profile
from abreast._placement.run import autocast
from abreast._placement.run.batches import Arguments, first_rows
from abreast._placement.run.call_io import CallIO
from abreast._placement.run.module_calls import cleanup, intercepting
from abreast._state.generators import PythonStates
from abreast._state.snapshot import Snapshot
from abreast._state.tree import leaves

#: Runs a measured call with its batch in pieces, and returns its result.
Splitter = Callable[[Tracer, Op, CallIO], Any]


@dataclass(frozen=True)
class Step:
    """What to measure: `method` of `model`, a dotted name, on `device`, which this machine may lack."""

    model: nn.Module
    method: str
    arguments: Arguments
    device: torch.device
    optimizer: MakeOptimizer | None
    #: The model is in evaluation mode now, but will be trained. So measure in training mode, if that works.
    is_validation: bool = False
    #: Measure without gradients, and budget for no training.
    is_inference: bool = False
    #: If this is set, the step is also measured with its batch in pieces.
    splitter: Splitter | None = None
    #: Whether the plan may do without pieces, if that fails.
    may_stay_whole: bool = False
    #: Collects the names of what runs of the step have changed for good, such as a global.
    not_restored: set[str] = field(default_factory=set)

    def with_rows(self, rows: int) -> Step:
        """The same step on the first rows of the batch."""
        return replace(self, arguments=first_rows(self.arguments, rows))

    def has_data(self) -> bool:
        """Whether the step could really be run."""
        return not any(x.is_meta for x in (*self.model.parameters(), *self.model.buffers(), *leaves(self.arguments)))


@dataclass(frozen=True)
class Attempt:
    """One way to run a step."""

    device: torch.device
    #: "dry" runs on dry tensors. "host" does too, for the device's choice of kernels, but the CPU computes all values.
    kind: Literal["dry", "host", "real"]
    switch_to_training: bool = False
    #: Whether the user's module hooks run.
    hooks: bool = False
    #: False for a model that fails on shadows, as by comparing modules' ids. Its operations still get stand-ins.
    shadows: bool = True
    #: Unless this is set, a run that computes all values takes only a few rows.
    whole_batch: bool = False
    forced_draws: layer_drop.Extreme | None = None


# By the ids of a thread and of the model that it is measuring. See `runner_for`.
_runners: dict[tuple[int, int], Callable[[Op], Any]] = {}


def runner_for(model: nn.Module) -> Callable[[Op], Any] | None:
    """If this thread is measuring `model`, a function that runs a call of its wrapper as part of the measured step."""
    return _runners.get((threading.get_ident(), id(model))) if _runners else None


def trace(step: Step, attempt: Attempt) -> Profile:
    """Run the step once."""
    device, on_accelerator, key = attempt.device, step.device != CPU, (threading.get_ident(), id(step.model))
    recorder = Recorder(device, None if attempt.kind == "real" else DryRun(all_values=attempt.kind == "host"))

    def is_leftover(tensor: Tensor) -> bool:
        if isinstance(tensor, Shell):
            return any(map(is_leftover, tensor.parts()))
        return isinstance(tensor, DryTensor) or recorder.allocation_of(tensor) is not None

    snapshot = Snapshot([step.model, step.arguments], step.method.rpartition(".")[2], is_leftover)
    with ExitStack() as stack:
        stack.callback(recorder.release)
        stack.callback(lambda: step.not_restored.update(snapshot.missed(logs=True)))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(not step.is_inference))
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(sandbox(snapshot, device))
        stack.enter_context(cleanup(partial(_runners.pop, key, None)))
        stand_in = partial(recorder.stand_in, device=device)
        with recorder, shadows_with_stand_ins(step.model, stand_in, hooks=attempt.hooks) as shadows:
            model, inward = (shadows.root, shadows.inward) if attempt.shadows else (step.model, lambda x: x)
            for module in shadows.root.modules() if attempt.switch_to_training else ():
                module.training = True
            tracer = Tracer(step.model, recorder, shadows, on_accelerator and device == CPU, attempt.forced_draws)
            tracer.real_run_may_follow = attempt.kind != "real" and step.has_data()
            stack.callback(tracer.release)

            def run(op: Op) -> Any:
                with tracer.active():
                    return inward(op.func)(*op.args, **op.kwargs)

            _runners[key] = run
            with intercepting(model.modules()):
                trainable = _run(step, tracer, operator.attrgetter(step.method)(model), inward)
        if step.optimizer is not None:
            add_optimizer(recorder, trainable, step.optimizer, on_accelerator)
    return recorder.profile


def _run(step: Step, tracer: Tracer, function: Any, inward: Callable[[Any], Any]) -> dict[Allocation, Tensor]:
    """Forward and backward. Returns the parameters that are trained."""
    recorder, profile = tracer.recorder, tracer.profile
    trainable = {key: p for key, p in tracer.order.parameters.items() if p.requires_grad and not step.is_inference}
    for weight, parameter in trainable.items():
        parameter.register_post_accumulate_grad_hook(partial(_accumulate, recorder, weight))
    io = CallIO(step.model, step.method, step.arguments)
    args, kwargs = inward(io.map_inputs(partial(_argument, recorder)))
    if tracer.forced_draws is not None:
        layer_drop.force_host_draws(tracer.forced_draws)
    generators = PythonStates()
    with autocast.cpu_following(step.device.type) if recorder.device == CPU else nullcontext(), tracer.active():
        recorder.log.is_split = step.splitter is not None
        call = Op(function, args, kwargs)
        result = call.run() if step.splitter is None else step.splitter(tracer, call, io)
    torch.clear_autocast_cache()  # As when the user's own block ends, before backward.
    profile.is_random |= bool(generators.moved())
    tracer.end_call()
    results = io.outputs_in(result)
    for y in results:
        recorder.use(y, CALLER, keeps_alive=True)
    recorder.backward_start = recorder.now = recorder.now + 1
    if trained := [y for y in results if y.requires_grad and not step.is_inference]:
        _backward(tracer, [y for y in trained if y.ndim == 0] or trained)  # If the model gives its own loss, use that.
    profile.backward, recorder.log.is_split = range(recorder.backward_start, recorder.now + 1), False
    profile.unused = tracer.order.add_unused()
    # Gradients may accumulate, so count each `.grad` from the start. Another batch may reach the unused parameters.
    for weight, parameter in trainable.items():
        size = nbytes_of(parameter if parameter.grad is None else parameter.grad)
        profile.allocations.append(Allocation(weight.layer, size, 0, kind="state", weight=weight.weight))
    recorder.finish()
    return trainable


def _argument(recorder: Recorder, tensor: Tensor) -> Tensor:
    """What the model gets for one of the caller's tensors."""
    stand_in = recorder.stand_in(tensor, recorder.device)
    if (allocation := recorder.allocation_of(stand_in)) is None:
        allocation = recorder.add(stand_in, CALLER, origin="input")
        recorder.use(stand_in, 0, keeps_alive=True)
    if tensor.is_leaf or not stand_in.requires_grad:
        return stand_in
    with recorder.unrecorded():
        return recorder.count_as(stand_in.clone(), allocation)  # The model may write to it, which a leaf would refuse.


def _backward(tracer: Tracer, results: list[Tensor]) -> None:
    profile, now = tracer.profile, tracer.recorder.now
    profile.has_backward = True
    # The user's loss is not known. Cross entropy holds three tensors of the result's size as backward starts.
    profile.allocations += [Allocation(CALLER, 3 * nbytes_of(y), now, now + 1, origin="loss") for y in results]
    settings = autocast.settings_of({tracer.recorder.device.type, "cpu"})
    with autocast.using(tuple((kind, False, dtype) for kind, _, dtype in settings)):
        # Through a mean, so that the gradients of the results are freed as a loss's would be.
        values = (y if y.layout == torch.strided else y.to_dense() for y in results)
        loss: Any = sum(y.real.mean() if y.is_complex() else y.mean() for y in values)
        try:
            loss.backward()
        except RuntimeError:
            if not tracer.freed_a_graph:  # Otherwise the model ran backward itself, and returned its loss to be logged.
                raise


def _accumulate(recorder: Recorder, weight: Allocation, parameter: Tensor) -> None:
    """Count a new gradient as freed now, as it would be after it was added to an earlier `.grad`."""
    with _torch.no_interception():
        if parameter.grad is not None and (gradient := recorder.allocation_of(parameter.grad)) is not None:
            gradient.kind, gradient.end = "state", min(gradient.end, recorder.now + 1)
            gradient.weight = weight.weight
            recorder.use_gradient(parameter.grad, weight.layer)
