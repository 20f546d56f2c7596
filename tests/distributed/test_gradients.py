"""Each gradient that a user can see is one process's, however it is asked for."""

import copy
import gc
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._distributed import reducer

from helpers.ranks import on_every_rank, one_order_on_all_ranks, own, uneven
from helpers.twins import assert_same, assert_same_state, probe

pytestmark = pytest.mark.ranks(3)
batches = pytest.mark.parametrize("batch", ["whole", "local"])


class Net(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.first, self.norm, self.spare = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.head, self.other_head, self.body = nn.Linear(4, 2), nn.Linear(4, 3), body

    def forward(self, x):
        return self.body(self, x) if self.body else self.head(self.norm(self.first(x)).tanh())

    def other(self, x):
        return self.other_head(self.first(x))


def pair(module=None, **options):
    module = module or Net()
    return abreast.DataParallel(copy.deepcopy(module), **options), module


def mine(x, batch, rows=None):
    return x if batch == "whole" else own(x, rows or uneven(len(x)))


def small_buckets():
    return mock.patch.multiple(reducer, BUCKET=100, FIRST_BUCKET=100)


def test_ranks_start_from_the_weights_of_rank_0():
    torch.manual_seed(dist.get_rank())
    module = Net()
    module.norm.running_mean.normal_()
    first = on_every_rank(module.state_dict())[0]
    model = abreast.DataParallel(module)
    assert_same(model.state_dict(), first, tolerance=0)
    model.apply(lambda child: getattr(child, "reset_parameters", int)())
    model.head = nn.Linear(4, 2)
    first = on_every_rank(dict(model.named_parameters()))[0]
    model(torch.ones(3, 4)).sum().backward()
    assert_same(dict(model.named_parameters()), first, tolerance=0)


@pytest.mark.parametrize(
    ("name", "shard"), [("head.bias", False), ("norm.running_var", False), ("norm.running_var", True)]
)
def test_state_that_has_drifted_is_noticed_and_mended(name, shard):
    model, twin = pair(shard=shard)
    model.eval()(torch.ones(3, 4))
    model.state_dict()[name] += dist.get_rank()
    with pytest.warns(UserWarning, match="had come to differ"):
        model(torch.ones(3, 4))
    assert_same(model.state_dict()[name], twin.state_dict()[name], tolerance=0)


@batches
def test_other_heads_at_each_step_and_unused_parameters(batch):
    with small_buckets():
        model, twin = pair(batch=batch, gather=False)
    for methods in (["forward"], ["other"], ["forward", "other"], ["other", "other"], ["forward"]):
        x = torch.randn(7, 4)
        for each, rows in ((model, mine(x, batch)), (twin, x)):
            each.zero_grad()
            sum(getattr(each, method)(rows).square().mean() for method in methods).backward()
        assert_same_state(model, twin)
        assert model.spare.weight.grad is None


def test_a_parameter_that_one_rank_uses_outside():
    with small_buckets():
        model, twin = pair(batch="local")
    for _ in range(2):
        x = torch.randn(6, 4)
        extra = 3 * model.spare.weight.square().sum() if dist.get_rank() == 1 else 0
        (model(own(x, (2, 2, 2))).square().mean() + extra).backward()
        (twin(x).square().mean() + twin.spare.weight.square().sum()).backward()
        assert_same_state(model, twin)


def test_two_models_and_a_result_that_one_rank_does_not_use():
    def body(net, x):
        return net.first(x), net.other_head(x)

    with small_buckets():
        (maker, twin_maker), (user, twin_user) = (pair(Net(body), batch="local") for _ in range(2))
        for x in torch.randn(2, 6, 4):
            main, extra = user(F.pad(maker.other(own(x, (2, 2, 2))), (0, 1)))
            (main.square().mean() + (3 * extra.square().mean() if dist.get_rank() == 1 else 0)).backward()
            main, extra = twin_user(F.pad(twin_maker.other(x), (0, 1)))
            (main.square().mean() + extra[2:4].square().mean()).backward()
    assert_same_state(maker, twin_maker)
    assert_same_state(user, twin_user)


def test_no_sync_sends_nothing_until_a_later_backward():
    model, twin = pair(batch="local", gather=False)
    xs = torch.randn(3, 7, 4)
    with model.no_sync():
        for x in xs[:2]:
            loss = model.other(mine(x, "local")).square().mean()
            with mock.patch.object(reducer._Pass, "_send", side_effect=AssertionError):
                loss.backward()
            twin.other(x).square().mean().backward()
    assert not torch.equal(*on_every_rank(model.first.weight.grad)[:2])
    model(mine(xs[2], "local")).square().mean().backward()
    twin(xs[2]).square().mean().backward()
    assert_same_state(model, twin)


def test_buckets_leave_while_backward_goes_on():
    events = []

    def body(net, x):
        hidden = net.first(x)
        hidden.register_hook(lambda _: events.append("first layer"))
        return net.head(net.norm(hidden))

    def send(self, *args, stock=reducer._Pass._send):
        events.append("bucket")
        stock(self, *args)

    with small_buckets():
        model, _ = pair(Net(body))
    for _ in range(2):  # The first pass shows that some parameters go unused.
        events.clear()
        with mock.patch.object(reducer._Pass, "_send", send):
            model(torch.randn(7, 4)).sum().backward()
    assert events == ["bucket", "bucket", "first layer", "bucket", "bucket"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_ranks_that_use_different_heads_keep_one_order_of_collectives(reentrant):
    def body(net, x):
        hidden = net.norm(net.first(x))
        hidden = checkpoint(net.spare, hidden, use_reentrant=True) if reentrant else net.spare(hidden)
        return net.head(hidden), net.other_head(hidden)

    with small_buckets():
        model, twin = pair(Net(body), batch="local")
    for users in ([0, 1, 2], [0, 1, 2], [0], [0, 1, 2], [1, 2], [], [0, 1, 2]):
        x = torch.randn(6, 4)
        main, extra = model(own(x, (2, 2, 2)))
        with one_order_on_all_ranks() as log:
            (main.square().mean() + (extra.square().mean() if dist.get_rank() in users else 0)).backward()
        main, extra = twin(x)
        (main.square().mean() + sum(extra[2 * rank : 2 * rank + 2].square().mean() / 3 for rank in users)).backward()
        assert_same_state(model, twin)
    assert log[0][0] == log[-1][0] and len({group for group, _ in log}) == 2, "no bucket left before the BatchNorm"


def test_a_bucket_that_fills_later_than_it_used_to_follows_at_the_end():
    with small_buckets():
        model, twin = pair(batch="local")
    for uses_it_early in (False, False, True, True):
        x = torch.randn(6, 4)
        for each, rows, weight in ((model, own(x, (2, 2, 2)), 3 * (dist.get_rank() == 1)), (twin, x, 1)):
            penalty = weight * each.head.weight.square().sum() if weight and uses_it_early else 0
            loss = each(rows).square().mean() + penalty
            with one_order_on_all_ranks():
                loss.backward()
        assert_same_state(model, twin)


@batches
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_that_share_a_layer(batch, reentrant):
    def body(net, x):
        x = net.first(x)
        for _ in range(2):
            x = checkpoint(lambda x: net.norm(net.first(x)).tanh(), x, use_reentrant=reentrant)
        return net.head(x)

    with small_buckets():
        model, twin = pair(Net(body), batch=batch, gather=False)
    for x in torch.randn(3, 7, 4):
        model(mine(x, batch)).square().mean().backward()
        twin(x).square().mean().backward()
        assert_same_state(model, twin)


@batches
@pytest.mark.parametrize("gather", [False, True])
def test_gradients_of_inputs_are_not_scaled(batch, gather):
    model, twin = pair(batch=batch, gather=gather)
    x = torch.randn(6, 4, requires_grad=True)
    rows = mine(x, batch, (2, 2, 2)).detach().requires_grad_()
    model(2 * rows).square().mean().backward()
    twin(2 * x).square().mean().backward()
    assert_same(rows.grad, mine(x.grad, batch, (2, 2, 2)))
    assert_same_state(model, twin)


@batches
def test_a_penalty_on_plain_results_of_two_models(batch):
    (maker, twin_maker), (critic, twin_critic) = pair(nn.Linear(4, 4), batch=batch), pair(batch=batch)
    x, slopes = torch.randn(6, 4), []
    for first, second, rows in ((maker, critic, mine(x, batch, (2, 2, 2))), (twin_maker, twin_critic, x)):
        fake = first(rows)
        scores = second(fake).square()
        slopes += torch.autograd.grad(scores, fake, torch.ones_like(scores), create_graph=True)
        (scores.mean() + slopes[-1].square().mean()).backward()
    assert_same(slopes[0], mine(slopes[1], batch, (2, 2, 2)))
    assert_same_state(maker, twin_maker)
    assert_same_state(critic, twin_critic)


def _inner_step(net, x):
    scale = net.spare.bias.exp()
    loss = (net.first(x) * scale).square().mean()
    by_weight, by_scale = torch.autograd.grad(loss, [net.first.weight, scale], create_graph=True)
    return F.linear(x, net.first.weight - by_weight) * by_scale


@batches
def test_autograd_grad_of_parameters_inside_and_outside(batch):
    model, twin = pair(Net(_inner_step), batch=batch, gather=False)
    x = torch.randn(7, 4)
    losses = model(mine(x, batch)).square().mean(), twin(x).square().mean()
    assert_same(*losses)
    pairs = zip(losses, (model, twin), strict=True)
    assert_same(*(torch.autograd.grad(loss, list(each.parameters()), allow_unused=True) for loss, each in pairs))
    assert all(p.grad is None for p in model.parameters())


@batches
def test_hooks_see_the_true_gradient(batch):
    def body(net, x):
        scale, hidden = net.spare.bias.exp(), net.first(x)
        scale.register_hook(torch.tanh)
        hidden.register_hook(lambda grad: (30 * grad).tanh())
        return net.head(hidden * scale)

    module, twin = Net(body), Net(body)
    twin.load_state_dict(module.state_dict())
    for each in (module, twin):
        each.head.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        each.head.bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.square()))
    x = torch.randn(7, 4)
    abreast.DataParallel(module, batch=batch, gather=False)(mine(x, batch)).square().mean().backward()
    twin(x).square().mean().backward()
    assert_same_state(module, twin)


def _attack(net, x):
    noise = torch.zeros_like(x, requires_grad=True)
    for _ in range(2):
        net.first(x + noise).square().mean().backward()
        noise.data += noise.grad
        noise.grad.data.mul_(0.5)
    return noise.detach()


def test_a_method_that_calls_backward_and_edits_a_split_gradient():
    model, twin = pair(Net(_attack))
    x = torch.randn(7, 4)
    assert_same(model(x), twin(x))
    assert_same_state(model, twin)


def test_sparse_mixed_lazy_and_unfrozen_parameters():
    def build():
        torch.manual_seed(0)
        module = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LazyLinear(3), nn.Linear(3, 2))
        module.single = nn.Parameter(torch.ones(2, dtype=torch.float32))
        module[2].requires_grad_(False)
        return module

    model, twin, tokens = abreast.DataParallel(build()), build(), torch.randint(9, (7,))
    for _ in range(2):
        for each in (model, twin):
            torch.manual_seed(1)
            probe(each(tokens) * each.single).backward()
            each.requires_grad_()
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            assert_same(*(None if each.grad is None else each.grad.to_dense() for each in (p, q)), tolerance=1e-6)
    assert next(model.module[0].parameters()).grad.is_sparse


def test_the_next_backward_works_after_one_that_failed():
    with small_buckets():
        model, twin = pair()
    x = torch.randn(7, 4, requires_grad=True)
    handle = x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    handle.remove()
    model.zero_grad()
    model.load_state_dict(twin.state_dict())
    for each in (model, twin):
        probe(each(x)).backward()
    assert_same_state(model, twin)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_reduces_its_own_gradients(how):
    model, twin = pair()
    model = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    x = torch.randn(7, 4)
    for each in (model, twin):
        probe(each(x)).backward()
    assert_same_state(model, twin)


def test_a_model_is_plain_again_once_its_wrapper_has_gone():
    module = Net()
    abreast.DataParallel(module)(torch.randn(7, 4)).sum().backward()
    gc.collect()
    module.zero_grad()
    if dist.get_rank() == 0:
        module(torch.ones(2, 4)).sum().backward()
        assert_same(module.head.bias.grad, torch.full((2,), 2.0))
