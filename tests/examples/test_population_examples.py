import lora_adapters
import population_based_training
import ppo_seeds
import pytest
import torch
from matplotlib.image import imread

import abreast

from helpers.users import small_bert


def test_population_based_training_has_the_loops_history(float64, tmp_path):
    ours, theirs = population_based_training.main(count=8, generations=4, steps=3, path=tmp_path / "plot.png")
    torch.testing.assert_close(ours, theirs)
    assert (ours[0, 2] != ours[1, 2]).sum() == 2  # A quarter have new learning rates.
    assert imread(tmp_path / "plot.png").std() > 0


def test_each_seed_has_the_returns_that_it_has_in_the_loop(float64, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ppo_seeds, "STEPS", 12)
    monkeypatch.setattr(ppo_seeds, "EPOCHS", 4)
    ours, theirs = ppo_seeds.main(count=3, rounds=12, path=tmp_path / "plot.png")
    torch.testing.assert_close(ours[:3], theirs)
    assert len(theirs[-1].unique()) == 3
    assert "timed on 3 of the 12 rounds, and scaled" in capsys.readouterr().out
    assert imread(tmp_path / "plot.png").std() > 0


@pytest.mark.sweep
def test_every_seed_learns_to_balance(tmp_path):
    ours, _ = ppo_seeds.main(count=4, path=tmp_path / "plot.png")
    assert ours[0].max() < 50 and ours.amax(0).min() > 400


def test_adapters_have_the_loops_losses_on_one_base(float64, tmp_path):
    def batch():
        return [torch.randint(40, (2, 5)), (torch.arange(5) < torch.tensor([[5], [3]])).long(), torch.randint(4, (2,))]

    base, batches = small_bert(), [[x.to(lora_adapters.DEVICE) for x in batch()] for _ in range(9)]
    with abreast.explain() as report:
        ensemble, ours, theirs = lora_adapters.compare(base, [1, 16, 256], batches)
    torch.testing.assert_close(ours[:3], theirs, rtol=0, atol=1e-9)
    assert theirs[-1].diff().abs().min() > 1e-6 and not report.fallbacks
    frozen = [x.shape for x in ensemble.parameters() if not x.requires_grad]
    assert frozen == [x.shape for x in base.parameters()]
    lora_adapters.plot([1, 16, 256], ours, ours[-1].softmax(0), tmp_path / "plot.png")
    assert imread(tmp_path / "plot.png").std() > 0


@pytest.mark.sweep  # It downloads the model.
def test_adapters_on_the_pretrained_model_learn(tmp_path, monkeypatch):
    monkeypatch.setattr(lora_adapters, "ALPHAS", [8, 64])
    assert lora_adapters.main(path=tmp_path / "plot.png").min() > 0.7
    assert imread(tmp_path / "plot.png").std() > 0
