"""A strategy for Lightning, with one device's answer on several devices or ranks."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from abreast._dispatch.gather import gather
from abreast._dispatch.shell import Shell
from abreast._distributed.ranks import check_batch
from abreast._wrappers.data_parallel import DataParallel
from abreast._wrappers.multi_device import MultiDeviceWrapper
from abreast.integrations._loaders import RankLoader, UnevenLoader, joined_loader
from abreast.integrations._rows import Rows, world_of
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
        # The wrappers inside the module, each with the table of children that holds it, and its name there.
        self._inner: list[tuple[dict[str, Any], str, MultiDeviceWrapper]] = []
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
        tables: list[dict[str, Any]] = [parent._modules for parent in module.modules()]
        self._inner = [(t, name, x) for t in tables for name, x in t.items() if isinstance(x, MultiDeviceWrapper)]
        if self.world_size == 1 and self._inner:  # The module has chosen its own devices.
            return
        for _, name, inner in self._inner:
            if not isinstance(inner, DataParallel) or inner._shard or inner._stages is not None:
                raise ValueError(
                    f"{name!r} spreads its weights, which abreast's Strategy supports only in one process. Start the "
                    "script without torchrun, or leave that wrapper out."
                )
        if self.world_size > 1:
            gc.collect()  # An earlier run's wrapper averages gradients until it is freed, so all ranks free it now.
        devices = self.parallel_devices if self.world_size == 1 else [self.root_device]
        self._parallel = DataParallel(_Steps(module), devices, **self._options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Each state stays with its parameter, where the stock method would move it to the first device."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        self._undo.close()
        self._parallel, self._inner = None, []
        super().teardown()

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

        with ExitStack() as stack:
            stack.enter_context(replaced(self.__dict__, reduce=_whole, all_gather=_whole))
            for table, name, inner in self._inner:
                stack.enter_context(replaced(table, **{name: inner.module}))
            return run(self._parallel, method.__name__, step, batch)

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_whole = isinstance(tensor, Shell) or self.world_size == 1
        return _whole(tensor) if is_whole else super().all_gather(tensor, *args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in (self._parallel, *(inner for _, _, inner in self._inner)):
                if isinstance(wrapper, DataParallel):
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


class _Steps(nn.Module):
    """Holds the LightningModule. `dims` and `pad` may name any keyword of this `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner = module

    def forward(self, **entries: Any) -> Any:
        return self.inner(**entries)


def _whole(tensor: Any, *_: Any, **__: Any) -> Any:
    """In place of a collective, for a value that is the joined batch's already."""
    return gather(tensor)


def _is_per_rank(loader: DataLoader[Any]) -> bool:
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return isinstance(loader.dataset, IterableDataset) or any(isinstance(x, DistributedSampler) for x in samplers)
