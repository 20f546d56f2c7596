"""The Trainers of transformers, with one device's answer on several devices or ranks.

To the stock code, a step runs on one device that has the joined batch. So no loss is scaled, and no result is gathered
from the ranks. `self.model` stays the plain model, which the stock code inspects, saves and loads.
"""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from abreast._devices import CPU
from abreast._dispatch.gather import gather
from abreast._distributed.saving import cut_like_parameters, on_host, whole_model
from abreast._distributed.world import World
from abreast._explain.report import user_depth
from abreast._state.tree import map_tree
from abreast._wrappers.base import Part, Wrapper, call_within
from abreast._wrappers.data_parallel import DataParallel
from abreast._wrappers.model_parallel import ModelParallel
from abreast._wrappers.multi_device import MultiDeviceWrapper
from abreast.integrations._loaders import RankLoader, joined_loader
from abreast.integrations._rows import Rows, shards_of, world_of
from abreast.integrations._stages import check_first_device, needs_plan, plan_by_first_call, stages_of, take_devices
from abreast.integrations._steps import from_extra, replaced, run_for_all_rows, run_step

with from_extra("transformers"):
    import accelerate
    import transformers

__all__ = ["Seq2SeqTrainer", "Trainer"]


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with its arguments and methods. The model may be a DataParallel or a ModelParallel.

    A plain model is wrapped in a DataParallel over every device, or over the ranks under torchrun. The joined batch has
    `per_device_train_batch_size` rows for each distinct device or rank of a DataParallel.
    """

    _runs_wrappers = True
    #: The wrapper around `self.model`.
    parallel: MultiDeviceWrapper
    model: Any
    optimizer: Any
    gather_function: Callable[[Any], Any]

    def __init__(self, model: Any = None, args: Any = None, *rest: Any, **kwargs: Any) -> None:
        self._is_in_step = self._is_saving = False
        super().__init__(_plain(model), copy.copy(args), *rest, **kwargs)
        if model is not None:
            self._spread(model)
        is_split = isinstance(self.parallel, DataParallel)
        self.args._n_gpu = len(set(self.parallel._target_devices())) if is_split else 1
        self._train_batch_size = self.args.train_batch_size
        # Set on the instance, these also enclose a subclass's own methods.
        self.__dict__.update(
            compute_loss=self._in_parallel(self.compute_loss, run_step),
            prediction_step=self._in_parallel(self.prediction_step, run_for_all_rows),
        )

    # The model

    def call_model_init(self, trial: Any = None) -> Any:
        return self._spread(super().call_model_init(trial))

    def _spread(self, model: nn.Module) -> nn.Module:
        """Make `model`, or a wrapper around it, the one that runs the steps. Returns the plain model."""
        args, plain = self.args, _plain(model)
        _check_arguments(self)
        if args.world_size == 1:
            model = model if (stages := stages_of(model)) is None else stages
        elif isinstance(model, ModelParallel):
            state = self.accelerator.state
            count = int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size))
            take_devices(model, [torch.device(state.device.type, i) for i in range(count)], state.local_process_index)
            model = DataParallel(model, batch="local", pad=_padding(self))
        if not isinstance(model, MultiDeviceWrapper):
            if len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1:
                raise ValueError(
                    f"The model was loaded with a device_map, {model.hf_device_map}, and cannot be spread twice. Load "
                    "it without one, and wrap it in abreast.ModelParallel."
                )
            on_cpu = args.use_cpu or accelerate.utils.parse_flag_from_env("ACCELERATE_USE_CPU")
            pad = _padding(self) if args.world_size > 1 else {}
            model = DataParallel(model, ["cpu"] if on_cpu else None, batch="local", pad=pad)
        _check_ranks(model, args.world_size)
        home, autocast = model._target_devices()[0], self.accelerator.device
        if self.accelerator.native_amp and home.type != autocast.type:
            raise ValueError(
                f"The model is on {home}, but the TrainingArguments have set up mixed precision for {autocast}. Pass "
                "use_cpu=True if the model is on the CPU, and only then."
            )
        if args.world_size > 1:
            check_first_device(home, self.accelerator.device, "accelerate")
        self.parallel = model
        args.__dict__["_setup_devices"] = home  # It is what `args.device` reads.
        return plain

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The wrapper places the model."""

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if self.model is not self.parallel.module:
            self.model = self._spread(self.model)
        # This adds autocast, as on one device, and no DistributedDataParallel.
        self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
        return self.parallel

    # Checkpoints

    def _save(self, *args: Any, **kwargs: Any) -> None:
        save = functools.partial(super()._save, *args, **kwargs)
        if (stages := stages_of(self.parallel)) is not None and stages.plan is not None and stages.plan.cuts:
            return call_within(self.parallel, "save_pretrained", save, {})  # For that method, it joins cut weights.
        return save()

    def _sharded_over(self) -> World | None:
        return None if shards_of(self.parallel) is None else world_of(self.parallel)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if self._is_saving or (world := self._sharded_over()) is None:  # `push_to_hub` saves again.
            return super().save_model(*args, **kwargs)
        with (
            whole_model(world, "saves the model", self.model, is_wanted=self.args.should_save) as model,
            replaced(self.__dict__, model=model, _is_saving=True),
        ):
            return super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if (world := self._sharded_over()) is None:
            return super()._save_optimizer_and_scheduler(output_dir)
        state = on_host(world, "saves the optimizer", self.optimizer.state_dict(), is_wanted=self.args.should_save)
        with replaced(vars(self.optimizer), state_dict=lambda: state):
            return super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        optimizer, load = self.optimizer, self.optimizer.load_state_dict
        with (
            replaced(self.args.__dict__, _setup_devices=CPU),  # The stock method would put all on the first device.
            replaced(vars(optimizer), load_state_dict=lambda state: load(cut_like_parameters(optimizer, state))),
        ):
            super()._load_optimizer_and_scheduler(checkpoint)

    # Steps

    def _in_parallel(self, method: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def outer(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_step:
                return method(model, inputs, *args, **kwargs)
            parallel = self.parallel
            is_split = isinstance(parallel, DataParallel)
            # A ModelParallel plans by the model's own methods, so it stands in for the model inside the step.
            inner = parallel.module if is_split else Part(parallel, (), parallel.module)

            def step(joined: Any) -> Any:
                if run is run_for_all_rows and "inputs" in self.args.include_for_metrics:
                    whole.update(gather(dict(joined)))
                return method(inner if model in (parallel, parallel.module) else model, joined, *args, **kwargs)

            def start(stand_in: Wrapper) -> None:
                with replaced(self.__dict__, model=(part := Part(stand_in, (), parallel.module))):
                    method(part, inputs, *args, **kwargs)

            whole: dict[str, Any] = {}
            with (
                replaced(self.__dict__, _is_in_step=True, model=inner),
                replaced(self.args.__dict__, average_tokens_across_devices=False),
                replaced(self.accelerator.__dict__, gather=gather),
            ):
                if (world := world_of(parallel)) and (stages := stages_of(parallel)) is not None and needs_plan(stages):
                    plan_by_first_call(world, stages, start, parallel.module, inputs, local=self._has_own_rows())
                result = run(parallel, outer.__name__, step, inputs) if is_split else step(inputs)
            inputs.update(whole)  # The evaluation loop takes the metrics' inputs from here.
            # Logits that are about to be reduced may be too large for one device.
            stays_split = run is run_for_all_rows and self.preprocess_logits_for_metrics is not None
            return result if stays_split else gather(result, self.args.device)

        return outer

    def _get_num_items_in_batch(self, batch_samples: Any, device: torch.device) -> Any:
        adds_ranks = self._has_own_rows() and not self._is_in_step
        with replaced(self.args.__dict__, _n_gpu=1, average_tokens_across_devices=adds_ranks):
            return super()._get_num_items_in_batch(batch_samples, device)

    def _has_own_rows(self) -> bool:
        return self.args.world_size > 1 and self.parallel._batch == "local"

    def _ranks_with_each_row(self) -> int:
        return 1 if self._has_own_rows() else self.args.world_size

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) // self._ranks_with_each_row()

    def _track_num_input_tokens(self, inputs: Any) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)
        added = (self.state.num_input_tokens_seen - before) // self._ranks_with_each_row()
        self.state.num_input_tokens_seen = before + added

    # Batches under torchrun

    def _batches_joined(self) -> int:
        return 1 if self.accelerator.split_batches else self.args.world_size

    def _with_joined_sizes(self) -> Any:
        """A context in which the batch sizes that `args` reports are the joined ones."""
        return replaced(self.args.__dict__, _n_gpu=self.args.n_gpu * self._batches_joined())

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.world_size > 1:  # Here, so that it also serves the loaders that a subclass prepares.
            self.accelerator.__dict__["prepare_data_loader"] = self._rank_loader

    def _rank_loader(self, loader: DataLoader[Any], *_: Any, **__: Any) -> RankLoader:
        """In place of accelerate's loader, which fills the last batch with repeated samples."""
        rows = Rows(self.parallel, world_of(self.parallel))  # type: ignore[arg-type]
        joined, batches = joined_loader(loader, self._batches_joined(), rows)
        source = accelerate.data_loader.prepare_data_loader(
            joined,
            num_processes=1,
            process_index=0,
            use_seedable_sampler=self.accelerator.use_seedable_sampler,
            data_seed=self.args.data_seed,
        )
        return RankLoader(source, source, batches, rows)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._with_joined_sizes():  # For the samplers that group by length.
            return super()._get_dataloader(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, RankLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        source = super().get_resumed_dataloader(dataloader.source, num_batches)
        resumed = RankLoader(source, source, dataloader.batches, dataloader.rows)
        resumed.skipped = num_batches
        return resumed

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        stock = self.gather_function
        trims = isinstance(dataloader, RankLoader) and stock != self.accelerator.gather  # Seq2SeqTrainer's does not.

        def whole(data: Any) -> Any:
            data = gather(data)
            if self.args.world_size == 1:
                return stock(data)
            if trims and dataloader.latest_size < self.args.eval_batch_size:  # The loss is repeated for a full batch.
                return map_tree(lambda tensor: tensor[: dataloader.latest_size], data)
            return data

        self.gather_function = whole
        try:
            with self._with_joined_sizes():
                return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function = self.accelerator.gather_for_metrics


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, as `Trainer` is to its stock class. Generation runs in parallel too."""


def _plain(model: Any) -> Any:
    model = model.module if isinstance(model, MultiDeviceWrapper) else model
    if isinstance(model, Wrapper):
        raise TypeError(
            f"The Trainer needs one loss, but an {type(model).__name__} gives one for each member. Put it inside a "
            "module whose forward adds them up."
        )
    return model


def _check_arguments(trainer: Trainer) -> None:
    others = {
        "deepspeed": trainer.is_deepspeed_enabled,
        "fsdp": trainer.is_fsdp_enabled or trainer.args.fsdp,
        "parallelism_config": trainer.accelerator.parallelism_config is not None,
        "train_sampling_strategy='batch_rebalance'": trainer.args.train_sampling_strategy == "batch_rebalance",
    }
    for name in filter(others.get, others):
        raise ValueError(f"{name} divides the work in its own way. Leave it out, or use the stock Trainer.")
    if trainer.args.torch_compile:
        warnings.warn("abreast's Trainer ignores torch_compile, and runs its steps eagerly.", stacklevel=user_depth())


def _check_ranks(wrapper: MultiDeviceWrapper, expected: int) -> None:
    size = 1 if (world := world_of(wrapper)) is None else world.size
    if size != expected:
        raise ValueError(
            f"The job has {size} ranks, but the TrainingArguments have found {expected}. On CPUs, pass use_cpu=True."
        )


def _padding(trainer: Trainer) -> dict[str, int]:
    """What the library's own collators pad with on the right. Any other padding is left to the collator itself."""
    collator = getattr(trainer, "data_collator", None)
    kinds = ("WithPadding", "ForLanguageModeling", "ForTokenClassification", "ForSeq2Seq")
    if type(collator) not in [getattr(transformers, f"DataCollator{kind}") for kind in kinds]:
        return {}
    tokenizer = collator.tokenizer  # type: ignore[union-attr]
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase) or tokenizer.padding_side != "right":
        return {}
    values = dict(input_ids=tokenizer.pad_token_id, token_type_ids=tokenizer.pad_token_type_id, attention_mask=0)
    values["labels"] = getattr(collator, "label_pad_token_id", -100)
    return {name: value for name, value in values.items() if value is not None}
