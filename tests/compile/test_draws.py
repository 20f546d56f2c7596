"""Draws that are taken out of a graph for Inductor are those of the eager call."""

import pytest
import torch
from torch import nn

from abreast import _torch
from abreast._compile import draws

from helpers.members import Model
from helpers.steps import Twins, ensemble
from helpers.twins import assert_same

#: A function, and how many of its draws are taken out.
CASES = {
    "dropout": (lambda x: torch.dropout(torch.dropout(x.T, 0.3, True).sin(), 0.5, True), 2),
    "fused dropout": (lambda x: torch.native_dropout(x.T, 0.3, True), 1),
    "factories": (
        lambda x: (torch.rand(3), torch.randn_like(x.T), torch.randperm(5), torch.randint(9, [4])),
        4,
    ),
    "a write to an input": (lambda x: x[:, 1:].uniform_(2, 3).sum() + x, 1),
    "an unused draw": (lambda x: [torch.rand(2), x + torch.rand(())][1], 2),
    "a draw from values": (lambda x: (torch.rand(2), torch.bernoulli(x.sigmoid()), torch.rand(2)), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_the_values_and_the_generator_are_the_eager_ones(name):
    (function, count), x = CASES[name], torch.randn(5, 6)
    graph, found = draws.taken_out(_torch.trace_graph(function, [x]), [x])
    outcomes = []
    for run in (function, lambda x: graph(x, *[draw() for draw in found])):
        torch.manual_seed(1)
        outcomes.append((run(own := x.clone()), own, torch.get_rng_state()))
    assert_same(*outcomes, 1e-6)
    assert len(found) == count


@pytest.mark.sweep
def test_an_encoder_with_dropout_is_compiled(float64):
    def encoder():
        layer = nn.TransformerEncoderLayer(2, 1, 8, dropout=0.1, batch_first=True)
        return nn.Sequential(nn.Unflatten(1, (2, 2)), layer, nn.Flatten(), nn.Linear(4, 2))

    assert Twins(model=ensemble(encoder), optimizer=lambda p: torch.optim.SGD(p, 0.1), backend="inductor").train()


@pytest.mark.sweep
def test_the_dropout_of_gpus_is_compiled(float64):
    def forward(self, x):
        return self.g(torch.native_dropout(self.f(torch.native_dropout(x, 0.2, True)[0]).T, 0.3, True)[0].T)

    model = Model(forward, f=nn.Linear(4, 8), g=nn.Linear(8, 2))
    assert Twins(model=model, optimizer=lambda p: torch.optim.SGD(p, 0.1), backend="inductor").train()
