"""Several optimizer steps on real ranks equal one process's on the joined batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast

from helpers.ranks import on_every_rank, own, uneven
from helpers.twins import assert_same, assert_same_state
from helpers.users import GeneratedWeights, Generator, PrototypeTagger, TimeMajor, padded_tokens, small_bert

pytestmark = pytest.mark.ranks(2, 3)

# "local" has uneven rows, and "empty" a rank with none.
modes = pytest.mark.parametrize("mode", ["whole", "local", "empty"])


def train(module, mode, batch, loss, *, dim=0, size=7, steps=3, **options):
    """`batch(size)` makes the batch's tensors, and `loss(model, join, *tensors)` takes `join` to its labels."""
    twin, rows = copy.deepcopy(module), uneven(size, mode == "empty")
    model = abreast.DataParallel(
        module, dim=dim, gather=False, batch="whole" if mode == "whole" else "local", **options
    )
    optimizers = [torch.optim.SGD(each.parameters(), 0.05, momentum=0.9) for each in (model, twin)]
    for _ in range(steps):
        whole = batch(size)
        mine = whole if mode == "whole" else [own(x, rows, dim) for x in whole]
        losses = loss(model, lambda x: abreast.split(x, dim=dim), *mine), loss(twin, lambda x: x, *whole)
        for optimizer, value in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        assert type(losses[0]) is torch.Tensor
        assert_same(*losses)
        assert_same_state(model, twin)
    first, *others = on_every_rank(model.state_dict())
    for other in others:
        assert_same(other, first, tolerance=0)


@modes
@pytest.mark.parametrize("loop", ["index", "iterating", "growing", "assign", "data"])
def test_generated_weights(mode, loop):
    def loss(model, join, samples, reference):
        return model(samples, reference).square().mean()

    train(GeneratedWeights(loop), mode, lambda size: torch.randn(2, size, 3, 4, 4), loss, steps=2)


@modes
def test_a_generator_that_takes_the_batch_size(mode):
    def loss(model, join, images, text):
        return F.mse_loss(model(7, images, text), join(images))

    train(Generator(), mode, lambda size: (torch.randn(size, 3, 8, 8), torch.randn(size, 6)), loss)


@modes
def test_a_time_major_model_with_a_second_method(mode):
    def loss(model, join, x):
        return F.mse_loss(model(x)[0], join(x)) + model.sample(x[:1], 3).square().mean()

    train(TimeMajor(), mode, lambda size: [torch.randn(4, size, 3)], loss, dim=1)


@modes
@pytest.mark.parametrize("how", ["argument", "attribute"])
def test_prototypes_that_all_ranks_share(mode, how):
    start, grads = torch.randn(7, 16), []

    def loss(model, join, tokens, mask, targets):
        prototypes = start.clone().requires_grad_()
        prototypes.register_hook(grads.append)
        if how == "attribute":
            model.prototypes = prototypes
        return model(tokens, mask, targets, prototypes if how == "argument" else None)[0]

    def batch(size):
        return *padded_tokens(size), torch.randint(7, (size, 6))

    train(PrototypeTagger(), mode, batch, loss, dims={"prototypes": None}, steps=2)
    assert len(grads) == 4
    assert_same(grads[::2], grads[1::2])


@modes
def test_padded_bert_with_its_masked_token_loss(mode):
    def batch(size):
        tokens, mask = padded_tokens(size)
        return tokens, mask, tokens.where((torch.rand(size, 6) < 0.5) & mask.bool(), -100)

    def loss(model, join, tokens, mask, labels):
        return model(tokens, attention_mask=mask, labels=labels).loss

    train(small_bert("BertForMaskedLM"), mode, batch, loss)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text, self.unused = nn.Linear(5, 4), nn.Linear(3, 4), nn.Linear(1, 1)
        self.temperature = nn.Parameter(torch.tensor(0.5))


@modes
def test_a_contrastive_loss_over_two_calls_with_a_temperature_outside(mode):
    def loss(model, join, images, text):
        logits = F.normalize(model.image(images)) @ F.normalize(model.text(text)).T * model.temperature.exp()
        labels = torch.arange(len(logits))
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels) + model.image.weight.square().sum()

    train(TwoTowers(), mode, lambda size: (torch.randn(size, 5), torch.randn(size, 3)), loss)


class Critic(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))

    def penalised(self, x, critic=None):
        x = x.detach().requires_grad_()
        scores = (critic or self)(x)
        (slopes,) = torch.autograd.grad(scores, x, torch.ones_like(scores), create_graph=True)
        (again,) = torch.autograd.grad(scores.square().mean(), x, create_graph=True)
        return scores.mean() + (slopes.norm(dim=1) - 1).square().mean() + again.square().sum()


@modes
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_gradient_penalty(mode, where):
    def loss(model, join, x):
        return model.penalised(x) if where == "inside" else Critic.penalised(None, join(x), model)

    train(Critic(), mode, lambda size: [torch.randn(size, 4)], loss)
