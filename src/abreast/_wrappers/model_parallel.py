"""`ModelParallel`: one model's layers over several devices."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import nn

from abreast import _torch
from abreast._devices import CPU, Device, as_device, as_devices
from abreast._dispatch.gates import for_the_callers_checkpoint
from abreast._dispatch.stack import current_transform
from abreast._microbatches.exact import ExactPipeline
from abreast._microbatches.separate import SeparatePipeline
from abreast._ops.op import Op
from abreast._placement import advice
from abreast._placement.measure.optimizers import MakeOptimizer
from abreast._placement.measure.sandbox import unobserved
from abreast._placement.measure.step import runner_for
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.sizes import Memory, given_budgets
from abreast._placement.planning import PlanOptions, plan_call
from abreast._placement.run import batches, moving
from abreast._placement.run.crossing import Crossing
from abreast._placement.run.moving import planning_lock
from abreast._placement.run.pipeline import Needs
from abreast._placement.run.placement import Placement, check_names
from abreast._placement.run.shared import shared_by_calls
from abreast._placement.run.transform import PlaceTransform
from abreast._split.tensor import Split
from abreast._wrappers.base import Path, descend, method_of
from abreast._wrappers.multi_device import MultiDeviceWrapper

_ONLY_INFERENCE = (
    "This call records gradients, but the plan in force has room only for inference, and stays. If you do not mean to "
    "train, call the model under torch.no_grad()."
)


class ModelParallel(MultiDeviceWrapper):
    """Runs a model that fits no single device, with its layers spread over several, and no edit to it.

    Each operation runs where its weights are, and its operands follow. Arguments may be on any device, and results
    return to the device of the first tensor argument.

    Args:
        module: The model. It may be on `meta`, until `load_state_dict`.
        plan: A `Plan`, or a mapping such as `{"encoder": 0, "head": "cpu"}`. By default the first call makes one, as
            `abreast.plan` would from `devices`, `memory`, `optimizer`, `recompute` and `headroom`.
        microbatches: Cut each batch of B rows, on its first axis, into this many parts, so that the devices overlap.
            Results equal the whole batch's, and an operation that mixes rows raises.
        statistics: "microbatch" lets such operations, BatchNorm for one, see each micro-batch alone. A result with no
            batch axis is then the mean of the micro-batches', weighted by their rows.
    """

    _reserved = ("module", "plan", "microbatches")
    _plan: Plan | None
    _request: PlanOptions
    _microbatches: int
    _statistics: str
    _needs: dict[Hashable, Needs]
    #: The plan was made for a method that cannot train, such as `generate`, and gives way to the first call that can.
    _provisional = False
    #: If the plan has no room for training, the methods that are known not to train. Any other call may need one.
    _inference: frozenset[str] | None = None

    def __init__(
        self,
        module: nn.Module,
        plan: Plan | Mapping[str, Device] | None = None,
        *,
        devices: Iterable[Device] | None = None,
        memory: Memory | None = None,
        microbatches: int = 1,
        statistics: Literal["batch", "microbatch"] = "batch",
        optimizer: MakeOptimizer | None = torch.optim.Adam,
        recompute: bool = False,
        headroom: float = 0.1,
    ) -> None:
        super().__init__(module)
        self.microbatches = microbatches
        if statistics not in ("batch", "microbatch"):
            raise ValueError(f"statistics is 'batch' or 'microbatch', but got {statistics!r}.")
        plan = None if plan is None else _as_plan(plan)
        chosen = None if devices is None else as_devices(devices)
        if plan is not None and chosen is not None and (others := [str(d) for d in plan.devices if d not in chosen]):
            raise ValueError(f"The plan uses {others}, which devices={devices!r} leaves out. Pass only the plan.")
        if plan is not None and chosen is None and not isinstance(memory, Mapping):
            chosen = _present(plan)
        request = PlanOptions(given_budgets(chosen, memory, present=True), optimizer, recompute, headroom)
        self._own(_plan=None, _request=request, _statistics=statistics)
        self.plan = plan

    @property
    def plan(self) -> Plan | None:
        """The plan in force. Assign another to move the model, or None to plan again at the next call."""
        return self._plan

    @plan.setter
    def plan(self, plan: Plan | Mapping[str, Device] | None) -> None:
        if plan is not None:
            plan = _as_plan(plan)
            _present(plan)
            check_names(plan, self._wrapped)
        self._own(_plan=plan, _provisional=False, _inference=None, _needs={})
        if self._moved_to is None:
            self._place()

    @property
    def microbatches(self) -> int:
        """How many parts each batch is cut into. It may be changed between calls."""
        return self._microbatches

    @microbatches.setter
    def microbatches(self, count: int) -> None:
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"microbatches is a whole number from 1 up, but got {count!r}.")
        self._own(_microbatches=count)

    def extra_repr(self) -> str:
        pipeline = f", microbatches={self._microbatches}" if self._microbatches > 1 else ""
        return f"devices={[str(device) for device in self._target_devices()]}{pipeline}"

    # Placing

    def _target_devices(self) -> Sequence[torch.device]:
        # A plan's own devices would not do: it may use only the CPU, and `.cuda()` must still leave it alone.
        return list(dict.fromkeys([*(self._plan.devices if self._plan else ()), *self._request.budgets]))

    def _place(self) -> None:
        if self._plan is not None:
            moving.move_weights(self._wrapped, self._plan)

    def _materialize(self, state: Mapping[str, Any] | None, prefix: str = "") -> None:
        moving.materialize(self._wrapped, self._moved_to or self._plan or CPU, state, prefix)

    def to_empty(self, *, device: Device | None = None, recurse: bool = True) -> ModelParallel:
        """Give each tensor on `meta` uninitialized memory on its own device; on the CPU, while there is no plan."""
        self._materialize(None)
        return self

    def _rename_keys(self, state: dict[str, Any], prefix: str) -> None:
        super()._rename_keys(state, prefix)
        self._materialize(state, prefix)  # Every way of loading passes here first.

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """As `nn.Module.load_state_dict`. Each tensor goes straight to its device, also in a model built on `meta`."""
        result = super().load_state_dict(state_dict, strict=strict, assign=assign)
        if self._moved_to is None:
            self._place()
        return result

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with unobserved() if runner_for(self._wrapped) else nullcontext():
            self._check_copies()
            state = super().state_dict(*args, **kwargs)
        # In the middle of a call, a buffer may hold one micro-batch's rows.
        prefix, before = kwargs.get("prefix", ""), shared_by_calls(self._wrapped).tensors
        state.update(
            {prefix + name: x.detach() for name, x in before.items() if isinstance(state.get(prefix + name), Split)}
        )
        return state

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        self._check_copies()
        return super().named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        self._check_copies()
        return super().named_buffers(*args, **kwargs)

    def _check_copies(self) -> None:
        """The caller is about to read the model's tensors, and may think that it has changed one."""
        if not torch.compiler.is_compiling() and current_transform() is None:
            shared_by_calls(self._wrapped).check_copies()

    # Running

    def _needs_plan(self, method: str, is_forward: bool) -> bool:
        if self._plan is None or not torch.is_grad_enabled():
            return self._plan is None
        return method not in self._inference if self._inference is not None else self._provisional and is_forward

    def _plan_for(self, method: str, is_forward: bool, arguments: batches.Arguments) -> None:
        moving.require_data(dict([*self._wrapped.named_parameters(), *self._wrapped.named_buffers()]))
        try:
            plan, options, has_backward, is_inference = plan_call(self._wrapped, method, arguments, self._request)
        except torch.OutOfMemoryError as error:
            if self._inference is None:
                raise
            raise torch.OutOfMemoryError(f"{_ONLY_INFERENCE}\n{error}") from None
        known = (self._inference or frozenset()) | ({method} if torch.is_grad_enabled() else set())
        self._own(
            _plan=plan,
            _request=options,
            _provisional=not has_backward and not is_forward,
            _inference=known if is_inference else None,
        )

    def _invoke(self, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = Op(method_of(descend(self._wrapped, path), method), args, kwargs)
        if measuring := runner_for(self._wrapped):
            return measuring(op)
        name, is_forward = ".".join([*path, method]), method in ("__call__", "forward")
        crossing = Crossing(self._wrapped, (args, kwargs), is_forward)
        tensors = crossing.tensors
        # A method without tensors is more likely `save` than a step, and measuring would run it twice.
        if self._moved_to is not None or (self._plan is None and not tensors and not is_forward):
            return op.run()
        if (tensors or is_forward) and self._needs_plan(name, is_forward):
            with planning_lock:
                if self._needs_plan(name, is_forward):  # Another thread may have made one meanwhile.
                    self._plan_for(name, is_forward, (args, kwargs))
        plan = self._plan
        assert plan is not None
        placement = moving.move_weights(self._wrapped, plan)
        if tensors or is_forward:
            moving.require_data(placement.tensors)
        home = tensors[0].device if tensors else placement.devices[0]
        try:
            call = self._call_for(placement, (name, self.training), (args, kwargs))
            with for_the_callers_checkpoint():
                result = call.run(op.func, crossing, home)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"{error}\n{advice.plan_again(plan, (args, kwargs))}") from error
        shared_by_calls(self._wrapped).note_copies(call.copied_state)
        advice.warn_if_backward_may_not_fit(plan, self._wrapped, (args, kwargs), result)
        return result

    def _call_for(self, placement: Placement, key: Hashable, arguments: batches.Arguments) -> PlaceTransform:
        count = min(self._microbatches, batches.rows_of(arguments) or 0) if self._microbatches > 1 else 1
        # Split tensors cannot hold those of a `torch.func` transform, and the whole batch gives the same answer.
        if count < 2 or (self._statistics == "batch" and _torch.in_func_transform()):
            return PlaceTransform(placement)
        kind = ExactPipeline if self._statistics == "batch" else SeparatePipeline
        return kind(placement, self._needs.setdefault(key, {}), count)


def _as_plan(plan: Plan | Mapping[str, Device]) -> Plan:
    return plan if isinstance(plan, Plan) else Plan(plan)


def _present(plan: Plan) -> list[torch.device]:
    """The devices that `plan` uses, which must be on this machine."""
    for name, device in plan.placement.items():
        try:
            as_device(device)
        except ValueError as error:
            raise ValueError(f"The plan puts {name!r} where it cannot run. {error} Or plan again here.") from None
    return plan.devices
