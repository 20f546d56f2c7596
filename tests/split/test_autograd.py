"""Custom Functions, checkpoints, hooks and higher derivatives under DataParallel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast

import simdevices
from helpers.parallel import Layer, check
from helpers.twins import assert_same, assert_same_state, assert_spread, probe, sim

pytestmark = pytest.mark.usefixtures("float64")
KINDS = pytest.mark.parametrize("reentrant", [False, True])


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, x):
        return self.net(x)

    def penalty(self, real, fake):
        return penalty(self, (real + fake) / 2)

    def own_penalty(self, x):
        return penalty(self, x)


def penalty(critic, x):
    score = critic(x.requires_grad_()).sin()
    (grad,) = torch.autograd.grad(score, x, torch.ones_like(score), create_graph=True)
    return (grad.norm(2, dim=1) - 1).square().mean()


def test_gradient_penalty_inside_a_method():
    check(Critic(), torch.randn(8, 6), torch.randn(8, 6), method="penalty")
    check(Critic(), torch.randn(8, 6), method="own_penalty")


@pytest.mark.parametrize("options", [{}, {"gather": False}, {"shard": True}], ids=str)
def test_gradient_penalty_outside(options):
    twin, x = Critic(), torch.randn(7, 6)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    for each in (model, twin):
        penalty(each, x.clone()).backward()
    assert_same_state(model, twin)


class Centre(torch.autograd.Function):
    """Mixes rows, and has a backward that is not its derivative."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(0) * ctx.scale, None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


centre = Centre.apply


def dirty(x):
    Triple.apply(x)
    return x


@pytest.mark.parametrize(
    ("function", "slow"),
    [
        (lambda x: Centre.apply(x, 3), ["backward"]),
        (lambda x: centre(x, 2), ["backward"]),
        (Reverse.apply, []),
        (dirty, ["Triple"]),
    ],
)
def test_custom_functions_keep_their_gradients(function, slow):
    check(Layer(function), torch.randn(8, 6), slow=slow)


def test_custom_function_on_plain_tensors_inside_a_call():
    class Project(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return F.linear(weight, weight)

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    class Model(nn.Linear):
        def forward(self, x):
            return x @ Project.apply(self.weight)

    check(Model(8, 8), torch.randn(8, 8), spread=None)


def test_a_function_that_returns_a_split_tensor_of_its_closure_raises():
    def smuggle(x):
        class Closure(torch.autograd.Function):
            forward = staticmethod(lambda ctx, scale: x)

        return Closure.apply(torch.ones((), device=x.device, requires_grad=True))

    with pytest.raises(RuntimeError, match="Pass that tensor as an argument"):
        abreast.DataParallel(Layer(smuggle), sim(2))(torch.randn(4, 6))


class Checkpointed(nn.Module):
    def __init__(self, reentrant, dropout=0.0):
        super().__init__()
        self.reentrant, self.first = reentrant, nn.Linear(6, 6)
        self.block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(dropout), nn.Tanh())

    def region(self, x, labels, rows):
        made = self.block[0](torch.ones(x.shape, device=x.device))
        return self.block(x + made), x[rows, labels]

    def forward(self, x):
        x, rows = self.first(x), torch.arange(len(x), device=x.device)
        for _ in range(2):
            args = x, x.argmax(1), rows
            x, picked = (
                self.region(*args)
                if self.reentrant is None
                else checkpoint(self.region, *args, use_reentrant=self.reentrant)
            )
        return x * picked[:, None]


@KINDS
@pytest.mark.parametrize("shard", [False, True])
def test_checkpoint_stays_split(reentrant, shard):
    check(Checkpointed(reentrant), torch.randn(8, 6), options={"shard": shard})


@KINDS
def test_checkpoint_repeats_dropout_on_every_thread(reentrant):
    x, plain = torch.randn(9, 6), Checkpointed(None, 0.5)
    for seed in range(10):
        grads = []
        for kind in (None, reentrant):
            model = abreast.DataParallel(copy.deepcopy(plain), sim(4))
            model.reentrant = kind
            torch.manual_seed(seed)
            probe(model(x)).backward()
            grads.append([p.grad for p in model.parameters()])
        assert_same(*grads)


@KINDS
def test_checkpoint_without_a_wrapper(reentrant):
    block, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), torch.randn(8, 6, requires_grad=True)
    moved = copy.deepcopy(block).to("sim:0")
    probe(block(x)).backward()
    with simdevices.record() as trace:
        probe(checkpoint(moved, abreast.split(x, sim(4)), use_reentrant=reentrant)).backward()
    assert_same_state(moved, block)
    assert_spread(trace, sim(4))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints(outer, inner):
    def region(x):
        return checkpoint(lambda y: y.sin() * y.mean(0), x.exp(), use_reentrant=inner).tanh()

    check(Layer(lambda x: checkpoint(region, x, use_reentrant=outer)), torch.randn(8, 6))


def test_module_hooks_fire_once_with_the_whole_batch():
    def run(model):
        seen = []

        def note(*values):
            seen.append(abreast.gather(values))

        model.first.register_forward_pre_hook(lambda _, args: note(*args))
        model.first.register_forward_hook(lambda _, args, output: note(output) or output * 2)
        model.last.register_full_backward_pre_hook(lambda _, grads: note(*grads))
        model.last.register_full_backward_hook(
            lambda _, inputs, outputs: note(*inputs, *outputs) or (inputs[0].flip(0),)
        )
        model.register_forward_hook(lambda _, args, output: note(output))
        probe(model(x)).backward()
        return seen

    twin, x = Layer(torch.tanh), torch.randn(8, 6)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(4))
    with simdevices.record() as trace:
        assert_same(run(model), run(twin))
    assert_same_state(model, twin)
    assert_spread(trace, sim(4))


@pytest.mark.parametrize("when", ["at once", "after a use", "on a view", "on a row", "then in place", "removed"])
def test_tensor_hooks_fire_once_with_the_whole_batch(when):
    seen = []

    def hook(grad):
        seen.append(abreast.gather(grad))
        return grad / grad.norm()

    def hooked(x):
        early = x.sin() if when == "after a use" else 0
        y = {"on a view": x.view(-1, 6), "on a row": x[5]}[when] if when.startswith("on") else x
        handle = y.register_hook(hook)
        y.register_hook(lambda grad: seen.append(abreast.gather(grad)))
        if when == "removed":
            handle.remove()
        return (y.relu_() if when == "then in place" else y) + early + (x if when == "on a row" else 0)

    check(Layer(hooked), torch.randn(8, 6))
    assert len(seen) == (2 if when == "removed" else 4)
    assert_same(seen[len(seen) // 2 :], seen[: len(seen) // 2])


def test_retained_gradient_of_an_activation():
    kept = []
    check(Layer(lambda x: kept.append(x) or x.retain_grad() or x.tanh()), torch.randn(8, 6))
    assert_same(kept[1].grad.cpu(), kept[0].grad)


def test_parameter_hooks_fire_once_and_only_for_used_parameters():
    model, seen = abreast.DataParallel(Layer(torch.tanh), sim(3)), []
    model.unused = nn.Linear(2, 2)
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda grad, name=name: seen.append((name, grad.shape)))
    model(torch.randn(7, 6)).sum().backward()
    assert sorted(seen) == sorted((name, p.shape) for name, p in model.named_parameters() if "unused" not in name)
