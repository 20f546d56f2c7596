"""Averages of the weights, penalties and saving, under torchrun with `shard=True`."""

from functools import partial

import pytest
import torch.distributed as dist

import abreast

from helpers.around import NAMES, RECIPES, network, saved_pipeline, train, whole
from helpers.twins import assert_same

pytestmark = pytest.mark.ranks(2)
sharded = partial(abreast.DataParallel, shard=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_gives_the_plain_models_answer(name):
    assert_same(list(map(whole, RECIPES[name](sharded))), RECIPES[name](lambda module: module))


def test_a_penalty_that_ignores_the_ranks_raises():
    model = sharded(network())
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        train(model, penalty=lambda _: sum(p.norm() for p in model.parameters()))


@pytest.mark.sweep
def test_a_unet_is_saved_into_its_pipeline(tmp_path):
    assert_same(*saved_pipeline(sharded, tmp_path, dist.barrier), 0)
