"""Averages of the weights, penalties and saving, for a model whose parameters are on several devices."""

import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import abreast

from helpers.around import NAMES, RECIPES, network, saved_pipeline, train
from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")
WRAPPERS = pytest.mark.parametrize(
    "wrap",
    [
        lambda module: abreast.DataParallel(module, sim(3), shard=True),
        lambda module: abreast.ModelParallel(module, {"0": 0, "2": 1, "4": 2}),
    ],
    ids=["sharded", "placed"],
)


@WRAPPERS
@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_gives_the_plain_models_answer(name, wrap):
    assert_same(RECIPES[name](wrap), RECIPES[name](lambda module: module))


@WRAPPERS
def test_averaged_model_takes_the_wrapper_itself(wrap):
    def run(model):
        ema = AveragedModel(model)
        train(model, lambda: ema.update_parameters(model))
        return ema(torch.ones(3, 4))

    assert_same(run(wrap(network())), run(network()))


@WRAPPERS
def test_a_penalty_that_ignores_the_devices_raises(wrap):
    with pytest.raises(RuntimeError, match="same device"):
        sum(p.norm() for p in wrap(network()).parameters())


def test_an_average_from_before_the_plan_raises():
    model = abreast.ModelParallel(network(), devices=sim(3))
    ema = copy.deepcopy(model).requires_grad_(False)
    train(model)
    with pytest.raises(RuntimeError, match="same device"):
        next(ema.parameters()).lerp_(next(model.parameters()), 0.1)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["sharded", "planned"])
def test_a_unet_is_saved_into_its_pipeline(kind, tmp_path):
    def wrap(unet):
        if kind == "sharded":
            return abreast.DataParallel(unet, sim(3), shard=True)
        return abreast.ModelParallel(unet, devices=sim(3))

    trained, saved = saved_pipeline(wrap, tmp_path)
    assert len({p.device for p in trained}) == 3
    assert_same(saved, trained, 0)
