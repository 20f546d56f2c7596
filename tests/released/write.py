"""Writes the stored files of one release. Run it once, on that release, and commit the new folder:

git worktree add /tmp/release 4246810
PYTHONPATH=/tmp/release/src:tests python tests/released/write.py tests/released/4246810
"""

import functools
import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from released.models import OPTIMIZERS, PerSample, Recurrent, Varied, ensemble, network, train_step
from torch import nn

import abreast


def wrappers(x):
    """Each is called before it is saved, so that it holds what a call leaves behind."""
    varied = abreast.Ensemble([Varied(index) for index in range(3)])
    base = nn.Linear(3, 3).requires_grad_(False)
    marked = nn.Sequential(abreast.per_device(nn.Linear(3, 4)), nn.Linear(4, 2))
    optimizer = functools.partial(torch.optim.SGD, momentum=0.9)
    made = {
        "varied members": varied,
        "subset": varied.subset([2, 0]),
        "method": varied.encode,
        "recurrent members": abreast.Ensemble([Recurrent() for _ in range(2)]),
        "unfused members": abreast.Ensemble([network() for _ in range(2)], fuse=False),
        "shared base": abreast.Ensemble([nn.Sequential(base, nn.Linear(3, 1)) for _ in range(3)]),
        "data parallel": abreast.DataParallel(network(), ["cpu", "cpu"], dims={"input": 0}),
        "sharded": abreast.DataParallel(network(), ["cpu", "cpu"], shard=True),
        "per device": abreast.DataParallel(marked, ["cpu", "cpu"]),
        "forward": abreast.DataParallel(network(), ["cpu", "cpu"]).forward,
        "planned": abreast.ModelParallel(network(), devices=["cpu"], optimizer=optimizer),
        "pipelined": abreast.ModelParallel(nn.Sequential(nn.Linear(3, 2)), {"": "cpu"}, microbatches=2),
    }
    outputs = {name: model(x).detach() for name, model in made.items()}
    unplanned = network()
    made["unplanned"], outputs["unplanned"] = abreast.ModelParallel(unplanned, devices=["cpu"]), unplanned(x).detach()
    return made, outputs


def other_objects(plan, x):
    with abreast.explain() as report:
        abreast.Ensemble([Varied(index) for index in range(3)])(x)
    # The report would hold this machine's paths.
    report._fallbacks = Counter(replace(fallback, file="models.py") for fallback in report.fallbacks)
    public = {name: getattr(abreast, name) for name in abreast.__all__ if name not in ("functional", "optim")}
    return {
        "plan": plan,
        "peak bytes": plan.peak_bytes,
        "each": abreast.each(x),
        "report": report,
        "public": public,
        "optim": {name: getattr(abreast.optim, name) for name in abreast.optim.__all__},
    }


def main(folder):
    folder.mkdir()
    warnings.simplefilter("ignore", abreast.SlowPathWarning)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    x = torch.randn(6, 3)
    made, expected = wrappers(x)
    torch.save(made, folder / "wrappers.pt")

    for name, make in OPTIMIZERS.items():
        model = ensemble()
        optimizer = make(model.parameters())
        train_step(model, optimizer, x)
        optimizer.freeze([1])
        torch.save((model, optimizer), folder / f"{name}-objects.pt")
        torch.save((model.state_dict(), optimizer.state_dict()), folder / f"{name}-state.pt")
        expected[name] = train_step(model, optimizer, x)

    plan = abreast.plan(network(), (x,), memory={"cuda:0": "1GB", "cuda:1": "1GB"})
    (folder / "plan.json").write_text(plan.to_json())
    torch.save(other_objects(plan, x), folder / "objects.pt")
    expected["placement"] = {name: str(device) for name, device in plan.placement.items()}
    expected["peaks"] = dict(plan.peak_bytes)

    operands = torch.randn(2, 3, 5, 5), torch.randn(2, 4, 3, 3, 3)
    program = torch.export.export(PerSample(), operands)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, folder / "program.pt2")
    convolved = torch.stack([F.conv2d(*pair, padding=1) for pair in zip(*operands, strict=True)])
    expected |= {"x": x, "wrappers": list(made), "operands": operands, "convolved": convolved}
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
