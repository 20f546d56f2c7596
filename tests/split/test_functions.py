"""Custom Functions that are made of torch's operators run on split tensors. Any other gathers."""

import copy
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.func import vjp
from torch.utils.checkpoint import checkpoint

import abreast

import simdevices
from helpers.functions import CHECKPOINTS, PROGRAMS, Block, ByBackward, Exp, Stashing
from helpers.members import Model
from helpers.parallel import MODES, Layer, Program, check, same_steps, step
from helpers.twins import assert_same, assert_same_state, assert_spread, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_function_is_spread(name):
    check(Program(PROGRAMS[name]), torch.randn(8, 4))


@MODES
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_home_made_checkpoint_is_spread(name, options):
    check(Block(CHECKPOINTS[name]), torch.randn(8, 4), options=options)


@pytest.mark.parametrize("name", ["weights", "several results"])
def test_double_backward(name):
    twin = Program(PROGRAMS[name])
    model, x = abreast.DataParallel(copy.deepcopy(twin), sim(3)), torch.randn(7, 4, requires_grad=True)
    for each in (model, twin):
        torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)[0].square().sum().backward()
    assert_same_state(model, twin)


class Reverses(Function):
    @staticmethod
    def forward(ctx, x, alias):
        return alias(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


@MODES
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.view_as(x), lambda x: x.detach()])
def test_a_result_that_shares_memory_keeps_its_own_backward(alias, options):
    def run(m, x):
        hidden = m.a(x)
        return hidden, Reverses.apply(hidden, alias), Reverses.apply(x, alias)[:, None]

    same_steps(Program(run), torch.randn(7, 4, requires_grad=True), **options)


def test_a_write_to_such_a_result_reaches_the_argument():
    def run(m, x):
        Reverses.apply(x, torch.detach).data.mul_(2)
        return m.a(x)

    same_steps(Program(run), torch.randn(7, 4, requires_grad=True))


def test_sharded_weights_as_arguments():
    same_steps(Program(PROGRAMS["weights"]), torch.randn(7, 4, requires_grad=True), shard=True)


def test_an_input_that_is_not_saved_is_freed():
    pieces = []

    def run(m, x):
        hidden = m.a(x)
        pieces.extend(map(weakref.ref, hidden.pieces))
        return Exp.apply(hidden)[0]

    y = abreast.DataParallel(Program(run), sim(2))(torch.randn(4, 4))
    assert y.requires_grad and [piece() for piece in pieces] == [None, None]


def through_numpy(x):
    return torch.as_tensor(np.sin(x.detach().cpu().numpy()), device=x.device)


class Addressed(nn.Module):
    def forward(self, x):
        return x * self.factor(x)

    def factor(self, x):
        return 2 if x.data_ptr() else 3


class Applies(Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.run = backward
        return forward(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.run(grad), None, None


def batched_gradient(x):
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(leaf.sin(), leaf, x[None], is_grads_batched=True)[0][0]


class AddressedLinear(nn.Linear):
    def forward(self, x):
        return x * bool(x.data_ptr())


PLAIN_CODE = [
    through_numpy,
    nn.Sequential(Addressed()),
    lambda x: x * (type(x) is not int),
    lambda x: x * (1 + isinstance(x, torch.FloatTensor)),
    lambda x: vjp(torch.sin, x)[1](x)[0],
    batched_gradient,
    nn.utils.parametrizations.weight_norm(AddressedLinear(1, 1)),
]


def test_the_code_that_a_layer_of_torchs_was_given_counts():
    layer = nn.TransformerEncoderLayer(4, 1, 4, 0.0, lambda x: x * bool(x.data_ptr()))
    model = Program(lambda m, x: ByBackward.apply(m.b, m.a(x)[None]))
    model.b = layer
    check(model, torch.randn(8, 4), spread=None, slow=["ByBackward"])


@pytest.mark.parametrize("code", PLAIN_CODE)
@pytest.mark.parametrize("in_backward", [False, True])
def test_code_that_needs_plain_tensors_gathers(code, in_backward):
    functions = (torch.sin, code) if in_backward else (code, torch.sin)
    check(Layer(lambda h: Applies.apply(h, *functions)), torch.randn(8, 6), slow=["Applies"])


class Redraws(Function):
    """It restores only its own device's generator."""

    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_device_module(x.device).get_rng_state(x.device)
        return torch.dropout(x, 0.5, True)

    @staticmethod
    def backward(ctx, grad):
        torch.get_device_module(grad.device).set_rng_state(ctx.state, grad.device)
        return torch.dropout(grad, 0.5, True)


@abreast.per_device
class Drops(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = torch.dropout(torch.ones_like(x), 0.5, True)
        return x * ctx.mask

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask


class RestoresItsDevice(Function):
    @staticmethod
    def forward(ctx, run, x):
        ctx.state = torch.get_device_module(x.device).get_rng_state(x.device)
        return ByBackward.forward(ctx, run, x)

    @staticmethod
    def backward(ctx, grad):
        torch.get_device_module(grad.device).set_rng_state(ctx.state, grad.device)
        return ByBackward.backward(ctx, grad)


def dropped(x):
    return torch.dropout(x, 0.5, True)


class OnlyBackward(Function):
    """The draw was made before it was applied."""

    @staticmethod
    def forward(ctx, x, y, states):
        ctx.states = states
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.set_rng_state(ctx.states[0])
        torch.get_device_module(grad.device).set_rng_state(ctx.states[1], 0)
        return dropped(grad), None, None


def drawn_before(x):
    states = torch.get_rng_state(), torch.sim.get_rng_state(0)
    return OnlyBackward.apply(x, dropped(x.detach()), states)


REDRAWS = {
    "drawn before": drawn_before,
    "by hand": Redraws.apply,
    "all generators": lambda x: Stashing.apply(dropped, x),
    "nested": lambda x: RestoresItsDevice.apply(lambda h: checkpoint(dropped, h, use_reentrant=False), x),
    "in a checkpoint": lambda x: checkpoint(RestoresItsDevice.apply, dropped, x, use_reentrant=False),
    "per device": lambda x: RestoresItsDevice.apply(Drops.apply, x),
}


@pytest.mark.parametrize("name", REDRAWS)
def test_a_function_that_restores_a_generator_draws_the_same_again(name):
    model = abreast.DataParallel(Program(lambda _, x: (REDRAWS[name](x), REDRAWS[name](x))), sim(3))
    x = torch.ones(6, 50, requires_grad=True)
    torch.manual_seed(1)
    with abreast.explain() as report:
        results = model(x)
        sum(results).sum().backward()
    assert_same(x.grad, sum(results))
    assert not report.fallbacks and len(torch.cat(results).cpu().unique(dim=0)) == 12
    torch.manual_seed(1)
    assert_same(model(x), results)


def test_restoring_a_device_does_not_set_the_next_steps_seeds_back():
    model = abreast.DataParallel(Program(lambda _, x: Redraws.apply(x)), sim(2))
    y = model(torch.ones(4, 50, requires_grad=True))
    state = torch.get_rng_state()
    y.sum().backward()
    assert torch.equal(state, torch.get_rng_state())


def test_a_function_that_restores_the_generator_of_the_cpu():
    x = torch.ones(6, 50, requires_grad=True)
    y = abreast.DataParallel(Program(lambda _, x: Stashing.apply(dropped, x)), ["cpu", "sim:1"])(x)
    y.sum().backward()
    assert_same(x.grad, y)


class Once(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    @torch.no_grad()
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x.sin() * scale

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos() * ctx.scale, None


def once(x):
    return Once.apply(x, np.float64(2))


def test_backward_makes_the_home_device_current():
    def run(h):
        return Applies.apply(h[4:], torch.sin, lambda grad: grad.sum(0) * torch.ones(4, 6, device=grad.device.type))

    check(Layer(run), torch.randn(8, 6), spread=None)


def test_a_function_that_is_differentiable_once():
    run = check(Layer(once), torch.randn(8, 6))
    x = torch.randn(8, 6, requires_grad=True)
    (grad,) = torch.autograd.grad(run.model(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


def through_the_node(x):
    y = once(x)
    y.grad_fn.scale += 1
    y.grad_fn.register_prehook(lambda grads: (grads[0] - grads[0].mean(0),))
    y.grad_fn.register_hook(lambda grads, given: (grads[0] / given[0].norm(),))
    y.grad_fn.register_prehook(lambda grads: (grads[0] * 0,)).remove()
    return y * y.grad_fn.saved_tensors[0].detach()


def test_the_grad_fn_of_a_result_is_the_functions_context():
    check(Layer(through_the_node), torch.randn(8, 6))


class Recorded(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            total = x.sum(0)
            ctx.shape = (x * total).shape
        return total

    @staticmethod
    def backward(ctx, grad):
        return -grad.expand(ctx.shape)


def test_a_whole_result_that_had_a_history_inside_the_function():
    twin, x = Layer(lambda h: h * Recorded.apply(h)), torch.randn(8, 6)
    model = abreast.ModelParallel(copy.deepcopy(twin), {"": "sim:0"}, devices=sim(2), replicas=2)
    step(model, [x], {})
    assert_same_state(model, check(twin, x).twin)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", ["mixing", "weights", *CHECKPOINTS])
def test_in_an_ensemble(name, fuse):
    members = [Program(PROGRAMS[name]) if name in PROGRAMS else Block(CHECKPOINTS[name]) for _ in range(2)]
    twin, x = abreast.Ensemble(copy.deepcopy(members), fuse=False), torch.randn(8, 4)
    model = abreast.DataParallel(abreast.Ensemble(members, fuse=fuse), sim(4))
    with warnings.catch_warnings(), simdevices.record() as trace:
        warnings.filterwarnings("ignore", "This call runs member by member")
        results = step(model, [x], {})
    assert_same(results, step(twin, [x], {}))
    assert_same_state(model, twin)
    assert_spread(trace, sim(4), 1.15)


def test_each_set_of_weights_is_recomputed_with_its_own():
    model = Program(lambda m, x: abreast.call_each(m.b, {"layers.0.weight": m.weights}, x))
    model.b, model.weights = Block(CHECKPOINTS["backward"]).eval(), nn.Parameter(torch.randn(6, 32, 4))
    with pytest.warns(Warning, match="ByBackward is given"):
        same_steps(model, torch.randn(7, 4, requires_grad=True))


@pytest.mark.parametrize("options", [{"replicas": 2}, {"replicas": 2, "microbatches": 2}, {"microbatches": 2}], ids=str)
@pytest.mark.parametrize("name", ["mixing", "weights", "a whole result's gradient", "reversible", *CHECKPOINTS])
def test_in_a_pipeline(name, options):
    if name in PROGRAMS:
        twin, plan = Program(PROGRAMS[name]), {"": "sim:0", "b": "sim:1"}
    else:
        twin, plan = Block(CHECKPOINTS[name]), {"": "sim:0", "layers.3": "sim:1"}
    model, x = (
        abreast.ModelParallel(copy.deepcopy(twin), plan, devices=sim(4), **options),
        torch.randn(8, 4),
    )
    for _ in range(2):
        with simdevices.record() as trace:
            results = step(model, [x], {})
        assert_same(results, step(twin, [x], {}))
        assert_same_state(model, twin)
    for stage in (("sim:0", "sim:2"), ("sim:1", "sim:3")) if "replicas" in options else ():
        assert_spread(trace, stage, 1.15)


@pytest.mark.parametrize("name", ["mixing", "weights", "a whole result's gradient"])
def test_a_plan_is_made_for_a_function_that_cannot_run_on_a_piece_alone(name):
    twin, x = Program(PROGRAMS[name]), torch.randn(8, 4)
    model = abreast.ModelParallel(copy.deepcopy(twin), devices=sim(2), replicas=2)
    assert_same(step(model, [x], {}), step(twin, [x], {}))
    assert model.plan.replicas == 2


class Viewing(Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def test_a_view_of_an_argument_that_is_returned_under_no_grad():
    x = torch.randn(4, 3, requires_grad=True)
    with torch.no_grad():
        y = abreast.DataParallel(Model(lambda _, x: Viewing.apply(x)), sim(2))(x)
    assert_same(y, x.detach())
    assert y.grad_fn is None


class Unpacks(nn.Linear):
    def forward(self, x):
        return super().forward(x if type(x) is torch.Tensor else x[0])


def first_of(x):
    if type(x) != torch.Tensor:  # noqa: E721
        return x["first"]
    return x


class Careful(nn.Linear):
    def forward(self, x):
        x = x[0] if type(x) is tuple or not isinstance(x, torch.Tensor) else x
        return super().forward(x)


class Old(nn.Linear):
    def forward(self, x):
        return super().forward(x if isinstance(x, torch.DoubleTensor) else x.double())


class Delegates(nn.Linear):
    def forward(self, x):
        return self.inner(x)

    def inner(self, x):
        return super().forward(unless_tuple(x))


def unless_tuple(x):
    return x if type(x) is torch.Tensor else x[0]


@pytest.mark.parametrize(
    ("kind", "culprit"), [(Unpacks, Unpacks.forward), (Old, Old.forward), (Delegates, unless_tuple)]
)
def test_an_exact_type_check_is_pointed_out(kind, culprit):
    with pytest.warns(UserWarning, match="Write isinstance") as caught:
        abreast.DataParallel(kind(4, 4), sim(2))(torch.randn(4, 4))
    assert (caught[0].filename, caught[0].lineno) == (__file__, culprit.__code__.co_firstlineno + 1)
    check(Careful(4, 4), torch.randn(8, 4))


@pytest.mark.skipif(not hasattr(Exception, "add_note"), reason="Python 3.10 gets a warning")
def test_an_error_after_an_exact_type_check_names_it():
    with pytest.raises((TypeError, IndexError)) as caught:
        abreast.DataParallel(Layer(first_of), sim(2))(torch.randn(4, 6))
    (note,) = caught.value.__notes__
    assert f"{__file__}:{first_of.__code__.co_firstlineno + 1}" in note and "Write isinstance" in note
