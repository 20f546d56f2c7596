"""Recomputed modules give the same gradients, update state once, and keep less."""

import copy

import pytest
import torch
from torch import nn

import abreast

from helpers.placement import Net, mlp, peaks
from helpers.twins import assert_same, assert_same_state, probe

LAYERS = {
    "batch norm and dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(True)),
    "writes its input": lambda: nn.Sequential(nn.Dropout(inplace=True), nn.Linear(4, 4), nn.RReLU()),
    "spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Tanh()),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "rnn": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 4, 2, dropout=0.5)),
    "own generator": lambda: Net(lambda m, x: m.a(x) * torch.rand(4, generator=m.g).to(x.device), g=torch.Generator()),
    "python state": lambda: Net(lambda m, x: m.a(x).tanh() * m.scales.pop(), scales=[2, 3, 4, 5]),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_equals_not_recomputing(make, autocast):
    plain, x, runs = Net(lambda m, x: m.c(m.block(m.b(m.block(m.a(x))))), block=make()), torch.randn(6, 4), []
    for recompute in ([], ["block"]):
        model = abreast.ModelParallel(copy.deepcopy(plain), abreast.Plan({"": 0, "block": 1}, recompute=recompute))
        fired = []
        model.block.register_forward_hook(lambda *_, fired=fired: fired.append(1))
        torch.manual_seed(1)
        with torch.autocast("sim", torch.bfloat16, autocast):
            loss = probe(model(x))
        model.eval()
        loss.backward(retain_graph=True)
        loss.backward()
        runs.append((model, loss, len(fired), torch.rand(1), torch.rand(1, device="sim:1")))
    assert_same(runs[1][1:], runs[0][1:], 0)
    assert_same_state(runs[1][0], runs[0][0], 0)


def test_keeps_only_the_inputs():
    plain, x, used = nn.Sequential(*(mlp(8) for _ in range(8))), torch.randn(1024, 16), []
    for recompute in ([], map(str, range(8))):
        model = abreast.ModelParallel(copy.deepcopy(plain), abreast.Plan({"": 0}, recompute=recompute))
        with peaks() as measured:
            model(x).sum().backward()
        used.append(measured["sim:0"] / x.nbytes)
    assert used[0] > 64
    assert used[1] < 21


@pytest.mark.parametrize("inside", [False, True])
def test_a_write_that_spoils_a_gradient_still_raises(inside):
    plain = Net(lambda m, x: m.a(x).tanh().add_(1) if inside else m.a(x).tanh() * 2)
    model = abreast.ModelParallel(plain, abreast.Plan({"": 0}, recompute=[""]))
    loss = model(torch.randn(3, 4)).sum()
    if not inside:
        nn.init.zeros_(plain.a.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
