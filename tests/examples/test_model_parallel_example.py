import pytest
import too_big_for_one_gpu as example

import simdevices
from helpers.placement import peaks
from helpers.twins import sim


@pytest.mark.sweep
def test_prints_the_full_plan_and_trains_over_the_devices(capsys):
    with simdevices.record() as trace:
        model, _ = example.main(steps=1, scale=example.Scale(16, 40, 1, 75), devices=sim(2), speeds={"flops": 1e9})
    printed = capsys.readouterr().out
    assert "Plan for training VideoClassifier([10, 16, 3, 299, 299])" in printed
    assert printed.count("GB of 12 GB") == 4
    assert "Chosen: 4 replicas of 1 stage" in printed
    assert model.plan.replicas == 2
    assert all(trace.flops[str(device)] > 0 for device in sim(2))
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.sweep
def test_takes_the_largest_scale_that_fits():
    with peaks(capacity=1e9):
        assert example.largest_that_fits().shrink == 2
