"""Members that come and go under a DataParallel whose devices are ranks."""

import pytest
import torch
from torch import nn

from abreast import DataParallel, Ensemble, each, optim

from helpers.populations import Population, adafactor, adamw

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("own_optimizers", [False, True])
def test_selecting_and_refilling(own_optimizers):
    run = Population(adafactor if own_optimizers else adamw, wrap=DataParallel)
    run.step()
    run.select([3, 3, 1])
    run.step([2])
    run.refill(1, run.members[2])
    run.step(times=2)


def test_what_is_refused():
    def ensemble():
        return Ensemble(nn.Linear(2, 2) for _ in range(3))

    ddp = nn.parallel.DistributedDataParallel(inner := ensemble())
    with pytest.raises(RuntimeError, match="inside torch's DistributedDataParallel"):
        inner.select_members([1, 0, 2])
    del ddp
    inner.select_members([1, 0])
    with pytest.raises(RuntimeError, match="shard=False"):
        DataParallel(ensemble(), shard=True).select_members([0])


def test_ranks_must_select_alike():
    model = DataParallel(Ensemble(nn.Linear(2, 2) for _ in range(3)))
    with pytest.raises(Exception, match="indices"):
        model.select_members([torch.distributed.get_rank()])
    assert model.weight.shape[0] == 3


def test_a_member_whose_fold_is_left_out_of_the_loss_is_left_alone():
    ensemble = Ensemble(nn.Linear(2, 2) for _ in range(4))
    before = ensemble.weight.detach().clone()
    ensemble(each([torch.randn(size, 2) for size in (3, 3, 2, 2)]))[0].sum().backward()
    optim.AdamW(ensemble.parameters(), 0.1).step()
    assert (ensemble.weight != before).flatten(1).any(1).tolist() == [True, False, False, False]
