"""A backward pass looks for unseen writes only in the calls that it differentiates."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from programs.parts import Reverse
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._autograd import fingerprints, graph, parts
from abreast._placement.run import in_order
from abreast._split import fetching

import simdevices
from helpers.garbage import collect_everything
from helpers.parallel import Program
from helpers.twins import sim


def large(trained=True):
    layers = [nn.Linear(512, 512), *(nn.Tanh() for _ in range(30))]
    return abreast.DataParallel(nn.Sequential(*layers).requires_grad_(trained), sim(3))


def tied(trained=True):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    net[1].weight = net[0].weight.requires_grad_(trained)
    return abreast.ModelParallel(net, {"0": "sim:0", "1": "sim:1"})


def rows(width):
    return torch.randn(7, width, requires_grad=True)


HELD = {
    "large weight": lambda: large()(rows(512)),
    "frozen weight": lambda: large(trained=False)(rows(512)),
    "copy of a view": lambda: abreast.DataParallel(Program(lambda _, x: Reverse.apply(x)), sim(3))(rows(4)),
    "tied weight": lambda: tied()(rows(4)),
    "frozen tied weight": lambda: tied(trained=False)(rows(4)),
}
PASSES = {"backward": lambda loss, x: loss.backward(), "grad": torch.autograd.grad}


@pytest.mark.parametrize("differentiate", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize("make", HELD.values(), ids=HELD)
def test_a_result_that_is_still_held_costs_another_graph_no_operation(make, differentiate):
    def step():
        x = torch.ones(3, device="sim:0", requires_grad=True)
        with simdevices.record() as trace:
            differentiate(x.sin().sum(), x)
        return trace.events

    alone, held = step(), make()
    collect_everything()
    gc.disable()
    try:
        assert step() == alone
        assert gc.collect() == 0
    finally:
        gc.enable()
    held.sum().backward()


@pytest.mark.parametrize("trained", [False, True])
def test_a_step_does_not_walk_its_graph(trained, monkeypatch):
    # A graph or a hooked result that another test still holds would be looked for.
    monkeypatch.setattr(fingerprints, "_watches", {})
    monkeypatch.setattr(parts, "_alive", weakref.WeakValueDictionary())
    monkeypatch.setattr(in_order, "_marks", weakref.WeakSet())
    monkeypatch.setattr(fetching, "_graphs", weakref.WeakSet())
    held, loss = large()(rows(512)), large(trained)(rows(512)).sum()
    with mock.patch.object(graph, "parents", wraps=graph.parents) as visits:
        loss.backward()
    assert visits.call_count < 10
    del held


@pytest.mark.parametrize("differentiate", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize("trained", [False, True])
def test_a_changed_weight_is_noticed_behind_a_later_call(trained, differentiate):
    first, second, x = large(trained), large(), rows(512)
    loss = second(first(x)).sum()
    first.module[0].weight.data.neg_()
    with pytest.raises(RuntimeError, match="was changed between forward and backward"):
        differentiate(loss, x)


def test_a_changed_weight_is_noticed_by_a_pass_inside_another():
    model = large()
    y = model(rows(512))
    loss = checkpoint(lambda x: x * y, rows(512).to(y.device), use_reentrant=True).sum()
    model.module[0].weight.data.neg_()
    with pytest.raises(RuntimeError, match="was changed between forward and backward"):
        loss.backward()
