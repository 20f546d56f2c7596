"""The wrappers that a LightningModule holds. A step runs their models inside the Strategy's own wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from abreast._distributed.world import World
from abreast._placement.plan.plan import Plan
from abreast._wrappers.data_parallel import DataParallel
from abreast._wrappers.model_parallel import ModelParallel
from abreast._wrappers.multi_device import MultiDeviceWrapper
from abreast.integrations._rows import shards_of
from abreast.integrations._shards import InnerShards
from abreast.integrations._stages import (
    GIVE_A_PLAN,
    check_first_device,
    joined_plan,
    needs_plan,
    plan_by_first_call,
    stages_of,
    take_devices,
)
from abreast.integrations._steps import replaced


class _Steps(nn.Module):
    """Holds the LightningModule. `dims` and `pad` may name any keyword of this `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner = module

    def forward(self, **entries: Any) -> Any:
        return self.inner(**entries)


class Inner:
    """The `wrappers` in `module`, by their dotted names."""

    def __init__(self, module: nn.Module) -> None:
        self.module, named = module, module.named_modules(remove_duplicate=False)
        self.wrappers = {name: x for name, x in named if isinstance(x, MultiDeviceWrapper)}
        self._tables = {name: module.get_submodule(name.rpartition(".")[0])._modules for name in self.wrappers}
        self.sharded = [x for x in dict.fromkeys(self.wrappers.values()) if shards_of(x) is not None]
        self._stages = {name: found for name, x in self.wrappers.items() if (found := stages_of(x)) is not None}
        self._plans: dict[str, Any] = {}

    @contextmanager
    def replaced_by(self, models: dict[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, model in models.items():
                stack.enter_context(replaced(self._tables[name], **{name.rpartition(".")[2]: model}))
            yield

    def unwrapped(self) -> Any:
        return self.replaced_by({name: wrapper.module for name, wrapper in self.wrappers.items()})

    def in_one_process(self, devices: Any, options: dict[str, Any]) -> DataParallel | None:
        """The wrapper for the steps. There is none if the module has chosen its own devices."""
        return None if self.wrappers else DataParallel(_Steps(self.module), devices, **options)

    def on_a_rank(self, firsts: Sequence[torch.device], local_rank: int, options: dict[str, Any]) -> DataParallel:
        """The wrapper for the steps. Lightning has given `firsts` to this machine's ranks."""
        stages, home = list(dict.fromkeys(self._stages.values())), firsts[local_rank]
        if stages and self.sharded:
            raise ValueError("Under torchrun a module cannot have both a ModelParallel and shard=True. Choose one.")
        if sum(each.plan is None for each in stages) > 1:
            raise ValueError(f"Under torchrun only one ModelParallel of a module can plan itself. {GIVE_A_PLAN}")
        for each in stages:
            take_devices(each, firsts, local_rank)
        for wrapper in (*stages, *self.sharded):
            check_first_device(wrapper._target_devices()[0], home, "Lightning")
        if stages:
            devices = list(dict.fromkeys([home, *(device for each in stages for device in each._target_devices())]))
            statistics: Any = max(each._statistics for each in stages)
            return DataParallel(ModelParallel(_Steps(self.module), devices=devices, statistics=statistics), **options)
        parallel = DataParallel(_Steps(self.module), [home], **options)
        if self.sharded and parallel._ranks is not None:
            parallel._ranks.run_inside(InnerShards([x for x in map(shards_of, self.sharded) if x is not None]))
        return parallel

    def plan(self, world: World, parallel: DataParallel, step: Callable[[], Any], batch: Any) -> None:
        """Give `parallel` the plans of the inner wrappers. One that needs a plan first makes it, for this `step`."""
        if (outer := parallel._stages) is None:
            return
        for name, stages in self._stages.items():

            def start(stand_in: nn.Module, name: str = name) -> None:
                stubs = dict(log=lambda *_, **__: None, manual_backward=_too_late)
                with self.replaced_by({name: stand_in}), replaced(vars(self.module), **stubs):
                    step()

            if needs_plan(stages):
                plan_by_first_call(world, stages, start, self.module, batch, local=parallel._batch == "local")
        plans: dict[str, Plan] = {f"inner.{name}": x.plan for name, x in self._stages.items() if x.plan is not None}
        if any(plan is not self._plans.get(name) for name, plan in plans.items()):
            with self.unwrapped():
                outer.plan, self._plans = joined_plan(plans, parallel.device_ids[0]), plans
        # A short batch has fewer micro-batches, and results that an evaluation keeps could then not be joined by rank.
        outer.microbatches = max(x.microbatches for x in self._stages.values()) if torch.is_grad_enabled() else 1


def _too_late(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(f"The step goes backward before it calls the ModelParallel, which has no plan yet. {GIVE_A_PLAN}")
