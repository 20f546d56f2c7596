import maml
import pytest
import torch
from torch.func import functional_call

import abreast

import digits


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    """Simulated devices would not run the CPU kernels."""
    monkeypatch.setattr(maml, "DEVICE", torch.device("cpu"))


def test_learnt_weights_adapt_better_than_random_ones(capsys):
    before, after = maml.main(steps=60, tasks_per_step=8)
    assert after > before + 0.1
    assert "No slow paths" in capsys.readouterr().out


def test_the_second_order_gradient_is_that_of_a_loop_over_tasks(float64, monkeypatch):
    model, tasks = maml.network(4), maml.draw(digits.load()[0], 3)

    def gradients():
        return torch.autograd.grad(maml.losses(maml.adapted_logits(model, tasks)).mean(), list(model.parameters()))

    def loop(module, weights, images):
        own = [{name: weight[task] for name, weight in weights.items()} for task in range(len(images))]
        return torch.stack([functional_call(module, *pair) for pair in zip(own, images, strict=True)])

    ours = gradients()
    monkeypatch.setattr(abreast, "call_each", loop)
    monkeypatch.setattr(abreast, "each", lambda images: images)
    torch.testing.assert_close(ours, gradients())
