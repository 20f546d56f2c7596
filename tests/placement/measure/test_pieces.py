"""Measuring a step with its batch in pieces works for any model that can be measured whole, and leaves no mark."""

import copy

import pytest
import torch
from wrappers.test_model_parallel_models import MODELS

import abreast

from helpers.patterns import PATTERNS, members_of
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:enable_nested_tensor is True"),
]


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name):
    model, x = members_of(PATTERNS[name][0])[0], torch.randn(5, 4, requires_grad=name == "hooks_a_gradient")
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    assert abreast.plan(model, x, devices=sim(4), replicas=2, microbatches=2).speed_up > 0
    assert_same_state(model, twin)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", MODELS)
def test_the_choice_for_a_real_model_gives_one_devices_step(name):
    plain, args, kwargs = MODELS[name]()
    speeds = {"flops": 1e6, "kernels": 1e12}  # So that even these models are worth spreading.
    twin, model = copy.deepcopy(plain), abreast.ModelParallel(plain, devices=sim(4), replicas="auto", speeds=speeds)
    results = [each(*copy.deepcopy(args), **kwargs) for each in (model, twin)]
    for result in results:
        probe(result).backward()
    assert len(model.plan.all_devices) > 1
    # Some take their loss or norms in float32, whatever the model's dtype.
    assert_same(*results, 1e-5)
    assert_same_state(model, twin, 1e-5)
