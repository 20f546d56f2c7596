"""What torch silently gets wrong on sharded weights, outside a call."""

import pytest
import torch
from torch import nn

import abreast

pytestmark = pytest.mark.ranks(2)


def test_assigning_data_raises_and_its_repair_works():
    model = abreast.DataParallel(nn.Linear(2, 3, bias=False), shard=True)
    before = model(torch.ones(2, 2))
    for tensor in (model.weight, model.weight.detach().clone()):
        with pytest.raises(RuntimeError, match=r"Write \.data\.copy_"):
            tensor.data = tensor.data * 2
    model.weight.data.copy_(model.weight.data * 2)
    model.weight.data *= 2
    assert torch.equal(model(torch.ones(2, 2)), before * 4)


def test_one_ranks_part_of_a_sum_warns():
    weight = abreast.DataParallel(nn.Linear(2, 3), shard=True).weight.detach()
    for read in (float, lambda x: x.item()):
        with pytest.warns(UserWarning, match="full_tensor"):
            read(weight.sum())
    assert weight.sum().full_tensor().item() == pytest.approx(weight.full_tensor().sum().item())
