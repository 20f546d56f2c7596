"""A strategy for Lightning, with one device's answer on several devices or ranks."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from abreast._dispatch.gather import gather
from abreast._dispatch.shell import Shell
from abreast._distributed.launch import current_world
from abreast._distributed.ranks import check_batch
from abreast._distributed.saving import cut_like_parameters, on_host
from abreast._distributed.sharded import is_sharded
from abreast._explain.report import warn_once
from abreast._state.tree import leaves
from abreast._wrappers.data_parallel import DataParallel
from abreast.integrations._inner import Inner
from abreast.integrations._loaders import RankLoader, UnevenLoader, joined_loader
from abreast.integrations._rows import Rows, world_of
from abreast.integrations._shards import stepping
from abreast.integrations._steps import from_extra, replaced, run_for_all_rows, run_step

with from_extra("lightning"):
    from lightning.pytorch import Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["Strategy"]


class Strategy(DDPStrategy):
    """Runs each step of a LightningModule once, on a batch that is split over the Trainer's devices.

    It starts no processes. In one process a loader's batch is split over the devices. Under torchrun or SLURM the
    loader's batch size is each rank's, as with `strategy="ddp"`, and the step sees the ranks' batches joined.

    Args:
        dim, dims, batch, pad: As for `DataParallel`. `dims` and `pad` name a batch's entries by key or position.
        args, kwargs: As for `DDPStrategy`. The options of DistributedDataParallel itself have no effect.
    """

    def __init__(
        self,
        *args: Any,
        dim: int = 0,
        dims: Mapping[str | int, int | str | None] | None = None,
        batch: str = "local",
        pad: Mapping[str | int, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_batch(batch)
        if self._ddp_comm_hook is not None or self._start_method != "popen":
            raise ValueError(
                "abreast's Strategy takes no ddp_comm_hook or start_method: it averages the gradients itself, and "
                "starts no processes. For several ranks, start the script with torchrun."
            )
        self._options: dict[str, Any] = dict(dim=dim, batch=batch)
        for name, table in (("dims", dims), ("pad", pad)):
            self._options |= {name: {str(key): value for key, value in table.items()}} if table else {}
        self._parallel: DataParallel | None = None
        self._inner = Inner(nn.Module())
        self._divides_loaders, self._undo = True, ExitStack()

    # Processes

    def _has_ranks(self) -> bool:
        if (cluster := self.cluster_environment) is None or not cluster.creates_processes_externally:
            return False
        return isinstance(cluster, LightningEnvironment) or cluster.world_size() > 1

    @property
    def num_processes(self) -> int:
        return super().num_processes if self._has_ranks() else 1

    def _configure_launcher(self) -> None:
        if self._has_ranks():
            super()._configure_launcher()
        elif self.num_nodes > 1:
            raise ValueError(f"For num_nodes={self.num_nodes}, start the script with torchrun or SLURM.")

    def setup_distributed(self) -> None:
        if self._has_ranks():
            super().setup_distributed()

    # The model

    def setup(self, trainer: Trainer) -> None:
        module: Any = self.lightning_module
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        self._layer_sync = None  # BatchNorm has the joined batch's statistics as it is.
        self._wrap(module)
        # Lightning's own sampler for ranks would repeat samples, and shuffle in another order than on one device.
        connector = trainer._accelerator_connector
        self._divides_loaders = connector.use_distributed_sampler
        self._undo.enter_context(replaced(vars(connector), use_distributed_sampler=False))
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _wrap(self, module: nn.Module) -> None:
        self._inner = Inner(module)
        if self.world_size == 1:
            self._parallel = self._inner.in_one_process(self.parallel_devices, self._options)
        else:
            gc.collect()  # An earlier run's wrapper averages gradients until it is freed, so all ranks free it now.
            self._parallel = self._inner.on_a_rank(self.parallel_devices or [], self.local_rank, self._options)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with stepping(optimizer, getattr(self.precision_plugin, "scaler", None)):
            return super().optimizer_step(optimizer, *args, **kwargs)

    def teardown(self) -> None:
        """Sharded weights stay on their devices, and so does the state of their optimizers."""
        self._undo.close()
        if self._parallel is not None:
            self._parallel._unhook_cuts()
        inner, self._parallel, self._inner = self._inner, None, Inner(nn.Module())
        hidden = {name: nn.Module() for name, wrapper in inner.wrappers.items() if wrapper in inner.sharded}
        with inner.replaced_by(hidden), replaced(self.__dict__, _optimizers=[] if hidden else self._optimizers):
            super().teardown()

    # Checkpoints

    def _plain(self, what: str, state: Any) -> Any:
        """Rank 0, which writes the checkpoint, gets sharded tensors whole."""
        if (world := current_world()) is None or not any(map(is_sharded, leaves(state))):
            return state
        return on_host(world, what, state, is_wanted=self.is_global_zero)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._plain("saves the model", super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return self._plain("saves the optimizer", super().optimizer_state(optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Each state stays with its parameter, where the stock method would move it to the first device."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(cut_like_parameters(optimizer, state))

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().training_step, run_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().validation_step, run_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().test_step, run_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return gather(self._step(super().predict_step, run_for_all_rows, *args, **kwargs))

    def _step(self, method: Any, run: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._parallel is None:
            return method(batch, *args, **kwargs)
        if isinstance(batch, Iterator):
            raise TypeError(
                f"{method.__name__} takes a dataloader_iter, but abreast's Strategy must have the batch before the "
                "step, to split it. Take (batch, batch_idx)."
            )
        results = self.lightning_module.trainer._results

        def step(joined: Any) -> Any:
            if results is not None:
                results.batch = joined  # `self.log` weighs each value by the size of this.
            return method(joined, *args, **kwargs)

        with replaced(self.__dict__, reduce=_whole, all_gather=_whole):
            if (world := world_of(self._parallel)) is not None:
                self._inner.plan(world, self._parallel, lambda: method(batch, *args, **kwargs), batch)
            with self._inner.unwrapped():
                return run(self._parallel, method.__name__, step, batch)

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(tensor, Shell) or self.world_size == 1:
            return _whole(tensor)
        copies = super().all_gather(tensor, *args, **kwargs)
        if tensor.numel() > (not tensor.is_floating_point()) and tensor.any() and (copies == tensor).all():
            warn_once(
                "all_gather has got the same values from every rank. What a step has computed from its batch is the "
                "joined batch's already, so gathering it counts that once for each rank. Leave the gather out.",
                category=UserWarning,
            )
        return copies

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in (self._parallel, *self._inner.wrappers.values()):
                # FSDP would keep each gradient whole until the next step.
                if isinstance(wrapper, DataParallel) and wrapper not in self._inner.sharded:
                    stack.enter_context(wrapper.no_sync())
            yield

    # Batches

    def process_dataloader(self, dataloader: object) -> object:
        """Under torchrun, divide the batches of each loader to which Lightning would give a DistributedSampler."""
        if self._parallel is None or (world := world_of(self._parallel)) is None:
            return dataloader
        rows = Rows(self._parallel, world)
        if not self._divides_loaders or not isinstance(dataloader, DataLoader) or _is_per_rank(dataloader):
            return UnevenLoader(dataloader, rows) if rows.is_local else dataloader
        if hasattr(dataloader, "state_dict"):
            raise TypeError(
                f"abreast's Strategy would divide the batches of a {type(dataloader).__name__} in a copy, whose state "
                "no checkpoint has. Give the loader a DistributedSampler."
            )
        loader = RankLoader(dataloader, *joined_loader(dataloader, world.size, rows), rows)
        loader.loads_all |= type(dataloader).__iter__ is not DataLoader.__iter__  # Only it can make its batches.
        return loader


def _whole(tensor: Any, *_: Any, **__: Any) -> Any:
    """In place of a collective, for a value that is the joined batch's already."""
    return gather(tensor)


def _is_per_rank(loader: DataLoader[Any]) -> bool:
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return isinstance(loader.dataset, IterableDataset) or any(isinstance(x, DistributedSampler) for x in samplers)
