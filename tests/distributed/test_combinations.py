"""An Ensemble and a ModelParallel model, each inside stock DistributedDataParallel."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import abreast

from helpers.ranks import own
from helpers.twins import assert_same

pytestmark = pytest.mark.ranks(2)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))


def train(model, optimizer, predict, batches):
    for x in batches:
        optimizer.zero_grad()
        predict(model, x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("shared", [False, True])
def test_an_ensemble(shared):
    members, rates, batches = [network() for _ in range(3)], [0.1, 0.01, 0.03], torch.randn(3, 3, 8, 4)
    ensemble = abreast.Ensemble(copy.deepcopy(members))
    optimizer = abreast.optim.SGD(ensemble.parameters(), [3 * rate for rate in rates], momentum=0.9)
    model = DistributedDataParallel(ensemble)
    train(model, optimizer, lambda model, x: model(x[0] if shared else abreast.each(x)), own(batches, (4, 4), 2))
    for index, (member, rate) in enumerate(zip(members, rates, strict=True)):
        optimizer = torch.optim.SGD(member.parameters(), rate, momentum=0.9)
        train(member, optimizer, nn.Module.__call__, batches[:, 0 if shared else index])
        assert_same(ensemble.member(index).state_dict(), member.state_dict())


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_model_over_several_devices_of_each_rank(microbatches):
    twin, batches = network(), torch.randn(3, 8, 4)
    module = copy.deepcopy(twin) if dist.get_rank() == 0 else network()
    plan = abreast.plan(module, (batches[0, :4],), devices=["cpu", "cpu"])
    model = DistributedDataParallel(abreast.ModelParallel(module, plan, microbatches=microbatches))
    train(model, torch.optim.Adam(model.parameters(), 0.01), nn.Module.__call__, own(batches, (4, 4), 1))
    train(twin, torch.optim.Adam(twin.parameters(), 0.01), nn.Module.__call__, batches)
    assert_same(module.state_dict(), twin.state_dict())
