"""The user's own backward code, and models that change between a call and its backward."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._explain import report

from helpers.ranks import own, uneven
from helpers.twins import assert_same, assert_same_state, probe

pytestmark = pytest.mark.ranks(3)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(6, 6), function, nn.Linear(6, 2)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.2, 0.2)


@abreast.per_device
class ClipRows(Clip):
    pass


class Clipping(nn.Linear):
    def forward(self, x):
        return F.linear(x, Clip.apply(self.weight))


def hooked():
    module = nn.Tanh()
    module.register_full_backward_hook(lambda _, grads, __: (grads[0].clamp(-0.2, 0.2),))
    return module


def clipped_by_a_hook(y):
    y = y.sin()
    y.register_hook(lambda grad: grad.clamp(-0.2, 0.2))
    return y


CODE = {
    "a hook in per_device code": lambda: abreast.per_device(clipped_by_a_hook),
    "a Function in per_device code": lambda: abreast.per_device(lambda y: Clip.apply(y.sin()).cos()),
    "a backward hook in per_device code": lambda: abreast.per_device(nn.Sequential(hooked())),
    "a Function": lambda: Clip.apply,
    "a per_device Function": lambda: ClipRows.apply,
    "a Function of a weight": lambda: Clipping(6, 6),
    "a backward hook": hooked,
    "per_device code that needs a row": lambda: abreast.per_device(lambda y: y.view(len(y), -1, 1).sum(2)),
}


def pair(twin, **options):
    return abreast.DataParallel(copy.deepcopy(twin), batch="local", gather=False, **options), twin


@pytest.mark.parametrize("name", CODE)
@pytest.mark.parametrize("empty", [False, True])
def test_backward_code_gets_the_true_gradient(name, empty):
    (model, twin), x = pair(Layer(CODE[name]())), torch.randn(7, 6)
    probe(abreast.gather(model(own(x, uneven(7, empty))))).backward()
    probe(twin(x)).backward()
    assert_same_state(model, twin)


@abreast.per_device
class Double(torch.autograd.Function):
    """Its backward is a Function too, as with a custom kernel."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return Double.apply(grad)


def penalty(y):
    return torch.autograd.grad(Double.apply(y).sin().sum(), y, create_graph=True)[0]


def own_weights(y):
    return abreast.functional.conv1d(y[:, None], y[:, None, None, :1])[:, 0]


@pytest.mark.parametrize("function", [penalty, own_weights])
def test_functions_that_run_on_the_pieces_are_left_alone(function):
    (model, twin), x = pair(Layer(function)), torch.randn(6, 6)
    probe(abreast.gather(model(own(x, (2, 2, 2))))).backward()
    probe(twin(x)).backward()
    assert_same_state(model, twin)


def test_a_per_device_module_outside_the_wrapper():
    (model, twin), x, head = pair(Layer(torch.tanh)), torch.randn(7, 6), nn.Linear(2, 2)
    marked = abreast.per_device(copy.deepcopy(head))
    marked(model(own(x, uneven()))).square().mean().backward()
    head(twin(x)).square().mean().backward()
    assert_same_state(marked, head)


def test_a_model_that_is_frozen_for_a_second_call():
    (model, twin), x = pair(Layer(torch.tanh)), torch.randn(7, 6)
    for each, rows in ((model, own(x, uneven())), (twin, x)):
        first = each(rows)
        second = each.requires_grad_(False)(2 * rows)
        each.requires_grad_()
        (first * second).mean().backward()
    assert_same_state(model, twin)


def test_a_functional_call_with_weights_after_an_inner_step():
    (model, twin), x = pair(Layer(torch.tanh)), torch.randn(7, 6)
    for each, rows in ((model, own(x, uneven())), (twin, x)):
        weights = dict(each.named_parameters())
        grads = torch.autograd.grad(each(rows).square().mean(), list(weights.values()), create_graph=True)
        stepped = {name: weights[name] - grad for name, grad in zip(weights, grads, strict=True)}
        torch.func.functional_call(each, stepped, rows).square().mean().backward()
    assert_same_state(model, twin)


def test_rows_that_the_model_itself_has_require_a_gradient():
    class Forces(nn.Linear):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).tanh().sum()
            return energy + torch.autograd.grad(energy, x, create_graph=True)[0].square().sum()

    (model, twin), x = pair(Forces(6, 2)), torch.randn(7, 6)
    rows = own(x, uneven()).clone()
    model(rows).backward()
    twin(x).backward()
    assert_same(rows.grad, own(x.grad, uneven()))
    assert_same_state(model, twin)


def test_sums_in_dtypes_that_backends_lack():
    ones = abreast.split(torch.ones(7, dtype=torch.int16), batch="whole")
    assert_same(ones.sum(dtype=torch.int16), torch.tensor(7, dtype=torch.int16))
    assert ones.sum(dtype=torch.bool).view(torch.uint8) == 1


def test_a_wrapper_inside_another_cannot_take_local_rows():
    model = abreast.DataParallel(Layer(abreast.DataParallel(nn.BatchNorm1d(6), batch="local")), batch="local")
    with pytest.raises(RuntimeError, match=r"inside another.*batch='whole'"):
        model(torch.randn(2 + dist.get_rank(), 6))


class Scaled(nn.Linear):
    def forward(self, x):
        weight = 2 * self.weight
        return x @ weight.tanh().T, weight


@pytest.mark.parametrize("batch", ["whole", "local"])
def test_the_gradient_of_a_whole_result_that_the_pieces_have_used(batch):
    twin, x = Scaled(4, 4), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), batch=batch, gather=False)
    results = model(x if batch == "whole" else own(x, uneven())), twin(x)
    assert_same(*(torch.autograd.grad(y.square().mean(), weight, retain_graph=True) for y, weight in results))
    pairs = zip(results, (model, twin), strict=True)
    assert_same(*(torch.autograd.grad(y.square().mean(), (weight, each.weight)) for (y, weight), each in pairs))


@pytest.mark.parametrize("is_leaf", [False, True])
def test_an_input_that_also_goes_round_the_model(is_leaf):
    first = (lambda x: x) if is_leaf else torch.sin
    twin, x = nn.Linear(4, 4), torch.randn(6, 4, requires_grad=True)
    model, rows = abreast.DataParallel(copy.deepcopy(twin), batch="local"), own(x, (2, 2, 2)).detach().requires_grad_()
    for each, given in ((model, first(rows)), (twin, first(x))):
        mixed = given + each(given)
        (each(mixed) * each(mixed)).mean().backward()
    assert_same(rows.grad, own(x.grad, (2, 2, 2)))
    assert_same_state(model, twin)


class Recompute(torch.autograd.Function):
    """A checkpoint of the user's own. The gradients of the layer's weights come from a pass inside its backward."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(grad)
        return None, ctx.x.grad


def test_what_per_device_code_cannot_be_given_the_true_gradient_for_warns():
    class Recomputed(nn.Sequential):
        def forward(self, y):
            return Recompute.apply(self[0], y)

    (model, twin), x = pair(Layer(abreast.per_device(Recomputed(nn.Linear(6, 6))))), torch.randn(7, 6)
    with pytest.warns(UserWarning, match="the backward of Recompute, .* gets 3 times the true gradient"):
        probe(abreast.gather(model(own(x, uneven())))).backward()
    probe(twin(x)).backward()
    assert_same_state(model, twin)
    with pytest.warns(UserWarning, match="retain_grad inside per_device code"):
        pair(Layer(abreast.per_device(lambda y: y.retain_grad() or y)))[0](own(x, uneven()))


class Keeping(nn.Linear):
    def forward(self, x):
        self.kept = {"weight": self.weight.exp()}
        return x @ self.kept["weight"].tanh().T


@pytest.mark.parametrize("how", ["autograd.grad", "retain_grad", "a hook"])
def test_the_gradient_of_a_whole_tensor_that_is_kept_in_an_attribute(how):
    (model, twin), x, grads = pair(Keeping(4, 4)), torch.randn(7, 4), []
    for each, rows in ((model, own(x, uneven())), (twin, x)):
        loss, weight = each(rows).square().mean(), each.kept["weight"]
        if how == "autograd.grad":
            grads.append(torch.autograd.grad(loss, (weight, each.weight), retain_graph=True))
        elif how == "a hook":
            weight.register_hook(grads.append)
            weight.register_hook(torch.tanh)
        else:
            weight.retain_grad()
        loss.backward()
        if how == "retain_grad":
            grads.append(weight.grad)
    assert_same(*grads)
    assert_same_state(model, twin)


def test_looking_at_the_gradient_of_plain_rows_between_two_models_warns():
    first = abreast.DataParallel(nn.Linear(6, 6), batch="local")
    second = abreast.DataParallel(Layer(torch.tanh), batch="local")
    second.module.register_forward_hook(lambda _, __, y: y.square().mean())
    x = own(torch.randn(6, 6), (2, 2, 2))
    second(checkpoint(torch.sin, first(x), use_reentrant=True)).backward()
    for look in (
        lambda y: y.register_hook(torch.tanh) and second(2 * y).backward(),
        lambda y: (z := 2 * y).retain_grad() or second(z).backward(),
        lambda y: torch.autograd.grad(second(y), y),
        lambda y: second(Clip.apply(y)),
    ):
        report._warned.clear()
        with pytest.warns(UserWarning, match=r"3 times the whole batch's.*gather=False") as caught:
            look(first(x))
        assert caught[0].filename == __file__
