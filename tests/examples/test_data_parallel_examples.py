import demo
import finetune_distilbert
import generated_weights
import pytest

import digits


def test_demo(capsys):
    data = digits.load()
    accuracy, _ = demo.bootstrap_ensemble(*data, steps=100, count=4, backend="eager")
    assert accuracy > 0.85
    assert demo.over_every_device(*data, steps=3) < 1e-9
    printed = capsys.readouterr().out
    assert "Slow paths: 0" in printed and "No slow paths" in printed and "sim:7" in printed


def test_generated_weights_beat_interpolation(capsys):
    error, baseline = generated_weights.main(steps=40)
    assert error < baseline
    assert "No slow paths" in capsys.readouterr().out


@pytest.mark.sweep  # It downloads the model.
def test_distilbert_has_one_devices_loss_curve():
    ours, theirs = finetune_distilbert.main(steps=4, batch_size=5)
    assert ours == pytest.approx(theirs, abs=1e-4)
