"""Functions and hooks whose Python runs in backward, with the tensors and layers of forward in its closure."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast

import simdevices
from helpers.parallel import MODES, Program, same_steps
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


class Adjoint(torch.autograd.Function):
    """Keeps no graph. Backward runs `field` again, and asks for the gradients of the tensors that it was given."""

    @staticmethod
    def forward(ctx, field, state, *others):
        ctx.field = field
        ctx.save_for_backward(state, *others)
        return state + field(state)

    @staticmethod
    def backward(ctx, grad):
        state, *others = ctx.saved_tensors
        with torch.enable_grad():
            state = state.detach().requires_grad_()
            grads = torch.autograd.grad(state + ctx.field(state), [state, *others], grad, allow_unused=True)
        return None, *grads


class Replay(torch.autograd.Function):
    """A home-made checkpoint, whose backward adds to the weights' gradients by itself."""

    @staticmethod
    def forward(ctx, region, x):
        ctx.region, ctx.x = region, x.detach()
        return region(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.region(x := ctx.x.requires_grad_()).backward(grad)
        return None, x.grad


class Coupling(torch.autograd.Function):
    """A reversible block, which works its input out from its output."""

    @staticmethod
    def forward(ctx, layer, left, right, *weights):
        ctx.layer, ctx.weights, ctx.left = layer, weights, left.detach()
        ctx.save_for_backward(moved := right + layer(left))
        return left.clone(), moved

    @staticmethod
    def backward(ctx, by_left, by_right):
        with torch.enable_grad():
            left = ctx.left.requires_grad_()
            through, *by_weights = torch.autograd.grad(ctx.layer(left), [left, *ctx.weights], by_right)
        return None, by_left + through, by_right, *by_weights


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        for tensor in tensors:
            tensor.data.clamp_(-0.2, 0.2)
        return sum(tensor.sum(-1) for tensor in tensors)

    @staticmethod
    def backward(ctx, grad):
        return (None,) * len(ctx.needs_input_grad)


def conditioned(net, x):
    context = net.a(x)
    return Adjoint.apply(lambda y: net.b(y * context), x, context, *net.b.parameters()) + context


def derived(net, x):
    context = net.a(x)
    doubled = context * 2  # The closure never touches the argument itself.
    return Adjoint.apply(lambda y: net.b(y + doubled), x, context, *net.b.parameters())


def no_split_argument(net, x):
    with torch.no_grad():
        context = net.a(x)
    start = torch.ones(x.shape, device=x.device)
    return Adjoint.apply(lambda y: net.b(y + context), start, *net.b.parameters())


def two_weights(net, x):
    return Replay.apply(lambda y: net.c(y @ (net.a.weight * net.b.weight)), net.a(x))


def nested(net, x):
    context = net.a(x)
    return Adjoint.apply(
        lambda y: Adjoint.apply(lambda z: net.b(z * context), y, context, *net.b.parameters()).tanh(),
        x,
        context,
        *net.b.parameters(),
    )


def reversible(net, x):
    left, right = Coupling.apply(net.b, net.a(x), x, *net.b.parameters())
    return torch.cat(Coupling.apply(net.c, right, left, *net.c.parameters()), 1)


def smuggled(net, x):
    hidden = net.a(x)
    return Replay.apply(lambda scale: hidden.detach() * scale, net.b.bias) + hidden


def written_through_data(net, x):
    hidden = net.a(x).tanh()
    Binarize.apply(hidden)
    Binarize.apply(net.b.weight, net.c.weight)
    return net.c(net.b(hidden))


@MODES
@pytest.mark.parametrize(
    "run", [conditioned, derived, no_split_argument, two_weights, nested, reversible, smuggled, written_through_data]
)
def test_a_function_with_a_closure(run, options):
    same_steps(Program(run), torch.randn(7, 4, requires_grad=True), **options)


def equilibrium(net, x):
    """The hook solves for the implicit gradient, and is registered after its tensor has been used."""

    def layer(z):
        return (net.b(z) + net.a(x)).tanh()

    z = layer(torch.zeros_like(x))
    start = z.clone().detach().requires_grad_()
    end = layer(start)

    def solve(grad):
        guess = grad
        for _ in range(2):
            guess = torch.autograd.grad(end, start, guess, retain_graph=True)[0] + grad
        return guess

    z.register_hook(solve)
    return net.c(z)


def reentered(net, x):
    start = net.a(x).detach().requires_grad_()
    end = net.b(start).tanh()
    early = end.sin()

    def once(grad):
        handle.remove()
        return grad + torch.autograd.grad(end, start, grad, retain_graph=True)[0]

    handle = end.register_hook(once)
    return end + early


def layers_in_a_hook(net, x):
    hidden = net.a(x)
    hidden.register_hook(lambda grad: net.c(grad) @ (net.a.weight + net.b.weight))
    return hidden


def rows_in_the_hook_of_a_whole_tensor(net, x):
    table = net.b.weight.repeat(2, 1)[: len(x)]
    table.register_hook(lambda grad: grad * x.detach())
    return net.a(x) * table


def hook_on_a_base(net, x):
    hidden = net.a(x)
    part = hidden[:, 1:]
    hidden.register_hook(lambda grad: grad.flip(0))
    hidden.register_hook(lambda grad: grad / grad.norm())
    return part.sum(1, keepdim=True) * net.b(hidden.relu_())


def hooked_and_kept(net, x):
    hidden = net.a(x)
    hidden.register_hook(lambda grad: grad * 2)
    net.kept = hidden.tanh().mean(0)
    return net.b(hidden)


@MODES
@pytest.mark.parametrize(
    "run",
    [equilibrium, reentered, layers_in_a_hook, rows_in_the_hook_of_a_whole_tensor, hook_on_a_base, hooked_and_kept],
)
def test_a_hook_with_a_closure(run, options):
    same_steps(Program(run), torch.randn(7, 4, requires_grad=True), **options)


@MODES
def test_module_hooks_that_use_the_activations_of_forward(options):
    def run(model):
        saved, per_sample = {}, []

        def guide(layer, inputs, outputs):
            per_sample.append(torch.einsum("bo,bi->boi", outputs[0], saved[layer]))
            return (inputs[0] * (saved[layer] > 0),)

        for layer in (model.b, model.c):
            layer.register_forward_hook(lambda layer, args, _: saved.update({layer: args[0].detach()}))
            layer.register_full_backward_hook(guide)
        probe(model(x)).backward()
        return abreast.gather(per_sample)

    twin, x = Program(lambda net, x: net.c(net.b(net.a(x)).tanh())), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    assert_same(run(model), run(twin))
    assert_same_state(model, twin)


def latents(net, x):
    w = net.a(x)
    return net.b(w).tanh() * w.mean(0), w, net.c.bias * w.sum()


def slope(y, w):
    (grad,) = torch.autograd.grad(probe(y) + w.square().sum().cpu(), w, create_graph=True)
    grad.square().sum().backward()
    return grad


def only_through_the_other(y, w):
    return torch.autograd.grad(probe(y), [w], allow_unused=True)


def retained(y, w):
    w.retain_grad()
    probe(y).backward(retain_graph=True)
    probe((y, w)).backward()
    return w.grad


def named_input(y, w):
    probe((y, w)).backward(inputs=[w])
    return w.grad


def changed_by_a_hook(y, w):
    seen = []
    w.register_hook(lambda grad: seen.append(grad) or grad.flip(0) * 3)
    w.retain_grad()
    probe((y, w)).backward()
    return seen, w.grad


def hooked_and_asked_for(y, w):
    w.register_hook(lambda grad: grad * 3)
    return torch.autograd.grad(probe((y, w)), [y, w])


def hooked_but_alone(y, w):
    w.register_hook(lambda grad: grad * 3)
    probe(w).backward()


def hooked_but_not_reached(y, w):
    seen = []
    w.register_hook(seen.append)
    return torch.autograd.grad(probe((y, w)), y), seen


@MODES
@pytest.mark.parametrize(
    "ask",
    [
        slope,
        only_through_the_other,
        retained,
        named_input,
        changed_by_a_hook,
        hooked_and_asked_for,
        hooked_but_alone,
        hooked_but_not_reached,
    ],
)
def test_the_gradient_of_a_result_that_the_model_has_used(ask, options):
    twin, x = Program(latents), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    assert_same(*(abreast.gather(ask(*each(x)[:2])) for each in (model, twin)))
    assert_same_state(model, twin)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_hook_outlives_its_result(devices):
    def run(model):
        seen, (y, w, _) = [], model(x)
        w.register_hook(seen.append)
        del w
        probe(y).backward()
        return seen

    twin, x = Program(latents), torch.randn(7, 4)
    assert_same(run(abreast.DataParallel(copy.deepcopy(twin), sim(devices), "sim:5")), run(twin))


def test_a_result_that_the_caller_has_written_to_has_hooks_of_its_own():
    def run(model):
        seen, (y, w) = [], model(x)
        w.relu_().register_hook(seen.append)
        w.retain_grad()
        probe((y, w)).backward()
        return seen, w.grad

    twin, x = Program(lambda net, x: ((w := net.a(x)) + 1, w)), torch.randn(7, 4)
    assert_same(run(abreast.DataParallel(copy.deepcopy(twin), sim(3))), run(twin))


def test_a_returned_leaf_gets_its_gradient():
    def run(net, x):
        start = net.a(x).detach().requires_grad_()
        return net.b(start), start

    twin, x = Program(run), torch.randn(7, 4)
    results = [each(x) for each in (abreast.DataParallel(copy.deepcopy(twin), sim(3)), twin)]
    for y, _ in results:
        probe(y).backward()
    assert_same(*(start.grad for _, start in results))


def test_an_unused_result_is_refused_as_by_torch():
    y, w, _ = abreast.DataParallel(Program(latents), sim(3))(torch.randn(7, 4))
    with pytest.raises(RuntimeError, match="index 1 appears to not have been used"):
        torch.autograd.grad(y.sum(), [w, nn.Parameter(torch.ones(1))])


def test_a_hook_that_changes_the_gradient_of_a_split_leaf_raises():
    x = abreast.split(torch.randn(7, 4), sim(3)).requires_grad_()
    x.register_hook(lambda grad: grad * 2)
    with pytest.raises(RuntimeError, match=r"abreast.*x = x.clone\(\)"):
        x.sum().backward()


@pytest.mark.parametrize("shard", [False, True])
def test_a_pass_for_one_parameter_leaves_the_rest_of_the_graph_alone(shard):
    def run(net, x):
        hidden = net.a(x).tanh()
        hidden.register_hook(lambda grad: fired.append(type(net)))
        hidden.retain_grad()
        net.hidden = hidden
        hidden = checkpoint(torch.sin, Replay.apply(net.b, hidden), use_reentrant=True)
        y = net.c(hidden)
        hidden.register_hook(lambda grad: fired.append(type(net)))
        return hidden, y

    twin, x = Program(run), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), shard=shard)
    for _ in range(2):
        fired, grads = [], []
        for each in (model, twin):
            hidden, y = each(x)
            with simdevices.record() as trace:
                grads.append(torch.autograd.grad(probe(y), each.c.weight))
            grads[-1] += (sum(trace.flops.values()),)
            probe(hidden).backward()
        assert_same(grads[0][0], grads[1][0])
        assert_same_state(model, twin)
        assert_same(abreast.gather(model.hidden.grad), twin.hidden.grad)
        assert len(fired) == 4
    assert grads[0][1] == 2 * 7 * 4 * 4  # The second call has a bucket for that weight, and runs just one product.


def test_a_reentrant_checkpoint_round_a_call_whose_results_stay_split():
    twin = Program(lambda net, x: net.b(net.a(x).tanh()))
    model, x = abreast.DataParallel(copy.deepcopy(twin), sim(3), gather=False), torch.randn(7, 4, requires_grad=True)
    for each in (model, twin):
        probe(checkpoint(each, x, use_reentrant=True)).backward()
    assert_same_state(model, twin)
    with pytest.raises(RuntimeError, match=r"Replay returned a split.*abreast.gather"):
        Replay.apply(model, x)


@MODES
@pytest.mark.parametrize("further", [False, True])
def test_the_models_hook_fires_once_in_a_pass_that_asks_for_its_tensor(further, options):
    def hooked(net, x):
        hidden = net.a(x)
        hidden.register_hook(lambda grad: grad * 2)
        return hidden

    def run(model):
        y = model(x)
        return abreast.gather(torch.autograd.grad(probe(y), [y, model.a.weight] if further else y))

    twin, x = Program(hooked), torch.randn(7, 4)
    assert_same(run(abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)), run(twin))
