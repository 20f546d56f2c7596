"""Runs the calls of one ModelParallel: makes a plan when one is needed, moves the weights, and runs the transform."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from abreast._dispatch.gates import for_the_callers_checkpoint
from abreast._ops.op import Op
from abreast._placement import advice
from abreast._placement.measure.sandbox import unmeasured
from abreast._placement.measure.step import runner_for
from abreast._placement.plan.plan import Plan
from abreast._placement.planning import PlanOptions, plan_call
from abreast._placement.run import moving
from abreast._placement.run.batches import Arguments, first_rows
from abreast._placement.run.call_io import CallIO
from abreast._placement.run.pipeline import Forecast
from abreast._placement.run.placement import Placement
from abreast._placement.run.shared import before_reading_weights, shared_state
from abreast._placement.run.transform import PlaceTransform
from abreast._state.contents import Closed

#: Gives the transform for one call.
MakeTransform = Callable[[Placement, Forecast, Arguments], PlaceTransform]

_ONLY_INFERENCE = (
    "This call records gradients, but the current plan has room only for inference, and no plan for training fits. "
    "If you do not mean to train, call the model under torch.no_grad()."
)


@dataclass
class Placer(Closed):
    """The current plan, and what is needed to make the next. It is pickled with the wrapper."""

    options: PlanOptions
    plan: Plan | None = None
    #: Whether the plan was made for a method with no backward, such as `generate`. A training call then replaces it.
    is_provisional: bool = False
    #: If the plan has no memory for training: the methods that are known not to train. Any other call plans again.
    inference_methods: frozenset[str] | None = None
    #: By method and `model.training`.
    forecasts: dict[Hashable, Forecast] = field(default_factory=dict)

    def call(
        self,
        model: nn.Module,
        method: str,
        op: Op,
        make_transform: MakeTransform | None,
        output: torch.device | None = None,
    ) -> Any:
        """Run `op`, a call of the dotted name `method`. Without `make_transform`, it runs as plain PyTorch."""
        if runner := runner_for(model):
            return runner(op)
        io = CallIO(model, method, arguments := (op.args, op.kwargs))
        if make_transform is not None:
            self._plan_for(model, method, io, arguments)
        if make_transform is None or (plan := self.plan) is None:
            return op.run()
        placement = moving.move_weights(model, plan)
        if _is_step(io):
            moving.require_data(placement.tensors)
        try:
            transform = make_transform(placement, self.forecasts.setdefault((method, model.training), {}), arguments)
            with for_the_callers_checkpoint():
                result = transform.run(op.func, io, output or (io.inputs[0].device if io.inputs else plan.devices[0]))
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"{error}\n{advice.plan_again(plan, arguments)}") from error
        shared_state(model).note_returned_weights(transform.returned_weights)
        advice.warn_if_backward_may_not_fit(plan, model, arguments, result)
        return result

    def plan_for(self, model: nn.Module, method: str, arguments: Arguments, rows: int | None) -> bool:
        """Make a plan for so many `rows` of this call, or for all, if it needs one. Returns whether it did."""
        io = CallIO(model, method, arguments)
        is_needed = _is_step(io) and self._needs_plan(method, io.is_forward)
        return is_needed and self._plan_for(model, method, io, first_rows(arguments, rows) if rows else arguments)

    def _plan_for(self, model: nn.Module, method: str, io: CallIO, arguments: Arguments) -> bool:
        if _is_step(io) and self._needs_plan(method, io.is_forward):
            with moving.planning_lock:
                if self._needs_plan(method, io.is_forward):  # Another thread may have made one meanwhile.
                    self._make_plan(model, method, io.is_forward, arguments)
                    return True
        return False

    def _needs_plan(self, method: str, is_forward: bool) -> bool:
        if self.plan is None or not torch.is_grad_enabled():
            return self.plan is None
        if self.inference_methods is not None:
            return method not in self.inference_methods
        return self.is_provisional and is_forward

    def _make_plan(self, model: nn.Module, method: str, is_forward: bool, arguments: Arguments) -> None:
        moving.require_data(dict([*model.named_parameters(), *model.named_buffers()]))
        try:
            plan, options, has_backward, is_inference = plan_call(model, method, arguments, self.options)
        except torch.OutOfMemoryError as error:
            if self.inference_methods is None:
                raise
            raise torch.OutOfMemoryError(f"{_ONLY_INFERENCE}\n{error}") from None
        known = (self.inference_methods or frozenset()) | ({method} if torch.is_grad_enabled() else set())
        vars(self).update(  # In one step, so that neither another thread nor Ctrl-C finds only some of these set.
            options=options,
            plan=plan,
            is_provisional=not has_backward and not is_forward,
            inference_methods=known if is_inference else None,
        )


def _is_step(io: CallIO) -> bool:
    """Another method without tensors is more likely `save` than a step, and measuring would run it twice."""
    return io.is_forward or bool(io.inputs)


def state_dict_of(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`model.state_dict(...)`, with real tensors even if a call of the model is running."""
    with unmeasured() if runner_for(model) else nullcontext():
        before_reading_weights(model)
        return model.state_dict(*args, **kwargs)
