"""Draws the README's chart from the saved results."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

RESULTS, PICTURE = Path(__file__).with_name("results"), Path(__file__).parents[1] / "docs" / "speed.png"
BLUE, PALE, ORANGE, GREY = "#2a6fbb", "#9cc3e6", "#e08a1e", "#555555"
WAYS = {"Ensemble, compiled": "compiled", "Ensemble": "abreast", "torch.vmap": "vmap", "JAX jit": "jax"}


def bars(axes: plt.Axes, title: str, series: dict[str, dict[str, float]]) -> None:
    """Speed-ups on a logarithmic axis, so that a loss shows as plainly as a gain."""
    names, height = list(next(iter(series.values()))), 0.8 / len(series)
    for index, ((label, values), colour) in enumerate(zip(series.items(), (BLUE, PALE, ORANGE, GREY), strict=False)):
        places = [names.index(name) - 0.4 + (index + 0.5) * height for name in values]
        axes.barh(places, [value - 1 for value in values.values()], height, left=1, color=colour, label=label)
        for place, value in zip(places, values.values(), strict=True):
            text = f"{value:.2f}x" if value < 2 else f"{value:.1f}x"
            axes.annotate(text, (max(value, 1) * 1.04, place), va="center", fontsize=8)
    axes.set(title=title, xscale="log", xlim=(0.7, 150), ylim=(len(names) - 0.4, -0.6))
    axes.set_yticks(range(len(names)), names)
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color=GREY, linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)


def main() -> None:
    ensembles, per_sample = (
        json.loads((RESULTS / f"{suite}-cpu.json").read_text()) for suite in ("ensembles", "per_sample")
    )
    times = {name: row["ms"] for name, row in ensembles["rows"].items() if "abreast" in row["ms"]}
    over = {
        label: {name: ms["loop"]["median"] / ms[way]["median"] for name, ms in times.items() if way in ms}
        for label, way in WAYS.items()
    }
    best = {
        name: row["speedup"] for name, row in per_sample["rows"].items() if "best_peer" in row and "maml" not in name
    }
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 6), layout="constrained")
    bars(left, "Many models: speed of a training step, over the Python loop", over)
    bars(right, "A weight per sample: speed, forward and backward", {"over the best known trick": best})
    machine = ensembles["machine"]
    note = (
        f"{machine['processor']}, {machine['threads']} threads, torch {machine['versions']['torch']}. Longer is faster."
    )
    figure.supxlabel(note, fontsize=9, color=GREY)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
