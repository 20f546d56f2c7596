"""The way through Inductor, and what happens when it is missing, slow or wrong."""

import logging
import os
import queue
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config as inductor

import abreast
from abreast import _torch
from abreast._compile import backends

from helpers.members import Model, mlp
from helpers.steps import WARM_UP, N, Twins, batch, ensemble, slow_path_warnings

pytestmark = pytest.mark.usefixtures("float64")


def classifies(run):
    def step(ids, labels):
        run.optimizer.zero_grad()
        loss = F.cross_entropy(run.model(ids).flatten(0, 1), labels.repeat(N))
        loss.backward()
        run.optimizer.step()
        return loss

    return step


def test_a_compiled_step_equals_the_eager_one_and_refuses_what_that_refuses():
    model = ensemble(lambda: nn.Sequential(nn.Embedding(5, 4), nn.Dropout(), nn.Linear(4, 3)))
    twins, draw = Twins(classifies, model, backend="inductor"), lambda: (torch.randint(5, (6,)), torch.randint(3, (6,)))
    assert twins.train(draw)
    twins.edit(lambda run: run.optimizer.param_groups[1].update(lr=0.5))
    assert twins.step(*draw())
    for wrong in ((torch.full((6,), -1), draw()[1]), (draw()[0], torch.full((6,), 3))):
        for step in twins.steps:
            with pytest.raises(IndexError):
                step(*wrong)
        assert twins.train(draw)  # Nothing has been stepped or counted.
    assert len(twins.steps[1]._compiler._compiled) == 1


def pictures():
    layers = nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Upsample(4), *layers, nn.Flatten(), nn.Linear(16, 2))


def attends(self, x):
    tokens = self.f(x).view(-1, 2, 3, 2)
    return self.g(F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True).flatten(1))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["pictures", "attention", "critics", "segments"])
def test_graphs_that_are_rewritten_for_inductor(name, monkeypatch):
    monkeypatch.setattr(backends, "LARGE_GRAPH", 0)
    monkeypatch.setattr(backends, "SMALL_SEGMENT", 5)
    deep = nn.Sequential(mlp(4, 2), nn.Dropout(), *[nn.Softsign()] * 9)
    model = {
        "pictures": lambda: ensemble(pictures),
        "attention": lambda: ensemble(lambda: Model(attends, f=nn.Linear(4, 12), g=nn.Linear(12, 2))),
        "critics": lambda: ensemble(lambda: nn.Sequential(mlp(4, 8, 1), nn.Linear(1, 2))),
        "segments": lambda: abreast.DataParallel(deep, ["cpu"] * 5),
    }[name]()
    assert Twins(model=model, optimizer=partial(torch.optim.SGD, lr=0.1), backend="inductor").train()


def compiling_by(monkeypatch, compile_graph):
    monkeypatch.setattr(_torch, "compile_graph", lambda graph, inputs, **options: compile_graph(graph))


def is_off(graph):
    def run(*inputs):
        outputs = backends.replayed(graph)(*inputs)
        next(x for x in inputs if x.ndim == 3).data.add_(1e-3)
        return outputs

    return run


def fails_halfway(graph):
    def run(*inputs):
        backends.replayed(graph)(*inputs)
        raise RuntimeError("a broken kernel")

    return run


@pytest.mark.parametrize(("compiler", "reason"), [(is_off, "another result"), (fails_halfway, "a broken kernel")])
def test_a_wrong_compilation_is_found_and_no_step_is_applied_twice(compiler, reason, monkeypatch):
    compiling_by(monkeypatch, compiler)
    with slow_path_warnings() as caught:
        assert Twins(backend="inductor").train(steps=WARM_UP + 1)
    (warning,) = caught
    assert reason in str(warning.message)


def test_with_no_compiler_it_replays_and_says_so():
    with inductor.patch({"cpp.cxx": ("no-such-compiler",)}), slow_path_warnings() as caught:
        assert Twins(backend="inductor").train()
    (warning,) = caught
    assert "no C++ compiler" in str(warning.message)


def test_old_gradients_are_freed_before_the_graph_runs(monkeypatch):
    old, were_alive = [], []

    def looks(graph):
        return lambda *inputs: (were_alive.append(any(x() is not None for x in old)), graph.forward(*inputs))[1]

    compiling_by(monkeypatch, lambda graph: torch.no_grad()(looks(graph)))
    twins = Twins(backend="inductor")
    assert twins.train()
    old += [weakref.ref(parameter.grad) for parameter in twins.runs[1].model.parameters()]
    assert twins.step(*batch()) and not were_alive[-1]


def test_a_long_compilation_says_that_it_is_at_work(monkeypatch):
    messages = queue.Queue()

    def waits(graph):
        while "abreast is compiling step" not in messages.get(timeout=60):
            pass
        return backends.replayed(graph)

    compiling_by(monkeypatch, waits)
    monkeypatch.setattr(backends, "_PATIENCE", 0)
    monkeypatch.setattr(logging.getLogger("abreast"), "warning", messages.put)
    assert Twins(backend="inductor").train()


def test_further_shapes_than_the_limit_run_eagerly(monkeypatch):
    compiling_by(monkeypatch, backends.replayed)
    monkeypatch.setattr(backends, "MOST_GRAPHS", 2)
    twins = Twins(backend="inductor")
    with slow_path_warnings() as caught:
        assert [twins.train(partial(batch, rows)) for rows in (2, 3, 4, 2)] == [True, True, False, True]
    (warning,) = caught
    assert "2 other cases" in str(warning.message)


SECOND_PROCESS = """
import torch, abreast
from torch._dynamo.utils import counters

ensemble = abreast.Ensemble([torch.nn.Linear(3, 2) for _ in range(2)])
optimizer = abreast.optim.Adam(ensemble.parameters(), [0.1, 0.2])

@abreast.compile
def step(x):
    optimizer.zero_grad()
    ensemble(x).square().sum().backward()
    optimizer.step()

for x in torch.randn(6, 4, 3):
    step(x)
print(counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


@pytest.mark.sweep
def test_a_second_process_reuses_the_compiled_graph(tmp_path):
    (tmp_path / "train.py").write_text(SECOND_PROCESS)
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    runs = [subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, env=environment) for _ in range(2)]
    assert [run.split() for run in runs] == [[b"0", b"1"], [b"1", b"0"]]
