"""Where plain PyTorch has one tensor and DataParallel has copies: arguments, weights, buffers and results."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

import abreast

from helpers.parallel import MODES, Program, same_steps
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


def attack(net, x, shift):
    x.requires_grad = shift.requires_grad = True
    for _ in range(2):
        net.a(x * shift).square().sum().backward()
        x.data, shift.data = x.data + x.grad.sign(), shift.data + shift.grad
        x.grad.zero_()
        shift.grad.zero_()
    return net.b(x * shift)


def leaves():
    return torch.randn(7, 4), torch.randn(4)


def saved_for_backward():
    return [x.requires_grad_().tanh() for x in leaves()]


# The first argument is split, and the others are moved whole.
WRITES = {
    "unsqueeze_": (lambda _, x, v: (x.unsqueeze_(1).add_(1), v.unsqueeze_(0).mul_(2)), leaves),
    "unsqueeze_ with a history": (
        lambda net, x, v: (net.a(x.unsqueeze_(1)), net.b(v.unsqueeze_(0).mul_(2))),
        lambda: [x.requires_grad_() * 2 for x in leaves()],
    ),
    "t_ of a square": (
        lambda _, x, v: (x.t_() + 1, v.t_() + 1),
        lambda: (torch.randn(4, 8)[:, ::2], torch.randn(3, 3)),
    ),
    "resize_": (lambda _, x, v: (x.resize_(2, 4) + 1, v.resize_(2) + 1), leaves),
    "through .data": (lambda net, x, v: net.a(x.data.mul_(2) + v.data.mul_(2) + x * v), saved_for_backward),
    "aliases": (
        lambda _, x, row, first: (row.mul_(2), x + first, x.add_(1), row + first),
        lambda: (x := torch.randn(7, 4), x[0], x[0, :1]),
    ),
    "requires_grad_": (lambda net, x, v: net.a(x.requires_grad_() * v.requires_grad_()), leaves),
    "gradient steps": (attack, leaves),
}


@MODES
@pytest.mark.parametrize("name", WRITES)
def test_what_the_model_does_to_an_argument_reaches_the_caller(name, options):
    function, make = WRITES[name]

    def run(model):
        torch.manual_seed(1)
        arguments = make()
        result = abreast.gather(model(*arguments))
        if torch.is_tensor(loss := probe([result, [x * 1 for x in arguments]])):
            loss.backward()
        return result, [(x, x.stride(), x.grad if x.is_leaf else None) for x in arguments]

    twin = Program(function)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    assert_same(run(model), run(twin))
    assert_same_state(model, twin)


@pytest.mark.parametrize("devices", [1, 3])
def test_arguments_are_written_in_inference_mode(devices):
    def run(model):
        total = torch.zeros(4)
        with torch.inference_mode():
            x, count = torch.arange(28.0).view(7, 4), torch.zeros(1)
            model(x, total, count)
        return x, total, count

    twin = Program(lambda _, x, total, count: (total.add_(x.sum(0)), count.add_(7), x.mul_(2).unsqueeze_(0)))
    assert_same(run(abreast.DataParallel(copy.deepcopy(twin), sim(devices))), run(twin))


def test_a_write_reaches_the_caller_though_the_model_raises():
    def run(_, x, total):
        total += x.sum()
        raise KeyError

    total = torch.zeros(1)
    with pytest.raises(KeyError):
        abreast.DataParallel(Program(run), sim(3))(torch.ones(7, 4), total)
    assert total.item() == 28


def through_conversions(net, x):
    for layer in (net.a, net.b, net.c):
        x = layer(x)
        layer.weight.type_as(x).data.mul_(0.5)
        layer.weight.to(net.a.weight).data.add_(1)
        layer.bias.to(x.device).data.add_(1)
        layer.bias.to(x, copy=True).data.zero_()
        x.type_as(layer.weight).data.add_(1)
        x = layer(x)
    return x


def pruning(net, x):
    for layer in (net.a, net.b, net.c):
        layer.weight.data = layer.weight.data * (net.kept + 2)
        x = layer(x)
    return x


def buffer_and_activation_are_one(net, x):
    net.kept = hidden = net.a(x).detach()
    hidden.mul_(2)
    before = net.kept.clone()
    net.kept.add_(1)
    return before, net.b(hidden)


def resized_buffer(net, x):
    y = x * net.kept[:1]
    net.kept.resize_(1, 4).copy_(x.mean(0))
    y = y + x * net.kept
    return y + torch.mean(x, 0, out=net.kept.resize_(0))


@MODES
@pytest.mark.parametrize("run", [through_conversions, pruning, buffer_and_activation_are_one, resized_buffer])
def test_writes_to_state(run, options):
    same_steps(Program(run), torch.randn(7, 4), **options)


@MODES
@pytest.mark.parametrize("version", [0, 1])
def test_quantization_aware_training(version, options):
    torch.set_default_dtype(torch.float32)  # The fused observer has no other.
    twin = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch has deprecated all of it.
        twin.qconfig = quantization.get_default_qat_qconfig("x86", version)
        twin = quantization.prepare_qat(twin)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    for x in torch.randn(2, 7, 4):
        assert_same(abreast.gather(model(x)), twin(x), 1e-5)
    assert_same(model.state_dict(), twin.state_dict(), 1e-5)


@MODES
@pytest.mark.parametrize(
    "run",
    [
        lambda net, x: net.b(net.a(x)),
        lambda net, x: x @ net.a.weight.T @ net.b.weight.detach(),
        lambda net, x: F.linear(x, net.a.weight) * net.kept,
    ],
    ids=["layers", "views", "buffer"],
)
def test_backward_has_the_weights_of_forward_on_every_device(run, options):
    twin = Program(run)
    twin.kept += 2
    model, grads = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options), []
    for each in (model, twin):
        y = each(x := torch.ones(7, 4, requires_grad=True))
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data.mul_(3)
        grads += torch.autograd.grad(y.sum(), x)
    assert_same(*grads)


def test_a_step_between_forward_and_backward_is_refused_as_by_torch():
    model = abreast.DataParallel(nn.Linear(4, 4), sim(3))
    y = model(torch.ones(7, 4, requires_grad=True))
    with torch.no_grad():
        model.weight.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@MODES
def test_results_that_are_views_of_each_other(options):
    def run(model):
        first, hidden, flat, detached = model(x)
        first.mul_(2)
        hidden[:, 1].add_(1)
        probe(abreast.gather((hidden, flat))).backward()
        return abreast.gather((first, hidden, flat, detached))

    twin, x = Program(lambda net, x: ((h := net.a(x))[:, 0], h, h.T[1:], h.detach())), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    assert_same(run(model), run(twin))
    assert_same_state(model, twin)


@pytest.mark.parametrize("shard", [False, True])
def test_a_result_that_the_model_keeps_or_was_given(shard):
    def keeping(net, x):
        net.kept, net.hidden = net.a(x).detach(), net.b(x)
        return net.kept, net.hidden[:, 0], x[:, 1], (y := net.c(x)), y.detach()

    def run(model, device):
        *results, y, detached = model(x := torch.ones(7, 4, device=device))
        for result in (*results, detached):
            result.mul_(2)
        return model.kept, model.hidden, x, y

    twin = Program(keeping)
    assert_same(run(abreast.DataParallel(copy.deepcopy(twin), sim(3), shard=shard), "sim:0"), run(twin, "cpu"))


@MODES
def test_the_gradient_of_an_argument_that_was_written(options):
    def writing(net, x, shift):
        x += net.a(x.tanh())
        shift += net.b.bias
        return net.c(x * shift)

    def run(model):
        x, shift = (torch.ones(shape, requires_grad=True) * 2 for shape in [(7, 4), 4])
        return torch.autograd.grad(probe(abreast.gather(model(x, shift))) + x.sum(), [x, shift])

    twin = Program(writing)
    assert_same(run(abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)), run(twin))


@MODES
def test_the_model_turns_gradients_on_under_no_grad(options):
    twin, grads = Program(torch.enable_grad()(lambda net, x, shift: (net.a(x + shift), net.b.weight))), []
    for each in (model := abreast.DataParallel(copy.deepcopy(twin), sim(3), **options), twin):
        x, shift = torch.ones(7, 4, requires_grad=True), torch.ones(4, requires_grad=True)
        with torch.no_grad():
            results = each(x, shift)
        probe(abreast.gather(results)).backward()
        grads.append((x.grad, shift.grad))
    assert_same(*grads)
    assert_same_state(model, twin)


@MODES
def test_rows_that_a_write_has_left_alone_have_a_gradient(options):
    def filling(net, x):
        table = x.new_ones(7, 4)
        table[:2] += net.a(x)[:2]
        return net.b(table), table

    twin, x = Program(filling), torch.randn(7, 4)
    results = [each(x) for each in (abreast.DataParallel(copy.deepcopy(twin), sim(3), **options), twin)]
    assert_same(*(abreast.gather(torch.autograd.grad(probe(y), table)) for y, table in results))


@MODES
def test_views_of_an_argument_with_a_history_are_written_under_no_grad(options):
    def run(model):
        x = torch.ones(7, 4, requires_grad=True) * 2
        with torch.no_grad():
            return [y.clone() for y in (*abreast.gather(model(x)), x)]

    twin = Program(lambda _, x: (x.t_()[1].add_(1), x.t_()[:, 1:]))
    assert_same(run(abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)), run(twin))


@MODES
def test_the_model_differentiates_by_an_argument_from_which_another_comes(options):
    def slope(net, x, features):
        return torch.autograd.grad(net.a(x * features).tanh().sum(), x, create_graph=True)[0]

    twin, x = Program(slope), torch.randn(7, 4, requires_grad=True)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    results = [abreast.gather(each(x, x.sin())) for each in (model, twin)]
    assert_same(*results)
    for result in results:
        probe(result).backward()
    assert_same_state(model, twin)


def test_an_activation_is_reshaped_in_place_in_inference_mode():
    def run(net, x):
        hidden = net.a(x).detach()
        with torch.inference_mode():
            return hidden.unsqueeze_(1) * 2

    twin, x = Program(run), torch.randn(7, 4)
    assert_same(abreast.DataParallel(copy.deepcopy(twin), sim(3))(x), twin(x))


class Box:
    def __init__(self, value):
        self.value = value


class Registered(Box):
    pass


torch.utils._pytree.register_pytree_node(
    Registered, lambda box: ([box.value], None), lambda parts, _: Registered(*parts)
)


@pytest.mark.parametrize("kind", [Box, Registered])
def test_results_in_a_class_of_the_users(kind):
    def run(net, x):
        hidden = net.a(x)
        return hidden, kind([kind(hidden), x, net.b])

    twin, x = Program(run), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), "sim:5")
    hidden, box = model(x)
    assert type(box) is kind and box.value[0].value is hidden and box.value[1] is x and box.value[2] is model.module.b
    assert (type(hidden), str(hidden.device)) == (torch.Tensor, "sim:5")
    _, box = abreast.DataParallel(model.module, sim(3), gather=False)(x)
    assert type(box.value[0].value) is not torch.Tensor
    assert_same(abreast.gather(box).value[0].value, twin(x)[0])
    assert type(abreast.gather(box).value[0].value) is torch.Tensor


def test_an_object_that_is_passed_in_and_returned_stays_the_same_object():
    def run(net, x, cache):
        cache.value.value.append(net.a(x))
        return {"cache": cache}

    twin, x, cache = Program(run), torch.randn(7, 4), Box(inner := Box(steps := []))
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3))
    for _ in range(2):
        assert model(x, cache)["cache"] is cache
    assert cache.value is inner and inner.value is steps and {type(y) for y in steps} == {torch.Tensor}
    assert_same(steps, [twin.a(x)] * 2)


def test_a_returned_distribution():
    def policy(net, x):
        kinds = torch.distributions
        return kinds.TransformedDistribution(kinds.Normal(net.a(x), 1.0), kinds.AffineTransform(net.b(x), 2.0))

    twin, (x, y) = Program(policy), torch.randn(2, 7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), "cpu")
    scores = [each(x).log_prob(y) for each in (model, twin)]
    assert type(scores[0]) is type(model(x).rsample()) is torch.Tensor
    assert_same(*scores)
    probe(scores[0]).backward()
    probe(scores[1]).backward()
    assert_same_state(model, twin)


@MODES
def test_sparse_state_and_arguments(options):
    def run(net, x, mask):
        return torch.sparse.mm(net.graph, net.a(x)) + (net.mixing @ x.T).T + (x @ net.b.weight * mask).to_dense()

    twin, x, mask = Program(run), torch.randn(7, 4), torch.randn(7, 4).relu().to_sparse()
    twin.register_buffer("graph", torch.randn(7, 7).relu().to_sparse())
    twin.mixing = nn.Parameter(torch.eye(4).to_sparse())
    module = Program(run)
    module.register_buffer("graph", twin.graph.clone())
    module.mixing = nn.Parameter(twin.mixing.detach().clone())
    module.load_state_dict(twin.state_dict())
    model = abreast.DataParallel(module, ["cpu"] * 3, **options)  # The simulated devices have no sparse tensors.
    results = [abreast.gather(each(x, mask)) for each in (model, twin)]
    assert_same(*results)
    for result in results:
        probe(result).backward()
    assert_same_state(model, twin)
