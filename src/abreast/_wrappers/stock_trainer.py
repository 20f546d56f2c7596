"""Refuses a call that the stock Trainer of transformers would make wrong. This never imports transformers.

That Trainer asks a model's class for its labels and columns, and takes every loss under torchrun for one rank's.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from torch import nn

USE_OURS = "Use abreast.integrations.transformers.Trainer or Seq2SeqTrainer, which take the same arguments."
_MODULES = ("transformers.trainer", "transformers.trainer_seq2seq")
_STEPS = ("training_step", "prediction_step")
# The frames between a step and the wrapper are those of `compute_loss`, of `nn.Module`, of autocast and of DDP.
_DEPTH = 24


def check_caller(wrapper: nn.Module, model: nn.Module) -> None:
    """`model` is the module inside `wrapper`."""
    if (library := sys.modules.get(_MODULES[0])) is None:
        return
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEPTH):
        if frame is None:
            return
        if frame.f_code.co_name in _STEPS and frame.f_globals.get("__name__") in _MODULES:
            trainer = frame.f_locals["self"]
            is_its_model = trainer.model is wrapper or trainer.model is model
            if is_its_model and not getattr(trainer, "_runs_wrappers", False):
                for fault in _faults(library, trainer, wrapper, model, frame):
                    name = type(wrapper).__name__
                    raise RuntimeError(f"With abreast's {name}, the stock Trainer of transformers {fault}. {USE_OURS}")
            return
        frame = frame.f_back


def _faults(library: Any, trainer: Any, wrapper: nn.Module, model: Any, step: FrameType) -> Iterator[str]:
    args = trainer.args
    if vars(wrapper).get("_ranks") is not None and args.world_size > 1:
        yield f"would count the joined batch once for each of the {args.world_size} ranks"
    if trainer.model is not wrapper:
        return
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # The model under an adapter.
    kind, causal = type(base), getattr(library, "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", {}).values()
    if trainer.label_smoother is not None and trainer.compute_loss_func is None and kind.__name__ in causal:
        yield f"would smooth the labels of a {kind.__name__} without shifting them"
    if step.f_code is library.Trainer.prediction_step.__code__ and not trainer.label_names:
        labels = library.find_labels(kind) if args.label_names is None else []
        has_labels = labels and all(name in step.f_locals["inputs"] for name in labels)
        if has_labels or (not labels and library.can_return_loss(kind) and not trainer.can_return_loss):
            yield f"cannot find the labels or the loss of a {kind.__name__}, and would evaluate it without them"
    if vars(trainer).get("_has_checked_wrapper"):
        return
    if base is not model and args.remove_unused_columns:
        names = inspect.signature(base.forward).parameters.keys() - set(trainer._signature_columns or ())
        for name in sorted(names & _columns(trainer.train_dataset or trainer.eval_dataset)):
            yield f"would drop the column {name!r}, which the model under the adapter takes"
    if trainer.is_in_train:
        has_ties = len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
        if has_ties and args.save_strategy != "no":
            yield f"cannot save the tied weights of a {kind.__name__}"
        trainer._has_checked_wrapper = True


def _columns(dataset: Any) -> set[str]:
    with suppress(TypeError, LookupError, NotImplementedError):
        return set(getattr(dataset, "column_names", None) or dataset[0])
    return set()
