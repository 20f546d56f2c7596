"""What a fused training step costs, counted on a simulated device: kernels, memory and waits for the device."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from abreast import Ensemble, each, optim

import simdevices
from helpers.members import Model, mlp, nets

DEVICE = "sim:0"


def test_the_number_of_kernels_does_not_grow_with_the_members():
    def kernels(count):
        ensemble = Ensemble(nets(count))
        with torch.profiler.profile(acc_events=True) as profile:
            ensemble(torch.randn(5, 4)).sum().backward()
        return sum(event.cpu_parent is None or "aten" not in event.cpu_parent.name for event in profile.events())

    assert kernels(40) == kernels(4)


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3))


def reader():
    def forward(self, ids):
        x = self.encoder(self.lstm(self.table(ids))[0])
        return F.cross_entropy(self.head(x[:, -1]), ids[:, 0] % 3)

    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    parts = dict(table=nn.Embedding(9, 4, padding_idx=0), lstm=nn.LSTM(4, 4, batch_first=True), head=nn.Linear(4, 3))
    return Model(forward, encoder=encoder, **parts)


MODELS = {
    "mlp": (lambda: mlp(4, 8, 1), lambda: torch.randn(4, 5, 4)),
    "cnn": (cnn, lambda: torch.randn(4, 5, 2, 6, 6)),
    "reader": (reader, lambda: torch.randint(9, (4, 5, 3))),
}


@pytest.mark.parametrize("chosen", [None, [3, 1]])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_neither_waits_for_the_device_nor_copies_to_it(name, kind, chosen):
    make, batch = MODELS[name]
    ensemble, xs = Ensemble(make() for _ in range(4)).to(DEVICE), batch().to(DEVICE)
    optimizer = kind(ensemble.parameters(), [0.1, 0.2, 0.3, 0.4], weight_decay=[0.0, 0.1, 0.0, 0.1])
    model, xs = (ensemble, xs) if chosen is None else (ensemble.subset(chosen), xs[chosen])
    optimizer.freeze([0])
    for _ in range(2):
        with simdevices.record() as trace:
            optimizer.zero_grad()
            model(each(xs)).square().sum().backward()
            optim.clip_grad_norm_(ensemble.parameters(), [1.0, 2.0, 3.0, 4.0])
            optimizer.step()
    assert trace.flops[DEVICE] > 0
    assert [event for event in trace.events if event.op in ("copy", "synchronize") or "scalar_dense" in event.op] == []


def peak(count):
    gc.collect()
    torch.accelerator.reset_peak_memory_stats(0)
    before = torch.accelerator.memory_allocated(0)
    ensemble = Ensemble(mlp(16, 64, 64, 1) for _ in range(count)).to(DEVICE)
    optimizer, xs = optim.Adam(ensemble.parameters()), torch.randn(count, 32, 16, device=DEVICE)
    for _ in range(2):
        optimizer.zero_grad()
        ensemble(each(xs)).sum().backward()
        optimizer.step()
    return torch.accelerator.max_memory_allocated(0) - before


def test_memory_grows_with_the_members_and_no_faster():
    assert 9 < peak(200) / peak(20) < 10.1
