"""Fine-tunes DistilBERT with abreast's Trainer on two devices and with the stock one on one, and prints both curves.

The task is to tell which module of Python's standard library a function comes from, given the first line of its
docstring, so that only the model (270 MB, from huggingface.co) has to be downloaded. It needs the
extra `abreast[transformers]`.
"""

import copy
import importlib
import inspect
import tempfile

import torch

import abreast

from vision import declare_missing_operators

MODULES = ["math", "os", "operator", "inspect"]
PRETRAINED = "distilbert/distilbert-base-uncased"


def docstrings() -> list[tuple[str, int]]:
    return [
        (function.__doc__.strip().splitlines()[0], label)
        for label, name in enumerate(MODULES)
        for _, function in inspect.getmembers(importlib.import_module(name), inspect.isroutine)[:55]
        if function.__doc__
    ]


def main(steps: int = 30, batch_size: int = 8) -> tuple[list[float], list[float]]:
    """Returns the loss curve over two devices with `batch_size` rows each, and the stock Trainer's on the CPU."""
    declare_missing_operators()
    import transformers

    from abreast.integrations.transformers import Trainer

    torch.manual_seed(0)
    no_dropout = dict(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    # Kernels from the hub would differ between the GPUs and the CPU.
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(
        PRETRAINED, num_labels=len(MODULES), use_kernels=False, **no_dropout
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    data = [dict(tokenizer(text), labels=label) for text, label in docstrings()]

    def losses(kind: type, model: torch.nn.Module, rows: int, use_cpu: bool) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            settings = dict(max_steps=steps, logging_steps=1, save_strategy="no", dataloader_pin_memory=False)
            args = transformers.TrainingArguments(folder, per_device_train_batch_size=rows, use_cpu=use_cpu, **settings)
            trainer = kind(model, args, train_dataset=data, processing_class=tokenizer)
            trainer.train()
        return [log["loss"] for log in trainer.state.log_history[:steps]]

    # Given the plain model, the Trainer would take every GPU.
    several = torch.accelerator.is_available() and torch.accelerator.device_count() > 1
    model = abreast.DataParallel(copy.deepcopy(plain), [0, 1] if several else ["cpu", "cpu"])
    ours = losses(Trainer, model, batch_size if several else 2 * batch_size, use_cpu=not several)
    theirs = losses(transformers.Trainer, plain, 2 * batch_size, use_cpu=True)

    print(f"step  on {', '.join(map(str, model.device_ids))}  on cpu")
    for step, (our_loss, their_loss) in enumerate(zip(ours, theirs, strict=True)):
        print(f"{step:4}  {our_loss:11.6f}  {their_loss:9.6f}")
    return ours, theirs


if __name__ == "__main__":
    main()
