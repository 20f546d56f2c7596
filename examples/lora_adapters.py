"""Trains 8 LoRA adapters with 8 alphas at once on one pretrained MiniLM, timed beside the plain loop.

The task is that of finetune_distilbert.py: to tell which module of Python's standard library a docstring is from. The
model (90 MB) is downloaded from huggingface.co. It needs `transformers` and `peft`.
"""

import copy
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from finetune_distilbert import MODULES, docstrings
from matplotlib.figure import Figure
from torch import Tensor, nn

import abreast

from plain_loop import Loop, race
from vision import declare_missing_operators

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
ALPHAS = [1, 2, 4, 8, 16, 32, 64, 128]


class Classifier(nn.Module):
    """A LoRA adapter on the weights of `base`, and a head on the mean of its tokens."""

    def __init__(self, base: nn.Module, alpha: int) -> None:
        from peft import LoraConfig, get_peft_model

        super().__init__()
        torch.manual_seed(0)  # The same start for all, so that only alpha differs.
        on_the_same_weights = copy.deepcopy(base, {id(x): x for x in base.parameters()})
        config = LoraConfig(r=4, lora_alpha=alpha, target_modules=["query", "value"])
        self.encoder = get_peft_model(on_the_same_weights, config)
        self.head = nn.Linear(base.config.hidden_size, len(MODULES))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def train(classifiers, optimizer, batches: list[list[Tensor]]) -> Iterator[Tensor]:
    """Yields [N] after each step: each adapter's loss."""
    for ids, mask, labels in batches:
        logits = classifiers(ids, mask)  # [N, B, 4]
        losses = F.cross_entropy(logits.mT, labels.expand(len(logits), -1), reduction="none").mean(1)
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        yield losses.detach()


def compare(base: nn.Module, alphas: list[int], batches: list[list[Tensor]]) -> tuple[abreast.Ensemble, Tensor, Tensor]:
    """Returns the trained Ensemble, its losses [steps, N], and the loop's on the first third of the batches."""
    members = [Classifier(base, alpha).to(DEVICE).eval() for alpha in alphas]  # Without dropout, the two can agree.
    ensemble, loop = abreast.Ensemble(members, shared="frozen"), Loop(members, lr=1e-3)
    optimizer = abreast.optim.AdamW([x for x in ensemble.parameters() if x.requires_grad], lr=1e-3)
    ours, theirs = race(
        train(ensemble, optimizer, batches), train(loop, loop, batches), len(batches), len(batches) // 3
    )
    print(f"The losses differ from the loop's by at most {(ours[: len(theirs)] - theirs).abs().max():.1e}")
    whole, one = (sum(x.nbytes for x in model.parameters()) / 1e6 for model in (ensemble, base))
    print(f"The weights of all {len(alphas)} take {whole:.1f} MB, and those of the base alone {one:.1f} MB")
    return ensemble, ours, theirs


def plot(alphas: list[int], history: Tensor, accuracies: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, scores = figure.subplots(1, 2)
    window, names = max(1, len(history) // 6), list(map(str, alphas))
    lines = curves.plot(range(window, len(history) + 1), history.unfold(0, window, 1).mean(-1))
    curves.set(xlabel="step", ylabel=f"training loss (mean of {window} steps)")
    curves.set_title("One curve for each alpha, coloured as on the right")
    scores.bar(names, 100 * accuracies.numpy(), color=[line.get_color() for line in lines])
    scores.set(xlabel="LoRA's alpha", ylabel="held-out accuracy (%)", ylim=(0, 100))
    scores.set_title(f"Docstrings of {', '.join(MODULES)}")
    figure.savefig(path, dpi=120)


def main(steps: int = 48, batch_size: int = 4, path: Path = Path("lora_adapters.png")) -> Tensor:
    """Returns the held-out accuracy for each alpha."""
    declare_missing_operators()
    from transformers import AutoModel, AutoTokenizer

    base, tokenizer = AutoModel.from_pretrained(PRETRAINED), AutoTokenizer.from_pretrained(PRETRAINED)
    examples = list(dict(docstrings()).items())  # A line that occurs twice must not be both trained and tested on.

    def batch(rows: Tensor) -> list[Tensor]:
        texts, labels = zip(*(examples[row] for row in rows), strict=True)
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=16, return_tensors="pt")
        return [x.to(DEVICE) for x in (tokens.input_ids, tokens.attention_mask, torch.tensor(labels))]

    torch.manual_seed(0)
    held_out, seen = torch.randperm(len(examples)).tensor_split([50])
    batches = [batch(seen[rows]) for rows in torch.randint(len(seen), (steps, batch_size))]
    ensemble, history, _ = compare(base, ALPHAS, batches)
    *inputs, labels = batch(held_out)
    with torch.no_grad():
        accuracies = (ensemble(*inputs).argmax(-1) == labels).float().mean(1).cpu()
    print("Held-out accuracy by alpha:", ", ".join(f"{a}: {x:.0%}" for a, x in zip(ALPHAS, accuracies, strict=True)))
    plot(ALPHAS, history, accuracies, path)
    print(f"Saved {path}")
    return accuracies


if __name__ == "__main__":
    main()
