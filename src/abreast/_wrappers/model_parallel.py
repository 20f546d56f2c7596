"""`ModelParallel`: one model's layers over several devices."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from abreast._devices import CPU, Device, as_devices
from abreast._loading.empty import Where
from abreast._microbatches.choice import transform_for
from abreast._microbatches.cuts import cut_weights, join_weights
from abreast._ops.op import Op
from abreast._placement.measure.optimizers import MakeOptimizer
from abreast._placement.placer import Placer, state_dict_of
from abreast._placement.plan.layout import is_count
from abreast._placement.plan.plan import Plan
from abreast._placement.plan.sizes import Memory
from abreast._placement.run import moving
from abreast._placement.run.batches import Arguments
from abreast._placement.run.module_calls import cleanup
from abreast._placement.run.pipeline import Forecast
from abreast._placement.run.placement import Placement, check_names
from abreast._placement.run.shared import before_reading_weights
from abreast._placement.run.transform import PlaceTransform
from abreast._wrappers.base import Path, descend, method_of
from abreast._wrappers.loading import needs_values
from abreast._wrappers.multi_device import MultiDeviceWrapper
from abreast._wrappers.planning import plan_options, replicated

_NO_REPLICAS = "With statistics='microbatch' each micro-batch is a batch of its own, which replicas cannot share."
# These methods of a transformers model read or replace the memory of its tensors.
_NEED_WHOLE_WEIGHTS = "save_pretrained", "resize_token_embeddings"


class ModelParallel(MultiDeviceWrapper):
    """Runs a model that fits no single device, with its layers spread over several, and no edit to it.

    Each operation runs where its weights are, and its operands follow. Arguments may be on any device, and results
    return to the device of the first tensor argument.

    Args:
        module: The model. It may be on `meta`, until `load_state_dict`.
        plan: A `Plan`, or a mapping such as `{"encoder": 0, "head": "cpu"}`. By default the first call makes one, as
            `abreast.plan` would from `devices`, `memory`, `optimizer`, `recompute`, `headroom` and `speeds`.
        replicas: How many copies of the stages share the batch, each on devices of its own. With "auto", the planner
            chooses them, and `microbatches` too if that is left at 1.
        microbatches: Split each replica's rows, on the first axis, into this many parts, so that stages overlap.
            Results equal the whole batch's. The parts wait for each other at an operation that mixes rows.
        statistics: "microbatch" lets such operations, BatchNorm for one, see each micro-batch alone. A result with no
            batch axis is then the mean of the micro-batches', weighted by their rows.
    """

    _reserved = ("module", "plan", "microbatches")
    _placer: Placer
    _microbatches: int
    _statistics: str
    #: Whether `_microbatches` overrides the plan's, even if it is 1.
    _has_own_microbatches = False
    #: Whether the user has chosen the devices.
    _names_devices = True

    def __init__(
        self,
        module: nn.Module,
        plan: Plan | Mapping[str, Device] | None = None,
        *,
        devices: Iterable[Device] | None = None,
        memory: Memory | None = None,
        replicas: int | Literal["auto"] = 1,
        microbatches: int = 1,
        statistics: Literal["batch", "microbatch"] = "batch",
        optimizer: MakeOptimizer | None = torch.optim.Adam,
        recompute: bool = False,
        headroom: float = 0.1,
        speeds: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(module)
        self.microbatches = microbatches
        if statistics not in ("batch", "microbatch"):
            raise ValueError(f"statistics is 'batch' or 'microbatch', but got {statistics!r}.")
        if statistics == "microbatch" and replicas != 1:
            raise ValueError(f"{_NO_REPLICAS} Leave out one of statistics and replicas={replicas!r}.")
        plan = None if plan is None else _as_plan(plan)
        chosen = None if devices is None else as_devices(devices)
        is_named = plan is not None or chosen is not None or isinstance(memory, Mapping)
        if plan and chosen and (others := [str(device) for device in plan.all_devices if device not in chosen]):
            raise ValueError(f"The plan uses {others}, which devices={devices!r} leaves out. Pass only the plan.")
        if plan is not None and is_count(replicas) and replicas != 1:
            named = as_devices(chosen or (memory if isinstance(memory, Mapping) else None))
            plan = replicated(plan, int(replicas), named)
        if plan is not None and chosen is None and not isinstance(memory, Mapping):
            chosen = _checked_devices(plan)
        count = None if microbatches == 1 and statistics == "batch" else microbatches
        options = plan_options(
            chosen,
            memory,
            present=True,
            optimizer=optimizer,
            recompute=recompute,
            headroom=headroom,
            replicas=replicas,
            microbatches=count,
            speeds=speeds,
        )
        self._own(_placer=Placer(options), _statistics=statistics, _has_own_microbatches=False, _names_devices=is_named)
        self.plan = plan

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_placer" not in state:  # Release 0.1.0 kept these on the wrapper.
            options, plan, is_provisional, _ = map(state.pop, ("_request", "_plan", "_provisional", "_needs"))
            state["_placer"] = Placer(options, plan, is_provisional)
        super().__setstate__(state | {"_placer": copy.copy(state["_placer"])})  # `copy.copy` must not share it.

    @property
    def plan(self) -> Plan | None:
        """The current plan. Assign another to move the model, or None to plan again at the next call."""
        return self._placer.plan

    @plan.setter
    def plan(self, plan: Plan | Mapping[str, Device] | None) -> None:
        if plan is not None:
            plan = _as_plan(plan)
            _checked_devices(plan)
            check_names(plan, self._wrapped)
            if self._statistics == "microbatch" and plan.replicas > 1:
                raise ValueError(f"{_NO_REPLICAS} Leave out statistics, or the plan's replica_devices.")
        self._own(_placer=Placer(self._placer.options, plan))
        self._place()

    @property
    def microbatches(self) -> int:
        """Into how many parts each replica splits its rows: by default, the plan's. You may change it between calls."""
        is_own = self._has_own_microbatches or self._microbatches > 1 or self.plan is None
        return self._microbatches if is_own else self.plan.microbatches  # type: ignore[union-attr]

    @microbatches.setter
    def microbatches(self, count: int) -> None:
        if not is_count(count):
            raise ValueError(f"microbatches is a whole number from 1 up, but got {count!r}.")
        self._own(_microbatches=count, _has_own_microbatches=True)

    def extra_repr(self) -> str:
        pipeline = f", microbatches={self.microbatches}" if self.microbatches > 1 else ""
        replicas = f", replicas={self.plan.replicas}" if self.plan and self.plan.replicas > 1 else ""
        return f"devices={[str(device) for device in self._target_devices()]}{replicas}{pipeline}"

    def _target_devices(self) -> Sequence[torch.device]:
        # The budgets' devices count too: a plan may use only the CPU, and `.cuda()` must still leave the model there.
        return list(dict.fromkeys([*(self.plan.all_devices if self.plan else ()), *self._placer.options.budgets]))

    def _place(self) -> None:
        if self.plan is not None and self._moved_to is None:
            cut_weights(Placement(self.plan, self._wrapped))  # First, as that makes room.
            moving.move_weights(self._wrapped, self.plan)

    def _leave_for(self, device: torch.device) -> None:
        join_weights(self._wrapped, device)

    def _where(self) -> Where:
        if self.plan is None:
            return lambda _: CPU
        placement = Placement(self.plan, self._wrapped)
        return lambda tensor: CPU if id(tensor) in placement.cuts else placement.device_of(tensor)

    def _to_be_cut(self) -> Container[int]:
        return () if self.plan is None or self._moved_to is not None else Placement(self.plan, self._wrapped).cuts

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return state_dict_of(self._wrapped, *args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        before_reading_weights(self._wrapped)
        return super().named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        before_reading_weights(self._wrapped)
        return super().named_buffers(*args, **kwargs)

    @needs_values
    def _invoke(self, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = Op(method_of(descend(self._wrapped, path), method), args, kwargs)
        if method in _NEED_WHOLE_WEIGHTS and self._to_be_cut():
            with cleanup(self._place):
                join_weights(self._wrapped, CPU)
                return op.run()
        make_transform = None if self._moved_to else self._transform_for
        return self._placer.call(self._wrapped, ".".join([*path, method]), op, make_transform)

    def _transform_for(self, placement: Placement, forecast: Forecast, arguments: Arguments) -> PlaceTransform:
        return transform_for(self.microbatches, self._statistics, placement, forecast, arguments)


def _as_plan(plan: Plan | Mapping[str, Device]) -> Plan:
    return plan if isinstance(plan, Plan) else Plan(plan)


def _checked_devices(plan: Plan) -> list[torch.device]:
    """The devices that `plan` uses, which must be on this machine."""
    places = [(repr(name), [device]) for name, device in plan.placement.items()]
    places += [(f"a part of {name!r}", list(devices)) for name, devices in plan.cuts.items()]
    for what, devices in [*places, *(("a replica", stages) for stages in plan.replica_devices)]:
        try:
            as_devices(devices)
        except ValueError as error:
            raise ValueError(f"The plan puts {what} where it cannot run. {error} Or plan again here.") from None
    return plan.all_devices
