"""Fine-tunes the pretrained DistilBERT over several devices and on one, and prints both loss curves.

The task is to tell which module of Python's standard library a function comes from, given the first line of its
docstring, so that only the model (270 MB, from huggingface.co) has to be downloaded. It needs `transformers`.
"""

import copy
import importlib
import inspect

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


def fit(model: torch.nn.Module, batches: list[dict[str, torch.Tensor]]) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    for batch in batches:
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps: int = 30, batch_size: int = 15) -> tuple[list[float], list[float]]:
    """Returns the loss curve over several devices, and the one on one device."""
    declare_missing_operators()
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    no_dropout = dict(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    plain = AutoModelForSequenceClassification.from_pretrained(
        PRETRAINED, num_labels=len(MODULES), **no_dropout
    ).train()
    tokenizer, examples = AutoTokenizer.from_pretrained(PRETRAINED), docstrings()

    several = torch.accelerator.is_available() and torch.accelerator.device_count() > 1
    model = abreast.DataParallel(copy.deepcopy(plain), [0, 1] if several else ["cpu", "cpu"])
    device, batches = model.device_ids[0], []
    for rows in torch.randint(len(examples), (steps, batch_size)).tolist():
        texts, labels = zip(*(examples[row] for row in rows), strict=True)
        batch = dict(tokenizer(list(texts), padding=True, return_tensors="pt"), labels=torch.tensor(labels))
        batches.append({name: tensor.to(device) for name, tensor in batch.items()})

    curves = fit(model, batches), fit(plain.to(device), batches)
    print(f"step  on {', '.join(map(str, model.device_ids))}  on {device}")
    for step, (ours, theirs) in enumerate(zip(*curves, strict=True)):
        print(f"{step:4}  {ours:11.6f}  {theirs:9.6f}")
    return curves


if __name__ == "__main__":
    main()
