"""A data-parallel step, cut into segments. These are replayed here, which shows a wrong order as well as Inductor."""

from functools import partial

import pytest
import torch
from torch import nn

from abreast import DataParallel
from abreast._compile import backends, graphs, segments
from abreast._compile.guards import sharing_of

from helpers.members import Model, mlp
from helpers.steps import Twins, batch, cnn, ensemble
from helpers.twins import sim

pytestmark = pytest.mark.usefixtures("float64")
sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def writes(self, x):
    """Writes to a whole tensor before and after the pieces read it, and to a view of the pieces after a meeting."""
    self.shift.add_(0.1)
    h = self.f(x + self.shift)
    self.shift.mul_(0.5)
    h = h.clone()
    h[:, :2] += h.mean(0)[2:].detach()
    self.shift.add_(h.detach().amax(0), alpha=0.01)
    return self.f(h)[:, 1:3]


def writer():
    model = Model(writes, f=nn.Linear(4, 4))
    model.register_buffer("shift", torch.zeros(4))
    return model


MODELS = {
    "BatchNorm": cnn,
    "dropout": lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 2)),
    "writes": writer,
    "Ensemble": ensemble,
}


@pytest.mark.parametrize(("name", "devices"), [*((name, ["cpu"] * 3) for name in MODELS), ("writes", sim(3))])
def test_the_segments_do_what_the_graph_does(name, devices, monkeypatch):
    counts = []

    def in_segments(self, graph, inputs):
        parts = segments.cut(graph, [owner for owner, _ in sharing_of(list(inputs))])
        counts.append(len(parts))
        return segments.joined(graph, parts, [backends.replayed(each.graph) for each in parts])

    monkeypatch.setattr(backends, "can_compile", lambda devices: True)
    monkeypatch.setattr(backends.Compiler, "compile", in_segments)
    twins = Twins(model=DataParallel(MODELS[name](), devices), optimizer=sgd, backend="inductor")
    assert twins.train(lambda: [x.to(devices[0]) for x in batch()])
    assert counts[0] >= 8  # Forward and backward on each of three slots, and the meetings.


def compiled_work(monkeypatch, model, slots, rows):
    """The sizes of the graphs that Inductor would be given."""
    sizes = []

    def by_inductor(self, graph, inputs):
        sizes.append(graphs.size_of(graph))
        return backends.replayed(graph)

    monkeypatch.setattr(backends, "LARGE_GRAPH", 0)
    monkeypatch.setattr(backends, "SMALL_SEGMENT", 0)
    monkeypatch.setattr(backends.Compiler, "_by_inductor", by_inductor)
    twins = Twins(model=DataParallel(model, ["cpu"] * slots), optimizer=sgd, backend="inductor")
    assert twins.train(partial(batch, rows))
    return sizes


@pytest.mark.parametrize("dropout", [pytest.param(0, marks=pytest.mark.sweep), 0.5])
def test_one_pieces_work_is_compiled_once_for_each_size_of_piece(dropout, monkeypatch):
    blocks = [layer for _ in range(2) for layer in (nn.LayerNorm(4), nn.Dropout(dropout), *[nn.Softsign()] * 4)]
    model = nn.Sequential(nn.Linear(4, 4), *blocks, mlp(4, 2))
    even, uneven = compiled_work(monkeypatch, model, 4, 8), compiled_work(monkeypatch, model, 6, 15)
    assert (len(even), len(uneven)) == (5, 7)
    assert even[1] == uneven[1] == uneven[2]
